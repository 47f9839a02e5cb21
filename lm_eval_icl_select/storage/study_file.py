"""The study file: the results of `icl-select study` for one model and template."""

from __future__ import annotations

from pathlib import Path
from typing import Literal

from pydantic import AwareDatetime, BaseModel, Field, FiniteFloat

from lm_eval_icl_select._util.files import read_model
from lm_eval_icl_select.core.identity import ModelIdentity

FORMAT: Literal[1] = 1
Interval = tuple[FiniteFloat, FiniteFloat]
"""The lower and upper bounds of a 95% confidence interval."""


class Point(BaseModel, frozen=True):
    """The result for one experimental condition, which is one point in the study's figure."""

    series: str
    """The name of the series that the point belongs to."""
    level: str
    """The value of the variable under study. Empty for a baseline that applies at every level."""
    x: float | None = None
    """The level as a number, if it is numeric."""
    mean: FiniteFloat
    interval: Interval
    by_seed: dict[int, FiniteFloat] = {}
    example_ids: dict[int, list[str]] = {}
    """The ids of the prompt's examples, for each seed."""
    text: str | None = None
    """The example's text, for a one-example prompt."""


class Finding(BaseModel, frozen=True):
    """A comparison between conditions, with its significance test."""

    name: str
    difference: FiniteFloat
    interval: Interval
    p_value: float | None
    """The p-value, corrected for the number of findings in the study."""
    prompt_p_value: float | None
    """The corrected p-value without selection variance, so it applies only to these examples."""


class PositionedExample(BaseModel, frozen=True):
    """An example of the `position` study, with its influence at each position in the prompt."""

    id: str
    text: str
    answer: str | None
    influences: list[FiniteFloat]
    """The influence at each position, starting from the first."""


class StudyResults(BaseModel, frozen=True):
    """The results of a study: its points, its findings, and how to label them."""

    level_name: str
    x_name: str | None = None
    value_name: str
    is_share_right: bool
    """Whether each row is either correct or incorrect, so that the values are accuracies."""
    num_fewshot: list[int]
    rows: int
    """The number of rows that were evaluated."""
    split: Literal["test", "dev"]
    seeds: list[int]
    points: list[Point] = Field(min_length=1)
    findings: list[Finding]
    examples: list[PositionedExample] = []
    notes: list[str] = []


class StudyFile(StudyResults, frozen=True):
    """A study's results, with the model, template and scores that they came from."""

    format: Literal[1]
    name: str
    model: ModelIdentity
    template: str
    selectors: list[str]
    variant: str
    scores: list[str]
    """A hash of each score file that examples were selected from."""
    created: AwareDatetime

    @property
    def study_key(self) -> list[object]:
        """A key that is equal for runs of the same study, within one model and template."""
        return [self.name, self.selectors, self.num_fewshot, self.variant]

    @property
    def size(self) -> list[int]:
        """The numbers of rows, seeds, points and examples, to compare runs of the same study."""
        return [self.rows, len(self.seeds), len(self.points), len(self.examples)]


def read_study(path: Path) -> StudyFile:
    """Read a study file, or raise `StorageError`."""
    fix = "Delete it and run `icl-select study` again, which reads the answers from the run log."
    return read_model(path, StudyFile, FORMAT, "study file", fix)
