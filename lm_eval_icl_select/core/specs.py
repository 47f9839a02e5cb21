"""The specs: one frozen dataclass of settings for each command.

A field has the name and the meaning of the command's flag. A spec is validated when it is created,
and raises `UsageError` if a value is invalid.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from lm_eval_icl_select._util.redaction import is_secret_name
from lm_eval_icl_select.core.example import DEFAULT_SCORE_SEED
from lm_eval_icl_select.errors import UsageError

SIMILARITY_ENCODER = "sentence-transformers/all-roberta-large-v1"
"""The influence paper's encoder, which is the default of `similarity`."""
DEFAULT_NUM_FEWSHOT = 5
"""The k of `TASK+selector` if the task's YAML gives none."""
MAX_RETRIEVAL_POOL = 100_000
PAPER_SEEDS = (42, 51, 56, 67, 75, 82, 98)
"""The evaluation seeds of the influence paper."""
DEFAULT_FEWSHOT_SEED = 1234
"""lm-eval's default seed for few-shot examples."""
EXPORT_FORMATS = ("yaml", "text", "jsonl", "messages", "prompt")
FIGURE_FORMATS = ("svg", "pdf")
STUDIES = {
    "quintiles": "Do better-scored examples make better prompts?",
    "shots": "Does the gain hold for other numbers of examples?",
    "budget": "How much does more scoring help?",
    "position": "Do later examples count for more?",
    "transfer": "Do other models' examples help this one?",
    "patterns": "How much does the pattern of labels matter?",
    "labels": "Do the examples' labels need to be correct?",
    "top": "How good is each top example alone?",
    "addons": "Do calibration and order probing help?",
}
"""The name of each study, and the question that it answers."""
REPORT_NAME = "report.html"
_MIN_VALUES = {"num_fewshot": 1, "pool": 1, "dev": 1, "subsets": 2, "set_aside": 1, "warm_start": 2}
MAX_SUBSETS = 1_000_000
_MAX_SEEDS = 1_000
_MAX_COUNT = 2_000
_STUDIES_WITH_COUNT = ("position", "patterns", "top")


