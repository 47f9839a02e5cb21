"""The score file: readable JSON that `icl-select score` writes and `lm_eval` reads."""

from __future__ import annotations

import hashlib
import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

from pydantic import (
    AwareDatetime,
    BaseModel,
    Field,
    FiniteFloat,
    PositiveInt,
    ValidationError,
    model_validator,
)

from lm_eval_icl_select.errors import NewerFormatError, ScoresError, StorageError, writing
from lm_eval_icl_select.identity import ModelIdentity, PromptFormat, Weights

FORMAT: Literal[1] = 1
RowKey = Annotated[str, Field(pattern="^[0-9a-f]{16}$")]
"""Hash of a row's raw input columns, which finds it again without rendering any."""


class ScoredExample(BaseModel, frozen=True):
    id: str
    text: str
    answer: str | None
    score: FiniteFloat | None
    stderr: FiniteFloat | None
    count: int | None
    row: RowKey


class Provenance(BaseModel, frozen=True):
    """How the scores were made."""

    version: str
    dtype: str | None
    score_seed: int
    pool: int
    dev: int
    scored: int
    """Examples that have a score."""
    subsets: int | None
    coverage: float | None
    """Subsets per example, on average."""
    complete: bool
    """False when a budget stopped the run."""
    shortened_prompts: int
    """Prompts that lost examples to fit the context window."""
    reduced_from: int | None
    """The paper's k, when it did not fit the model."""
    tokens: int
    runs: list[str]


class ScoreFile(BaseModel, frozen=True):
    format: Literal[1]
    task: str
    selector: str
    model: str
    weights: Weights
    num_fewshot: PositiveInt
    score_name: str | None
    created: AwareDatetime
    prompt_format: PromptFormat
    template: str
    """Hash of a prompt rendered by the task's template."""
    made: Provenance
    examples: list[ScoredExample] = Field(min_length=1)
    """The whole pool, in the order that the selector picks it."""
    dev_rows: dict[RowKey, str | None]
    """The answer of each dev row that the scores depend on."""

    @model_validator(mode="after")
    def _holds_the_pool(self) -> ScoreFile:
        if len({example.id for example in self.examples}) < len(self.examples):
            raise ValueError("an example is listed twice")
        if len(self.examples) != self.made.pool:
            raise ValueError(f"it lists {len(self.examples)} of its {self.made.pool} examples")
        return self

    @property
    def identity(self) -> ModelIdentity:
        return ModelIdentity(name=self.model, weights=self.weights)


@dataclass(frozen=True)
class StoredScores:
    path: Path
    sha256: str
    scores: ScoreFile


def read_scores(path: str | Path) -> StoredScores:
    path = Path(path)
    try:
        content = path.read_bytes()
    except OSError as error:
        raise ScoresError(
            f"Cannot read the score file {path}: {error.strerror}. "
            "Name a .json file written by `icl-select score`."
        ) from error
    try:
        fields = json.loads(content)
        version = fields.get("format") if isinstance(fields, dict) else None
        if isinstance(version, int) and version > FORMAT:
            raise NewerFormatError(f"score file {path}", version, FORMAT)
        scores = ScoreFile.model_validate(fields)
    except ValueError as error:
        raise StorageError(
            f"The score file {path} is damaged ({_first_problem(error)}). Restore it, or delete "
            "it and run `icl-select score` again, which rewrites it from the run log."
        ) from error
    return StoredScores(path, hashlib.sha256(content).hexdigest(), scores)


def write_scores(path: Path, scores: ScoreFile) -> StoredScores:
    """Replace `path` in one step, so that a failed write leaves the old file whole."""
    content = (scores.model_dump_json(indent=1) + "\n").encode()
    draft = path.with_suffix(f".{os.getpid()}.tmp")
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with draft.open("wb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)
    return StoredScores(path, hashlib.sha256(content).hexdigest(), scores)


def _first_problem(error: ValueError) -> str:
    if not isinstance(error, ValidationError):
        return str(error)
    problem = error.errors()[0]
    place, message = ".".join(map(str, problem["loc"])), problem["msg"]
    return f"{place}: {message}" if place else message.removeprefix("Value error, ")
