"""Retrieval on a task: the pool, its index, and the policy that gives a query its neighbours."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from random import Random

from lm_eval_icl_select._util.hashing import digest
from lm_eval_icl_select._util.log import logger
from lm_eval_icl_select.core.example import Example
from lm_eval_icl_select.core.specs import MAX_RETRIEVAL_POOL
from lm_eval_icl_select.data.deduplication import NearDuplicateIndex
from lm_eval_icl_select.data.rows import Row
from lm_eval_icl_select.data.splits import DrawnRows
from lm_eval_icl_select.errors import UsageError
from lm_eval_icl_select.prompting.builder import PromptBuilder
from lm_eval_icl_select.prompting.inputs import shot_examples, without_answer
from lm_eval_icl_select.prompting.task import FewShotTask
from lm_eval_icl_select.retrieval import ordering
from lm_eval_icl_select.retrieval.base import Retriever
from lm_eval_icl_select.retrieval.encoder import DEFAULT_RETRIEVAL_ENCODER, Encoder
from lm_eval_icl_select.retrieval.inputs import question_key
from lm_eval_icl_select.selectors.base import ShotPolicy
from lm_eval_icl_select.storage.store import Store


def whole_pool(task: FewShotTask) -> DrawnRows:
    """Return the rows that a per-query selector draws on by default: all the spare ones."""

    def draw() -> DrawnRows:
        rows = task.splits.whole_pool(MAX_RETRIEVAL_POOL)
        if len(rows.pool) == MAX_RETRIEVAL_POOL:
            message = "%s: retrieving from a fixed sample of %s rows, which is the limit."
            logger.info(message, task.template.title, f"{MAX_RETRIEVAL_POOL:,}")
        return rows

    return task.splits.cached("whole pool", draw)


def check_retrieval_pool(task: FewShotTask, size: int, k: int, is_whole: bool) -> None:
    """Raise unless a retrieval pool of this size can fill the selector's prompts of k examples."""
    if not size:
        raise UsageError(
            f"{task.name} has no labelled row to retrieve. Label some rows that are not test rows. "
            "The votek selector needs no labels, and lists the rows worth labelling."
        )
    if k > size:
        more = "add labelled rows to its data" if is_whole else "score it with a larger --pool"
        raise UsageError(
            f"{task.name}: {k} examples were asked for, but only {size} are in the pool. Pass "
            f"--num_fewshot {size} or less, or {more}."
        )


def retrieval_encoder(builder: PromptBuilder, name: str | None, store: Store | None) -> Encoder:
    """Return the named or default encoder. It runs on the model's device, and caches in `store`."""
    device = getattr(builder.lm, "device", None)
    return Encoder(
        name or DEFAULT_RETRIEVAL_ENCODER,
        store.embeddings_dir if store else None,
        device and str(device),
    )