@dataclass(frozen=True)
class ScoreSpec:
    """The settings of `score`: which tasks to score, on how much data, and at what cost.

    The specs of `compare`, `study` and `export` each hold one, as their `scoring`.

    Example:
        >>> spec = ScoreSpec("piqa+search", num_fewshot=4, budget="10min")

    Raises:
        UsageError: No task is named, a number is out of range, or `include_path` is not a folder.
    """

    tasks: str | Sequence[str]
    """The tasks, such as `piqa+search` or `sst2_cbs_maxig`, as a list or a comma-separated string.

    Groups, tags and globs work as in `lm_eval`. Required.
    """
    selectors: str | Sequence[str] = ()
    """Selectors to use on the templates of `tasks`. Default: the one in each task's name."""
    num_fewshot: int | None = None
    """The number of examples in a prompt, k.

    Default: the paper's or the task's, reduced if that does not fit the context window.
    """
    pool: int | None = None
    """The number of candidate examples to select from. Default: the paper's, or 100.

    Retrieval draws on all the spare labelled rows, up to 100,000, unless this is set.
    """
    dev: int | None = None
    """The number of dev rows that each subset is measured on. Default: the paper's, or 100."""
    subsets: int | None = None
    """The number of random k-example subsets to measure, from 2 to 1,000,000.

    `search` spends the cost of this many subsets. A larger number extends an earlier run. Default:
    30 * pool / k, and a fifth of that cost for `search`.
    """
    budget: str | int | None = None
    """A limit that stops scoring early. Default: no limit.

    It is a number of tokens (`500_000`, `"500k"`, `"2M"`) or of requests (`"5000req"`), or a time
    (`"90s"`, `"10min"`, `"2h"`). Tokens and requests include those already in the run logs. Time
    counts from the start of the command.
    """
    score_seed: int | None = None
    """The seed that draws the pool, the dev set and the subsets. Default: 42."""
    encoder: str | None = None
    """The sentence-transformers model that embeds the inputs, by name or folder.

    Default: all-roberta-large-v1 for `similarity`, as in its paper, and e5-small-v2 for the
    other selectors that use one.
    """
    dir: str | Path | None = None
    """The folder for score files and run logs. Default: `$ICL_SELECT_DIR`, or `icl_runs`."""
    include_path: str | Path | None = None
    """A folder of additional task YAMLs, as in `lm_eval`. Default: none."""
    apply_chat_template: bool = False
    """Whether to format prompts with the model's chat template. Default: False.

    Scores apply only to the prompt format that they were measured with.
    """
    fewshot_as_multiturn: bool = True
    """With a chat template, whether each example is a separate turn. Default: True."""
    system_instruction: str | None = None
    """A system instruction to put before the prompt, as in `lm_eval`. Default: none."""
    metric: str | None = None
    """The metric to measure on the dev set. Default: the task's first metric.

    It is one of the task's metrics, `probability` (that of the correct choice, normalised over all
    choices), or `acc_calibrated` (cross-validated accuracy after fitted calibration). Selectors
    that use no dev answers ignore it.
    """
    search_seed: int | None = None
    """The seed of `search`, which varies it on the same pool and dev set. Default: `score_seed`."""
    set_aside: int | None = None
    """The number of rows to move from the test set to the pool and dev set. Default: none.

    A task that has no split other than its test set needs this.
    """
    confirm_run_unsafe_code: bool = False
    """Whether to allow tasks that lm-eval marks as running unsafe code. Default: False."""
    gen_kwargs: Mapping[str, Any] | None = field(default=None, repr=False)
    """Generation settings that override the task's, as in `lm_eval`. Default: none."""
    warm_start: int | None = None
    """The number of logged `influence` subsets to start `search` from. Default: none."""
    limit: float | None = None
    """The number of test rows that will be evaluated, or a fraction if below 1. Default: all.

    It changes no score. Only these rows are checked to fit the context window.
    """
    pooled: bool = False
    """Whether the tasks of each group share one pool, dev set and selection. Default: False."""

    def __post_init__(self) -> None:
        if not self.task_names:
            raise UsageError("Name a task, as in --tasks sst2_cbs_maxig.")
        for name, minimum in _MIN_VALUES.items():
            value = getattr(self, name)
            if value is not None and not (isinstance(value, int) and value >= minimum):
                raise UsageError(
                    f"--{name} must be a whole number from {minimum} up, not {value!r}."
                )
        if (self.subsets or 0) > MAX_SUBSETS:
            raise UsageError(f"--subsets must be at most {MAX_SUBSETS:,}.")
        _check_limit(self.limit)
        for name in self.gen_kwargs or {}:
            if is_secret_name(name):
                raise UsageError(
                    f"--gen_kwargs is stored with the scores, so it cannot hold {name}. Give a key "
                    "in --model_args or in an environment variable."
                )
        if self.include_path and not Path(self.include_path).is_dir():
            raise UsageError(f"--include_path {self.include_path} is not a folder. Correct it.")

    @property
    def task_metadata(self) -> dict[str, Any]:
        """The `icl_` options that the tasks must be loaded with."""
        return {"icl_set_aside": self.set_aside} if self.set_aside else {}

    @property
    def has_explicit_length(self) -> bool:
        """Whether the length of scoring was set explicitly, by `subsets` or `budget`."""
        return bool(self.subsets or self.budget)

    @property
    def seed_of_scoring(self) -> int:
        """`score_seed`, or its default."""
        return DEFAULT_SCORE_SEED if self.score_seed is None else self.score_seed

    @property
    def seed_of_search(self) -> int:
        """`search_seed`, or its default."""
        return self.seed_of_scoring if self.search_seed is None else self.search_seed

    @property
    def task_names(self) -> list[str]:
        """`tasks`, as a list."""
        return split_at_commas(self.tasks)

    @property
    def selector_names(self) -> list[str]:
        """`selectors`, as a list."""
        return split_at_commas(self.selectors)


