"""What each command is asked to do. The fields are the commands' flags."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from lm_eval_icl_select.core.example import DEFAULT_SCORE_SEED
from lm_eval_icl_select.errors import UsageError

DEFAULT_ENCODER = "sentence-transformers/all-roberta-large-v1"
PAPER_SEEDS = (42, 51, 56, 67, 75, 82, 98)
DEFAULT_FEWSHOT_SEED = 1234
"""As in lm-eval."""
EXPORT_FORMATS = ("yaml", "text", "jsonl", "messages")
FIGURE_FORMATS = ("svg", "pdf")
STUDIES = {
    "quintiles": "Do better-scored examples make better prompts?",
    "shots": "Does the gain hold for other numbers of examples?",
    "budget": "What does more scoring buy?",
    "position": "Do later examples count for more?",
    "transfer": "Do other models' examples help this one?",
    "patterns": "How much does the pattern of labels matter?",
    "labels": "Do the examples' labels need to be right?",
    "top": "How good is each top example alone?",
    "addons": "Do calibration and order probing help?",
}
COMPRESSED = (".gz", ".bz2", ".xz", ".zst", ".zip")
REPORT_NAME = "report.html"
_MIN_VALUES = {"num_fewshot": 1, "pool": 1, "dev": 1, "subsets": 2, "set_aside": 1, "warm_start": 2}
MAX_SUBSETS = 1_000_000
_MAX_SEEDS = 1_000
_MAX_COUNT = 2_000
_STUDIES_WITH_COUNT = ("position", "patterns", "top")


@dataclass(frozen=True)
class ScoreSpec:
    tasks: str | Sequence[str]
    selectors: str | Sequence[str] = ()
    num_fewshot: int | None = None
    pool: int | None = None
    dev: int | None = None
    subsets: int | None = None
    budget: str | int | None = None
    score_seed: int | None = None
    encoder: str = DEFAULT_ENCODER
    dir: str | Path | None = None
    include_path: str | Path | None = None
    apply_chat_template: bool = False
    fewshot_as_multiturn: bool = True
    system_instruction: str | None = None
    metric: str | None = None
    search_seed: int | None = None
    set_aside: int | None = None
    confirm_run_unsafe_code: bool = False
    gen_kwargs: Mapping[str, Any] | None = field(default=None, repr=False)
    warm_start: int | None = None
    """How many logged subsets of `influence` a search starts from."""
    limit: float | None = None
    """The test rows that will be evaluated, which must fit the model's window. Default: all."""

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
        if self.include_path and not Path(self.include_path).is_dir():
            raise UsageError(f"--include_path {self.include_path} is not a folder. Correct it.")

    @property
    def task_metadata(self) -> dict[str, Any]:
        return {"icl_set_aside": self.set_aside} if self.set_aside else {}

    @property
    def sets_length(self) -> bool:
        return bool(self.subsets or self.budget)

    @property
    def seed_of_scoring(self) -> int:
        return DEFAULT_SCORE_SEED if self.score_seed is None else self.score_seed

    @property
    def seed_of_search(self) -> int:
        return self.seed_of_scoring if self.search_seed is None else self.search_seed

    @property
    def task_names(self) -> list[str]:
        return _split_at_commas(self.tasks)

    @property
    def selector_names(self) -> list[str]:
        return _split_at_commas(self.selectors)


@dataclass(frozen=True)
class CompareSpec:
    scoring: ScoreSpec
    num_fewshot: Sequence[int] = ()
    """Each k to compare at. With none, that of `scoring`."""
    seeds: int | Sequence[int] = len(PAPER_SEEDS)
    """How many, starting with the influence paper's, or the seeds themselves."""
    vary_score_seed: bool = False
    limit: float | None = None
    metadata: Mapping[str, Any] = field(default_factory=dict, repr=False)
    output_path: str | Path | None = None
    report: bool = True

    def __post_init__(self) -> None:
        for k in self.ks:
            replace(self.scoring, num_fewshot=k)
        _check_evaluation(self.seeds, self.limit)
        _check_metadata(self.metadata)

    @property
    def ks(self) -> list[int | None]:
        return list(dict.fromkeys(self.num_fewshot)) or [self.scoring.num_fewshot]

    @property
    def seed_values(self) -> list[int]:
        return _seed_values(self.seeds)


