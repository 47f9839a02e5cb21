"""The score file: readable JSON that `icl-select score` writes and `lm_eval` reads."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import (
    AwareDatetime,
    BaseModel,
    Field,
    FiniteFloat,
    NonNegativeInt,
    PositiveInt,
    model_validator,
)

from lm_eval_icl_select._util.files import parse, replace_file
from lm_eval_icl_select._util.hashing import digest
from lm_eval_icl_select.core.balance import take_balanced
from lm_eval_icl_select.core.example import DEFAULT_SCORE_SEED
from lm_eval_icl_select.core.identity import (
    ModelIdentity,
    ModelSettings,
    PromptFormat,
    ReferenceAnswers,
    Tokenisation,
    Weights,
)
from lm_eval_icl_select.core.shell import format_key_values
from lm_eval_icl_select.errors import ScoresError

FORMAT: Literal[1] = 1
ZERO_SHOT_STRATEGY = "zero_shot"
RowKey = Annotated[str, Field(pattern="^[0-9a-f]{16}$")]
"""A hash of a row's raw input columns, which finds the row again without rendering any."""


class ScoredExample(BaseModel, frozen=True):
    """One example of the pool, with the score that a selector gave it."""

    id: str
    """A hash of the rendered input and its sorted choices. See `Example.id`."""
    text: str
    """The input, rendered by the task's template."""
    answer: str | None
    """The correct answer, or None if the row is unlabelled."""
    score: FiniteFloat | None
    """The score, in the unit of `ScoreFile.score_name`. None if the example was not scored.

    For `search`, it is the estimated metric of the best prompt that contained the example.
    """
    stderr: FiniteFloat | None
    """The standard error of `score`, or None if the selector estimates none."""
    count: int | None
    """The number of measured subsets or prompts that contained the example, where that applies."""
    row: RowKey
    """A hash of the raw input columns, which finds the row again in the data set."""
    place: str | None = None
    """For a task from `init`, the row's location in the file at scoring, such as `row 12`."""


class Strategy(BaseModel, frozen=True):
    """A way of prompting that `auto` tried, and how it did on the held-out rows."""

    selector: Literal["zero_shot", "search", "search_knn", "bm25", "knn"]
    num_fewshot: NonNegativeInt
    rows: int
    """The number of rows that it was measured on. One that fell behind was dropped early."""
    value: FiniteFloat
    """Its metric on those rows."""
    chosen_value: FiniteFloat
    """The metric of the chosen strategy on the same rows."""
    query_tokens: FiniteFloat
    """The mean number of tokens that a row cost."""

    def __str__(self) -> str:
        return f"{self.selector}, {self.num_fewshot}-shot" if self.num_fewshot else "zero-shot"


