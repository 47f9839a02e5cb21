"""The score file: readable JSON that `icl-select score` writes and `lm_eval` reads."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AwareDatetime, BaseModel, Field, FiniteFloat, PositiveInt, model_validator

from lm_eval_icl_select._util.files import parse, replace_file
from lm_eval_icl_select._util.hashing import digest
from lm_eval_icl_select.core.example import DEFAULT_SCORE_SEED
from lm_eval_icl_select.core.identity import (
    ModelIdentity,
    ModelSettings,
    PromptFormat,
    ReferenceAnswers,
    Tokenisation,
    Weights,
)
from lm_eval_icl_select.core.shell import as_argument
from lm_eval_icl_select.errors import ScoresError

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
    place: str | None = None
    """Where it stood in the user's own file."""


class Provenance(BaseModel, frozen=True):
    """How the scores were made."""

    version: str
    dtype: str | None
    encoder: str | None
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
    metric: str | None = None
    """What dev was measured by, if not by accuracy."""
    objective: str | None = None
    """Hash of the metric's definition and the generation settings."""
    search_seed: int | None = None
    part_of: str | None = None
    """The group that it was asked for by, which may have changed its settings."""
    set_aside: int | None = None
    """Rows taken out of the test set, for a task that has no other split."""
    repeats_of_test: int | None = None
    """Rows passed over because the test set has them too."""
    asked_pool: int | None = None
    """The draw's size, which `pool` may fall short of. So for the next."""
    asked_dev: int | None = None
    asked_subsets: int | None = None
    """`--subsets`, for a search or where the run fell short of it."""
    budget: int | None = None
    """For a search, the `--budget` that stops it at the same place."""
    warm_start: int | None = None
    gen_kwargs: dict[str, Any] | None = None
    """The generation settings that `--gen_kwargs` changed."""
    model_settings: ModelSettings | None = None
    tokenisation: Tokenisation | None = None
    helpers: str | None = None
    """Hash of the code that the task's judging functions call."""
    task_config: str | None = None
    """Hash of the task's settings, which a group may have overridden."""
    fits_test: bool | None = None
    """Whether the longest test rows fit the window with all the picked examples."""
    has_spare_rows: bool = True
    """Whether the task has rows left for a larger dev set."""

    @property
    def pool_flag(self) -> int:
        return self.asked_pool or self.pool

    @property
    def dev_flag(self) -> int | None:
        return self.asked_dev or self.dev or None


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
    diagnostics: dict[str, int | FiniteFloat | None]
    ordered_set: list[str] | None
    """The ids of a selector that picks a whole prompt, in the order that it was measured in."""
    examples: list[ScoredExample] = Field(min_length=1)
    """The whole pool, in the order that the selector picks it."""
    dev_rows: dict[RowKey, str | None]
    """The answer of each dev row that the scores depend on."""
    prompt: str | None = None
    """All that comes before the question, at lm-eval's default seed. Only the report reads it."""
    subset_metrics: list[FiniteFloat] | None = None
    """What each subset scored, for a `+` task, whose metric only its own code can compute."""
    reference: ReferenceAnswers | None = None
    """For a model with no weight hash, the stored requests by which it is recognised."""
    is_chosen: bool = True
    """False for a file that `compare` made, which never takes the place of another."""

    @model_validator(mode="after")
    def _check_examples(self) -> ScoreFile:
        ids, ordered = {example.id for example in self.examples}, self.ordered_set or []
        if len(ids) < len(self.examples):
            raise ValueError("an example is listed twice")
        if len(self.examples) != self.made.pool:
            raise ValueError(f"it lists {len(self.examples)} of its {self.made.pool} examples")
        if len(ids.intersection(ordered)) < len(ordered):
            raise ValueError("its ordered set repeats an example, or names one not in the pool")
        return self

    @property
    def picks_hash(self) -> str:
        """Equal for files that give the same prompts at the same cost, whenever they were made."""
        examples = [
            (example.id, example.answer, example.score is None) for example in self.examples
        ]
        return digest(
            [examples, self.ordered_set, self.made.runs, self.made.tokens, self.made.complete]
        )

    @property
    def precedence(self) -> tuple[bool, float]:
        """Of the files that suit an evaluation, the one with the highest is in use.

        That is the newest that `score` made, or else the oldest that `compare` made. The time is
        the one in the file, because copying or checking out a file changes its own.
        """
        time = self.created.timestamp()
        return self.is_chosen, time if self.is_chosen else -time

    @property
    def experiment(self) -> list[object]:
        """Equal for files that differ at most in how long their runs went on."""
        made, pool = self.made, sorted(example.id for example in self.examples)
        scoring = [self.task, self.num_fewshot, made.runs, made.score_seed, pool]
        return [*scoring, self.prompt_format.model_dump(), made.metric, made.objective]

    @property
    def length(self) -> list[float]:
        """How long its runs went on. A backend that counts no tokens needs the later figures."""
        made, prompts_tried = self.made, self.diagnostics.get("prompts_tried")
        return [made.tokens, made.subsets or 0, prompts_tried or 0, made.scored]

    @property
    def summary(self) -> str:
        """Its k, sizes and cost."""
        made = self.made
        parts = [f"k={self.num_fewshot}", f"pool {made.pool}"]
        if self.dev_rows:
            parts.append(f"dev {made.dev}")
        if made.subsets:
            parts.append(f"{made.subsets:,} subsets")
        if prompts_tried := self.diagnostics.get("prompts_tried"):
            parts.append(f"{prompts_tried:,} prompts tried")
        if made.score_seed != DEFAULT_SCORE_SEED:
            parts.append(f"score seed {made.score_seed}")
        if made.tokens:
            parts.append(f"{made.tokens:,} tokens")
        return ", ".join(parts)

    @property
    def is_search(self) -> bool:
        """Whether the examples are the best prompt that a search has found."""
        return self.made.search_seed is not None

    @property
    def is_usable(self) -> bool:
        return self.score_name is None or self.made.scored >= self.num_fewshot

    @property
    def flags(self) -> dict[str, object]:
        """Those of `icl-select score` that give these scores again."""
        made = self.made
        return {
            "num_fewshot": self.num_fewshot,
            "pool": made.pool_flag,
            "dev": made.dev_flag,
            "encoder": made.encoder,
            "subsets": made.subsets or (made.asked_subsets if self.is_search else None),
            "budget": None if made.complete else made.budget,
            "warm_start": made.warm_start,
            "gen_kwargs": as_argument(made.gen_kwargs or {}),
            "metric": made.metric,
            "search_seed": made.search_seed if made.search_seed != made.score_seed else None,
            "score_seed": made.score_seed if made.score_seed != DEFAULT_SCORE_SEED else None,
        }

    @property
    def evidence(self) -> object:
        """Equal for selectors that read the same measurements by the same metric."""
        return *self.made.runs, self.made.metric, self.made.subsets

    @property
    def setting(self) -> str:
        chat = "chat" if self.prompt_format.chat_template else None
        instruction = "instruction" if self.prompt_format.system_instruction else None
        parts = [f"k={self.num_fewshot}", self.made.metric, chat, instruction]
        return ", ".join(filter(None, parts))

    @property
    def by_id(self) -> dict[str, float]:
        """The scores of the examples that have one."""
        return {example.id: example.score for example in self.examples if example.score is not None}

    @property
    def method(self) -> str:
        """The selector, or the one that it is the negative of."""
        return self.selector.removesuffix("_neg")

    @property
    def template_name(self) -> str:
        """`trec` for `trec_search`, and `piqa+` for `piqa+search`."""
        return self.task.removesuffix(self.selector).removesuffix("_")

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
    fix = (
        "Restore it, or delete it and run `icl-select score` again, which rewrites it from the "
        "run log."
    )
    scores = parse(content, ScoreFile, FORMAT, f"score file {path}", fix)
    return StoredScores(path, hashlib.sha256(content).hexdigest(), scores)


def write_scores(path: Path, scores: ScoreFile) -> StoredScores:
    content = (scores.model_dump_json(indent=1) + "\n").encode()
    replace_file(path, content)
    return StoredScores(path, hashlib.sha256(content).hexdigest(), scores)