@dataclass(frozen=True)
class CompareSpec:
    """The settings of `compare`, which tests selected examples against random ones over seeds.

    Example:
        >>> spec = CompareSpec(ScoreSpec("piqa+search"), num_fewshot=[4, 8], seeds=3, limit=200)

    Raises:
        UsageError: A number is out of range, or `metadata` has a key that is not an `icl_` option.
    """

    scoring: ScoreSpec
    """The tasks, and the settings for any scoring that is still needed. Required."""
    num_fewshot: Sequence[int] = ()
    """The numbers of examples to compare at, from 0 up. Default: `scoring.num_fewshot`."""
    seeds: int | Sequence[int] = len(PAPER_SEEDS)
    """The number of evaluation seeds, up to 1,000, or a list of the seeds. Default: 7.

    A number N takes the first N of 42, 51, 56, 67, 75, 82, 98 (the influence paper's seeds), 100,
    101 and so on.
    """
    vary_score_seed: bool = False
    """Whether each seed is also the score seed, and so has its own pool and scores.

    Default: False, so all seeds share one scoring.
    """
    limit: float | None = None
    """The number of test rows to evaluate, or a fraction if below 1. Default: all."""
    metadata: Mapping[str, Any] = field(default_factory=dict, repr=False)
    """`icl_` options for every selector, such as `{"icl_calibrate": "fitted"}`. Default: none."""
    output_path: str | Path | None = None
    """Where to write the leaderboard and the report. Default: `scoring.dir`.

    It is a folder, or one file name such as `board.json`, whose stem all the files then share.
    """
    report: bool = True
    """Whether to write the HTML report at the end. Default: True. False is `--no_report`."""
    baseline: str | None = None
    """The selector or task that differences are measured from. Default: `random`."""

    def __post_init__(self) -> None:
        for k in self.num_fewshot:
            if not (isinstance(k, int) and k >= 0):
                raise UsageError(f"--num_fewshot must be a whole number from 0 up, not {k!r}.")
        _check_evaluation(self.seeds, self.limit)
        _check_metadata(self.metadata)

    @property
    def ks(self) -> list[int | None]:
        """The distinct numbers of examples to compare at. None stands for the task's default."""
        return list(dict.fromkeys(self.num_fewshot)) or [self.scoring.num_fewshot]

    @property
    def seed_values(self) -> list[int]:
        """The distinct evaluation seeds."""
        return _seed_values(self.seeds)


@dataclass(frozen=True)
class StudySpec:
    """The settings of `study`, which runs one of the papers' experiments on stored scores.

    Example:
        >>> spec = StudySpec("quintiles", ScoreSpec("trec_influence"), seeds=3, figures="pdf")

    Raises:
        UsageError: The study is unknown, a number is out of range, or a setting does not apply to
            this study.
    """

    name: str
    """The study to run. Required.

    It is one of `quintiles`, `shots`, `budget`, `position`, `transfer`, `patterns`, `labels`, `top`
    and `addons`.
    """
    scoring: ScoreSpec
    """The tasks and scoring settings. Required. Unset ones come from the score file in use."""
    num_fewshot: Sequence[int] = ()
    """The numbers of examples in a prompt. Only `shots` takes more than one.

    Default: `scoring.num_fewshot`, or else the score file's, or 4 for `patterns` and `position`.
    """
    seeds: int | Sequence[int] = len(PAPER_SEEDS)
    """The number of evaluation seeds, or a list of them, as in `CompareSpec`. Default: 7."""
    limit: float | None = None
    """The number of test rows to evaluate, or a fraction if below 1. Default: all."""
    count: int | None = None
    """The number of examples (`top`, `position`) or label patterns (`patterns`), up to 2,000.

    Default: 10 for `top`, 100 for `position` and 16 for `patterns`.
    """
    figures: str | None = None
    """The format to save the figure in, `svg` or `pdf`. Default: no figure is saved."""
    output_path: str | Path | None = None
    """A folder for the data and the figure, or one file name such as `quintiles.pdf`.

    Default: `studies/` in `scoring.dir`, which always gets the JSON file.
    """

    def __post_init__(self) -> None:
        if self.name not in STUDIES:
            raise UsageError(f"Unknown study {self.name!r}. Choose from {', '.join(STUDIES)}.")
        for k in self.ks:
            replace(self.scoring, num_fewshot=k)  # Validates k.
        if len(self.ks) > 1 and self.name != "shots":
            raise UsageError(f"{self.name} takes one --num_fewshot. Only shots takes several.")
        if self.count is not None and self.name not in _STUDIES_WITH_COUNT:
            raise UsageError(f"--count is for {', '.join(_STUDIES_WITH_COUNT)}. Leave it out.")
        if self.count is not None and not 1 <= self.count <= _MAX_COUNT:
            raise UsageError(f"--count must be from 1 to {_MAX_COUNT:,}, not {self.count}.")
        if self.scoring.pooled:
            raise UsageError("A study runs on each task alone. Leave out --pooled.")
        if self.name == "budget" and self.scoring.budget:
            raise UsageError(
                "The budget study sets its own budgets. Give the largest as --subsets."
            )
        if self.name == "transfer" and self.scoring.has_explicit_length:
            raise UsageError("transfer uses stored scores alone. Leave out --subsets and --budget.")
        _check_evaluation(self.seeds, self.limit)
        _check_figures(self.figures)

    @property
    def ks(self) -> list[int]:
        """The numbers of examples that were asked for, in increasing order. It may be empty."""
        if self.num_fewshot:
            return sorted(set(self.num_fewshot))
        return [self.scoring.num_fewshot] if self.scoring.num_fewshot else []

    @property
    def seed_values(self) -> list[int]:
        """The distinct evaluation seeds."""
        return _seed_values(self.seeds)