@dataclass(frozen=True)
class StudySpec:
    name: str
    scoring: ScoreSpec
    """What it leaves open is taken from the newest score file."""
    num_fewshot: Sequence[int] = ()
    """Only `shots` takes several."""
    seeds: int | Sequence[int] = len(PAPER_SEEDS)
    limit: float | None = None
    count: int | None = None
    """How many examples `top` and `position` try, and how many patterns `patterns` does."""
    figures: str | None = None
    output_path: str | Path | None = None

    def __post_init__(self) -> None:
        if self.name not in STUDIES:
            raise UsageError(f"Unknown study {self.name!r}. Choose from {', '.join(STUDIES)}.")
        for k in self.ks:
            replace(self.scoring, num_fewshot=k)
        if len(self.ks) > 1 and self.name != "shots":
            raise UsageError(f"{self.name} takes one --num_fewshot. Only shots takes several.")
        if self.count is not None and self.name not in _STUDIES_WITH_COUNT:
            raise UsageError(f"--count is for {', '.join(_STUDIES_WITH_COUNT)}. Leave it out.")
        if self.count is not None and not 1 <= self.count <= _MAX_COUNT:
            raise UsageError(f"--count must be from 1 to {_MAX_COUNT:,}, not {self.count}.")
        if self.name == "budget" and self.scoring.budget:
            raise UsageError(
                "The study budget sets its own budgets. Give the largest as --subsets."
            )
        if self.name == "transfer" and self.scoring.sets_length:
            raise UsageError("transfer uses stored scores alone. Leave out --subsets and --budget.")
        _check_evaluation(self.seeds, self.limit)
        _check_figures(self.figures)

    @property
    def ks(self) -> list[int]:
        if self.num_fewshot:
            return sorted(set(self.num_fewshot))
        return [self.scoring.num_fewshot] if self.scoring.num_fewshot else []

    @property
    def seed_values(self) -> list[int]:
        return _seed_values(self.seeds)


@dataclass(frozen=True)
class ReportSpec:
    dir: str | Path | None = None
    output_path: str | Path | None = None
    figures: str | None = None

    def __post_init__(self) -> None:
        _check_figures(self.figures)


@dataclass(frozen=True)
class ExportSpec:
    scoring: ScoreSpec
    """Its tasks, k, folders, chat flags and `set_aside` count."""
    format: str = "yaml"
    seed: int = DEFAULT_FEWSHOT_SEED
    metadata: Mapping[str, Any] = field(default_factory=dict, repr=False)
    output_path: str | Path | None = None

    def __post_init__(self) -> None:
        if self.format not in EXPORT_FORMATS:
            raise UsageError(f"--format must be one of {', '.join(EXPORT_FORMATS)}.")
        _check_metadata(self.metadata)


@dataclass(frozen=True)
class InitSpec:
    file: str | Path
    input: str | Sequence[str]
    label: str | None = None
    name: str | None = None
    choices: str | Sequence[str] = ()
    test: int | None = None
    pool: int = 100
    output_path: str | Path | None = None
    encoding: str | None = None

    def __post_init__(self) -> None:
        names = [*self.input_names, self.label or "label"]
        columns = [" ".join(name.split()).casefold() for name in names]
        if not self.input_names or len(set(columns)) < len(columns):
            raise UsageError(
                "--input must name one or more different columns, and not the label's."
            )
        if not (self.label or self.choice_names):
            raise UsageError(
                "Name the labels' column with --label, or list the labels in --choices."
            )
        if len({name.casefold() for name in self.choice_names}) < len(self.choice_names):
            raise UsageError("--choices lists a label twice. Leave one out.")
        if not re.fullmatch(r"\w[\w-]*", self.task_name):
            raise UsageError(f"--name takes letters, digits, _ and -, not {self.task_name!r}.")
        if self.pool < 1 or (self.test is not None and self.test < 1):
            raise UsageError("--pool and --test must be whole numbers from 1 up.")

    @property
    def task_name(self) -> str:
        file = Path(self.file)
        stem = Path(file.stem).stem if file.suffix.lower() in COMPRESSED else file.stem
        return self.name or re.sub(r"\W+", "_", stem).strip("_")

    @property
    def input_names(self) -> list[str]:
        return _split_unless_several(self.input)

    @property
    def choice_names(self) -> list[str]:
        return _split_unless_several(self.choices)


def rows_within(limit: float | None, available: int) -> int:
    """As in lm-eval, a limit below 1 is a fraction."""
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


def _split_unless_several(value: str | Sequence[str]) -> list[str]:
    """One text is a list with commas. Several stay whole, so that one of them may hold a comma."""
    if isinstance(value, str) or len(value) == 1:
        return _split_at_commas(value)
    return [text for item in value if (text := item.strip(" ,"))]


def _split_at_commas(value: str | Sequence[str]) -> list[str]:
    joined = value if isinstance(value, str) else ",".join(value)
    return [name.strip() for name in joined.split(",") if name.strip()]
