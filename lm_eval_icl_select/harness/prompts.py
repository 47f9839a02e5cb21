"""Build prompts. Scoring and evaluation both come here, so their prompts are the same bytes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from lm_eval.api.instance import Instance
from lm_eval.api.model import LM
from lm_eval.api.task import ConfigurableTask

from lm_eval_icl_select.digest import digest
from lm_eval_icl_select.errors import UsageError, WindowError
from lm_eval_icl_select.harness.models import answer_length, token_limit, tokeniser
from lm_eval_icl_select.harness.rows import Row
from lm_eval_icl_select.harness.template import TemplateTask
from lm_eval_icl_select.identity import PromptFormat


@dataclass(frozen=True)
class Prompt:
    requests: list[Instance]
    """One for each choice."""
    shots: int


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
    row = min(rows, key=lambda row: row.key)
    # Always with the first choice as its answer, because a changed label is not a changed template.
    requests = _render(task, [row.relabelled(0)], row, PromptFormat(), None)
    return digest([request.args for request in requests])


@dataclass(frozen=True)
class Prompter:
    task: TemplateTask
    lm: LM
    format: PromptFormat

    @cached_property
    def limit(self) -> int | None:
        return token_limit(self.lm)

    def build(self, shots: Sequence[Row], query: Row) -> Prompt:
        """The prompt with as many of the first `shots` as fit. Nothing is ever cut."""
        for count in range(len(shots), -1, -1):
            requests = self.render(shots[:count], query)
            if self.fits(requests):
                return Prompt(requests, count)
        raise self._too_long(query)

    def whole_example(self, row: Row) -> Prompt:
        """A request for the likelihood of the example itself, with no context or chat template."""
        text = f"{row.example.text}{self.task.config.target_delimiter}{row.example.answer}"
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
        return _render(self.task, shots, query, self.format, self.lm)

    def fits(self, requests: Sequence[Instance]) -> bool:
        encode, limit = tokeniser(self.lm), self.limit
        if not isinstance(requests[0].args[0], str):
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


def _render(
    task: TemplateTask, shots: Sequence[Row], query: Row, format: PromptFormat, lm: Any
) -> list[Instance]:
    chat = format.chat_template is not None
    task.sampler.shots = shots
    context = ConfigurableTask.fewshot_context(
        task,
        doc=query,
        num_fewshot=len(shots),
        system_instruction=format.system_instruction,
        apply_chat_template=chat,
        fewshot_as_multiturn=format.fewshot_as_multiturn,
        chat_template=lm.apply_chat_template if chat else None,
        gen_prefix=task.doc_to_prefix(query),
    )
    requests = task.construct_requests(
        doc=query, ctx=context, metadata=(task.task_name, 0, 1), apply_chat_template=chat
    )
    return list(requests)
