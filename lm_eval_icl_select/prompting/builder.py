"""`PromptBuilder`, which turns examples and a query into lm-eval requests.

Scoring and evaluation both use it, so the prompt that is evaluated is the one that was measured.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import takewhile
from typing import Any

from lm_eval.api.instance import Instance
from lm_eval.api.model import LM

from lm_eval_icl_select._util.hashing import digest
from lm_eval_icl_select.backends.info import BackendInfo, backend_info
from lm_eval_icl_select.backends.model_settings import model_settings
from lm_eval_icl_select.backends.requests import NO_LOGLIKELIHOODS
from lm_eval_icl_select.core.example import LOCATION_COLUMN, MEMBER_COLUMN
from lm_eval_icl_select.core.identity import ModelSettings, PromptFormat, Tokenisation
from lm_eval_icl_select.data.rows import Row
from lm_eval_icl_select.errors import UsageError, WindowError
from lm_eval_icl_select.prompting.contexts import PlainContexts, context_of
from lm_eval_icl_select.prompting.task import FewShotTask

# Generous bounds. A tokenizer may put a marker before each character, and joining two texts may
# change the tokens of the word at the join.
_MAX_TOKENS_PER_BYTE = 2
_MAX_TOKENS_AT_JOIN = 32

# Its hash is stored in score files, so it must not change.
_PROBE_TEXT = "Question: Isn't 12,345.6 naïve?\n\n  (A) YES; x_1 = [問題]\nAnswer:"


@dataclass(frozen=True)
class Prompt:
    """The requests for one query, and the examples that their context shows."""

    requests: list[Instance]
    shots: Sequence[Row]
    context: Any = None
    """The text before the answer. In a task such as WinoGrande, one text for each choice."""
    choice_count: int = 1
    dropped: int = 0
    """The number of examples that were left out to fit the context window."""

    @property
    def choices(self) -> list[Instance]:
        """The request for each choice, without the extra ones that `acc_mutual_info` adds."""
        return self.requests[: self.choice_count]


def prompt_format(
    lm: LM, apply_chat_template: bool, fewshot_as_multiturn: bool, system_instruction: str | None
) -> PromptFormat:
    """Return the `PromptFormat` that lm-eval's three prompt flags give with this model."""
    if not apply_chat_template:
        return PromptFormat(system_instruction=system_instruction or None)
    if (source := lm.chat_template(True)) is None:
        raise UsageError("The tokenizer has no chat template. Leave out --apply_chat_template.")
    return PromptFormat(
        chat_template=digest([source, getattr(lm, "chat_template_args", None) or {}]),
        fewshot_as_multiturn=fewshot_as_multiturn,
        system_instruction=system_instruction or None,
    )


def template_hash(task: FewShotTask, rows: Sequence[Row]) -> str:
    """Return a hash that changes with the instruction, wording, separators or choices."""
    shot = query = min(rows, key=lambda row: row.key)
    if not task.splits.pool_can_be_queries:
        query = min(task.splits.test, key=lambda row: row.key)

    def masked(row: Row) -> Row:
        """Give the row its first choice as the answer, so that labels do not affect the hash."""
        return row.relabelled(0) if task.shows_choices else row

    context = context_of(task, [masked(shot)], query, PromptFormat(), None)
    requests = _requests(task, query, context, is_chat=False)
    # Generation settings are not part of the prompt, so only the texts are hashed.
    texts = [[part for part in request.args if isinstance(part, str)] for request in requests]
    if task.is_plus:  # Its few-shot templates may treat each row in its own way.
        texts.append(sorted(task.shot_text(masked(row)) for row in rows))
    if task.members:  # The one query above shows only its own member's description.
        texts.append([task.config.description])
    return digest(texts)


