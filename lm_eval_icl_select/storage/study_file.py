"""The study file: what `icl-select study` found for one model and template."""

from __future__ import annotations

from pathlib import Path
from typing import Literal

from pydantic import AwareDatetime, BaseModel, Field, FiniteFloat

from lm_eval_icl_select._util.files import read_model
from lm_eval_icl_select.core.identity import ModelIdentity

FORMAT: Literal[1] = 1
Interval = tuple[FiniteFloat, FiniteFloat]


class Point(BaseModel, frozen=True):
    series: str
    level: str
    """Empty for a baseline that holds at every level."""
    x: float | None = None
    """The level as a number, where it is one."""
    mean: FiniteFloat
    interval: Interval
    by_seed: dict[int, FiniteFloat] = {}
    example_ids: dict[int, list[str]] = {}
    text: str | None = None
    """The example, for a prompt of one."""


class Finding(BaseModel, frozen=True):
    name: str
    difference: FiniteFloat
    interval: Interval
    p_value: float | None
    """Corrected for the study's findings, as is the next."""
    prompt_p_value: float | None
    """It leaves out the luck of the picks, so it speaks of these examples alone."""


class PlacedExample(BaseModel, frozen=True):
    id: str
    text: str
    answer: str | None
    influences: list[FiniteFloat]
    """At each position, from the first."""


class Conclusions(BaseModel, frozen=True):
    level_name: str
    x_name: str | None = None
    value_name: str
    is_share_right: bool
    """Whether each row is right or wrong, so that the figures are fractions of the rows."""
    num_fewshot: list[int]
    rows: int
    split: Literal["test", "dev"]
    seeds: list[int]
    points: list[Point] = Field(min_length=1)
    findings: list[Finding]
    examples: list[PlacedExample] = []
    notes: list[str] = []


class StudyFile(Conclusions, frozen=True):
    format: Literal[1]
    name: str
    model: ModelIdentity
    template: str
    selectors: list[str]
    variant: str
    scores: list[str]
    """A hash of each score file that picked examples."""
    created: AwareDatetime

    @property
    def study_key(self) -> list[object]:
        """What was studied, of one model and template."""
        return [self.name, self.selectors, self.num_fewshot, self.variant]

    @property
    def size(self) -> list[int]:
        return [self.rows, len(self.seeds), len(self.points), len(self.examples)]


def read_study(path: Path) -> StudyFile:
    fix = "Delete it and run `icl-select study` again, which reads the answers from the run log."
    return read_model(path, StudyFile, FORMAT, "study file", fix)
