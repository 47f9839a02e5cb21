"""The `table` block of a task's YAML: which file, which columns, and which rows are tested."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from pydantic import Field

from lm_eval_icl_select._util.hashing import digest
from lm_eval_icl_select.own_data.columns import Columns, normalised
from lm_eval_icl_select.own_data.reading import ReadOptions, read_columns

# What Excel and Google Sheets show where a formula has failed.
SPREADSHEET_ERRORS = frozenset(
    {
        "#N/A",
        "#REF!",
        "#VALUE!",
        "#DIV/0!",
        "#NAME?",
        "#NUM!",
        "#NULL!",
        "#SPILL!",
        "#CALC!",
        "#ERROR!",
    }
)


class DataFile(ReadOptions, frozen=True, extra="forbid"):
    path: str
    """From the YAML's folder."""
    inputs: dict[str, str] = Field(min_length=1)
    """The file's column for each name in the template."""
    label: str
    labels: list[str]
    """As the file spells them, in the order of `doc_to_choice`."""
    seed: int
    test_below: list[float] = Field(default_factory=list)
    """For each label. A row is tested if its hash is lower, whatever other rows there are."""
    candidates: list[str] | None = None
    """For unlabelled data, in its place: the hashes of the rows that examples come from."""

    def is_tested(self, row_hash: str, label: int) -> bool:
        if label < len(self.test_below):
            return as_fraction(row_hash) < self.test_below[label]
        return as_fraction(row_hash) < sum(self.test_below) / max(len(self.test_below), 1)


class FileRow(NamedTuple):
    """A row of the file."""

    location: str
    inputs: list[str]
    label: str
    hash: str
    """Of the seed and the inputs alone, so repeats of a row share it. It must not change."""


def read_rows(columns: Columns, options: ReadOptions, seed: int) -> Iterator[FileRow]:
    """The rows that are not blank. The last of the columns is the label's."""
    for location, (*inputs, label) in read_columns(columns, options):
        if label or any(inputs):
            row_hash = digest("\n".join([str(seed), *map(normalised, inputs)]))
            yield FileRow(location, inputs, label, row_hash)


def as_fraction(row_hash: str) -> float:
    return int(row_hash[:12], 16) / 16**12