@dataclass(frozen=True)
class ReportSpec:
    """The settings of `report`, which writes one HTML page from the stored files.

    Raises:
        UsageError: `figures` is not a known format.
    """

    dir: str | Path | None = None
    """The folder of scores, logs and results. Default: `$ICL_SELECT_DIR`, or `icl_runs`."""
    output_path: str | Path | None = None
    """An `.html` file, or a folder to write the page in. Default: `report.html`."""
    figures: str | None = None
    """`svg` or `pdf`, to also save each figure in a folder beside the page. Default: neither."""
    baseline: str | None = None
    """The selector or task that differences are measured from. Default: `random`."""

    def __post_init__(self) -> None:
        _check_figures(self.figures)


@dataclass(frozen=True)
class ExportSpec:
    """The settings of `export`, which writes the selected examples for use without this package.

    Example:
        >>> spec = ExportSpec(ScoreSpec("piqa+search"), format="messages")

    Raises:
        UsageError: `format` is unknown, or `metadata` has a key that is not an `icl_` option.
    """

    scoring: ScoreSpec
    """The tasks to export, and the settings that find their score files. Required.

    Only its tasks, `num_fewshot`, folders, chat and generation settings and `set_aside` are used.
    """
    format: str = "yaml"
    """The output format. Default: `yaml`, a standalone lm-eval task.

    `text` is the prompt as text, `jsonl` has a line for each example, `messages` is a JSON list of
    chat messages, and `prompt` is the file that `load_prompt` reads.
    """
    seed: int = DEFAULT_FEWSHOT_SEED
    """The few-shot seed, which orders the examples and draws those of `random`. Default: 1234."""
    metadata: Mapping[str, Any] = field(default_factory=dict, repr=False)
    """`icl_` options, as in `lm_eval`, such as `{"icl_balance": True}`. Default: none."""
    output_path: str | Path | None = None
    """Where to write. Default: `icl_export` for `yaml` and `prompt`. Others are only returned."""
    num_fewshot: int | None = None
    """The number of examples, from 0 up. Default: `scoring.num_fewshot`."""

    def __post_init__(self) -> None:
        if self.format not in EXPORT_FORMATS:
            raise UsageError(f"--format must be one of {', '.join(EXPORT_FORMATS)}.")
        if not (self.k is None or (isinstance(self.k, int) and self.k >= 0)):
            raise UsageError(f"--num_fewshot must be a whole number from 0 up, not {self.k!r}.")
        _check_metadata(self.metadata)

    @property
    def k(self) -> int | None:
        """`num_fewshot`, or its default."""
        return self.scoring.num_fewshot if self.num_fewshot is None else self.num_fewshot


def rows_after_limit(limit: float | None, available: int) -> int:
    """Return how many of the available rows `--limit` keeps. A limit below 1 is a fraction."""
    if limit is None:
        return available
    return min(math.ceil(available * limit) if limit < 1 else int(limit), available)


def _seed_values(seeds: int | Sequence[int]) -> list[int]:
    if not isinstance(seeds, int):
        return list(dict.fromkeys(seeds))
    return [*PAPER_SEEDS[:seeds], *range(100, 100 + seeds - len(PAPER_SEEDS))]


def _check_evaluation(seeds: int | Sequence[int], limit: float | None) -> None:
    count = seeds if isinstance(seeds, int) else len(seeds)
    if not 1 <= count <= _MAX_SEEDS:
        raise UsageError(f"--seeds must be from 1 to {_MAX_SEEDS:,}, not {count}.")
    _check_limit(limit)


def _check_limit(limit: float | None) -> None:
    if limit is not None and not 0 < limit < math.inf:
        raise UsageError(f"--limit must be a number of rows or a fraction, not {limit}.")


def _check_figures(format: str | None) -> None:
    if format not in (None, *FIGURE_FORMATS):
        raise UsageError(f"--figures must be {' or '.join(FIGURE_FORMATS)}, not {format!r}.")


def _check_metadata(metadata: Mapping[str, Any]) -> None:
    if unknown := [key for key in metadata if not str(key).lower().startswith("icl")]:
        raise UsageError(f"--metadata takes only icl_ options here. Leave out {unknown[0]!r}.")


def split_at_commas(value: str | Sequence[str]) -> list[str]:
    """Return the names in a list or in a comma-separated string."""
    joined = value if isinstance(value, str) else ",".join(value)
    return [name.strip() for name in joined.split(",") if name.strip()]
