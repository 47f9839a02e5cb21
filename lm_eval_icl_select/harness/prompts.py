"""Build prompts. Scoring and evaluation both come here, so their prompts are the same bytes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from lm_eval.api.instance import Instance
from lm_eval.api.model import LM
from lm_eval.api.task import ConfigurableTask

from lm_eval_icl_select.digest import digest
from lm_eval_icl_select.errors import UsageError, WindowError
from lm_eval_icl_select.harness.models import (
    answer_length,
    generation_limit,
    token_limit,
    tokeniser,
)
from lm_eval_icl_select.harness.rows import Row
from lm_eval_icl_select.harness.template import TemplateTask
from lm_eval_icl_select.identity import PromptFormat


@dataclass(frozen=True)
class Prompt:
    requests: list[Instance]
    shots: int
    context: Any = None
    """Text, or one text for each choice where the choices are contexts."""
    choice_count: int = 1

    @property
    def choices(self) -> list[Instance]:
        """Without the further requests of a metric such as `acc_mutual_info`."""
        return self.requests[: self.choice_count]


def prompt_format(
    lm: LM, apply_chat_template: bool, fewshot_as_multiturn: bool, system_instruction: str | None
) -> PromptFormat:
    if not apply_chat_template:
        return PromptFormat(system_instruction=system_instruction or None)
    source = lm.chat_template(True)
    if source is None:
        raise UsageError(
            "This model's tokenizer has no chat template. Leave out --apply_chat_template."
        )
    return PromptFormat(
        chat_template=digest([source, getattr(lm, "chat_template_args", None) or {}]),
        fewshot_as_multiturn=fewshot_as_multiturn,
        system_instruction=system_instruction or None,
    )


def template_hash(task: TemplateTask, rows: Sequence[Row]) -> str:
    """Changes with anything in the template: instruction, wording, separators or choices."""
    shot = query = min(rows, key=lambda row: row.key)
    if not task.splits.can_ask_pool:
        query = min(task.splits.test, key=lambda row: row.key)

    def masked(row: Row) -> Row:
        """With the first choice as its answer, because a changed label is no changed template."""
        return row.relabelled(0) if task.shows_choices else row

    requests = _prompt(task, [masked(shot)], query, PromptFormat(), None).requests
    # How the answer is generated is no part of the prompt.
    texts = [[one for one in request.args if isinstance(one, str)] for request in requests]
    if task.has_own_metrics:  # Its few-shot templates may treat each row in its own way.
        texts.append(sorted(task.as_shown(masked(row)) for row in rows))
    return digest(texts)


@dataclass(frozen=True)
class Prompter:
    task: TemplateTask
    lm: LM
    """None for an export, which then knows of no window."""
    format: PromptFormat

    @cached_property
    def limit(self) -> int | None:
        return token_limit(self.lm)

    def build(self, shots: Sequence[Row], query: Row) -> Prompt:
        """The prompt with as many of the first `shots` as fit. Nothing is ever cut."""
        for count in range(len(shots), -1, -1):
            prompt = _prompt(self.task, shots[:count], query, self.format, self.lm)
            if self.fits(prompt.requests):
                return prompt
        raise self._too_long(query)

    def whole_example(self, row: Row) -> Prompt:
        """A request for the likelihood of the example itself, with no context or chat template."""
        text = self.task.as_shown(row)
        if self.limit is not None and answer_length(self.lm, text) >= self.limit:
            raise self._too_long(row)
        metadata = (self.task.task_name, 0, 1)
        return Prompt([Instance("loglikelihood", row, ("", text), 0, metadata)], 0)

    def _too_long(self, query: Row) -> WindowError:
        return WindowError(
            f"A row of {self.task.task_name} does not fit the model's {self.lm.max_length} tokens "
            f"even with no examples: {query.example.text[:80]!r}... Use a model with a longer "
            "window, or raise max_length in --model_args if the model allows more."
        )

    def render(self, shots: Sequence[Row], query: Row) -> list[Instance]:
        return _prompt(self.task, shots, query, self.format, self.lm).requests

    def fits(self, requests: Sequence[Instance]) -> bool:
        encode, limit = tokeniser(self.lm), self.limit
        context, generates = requests[0].args[0], requests[0].request_type == "generate_until"
        if generates and encode and limit and isinstance(context, str):
            return len(encode(context)) <= generation_limit(self.lm, requests[0].args[1])
        if generates:
            return True
        if not isinstance(context, str):
            raise UsageError(
                "This backend sends chat messages, and gives no log-likelihoods for them. Use a "
                "completions endpoint with tokenizer_backend=huggingface,tokenized_requests=True, "
                "or --model hf."
            )
        if encode is None or limit is None:
            return True
        return all(len(encode("".join(request.args))) <= limit for request in requests)

    def tokeniser_hash(self, rows: Sequence[Row]) -> str | None:
        """Changes if the tokenizer, or how the backend calls it, treats these rows differently."""
        encode = tokeniser(self.lm)
        texts = (" ".join([row.example.text, *row.example.choices]) for row in rows)
        return encode and digest([encode(text) for text in texts])


def opening_messages(prompter: Prompter, shots: Sequence[Row]) -> list[dict[str, str]]:
    """The instruction and the examples: all that comes before the question."""
    format = prompter.format.model_copy(update={"fewshot_as_multiturn": True})
    task, query = prompter.task, _any_question(prompter.task, shots)
    made = context_of(task, shots, query, format, lambda messages, **_: messages)
    messages: list[dict[str, str]] = made[0] if task.multiple_input else made
    return messages[: max(at for at, one in enumerate(messages) if one["role"] == "user")]


def opening_text(prompter: Prompter, shots: Sequence[Row]) -> str:
    """The same with no chat template."""
    task, query = prompter.task, _any_question(prompter.task, shots)
    whole, bare = (context_of(task, some, query, prompter.format, None) for some in (shots, ()))
    if task.multiple_input:
        whole, bare = whole[0], bare[0]
    instruction = "".join(
        one["content"] for one in opening_messages(prompter, shots) if one["role"] == "system"
    )
    return str(whole.removesuffix(bare.removeprefix(instruction)))


def _any_question(task: TemplateTask, shots: Sequence[Row]) -> Row:
    return next(iter(task.splits.test or shots))


def context_of(
    task: TemplateTask,
    shots: Sequence[Row],
    query: Row,
    format: PromptFormat,
    chat_template: Callable[..., Any] | None,
) -> Any:
    task.sampler.shots = shots
    return ConfigurableTask.fewshot_context(
        task,
        doc=query,
        num_fewshot=len(shots),
        system_instruction=format.system_instruction,
        apply_chat_template=chat_template is not None,
        fewshot_as_multiturn=format.fewshot_as_multiturn,
        chat_template=chat_template,
        gen_prefix=task.doc_to_prefix(query),
    )


def _prompt(
    task: TemplateTask, shots: Sequence[Row], query: Row, format: PromptFormat, lm: Any
) -> Prompt:
    chat = format.chat_template is not None
    context = context_of(task, shots, query, format, lm.apply_chat_template if chat else None)
    metadata = (task.task_name, 0, task.config.repeats)
    made = task.construct_requests(query, context, metadata=metadata, apply_chat_template=chat)
    requests = made if isinstance(made, list) else [made]
    return Prompt(requests, len(shots), context, len(query.example.choices))
