"""A prompt's context (the text before the answer), as lm-eval's `fewshot_context` builds it.

The prompt prefix is the part that all queries share: the instruction and the examples.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from typing import Any

from lm_eval.api.model import LM
from lm_eval.api.samplers import ContextSampler
from lm_eval.api.task import ConfigurableTask
from lm_eval.api.utils import maybe_delimit

from lm_eval_icl_select.backends.system_role import shows_system_message
from lm_eval_icl_select.core.identity import PromptFormat
from lm_eval_icl_select.data.rows import Row
from lm_eval_icl_select.errors import UsageError
from lm_eval_icl_select.prompting.rendering import columns_in
from lm_eval_icl_select.prompting.task import FewShotTask

Messages = list[dict[str, str]]


class FixedSampler(ContextSampler):
    """A few-shot sampler for lm-eval that returns the rows in `shots`, and draws nothing."""

    shots: Sequence[Row] = ()

    def sample(self, n: int, *args: Any, **kwargs: Any) -> Sequence[Row]:
        if n != len(self.shots):
            raise UsageError(
                f"{n} examples were asked for, but {len(self.shots)} were picked. Set the number "
                "with num_fewshot and evaluate through lm_eval."
            )
        return self.shots


class PlainContexts:
    """A fast builder of contexts that have no chat template.

    Such a context is the instruction, the examples and the question, joined end to end. Each of
    the three is rendered once and reused.
    """

    def __init__(self, task: FewShotTask, format: PromptFormat) -> None:
        self._task, self._format = task, format
        self._shots: list[Row] = []
        self._examples = ""

    def __call__(self, shots: Sequence[Row], query: Row) -> str:
        return self.prefix(shots, query) + self._parts(query)[1]

    def prefix(self, shots: Sequence[Row], query: Row) -> str:
        """Return the instruction followed by the examples."""
        return self._parts(query)[0] + self.examples_in(shots, query)

    def _parts(self, query: Row) -> tuple[str, str]:
        """Return the query's instruction and question, which are cached on the row."""
        task, system = self._task, self._format.system_instruction
        key = ("parts", system)
        if key not in query.rendered:
            description = task.lm_eval_task.resolve_field(query, task.config.description) or ""
            instruction = maybe_delimit(system, description, task.config.fewshot_delimiter)
            query.rendered[key] = instruction, self._context((), query).removeprefix(instruction)
        parts: tuple[str, str] = query.rendered[key]
        return parts

    def examples_in(self, shots: Sequence[Row], query: Row) -> str:
        """Return the text of the examples. The text of the last call is cached."""
        # Compared by identity, because a relabelled row is equal to the original.
        if [*map(id, shots)] != [*map(id, self._shots)]:
            instruction, question = self._parts(query)
            context = self._context(shots, query)
            self._shots = list(shots)
            self._examples = context[len(instruction) : len(context) - len(question)]
        return self._examples

    def _context(self, shots: Sequence[Row], query: Row) -> str:
        context = context_of(self._task, shots, query, self._format, None)
        return str(context[0] if self._task.choices_are_contexts else context)


def prefix_messages(task: FewShotTask, shots: Sequence[Row], format: PromptFormat) -> Messages:
    """Return the prompt prefix as chat messages.

    In single-turn chat the examples are the start of one user message, which the question ends.
    """
    query = _any_question(task, shots)
    multiturn = format.model_copy(update={"fewshot_as_multiturn": True})
    context = context_of(task, shots, query, multiturn, lambda messages, **_: messages)
    messages: Messages = context[0] if task.choices_are_contexts else context
    system = [message for message in messages if message["role"] == "system"]
    if is_single_turn(format):
        examples = PlainContexts(task, format).examples_in(shots, query)
        return [*system, {"role": "user", "content": examples}]
    question = max(index for index, turn in enumerate(messages) if turn["role"] == "user")
    return system + messages[len(system) : question]


def is_single_turn(format: PromptFormat) -> bool:
    """Return whether the format is a chat with all examples in one user message."""
    return format.chat_template is not None and not format.fewshot_as_multiturn


def prefix_text(task: FewShotTask, shots: Sequence[Row], format: PromptFormat) -> str:
    """Return the prompt prefix as plain text, with no chat template."""
    return PlainContexts(task, format).prefix(shots, _any_question(task, shots))


def has_fixed_prefix(task: FewShotTask) -> bool:
    """Return whether the task's instruction is the same for every question."""
    return not columns_in(task.config.description, task.lm_eval_task.features)


def prompt_prefix(
    task: FewShotTask, shots: Sequence[Row], format: PromptFormat, lm: LM | None = None
) -> str | None:
    """Return the prompt prefix to store, or None if it varies or an example has no label.

    The prefix is plain text or, with a chat template, a JSON list of the messages that `lm` sees.
    """
    if not has_fixed_prefix(task) or any(row.example.label is None for row in shots):
        return None
    if format.chat_template is None:
        return prefix_text(task, shots, format)
    messages = prefix_messages(task, shots, format)
    has_system = bool(messages) and messages[0]["role"] == "system"
    if has_system and lm is not None and not shows_system_message(lm.apply_chat_template):
        messages = messages[1:]
    return json.dumps(messages, ensure_ascii=False, indent=1)


def _any_question(task: FewShotTask, shots: Sequence[Row]) -> Row:
    return next(iter(task.splits.test or shots))


def context_of(
    task: FewShotTask,
    shots: Sequence[Row],
    query: Row,
    format: PromptFormat,
    chat_template: Callable[..., Any] | None,
) -> Any:
    """Return the context that lm-eval builds for the query with exactly these examples."""
    if shots:
        task.lm_eval_task.sampler.shots = shots
    return ConfigurableTask.fewshot_context(
        task.lm_eval_task,
        doc=query,
        num_fewshot=len(shots),
        system_instruction=format.system_instruction,
        apply_chat_template=chat_template is not None,
        fewshot_as_multiturn=format.fewshot_as_multiturn,
        chat_template=chat_template,
        gen_prefix=task.lm_eval_task.resolve_field(query, task.config.gen_prefix),
    )
