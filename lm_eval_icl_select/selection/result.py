"""`Selection`: the few-shot examples of one evaluation, and the prompts that they make."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean
from typing import Any

from lm_eval_icl_select.core.example import Example
from lm_eval_icl_select.core.options import CalibrationMethod
from lm_eval_icl_select.data.rows import Row
from lm_eval_icl_select.errors import UsageError
from lm_eval_icl_select.prompting.builder import Prompt, PromptBuilder
from lm_eval_icl_select.prompting.calibration import CalibrationSet
from lm_eval_icl_select.prompting.inputs import query_examples
from lm_eval_icl_select.prompting.task import FewShotTask
from lm_eval_icl_select.selection.retrieval import RetrievedShots
from lm_eval_icl_select.selectors.base import FixedShots, ShotPolicy
from lm_eval_icl_select.storage.score_file import StoredScores


@dataclass
class Selection:
    """The few-shot examples of one evaluation: its policy, and where they came from."""

    task: FewShotTask
    policy: ShotPolicy
    k: int
    pool: Mapping[str, Row]
    """The rows that the policy may choose from, by example id, with the labels to show."""
    source: StoredScores | None = None
    repeats_of_test: int | None = None
    """How many duplicates of test rows were left out of the pool and the dev set."""
    calibration: CalibrationMethod | None = None
    encoder: str | None = None
    """The public name of the selector's encoder, if it has one."""
    calibration_set: CalibrationSet | None = field(default=None, repr=False)
    """The cache of the function of that name, so that a pooled group is calibrated once."""
    _chosen: dict[Example, Sequence[Example]] = field(default_factory=dict, repr=False)
    """The policy's examples for each query that it has been asked about."""

    @property
    def shots(self) -> list[Row]:
        """The examples that start every prompt. A per-query selector may have none."""
        shots: Sequence[Example] = ()
        if isinstance(self.policy, FixedShots) and not self.task.selector.policy:
            shots = self.policy.shots
        elif isinstance(self.policy, RetrievedShots):
            shots = self.policy.block
        return [self.pool[example.id] for example in shots]

    @property
    def retrieval_pool(self) -> int | None:
        """The number of rows that examples are retrieved from, or None if they are not."""
        return len(self.pool) if self.k and self.task.selector.retrieves else None

    def for_dev_rows(self) -> Selection:
        """Return this selection for dev and pool rows, which must retrieve no near copy."""
        if not isinstance(self.policy, RetrievedShots):
            return self
        return replace(self, policy=replace(self.policy, skips_near_copies=True), _chosen={})

    def prompts(self, builder: PromptBuilder, queries: Sequence[Row]) -> Iterator[Prompt]:
        """Yield each query's prompt, with as many of its examples as fit the context window."""
        for query, examples in zip(queries, self._examples_for(queries), strict=True):
            shots = [self.pool[example.id] for example in examples]
            yield builder.build(shots, query, self.policy.index_to_drop)

    def neighbour_vote(self, queries: Sequence[Row]) -> float | None:
        """Return the accuracy of the retrieved examples' majority vote, which uses no model.

        It is None without retrieval, and on a task where each row has choices of its own.
        """
        has_own_choices = self.task.has_choices and not self.task.has_labels
        if has_own_choices or not isinstance(self.policy, RetrievedShots):
            return None
        if len(self.policy.block) == self.k:
            return None
        votes = map(self.policy.vote, self._examples_for(queries))
        return fmean(vote == row.example.answer for vote, row in zip(votes, queries, strict=True))

    def record(self) -> dict[str, Any]:
        """Return what lm-eval's results keep about the selection."""
        source = self.source
        has_pool = source and not source.scores.only_retrieves
        return {
            "example_ids": [row.example.id for row in self.shots],
            "example_answers": [row.example.answer for row in self.shots],
            "score_file": str(source.path) if source else None,
            "score_file_sha256": source.sha256 if source else None,
            "scored_model": str(source.scores.identity) if source else None,
            "repeats_of_test_left_out": self.repeats_of_test,
            "scored_num_fewshot": source.scores.num_fewshot if source else None,
            "scored_pool": source.scores.made.pool if has_pool and source else None,
            "scored_dev": source.scores.made.dev if source else None,
            "scored_tokens": source.scores.made.tokens if source else None,
            "strategy": source.scores.strategy.selector
            if source and source.scores.strategy
            else None,
            "pooled_group": self.task.name if self.task.members else None,
            "retrieval_pool": self.retrieval_pool,
            "encoder": self.encoder,
        }

    def _examples_for(self, queries: Sequence[Row]) -> list[Sequence[Example]]:
        """Return each query's examples. The policy is not shown the queries' answers."""
        if not (self.k and self.task.selector.is_per_query):
            return [[row.example for row in self.shots]] * len(queries)
        questions = query_examples(self.task, queries)
        new = [question for question in dict.fromkeys(questions) if question not in self._chosen]
        for question, shots in zip(new, self.policy.shots_for_all(new) if new else (), strict=True):
            if len(shots) > self.k or any(example.id not in self.pool for example in shots):
                raise UsageError(
                    f"The policy of {self.task.template.selector} must return at most {self.k} "
                    "examples, all from the pool. Report this to its authors."
                )
            self._chosen[question] = shots
        return [self._chosen[question] for question in questions]