@dataclass(frozen=True)
class PromptBuilder:
    """The prompt builder for one task, model and prompt format."""

    task: FewShotTask
    lm: LM
    """None for an export without a model, in which case every prompt fits."""
    format: PromptFormat
    model_args: Mapping[str, Any] | None = field(default=None, repr=False)
    """`--model_args`, or None if the caller passed a model that was already loaded."""

    @cached_property
    def model_settings(self) -> ModelSettings:
        return model_settings(self.lm, self.model_args, self.task.generates)

    @cached_property
    def backend(self) -> BackendInfo:
        return backend_info(self.lm)

    def build(
        self, shots: Sequence[Row], query: Row, index_to_drop: Callable[[int], int] = lambda _: -1
    ) -> Prompt:
        """Return the prompt with as many of `shots` as fit. No text is truncated.

        `index_to_drop` is that of a `ShotPolicy`. By default the last examples are dropped.
        """
        kept = list(shots)
        while not self.fits((prompt := self._render(kept, query)).requests):
            if not kept:
                raise self.too_long_error(query)
            del kept[index_to_drop(len(kept))]
        return (
            prompt if len(kept) == len(shots) else replace(prompt, dropped=len(shots) - len(kept))
        )

    def whole_example(self, row: Row) -> Prompt:
        """Return a request for the example's own likelihood, with no context or chat template."""
        text = self.task.shot_text(row)
        limit = self.backend.token_limit
        if limit is not None and self.backend.answer_length(text) >= limit:
            raise self.too_long_error(row)
        return Prompt([Instance("loglikelihood", row, ("", text), 0, (self.task.name, 0, 1))], ())

    def too_long_error(self, query: Row, name: str = "A row") -> WindowError:
        """Return the error for a row that does not fit the context window by itself."""
        location = f" ({query[LOCATION_COLUMN]} of its file)" if LOCATION_COLUMN in query else ""
        title = query.get(MEMBER_COLUMN, self.task.template.title)
        return WindowError(
            f"{name} of {title}{location} does not fit the model's "
            f"{self.lm.max_length} tokens even with no examples: {query.example.text[:80]!r}... "
            "Shorten or remove the row, use a model with a longer context window, or raise "
            "max_length in --model_args if the model allows more."
        )

    def render(self, shots: Sequence[Row], query: Row) -> list[Instance]:
        """Return the requests for the prompt with all `shots`, whether or not it fits."""
        return self._render(shots, query).requests

    def _render(self, shots: Sequence[Row], query: Row) -> Prompt:
        if self.format.chat_template is None and not self.task.choices_are_contexts:
            context = self._plain_contexts(shots, query)
        else:
            chat = self.lm.apply_chat_template if self.format.chat_template else None
            context = context_of(self.task, shots, query, self.format, chat)
        requests = _requests(self.task, query, context, self.format.chat_template is not None)
        return Prompt(requests, shots, context, len(query.example.choices))

    @cached_property
    def _plain_contexts(self) -> PlainContexts:
        return PlainContexts(self.task, self.format)

    def fits(self, requests: Sequence[Instance]) -> bool:
        """Return whether the backend takes one prompt's requests without truncating any."""
        backend, limit = self.backend, self.backend.token_limit
        context, *arguments = requests[0].args
        if requests[0].request_type == "generate_until":
            if limit is None or not isinstance(context, str):
                return True
            return len(backend.encode(context)) <= backend.generation_limit(arguments[0])
        if not isinstance(context, str):
            raise UsageError(NO_LOGLIKELIHOODS)
        if limit is None:
            return True
        choices_by_context = defaultdict(list)
        for request in requests:
            choices_by_context[request.arguments[0]].append(request.arguments[1])
        return all(self._choices_fit(*group, limit) for group in choices_by_context.items())

    def _choices_fit(self, context: str, choices: Sequence[str], limit: int) -> bool:
        """Whether the context fits with each choice. Only a close call tokenises every choice."""
        encode, room = self.backend.encode, limit - _MAX_TOKENS_AT_JOIN
        room -= _MAX_TOKENS_PER_BYTE * max(map(len, map(str.encode, choices)))
        if (length := len(encode(context.rstrip()))) + len(context) - len(context.rstrip()) <= room:
            return True
        if length - _MAX_TOKENS_AT_JOIN > limit:
            return False
        return all(len(encode(context + choice)) <= limit for choice in choices)

    def query_fits(self, query: Row) -> bool:
        """Return whether the query fits the context window with no examples."""
        return self.fits(self.render([], query))

    def tokenisation(self, texts: Iterable[str]) -> Tokenisation | None:
        """Describe how `texts` are tokenised and a prompt begins. None with no tokenizer."""
        if not self.backend.has_tokenizer:
            return None
        encode = self.backend.encode
        bos = getattr(getattr(self.lm, "tokenizer", None), "bos_token_id", None)
        prompt: Any = "Text"
        if self.format.chat_template:
            prompt = self.lm.apply_chat_template([{"role": "user", "content": prompt}])
        bos_tokens = None
        if isinstance(prompt, str) and getattr(self.lm, "tokenized_requests", True):
            bos_tokens = len(list(takewhile(lambda token: token == bos, encode(prompt))))
        ids = [[token for token in encode(text) if token != bos] for text in sorted(texts)[:50]]
        probe = [token for token in encode(_PROBE_TEXT) if token != bos]
        return Tokenisation(texts=digest(ids), bos_tokens=bos_tokens, probe=digest(probe))

    def tokenizer_hash(self, rows: Sequence[Row]) -> str | None:
        """Return a hash of the token ids of these rows, or None with no tokenizer."""
        if not self.backend.has_tokenizer:
            return None
        texts = ((row.example.text, " ".join(["", *row.example.choices])) for row in rows)
        with self.backend.caching_tokens():
            return digest([self.backend.encode_joined(*parts) for parts in texts])


def _requests(task: FewShotTask, query: Row, context: Any, is_chat: bool) -> list[Instance]:
    requests = task.lm_eval_task.construct_requests(
        query, context, metadata=(task.name, 0, task.config.repeats), apply_chat_template=is_chat
    )
    return requests if isinstance(requests, list) else [requests]
