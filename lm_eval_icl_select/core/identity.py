"""What makes two models, or two ways of prompting one, the same."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from typing import Any, Literal

from pydantic import BaseModel, Field

from lm_eval_icl_select._util.hashing import digest


class Weights(BaseModel, frozen=True):
    """Whatever a backend reveals about its weights. None of it changes with the dtype."""

    files: str | None = None
    """Hash of the weight files, adapters included."""
    signs: str | None = None
    """Hash of the signs of a sample of the loaded weights."""
    revision: str | None = None
    adapter: str | None = None
    answers: str | None = None
    """For a model whose weights cannot be read: hash of the first `ReferenceAnswers` that it gave.

    Empty if the folder already held files under its name, which were written without this key.
    """


class ModelIdentity(BaseModel, frozen=True):
    name: str
    weights: Weights = Weights()

    @property
    def key(self) -> str:
        key = self.weights.files or self.weights.signs or digest(self._names)
        return digest([key, self.weights.answers]) if self.weights.answers else key

    @property
    def has_weight_hash(self) -> bool:
        return bool(self.weights.files or self.weights.signs)

    def with_answers(self, answers: str | None) -> ModelIdentity:
        weights = self.weights.model_copy(update={"answers": answers})
        return self.model_copy(update={"weights": weights})

    def same_as(self, other: ModelIdentity) -> bool:
        """As `may_be`, and models that were told apart by their answers differ."""
        ours, theirs = self.weights.answers, other.weights.answers
        if None in (ours, theirs) and (self.has_weight_hash or other.has_weight_hash):
            return self.may_be(other)
        return self.may_be(other) and (ours or "") == (theirs or "")

    def may_be(self, other: ModelIdentity) -> bool:
        """Judged by every hash that both sides have, and by name only if there is none."""
        ours, theirs = self.weights, other.weights
        pairs = ((ours.files, theirs.files), (ours.signs, theirs.signs))
        matches = [first == second for first, second in pairs if first and second]
        return all(matches) if matches else self._names == other._names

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


class Tokenisation(BaseModel, frozen=True):
    """How a backend turns a prompt into tokens."""

    texts: str
    """Hash of the token ids of some examples, without BOS."""
    bos_tokens: int | None
    """How many BOS tokens start a prompt. None if a server tokenises the prompt itself."""


class ModelSettings(BaseModel, frozen=True):
    """The model arguments that may change its answers, and that no other hash covers."""

    known: dict[str, str] = {}
    """Those that lm-eval's backends keep as attributes, where they differ from the default."""
    unknown: dict[str, str] | None = None
    """A hash of each other argument, which may be a secret. None if the model came loaded."""

    def differences(self, other: ModelSettings) -> list[str]:
        """The names of the arguments that differ, as far as both sides know them."""
        ours, theirs = self.known, other.known
        if self.unknown is not None and other.unknown is not None:
            ours, theirs = self.unknown | ours, other.unknown | theirs
        return sorted(name for name in ours | theirs if ours.get(name) != theirs.get(name))


class ReferenceRequest(BaseModel, frozen=True):
    """A request to a model, with the answer that it gave."""

    row: str
    """The key of the row that it asks about."""
    label: int | None
    context: str | list[dict[str, Any]]
    is_json_chat: bool = False
    """Whether `context` holds chat messages as JSON, as lm-eval's chat backends take them."""
    argument: str | dict[str, Any]
    """The continuation to score, or the settings to generate with."""
    answer: float | str


class ReferenceAnswers(BaseModel, frozen=True):
    """A few stored requests, by which a model with no weight hash is recognised again."""

    format: Literal[1] = 1
    model: ModelIdentity
    template: str
    address: str | None
    """Hash of a server's host, port and path."""
    requests: list[ReferenceRequest] = Field(min_length=1)


class PromptFormat(BaseModel, frozen=True):
    """What the command line adds to a task's template."""

    chat_template: str | None = None
    """Hash of the chat template's source. Its output will not do: some print today's date."""
    fewshot_as_multiturn: bool = False
    system_instruction: str | None = None

    def __str__(self) -> str:
        text = "no chat template"
        if self.chat_template:
            turns = "multi-turn" if self.fewshot_as_multiturn else "single-turn"
            text = f"the {turns} chat template {self.chat_template}"
        if self.system_instruction:
            text += f" and the system instruction {self.system_instruction!r}"
        return text
