"""The model that a command works on."""

from __future__ import annotations

from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import TYPE_CHECKING

from lm_eval_icl_select.collect.crew import process_count
from lm_eval_icl_select.harness.faults import foreign_errors
from lm_eval_icl_select.harness.fingerprint import identify
from lm_eval_icl_select.harness.models import alone, check_one_each, load_model, with_defaults
from lm_eval_icl_select.harness.prompts import prompt_format
from lm_eval_icl_select.identity import ModelIdentity, PromptFormat
from lm_eval_icl_select.shell import ModelSpec
from lm_eval_icl_select.specs import ScoreSpec

if TYPE_CHECKING:
    from lm_eval.api.model import LM


@dataclass(frozen=True)
class Subject:
    """The loaded model, and how it is prompted."""

    lm: LM
    identity: ModelIdentity
    format: PromptFormat
    spec: ModelSpec
    """As given. For a model that came loaded, only its name."""

    @classmethod
    def load(cls, model: LM | ModelSpec, spec: ScoreSpec) -> Subject:
        if process_count() > 1 and isinstance(model, ModelSpec):
            check_one_each(model)
        lm = load_model(with_defaults(model) if isinstance(model, ModelSpec) else model)
        lm = alone(lm)
        given = model if isinstance(model, ModelSpec) else None
        identity = identify(lm, given.model_args if given else {})
        format = prompt_format(
            lm, spec.apply_chat_template, spec.fewshot_as_multiturn, spec.system_instruction
        )
        return cls(lm, identity, format, given or ModelSpec.named(identity.name))

    def errors(self, what: str = "The model failed") -> AbstractContextManager[None]:
        resume = "What was measured is kept: the same command resumes."
        return foreign_errors(what, resume, self.spec.model_args)