class Provenance(BaseModel, frozen=True):
    """The settings, sizes and cost of the scoring that produced a score file.

    A field is None if it does not apply to the selector, or if an older release did not record it.
    """

    version: str
    """The version of this package that wrote the file."""
    dtype: str | None
    """The model's dtype, if the backend reveals it."""
    encoder: str | None
    """The name of the sentence encoder, if the selector used one."""
    score_seed: int
    """The seed that drew the pool, the dev set and the subsets."""
    pool: int
    """The number of examples in the pool."""
    dev: int
    """The number of rows in the dev set."""
    scored: int
    """The number of examples that have a score."""
    subsets: int | None
    """The number of random subsets that were measured."""
    coverage: float | None
    """The mean number of subsets that each example was in."""
    complete: bool
    """False if a budget or Ctrl-C stopped the scoring early."""
    shortened_prompts: int
    """The number of prompts that lost examples to fit the context window."""
    reduced_from: int | None
    """The default k, if it did not fit the context window and a smaller one was used."""
    tokens: int
    """The number of tokens that the runs cost. On an API, that is input and output together."""
    requests: int | None = None
    """The number of requests that the runs cost, without those that recognise the model."""
    output_tokens: int | None = None
    """The part of `tokens` that was generated. None for a local model with a tokenizer."""
    estimated_requests: int | None = None
    """The number of requests whose tokens are estimated, because their replies gave no `usage`."""
    runs: list[str]
    """The ids of the runs that the scores were computed from, as in the names of their logs."""
    metric: str | None = None
    """The metric that was measured on the dev set. None means accuracy."""
    objective: str | None = None
    """A hash of the metric's definition and the generation settings."""
    search_seed: int | None = None
    """The seed of the search. None unless the selector is a search."""
    part_of: str | None = None
    """The group or tag that the task was requested through, which may override its settings."""
    set_aside: int | None = None
    """The number of rows that `--set_aside` moved out of the test set."""
    repeats_of_test: int | None = None
    """The number of rows that were skipped as duplicates or near duplicates of a test row."""
    asked_pool: int | None = None
    """The requested pool size. `pool` is smaller when too few rows were usable."""
    asked_dev: int | None = None
    """The requested dev set size. `dev` is smaller when too few rows were usable."""
    asked_subsets: int | None = None
    """The value of `--subsets`, for a search or for a run that measured fewer."""
    budget: int | str | None = None
    """For a search, the `--budget` that would stop it at the same step."""
    warm_start: int | None = None
    """For a search, the number of logged `influence` subsets that it started from."""
    gen_kwargs: dict[str, Any] | None = None
    """The generation settings that `--gen_kwargs` changed."""
    model_settings: ModelSettings | None = None
    """The model arguments that may affect its answers."""
    tokenisation: Tokenisation | None = None
    """A fingerprint of how the backend tokenised the examples."""
    helpers: str | None = None
    """A hash of the code that the task's metric and filter functions call."""
    task_config: str | None = None
    """A hash of the task's settings, which a group may have overridden."""
    fits_test: bool | None = None
    """Whether the longest test rows fit the context window with all the selected examples."""
    has_spare_rows: bool = True
    """Whether the task has enough rows for a larger dev set."""
    encoder_hash: str | None = None
    """For a retrieval encoder in a local folder, a hash of its files."""
    retrieval_pool: int | None = None
    """For a retrieval selector, the number of rows that it could retrieve when it was scored."""
    whole_pool: bool = False
    """Whether retrieval draws on all of the task's spare rows, and not only on those listed."""
    members: list[str] = []
    """With `--pooled`, the group's tasks, which all use this file. Otherwise empty."""
    chose_k: bool = False
    """Whether `auto` was free to choose the number of examples."""

    @property
    def is_metered(self) -> bool:
        """Whether the tokens come from an API's replies or an estimate, and not a tokenizer."""
        return self.output_tokens is not None

    @property
    def cost(self) -> list[str]:
        """Phrases for the cost, such as `990 requests` and `about 52,000 tokens`."""
        about = "about " if self.estimated_requests else ""
        tokens = [f"{about}{self.tokens:,} tokens"] if self.tokens else []
        return [f"{self.requests:,} requests", *tokens] if self.is_metered else tokens

    @property
    def pool_flag(self) -> int:
        """The value of `--pool` that reproduces this pool."""
        return self.asked_pool or self.pool

    @property
    def dev_flag(self) -> int | None:
        """The value of `--dev` that reproduces this dev set, or None if there is no dev set."""
        return self.asked_dev or self.dev or None