class RetrievalIndex:
    """The searchable pool of a task's retrieval selector.

    Args:
        task: The task, whose selector has a `retriever`.
        rows: The pool. Its order does not matter.
        encoder: The encoder, which only some retrievers use.
        is_placeholder: Whether to retrieve random rows. A dry run prices prompts with those.
    """

    def __init__(
        self, task: FewShotTask, rows: Sequence[Row], encoder: Encoder, is_placeholder: bool = False
    ) -> None:
        self._task, self.encoder, self._is_placeholder = task, encoder, is_placeholder
        self.rows = {row.example.id: row for row in sorted(rows, key=lambda row: row.example.id)}
        self._examples = shot_examples(task, list(self.rows.values()))
        self._by_question = defaultdict(list)
        for index, example in enumerate(self._examples):
            self._by_question[_question(without_answer(task, example))].append(index)

    @classmethod
    def of(
        cls, task: FewShotTask, rows: Sequence[Row], encoder: Encoder, is_placeholder: bool = False
    ) -> RetrievalIndex:
        """Return the index of these rows, built once however many seeds and k's use it."""
        version = encoder.key if task.selector.uses_encoder else None
        key = (task.selector.retriever, version, is_placeholder, frozenset(map(id, rows)))
        return task.splits.cached(key, lambda: cls(task, rows, encoder, is_placeholder))

    def for_task(self, task: FewShotTask) -> RetrievalIndex:
        """Return the index of the same rows, for the same template with another retriever."""
        return self.of(task, list(self.rows.values()), self.encoder, self._is_placeholder)

    def neighbours(
        self, queries: Sequence[Example], count: int, skips_near_copies: bool = False
    ) -> list[list[Example]]:
        """Return each query's `count` examples, most similar first, without the query itself.

        `skips_near_copies` also leaves out the query's near copies. A dev row needs that, whereas
        the pool holds no near copy of a test row.
        """
        excluded = [set(self._by_question.get(_question(query), ())) for query in queries]
        found = self._retriever.retrieve([query.input for query in queries], count, excluded)
        for position, query in enumerate(queries if skips_near_copies else ()):
            while copies := self._near_copies(query, found[position]) - excluded[position]:
                excluded[position] |= copies
                (found[position],) = self._retriever.retrieve(
                    [query.input], count, [excluded[position]]
                )
        return [[self._examples[index] for index in indices] for indices in found]

    def _near_copies(self, query: Example, indices: Sequence[int]) -> set[int]:
        original = NearDuplicateIndex([(query.input, query.choices)])
        examples = {index: without_answer(self._task, self._examples[index]) for index in indices}
        return {
            i
            for i, other in examples.items()
            if original.has_duplicate_of(other.input, other.choices)
        }

    @property
    def hash(self) -> str:
        """A hash of the rows and the encoder, which decide what any query retrieves."""
        labels = [(example.id, example.label) for example in self._examples]
        return digest([labels, self.encoder.key])

    @cached_property
    def _retriever(self) -> Retriever:
        if self._is_placeholder:
            return _RandomRetriever(len(self._examples))
        assert self._task.selector.retriever
        documents = [example.input for example in self._examples]
        return self._task.selector.retriever(documents, self.encoder)


@dataclass(frozen=True)
class RetrievedShots(ShotPolicy):
    """The policy that shows a fixed block, and then retrieved examples with the most similar last.

    The block is empty for every selector except `search_knn`.
    """

    index: RetrievalIndex
    k: int
    block: Sequence[Example] = ()
    skips_near_copies: bool = False

    def shots_for(self, query: Example) -> Sequence[Example]:
        return self.shots_for_all([query])[0]

    def shots_for_all(self, queries: Sequence[Example]) -> list[list[Example]]:
        neighbours = self.index.neighbours(queries, self.k, self.skips_near_copies)
        return [self.with_block(nearest) for nearest in neighbours]

    def with_block(self, nearest: Sequence[Example]) -> list[Example]:
        """Return the prompt of a query, given its k neighbours with the most similar first."""
        return ordering.with_block(self.block, nearest, self._tail_size)

    def index_to_drop(self, count: int) -> int:
        """Drop the block from its end, and then the least similar of the retrieved examples."""
        return ordering.index_to_drop(count, self._tail_size)

    def vote(self, shots: Sequence[Example]) -> str | None:
        """Return the most common answer of the retrieved `shots`. Ties go to the most similar."""
        answers = Counter(example.answer for example in reversed(shots[len(self.block) :]))
        return max(answers, key=answers.__getitem__, default=None)

    @property
    def _tail_size(self) -> int:
        return self.k - len(self.block)


@dataclass(frozen=True)
class _RandomRetriever(Retriever):
    size: int

    def retrieve(
        self, queries: Sequence[str], k: int, excluded: Sequence[Collection[int]] | None = None
    ) -> list[list[int]]:
        return [Random(query).sample(range(self.size), k) for query in queries]


def _question(example: Example) -> tuple[str, frozenset[str]]:
    """Return what identifies a row, whether it is rendered as an example or as a query."""
    return question_key(example.input, example.choices)
