"""What makes two models, or two ways of prompting one, the same."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping

from pydantic import BaseModel

from lm_eval_icl_select.digest import digest


class Weights(BaseModel, frozen=True):
    """Whatever a backend reveals about its weights. None of it changes with the dtype."""

    files: str | None = None
    """Hash of the weight files, adapters included."""
    signs: str | None = None
    """Hash of the signs of a sample of the loaded weights."""
    revision: str | None = None
    adapter: str | None = None


class ModelIdentity(BaseModel, frozen=True):
    name: str
    weights: Weights = Weights()

    @property
    def key(self) -> str:
        return self.weights.files or self.weights.signs or digest(self._names)

    def same_as(self, other: ModelIdentity) -> bool:
        """Judged by every hash that both sides have, and by name only if there is none."""
        ours, theirs = self.weights, other.weights
        pairs = ((ours.files, theirs.files), (ours.signs, theirs.signs))
        verdicts = [first == second for first, second in pairs if first and second]
        return all(verdicts) if verdicts else self._names == other._names

    @property
    def _names(self) -> tuple[str | None, ...]:
        return self.name, self.weights.revision, self.weights.adapter

    def __str__(self) -> str:
        revision = f" at {self.weights.revision}" if self.weights.revision else ""
        adapter = f" with {self.weights.adapter}" if self.weights.adapter else ""
        return f"{self.name}{revision}{adapter}"


def model_names(by_key: Mapping[str, str]) -> dict[str, str]:
    """One model for each name."""
    uses = Counter(by_key.values())
    return {key: f"{name} ({key[:8]})" if uses[name] > 1 else name for key, name in by_key.items()}


class PromptFormat(BaseModel, frozen=True):
    """What the command line adds to a task's template."""

    chat_template: str | None = None
    """Hash of the chat template's source. Its output will not do: some print today's date."""
    fewshot_as_multiturn: bool = False
    system_instruction: str | None = None

    def __str__(self) -> str:
        turns = "multi-turn" if self.fewshot_as_multiturn else "single-turn"
        chat = f"the {turns} chat template {self.chat_template}"
        system = f" and the system instruction {self.system_instruction!r}"
        return (chat if self.chat_template else "no chat template") + (
            system if self.system_instruction else ""
        )