class ScoreFile(BaseModel, frozen=True):
    """The content of a score file: one selector's ranking of a pool, for one model and task.

    The selected examples are `ordered_set` if there is one, and otherwise come from the start of
    `examples`, evenly from each label if `balanced`. `selected` gives them.
    Load a file with `read_scores`.
    """

    format: Literal[1]
    """The version of the file format."""
    task: str
    """The task's name, including its selector, such as `piqa+search`."""
    selector: str
    """The selector's name."""
    model: str
    """The model's name."""
    weights: Weights
    """The hashes, revision and adapter that identify the model's weights."""
    num_fewshot: PositiveInt
    """The number of examples in a prompt during scoring, k."""
    score_name: str | None
    """What each example's `score` is, such as `influence` or `entropy`. None if there are none."""
    created: AwareDatetime
    """When the file was written. With `is_chosen`, it decides which file is in use."""
    prompt_format: PromptFormat
    """The chat template and system instruction that the scores were measured with."""
    template: str
    """A hash of a prompt rendered by the task's template, to detect changes to the template."""
    made: Provenance
    """The settings, sizes and cost of the scoring."""
    diagnostics: dict[str, int | FiniteFloat | None]
    """Figures specific to the selector, such as `gain` and `prompts_tried` for `search`."""
    ordered_set: list[str] | None
    """For a selector of whole prompts, the ids of the examples, in the order that was measured."""
    examples: list[ScoredExample] = Field(min_length=1)
    """The pool, in the selector's order of preference, with unscored examples last.

    With `made.whole_pool`, retrieval also draws on rows that are not listed here.
    """
    dev_rows: dict[RowKey, str | None]
    """The answer of each dev row that the scores depend on, by row key, to detect changed data."""
    prompt: str | None = None
    """The prompt prefix at lm-eval's default seed. Only the report reads it."""
    subset_metrics: list[FiniteFloat] | None = None
    """The metric of each subset, for a `TASK+SELECTOR` task, whose metric needs the task's code."""
    reference: ReferenceAnswers | None = None
    """For a model with no weight hash, the stored requests and answers that identify it."""
    is_chosen: bool = True
    """True if `score` wrote the file. False if `compare` did, whose files displace no others."""
    balanced: bool = False
    """Whether the picks are taken evenly from each label, unless `icl_balance` says otherwise."""
    strategies: list[Strategy] = []
    """For `auto`, the strategies that it tried, with the chosen one first."""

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
    def strategy(self) -> Strategy | None:
        """The strategy that `auto` chose, or None for any other selector."""
        return self.strategies[0] if self.strategies else None

    @property
    def selected(self) -> list[ScoredExample]:
        """The examples that the scores select by default, before any shuffling."""
        if self.ordered_set or self.strategy:
            return self.examples[: len(self.ordered_set or ())]
        scored = [example for example in self.examples if example.score is not None]
        k = self.num_fewshot
        return take_balanced(scored, k) if self.balanced else self.examples[:k]

    @property
    def picking_rule(self) -> list[object]:
        """The settings, apart from the scores, that decide the prompts. Empty for a plain top k."""
        if self.made.retrieval_pool:
            strategy = [str(self.strategy), self.made.chose_k] if self.strategy else []
            return [self.made.whole_pool, self.made.encoder, self.made.encoder_hash, *strategy]
        return ["balanced"] if self.balanced else []

    @property
    def selection_hash(self) -> str:
        """A hash that is equal for files that give the same prompts at the same cost."""
        examples = [
            (example.id, example.answer, example.score is None) for example in self.examples
        ]
        cost = [self.made.runs, self.made.tokens, self.made.complete]
        return digest([examples, self.ordered_set, *cost, *self.picking_rule])

    @property
    def precedence(self) -> tuple[bool, float]:
        """A sort key. Of the files that match an evaluation, the one with the highest is in use.

        That is the newest that `score` wrote, or else the oldest that `compare` wrote. The time
        comes from `created`, because copying or checking out a file changes its modification time.
        """
        time = self.created.timestamp()
        return self.is_chosen, time if self.is_chosen else -time

    @property
    def experiment(self) -> list[object]:
        """A key that is equal for files that differ only in the length of their runs."""
        made, pool = self.made, sorted(example.id for example in self.examples)
        scoring = [self.task, self.num_fewshot, made.runs, made.score_seed, pool]
        return [*scoring, self.prompt_format.model_dump(), made.metric, made.objective]

    @property
    def length(self) -> list[float]:
        """A sort key for the length of the runs: tokens, then counts of what was measured."""
        made, prompts_tried = self.made, self.diagnostics.get("prompts_tried")
        return [made.tokens, made.subsets or 0, prompts_tried or 0, made.scored]

    @property
    def summary(self) -> str:
        """One line with k, the sizes and the cost, such as `k=4, pool 100, dev 100`."""
        made = self.made
        parts = [str(self.strategy or f"k={self.num_fewshot}")]
        if not self.only_retrieves:
            parts.append(f"pool {made.pool}")
        if made.whole_pool:
            parts.append("retrieval from all spare rows")
        if made.encoder:
            parts.append(made.encoder)
        if self.dev_rows:
            parts.append(f"dev {made.dev}")
        if made.subsets:
            parts.append(f"{made.subsets:,} subsets")
        if prompts_tried := self.diagnostics.get("prompts_tried"):
            parts.append(f"{prompts_tried:,} prompts tried")
        if made.score_seed != DEFAULT_SCORE_SEED:
            parts.append(f"score seed {made.score_seed}")
        return ", ".join([*parts, *made.cost])

    @property
    def only_retrieves(self) -> bool:
        """Whether the file holds only the settings of a retrieval from all spare rows."""
        return self.made.whole_pool and self.score_name is None and not self.strategy

    @property
    def is_search(self) -> bool:
        """Whether the examples are the best prompt that a search has found."""
        return self.made.search_seed is not None

    @property
    def is_usable(self) -> bool:
        """Whether at least k examples have a score, or the selector gives no scores."""
        needed = len(self.ordered_set or ()) or self.num_fewshot
        return self.score_name is None or self.made.scored >= needed

    @property
    def flags(self) -> dict[str, object]:
        """The flags of `icl-select score` that reproduce these scores. Unneeded ones are empty."""
        made = self.made
        return {
            "num_fewshot": None if made.chose_k else self.num_fewshot,
            "pool": None if made.whole_pool else made.pool_flag,
            "dev": made.dev_flag,
            "encoder": made.encoder,
            "subsets": made.subsets or (made.asked_subsets if self.is_search else None),
            "budget": made.budget if made.is_metered or not made.complete else None,
            "warm_start": made.warm_start,
            "gen_kwargs": format_key_values(made.gen_kwargs or {}),
            "metric": made.metric,
            "search_seed": made.search_seed if made.search_seed != made.score_seed else None,
            "score_seed": made.score_seed if made.score_seed != DEFAULT_SCORE_SEED else None,
        }

    @property
    def measurement_key(self) -> object:
        """A key that is equal for selectors that use the same measurements and the same metric."""
        return *self.made.runs, self.made.metric, self.made.subsets

    @property
    def setting(self) -> str:
        """A short label with k, the metric and the prompt format, such as `k=4, f1, chat`."""
        chat = "chat" if self.prompt_format.chat_template else None
        instruction = "instruction" if self.prompt_format.system_instruction else None
        parts = [f"k={self.num_fewshot}", self.made.metric, chat, instruction]
        return ", ".join(filter(None, parts))

    @property
    def by_id(self) -> dict[str, float]:
        """The score of each scored example, by its id."""
        return {example.id: example.score for example in self.examples if example.score is not None}

    @property
    def method(self) -> str:
        """The selector's name without any `_neg` suffix."""
        return self.selector.removesuffix("_neg")

    @property
    def template_name(self) -> str:
        """The task without its selector: `trec` for `trec_search`, `piqa+` for `piqa+search`."""
        return self.task.removesuffix(self.selector).removesuffix("_")

    @property
    def identity(self) -> ModelIdentity:
        """The identity of the model that was scored."""
        return ModelIdentity(name=self.model, weights=self.weights)


@dataclass(frozen=True)
class StoredScores:
    """A score file on disk."""

    path: Path
    """The file's path."""
    sha256: str
    """The SHA-256 of the file's bytes, in hex."""
    scores: ScoreFile
    """The file's content."""


def read_scores(path: str | Path) -> StoredScores:
    """Read a score file. This needs neither a model nor torch.

    Args:
        path: A `.json` file that `score` or `compare` wrote.

    Returns:
        The file's path, its SHA-256, and its content as `scores`.

    Raises:
        ScoresError: The file does not exist or cannot be opened.
        StorageError: The file is damaged, or a newer release wrote it.

    Example:
        >>> scores = read_scores(path).scores
        >>> picked = [example.text for example in scores.selected]
    """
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
    """Write a score file atomically, and return it with its path and hash."""
    content = (scores.model_dump_json(indent=1) + "\n").encode()
    replace_file(path, content)
    return StoredScores(path, hashlib.sha256(content).hexdigest(), scores)
