"""Identities of models and prompt formats, which decide whether stored results apply."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, Field

from lm_eval_icl_select._util.hashing import digest

_MAX_PARENTS = 3


class Weights(BaseModel, frozen=True):
    """The identifiers that a backend reveals about its weights. None depends on the dtype."""

    files: str | None = None
    """A hash of the weight files, adapters included."""
    signs: str | None = None
    """A hash of the signs of a sample of the loaded weights."""
    revision: str | None = None
    """The Hub revision that was loaded, if it is known."""
    adapter: str | None = None
    """The name of the adapter, if there is one."""
    answers: str | None = None
    """For a model whose weights cannot be read, a hash of its first `ReferenceAnswers`.

    It is the empty string if the run directory already held files for this model's name that were
    written without this field.
    """


class ModelIdentity(BaseModel, frozen=True):
    """A model's name, and the identifiers of its weights."""

    name: str
    weights: Weights = Weights()

    @property
    def key(self) -> str:
        """A hash that identifies the model: by its weights if possible, and otherwise by name."""
        key = self.weights.files or self.weights.signs or digest(self._names)
        return digest([key, self.weights.answers]) if self.weights.answers else key

    @property
    def has_weight_hash(self) -> bool:
        return bool(self.weights.files or self.weights.signs)

    def with_answers(self, answers: str | None) -> ModelIdentity:
        """Return a copy with `weights.answers` replaced."""
        weights = self.weights.model_copy(update={"answers": answers})
        return self.model_copy(update={"weights": weights})

    def same_as(self, other: ModelIdentity) -> bool:
        """Return whether the names and weights match, and no answers told the two apart."""
        ours, theirs = self.weights.answers, other.weights.answers
        if None in (ours, theirs) and (self.has_weight_hash or other.has_weight_hash):
            return self.may_be_same_as(other)
        return self.may_be_same_as(other) and (ours or "") == (theirs or "")

    def may_be_same_as(self, other: ModelIdentity) -> bool:
        """Return whether the weight hashes that both have agree, or without any, the names."""
        ours, theirs = self.weights, other.weights
        pairs = ((ours.files, theirs.files), (ours.signs, theirs.signs))
        matches = [first == second for first, second in pairs if first and second]
        return all(matches) if matches else self._names == other._names

    def longer_names(self, model_args: Mapping[str, Any]) -> list[str]:
        """Return `str(self)` with ever more parent folders, such as `run1/checkpoint-500`.

        The folders are those of the local paths in `model_args`. A model on the Hub has none.
        """
        model, adapter = (_parents(name, model_args) for name in (self.name, self.weights.adapter))
        names = []
        for depth in range(1, max(len(model), len(adapter)) + 1):
            longer_adapter = "/".join([*adapter[-depth:], self.weights.adapter or ""])
            weights = self.weights.model_copy(update={"adapter": longer_adapter})
            name = "/".join([*model[-depth:], self.name])
            names.append(str(ModelIdentity(name=name, weights=weights)))
        return names

    @property
    def _names(self) -> tuple[str | None, ...]:
        return self.name, self.weights.revision, self.weights.adapter

    def __str__(self) -> str:
        revision = f" at {self.weights.revision}" if self.weights.revision else ""
        adapter = f" with {self.weights.adapter}" if self.weights.adapter else ""
        return f"{self.name}{revision}{adapter}"


def model_names(
    by_key: Mapping[str, str], longer_names: Mapping[str, Sequence[str]] | None = None
) -> dict[str, str]:
    """Map each model key to a unique display name.

    If names collide, all get the fewest parent folders that tell the most models apart, so that
    the checkpoints of one run sort together. Names that still collide get the start of their key.
    """
    options = {key: [name, *(longer_names or {}).get(key, ())] for key, name in by_key.items()}
    by_depth = (
        {key: names[: depth + 1][-1] for key, names in options.items()}
        for depth in range(_MAX_PARENTS + 1)
    )
    chosen = max(by_depth, key=lambda names: len(set(names.values())))
    uses = Counter(chosen.values())
    return {key: f"{name} ({key[:8]})" if uses[name] > 1 else name for key, name in chosen.items()}


def _parents(name: str | None, model_args: Mapping[str, Any]) -> tuple[str, ...]:
    """Return the last few parent folders of the path in `model_args` that ends in `name`.

    They never spell an absolute path or a user's name: they start below the working directory,
    the home directory, or else the top folder.
    """
    for argument in (
        "pretrained",
        "model",
        "model_path",
        "path",
        "peft",
        "delta",
        "lora_local_path",
    ):
        source = model_args.get(argument)
        if not isinstance(source, str) or "://" in source:
            continue
        if (path := Path(source).expanduser().resolve()).name == name:
            roots = Path.cwd().resolve(), Path.home().resolve()
            start = max([2, *(len(root.parts) for root in roots if root in path.parents)])
            return path.parts[start:-1][-_MAX_PARENTS:]
    return ()


class Tokenisation(BaseModel, frozen=True):
    """A fingerprint of how a backend tokenises a prompt."""

    texts: str
    """A hash of the token ids of some examples, without BOS."""
    bos_tokens: int | None
    """The number of BOS tokens that start a prompt. None if a server tokenises the prompt."""
    probe: str | None = None
    """A hash of the token ids of a fixed text, by which files with different pools are compared."""


class ModelSettings(BaseModel, frozen=True):
    """The model arguments that may change a model's answers and that no other hash covers."""

    known: dict[str, str] = {}
    """The arguments that lm-eval's backends keep as attributes, where they are not the default."""
    unknown: dict[str, str] | None = None
    """A hash of each other argument, since it may be a secret. None for an already loaded model."""

    def differences(self, other: ModelSettings) -> list[str]:
        """Return the names of the arguments that differ, among those that both sides recorded."""
        ours, theirs = self.known, other.known
        if self.unknown is not None and other.unknown is not None:
            ours, theirs = self.unknown | ours, other.unknown | theirs
        return sorted(name for name in ours | theirs if ours.get(name) != theirs.get(name))


class ReferenceRequest(BaseModel, frozen=True):
    """A request to a model, with the model's answer."""

    row: str
    """The key of the row that the request was built from."""
    label: int | None
    context: str | list[dict[str, Any]]
    is_json_chat: bool = False
    """Whether `context` holds chat messages as JSON, as lm-eval's chat backends take them."""
    argument: str | dict[str, Any]
    """The continuation to score, or the settings to generate with."""
    answer: float | str


class ReferenceAnswers(BaseModel, frozen=True):
    """A few stored requests and answers, which identify a model that has no weight hash."""

    format: Literal[1] = 1
    model: ModelIdentity
    template: str
    address: str | None
    """A hash of the server's host, port and path."""
    requests: list[ReferenceRequest] = Field(min_length=1)


class PromptFormat(BaseModel, frozen=True):
    """The chat settings that the command line adds to a task's template."""

    chat_template: str | None = None
    """A hash of the chat template's source. Its output is not hashed, as some print the date."""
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
