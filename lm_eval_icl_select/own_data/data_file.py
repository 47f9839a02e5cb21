"""The `table` block of a task's YAML, and the hashed rows of the file that it describes."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from pydantic import Field, PositiveInt, model_validator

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


class TestFile(ReadOptions, frozen=True, extra="forbid"):
    """A separate file of test rows. It has the data file's columns, but its own format."""

    path: str
    """The file's path, relative to the YAML's folder."""
    rows: PositiveInt | None = None
    """The size of a stratified sample to test. Default: all usable rows."""


class DataFile(ReadOptions, frozen=True, extra="forbid"):
    """The `table` block of a task's YAML: the file, its columns, and the rule that splits it."""

    path: str
    """The file's path, relative to the YAML's folder."""
    inputs: dict[str, str] = Field(min_length=1)
    """The file's column for each variable of the template."""
    label: str
    """The column that holds the labels."""
    labels: list[str] = Field(default_factory=list)
    """The labels as the file spells them, in the order of `doc_to_choice`."""
    free_text: bool = False
    """Whether the answers are free text, which is kept as it is written. There are no `labels`."""
    seed: int
    """The seed of the row hashes."""
    test_below: list[float] = Field(default_factory=list)
    """A threshold in [0, 1] for each label. A row is a test row if its hash is below it."""
    candidates: list[str] | None = None
    """For unlabelled data, in place of `test_below`: the hashes of the rows in the train split."""
    test_file: TestFile | None = None
    """The file that holds the test rows, in place of `test_below`."""

    @model_validator(mode="after")
    def _check_alternatives(self) -> DataFile:
        if self.free_text == bool(self.labels):
            raise ValueError("give either `labels` or `free_text: true`")
        if self.free_text and self.candidates is not None:
            raise ValueError("`candidates` needs `labels`")
        if self.test_file and self.test_below:
            raise ValueError("give either `test_file` or `test_below`")
        return self

    def is_in_test_set(self, row_hash: str, label: int) -> bool:
        """Return whether a row is a test row. A label added later uses the mean threshold."""
        if label < len(self.test_below):
            return as_fraction(row_hash) < self.test_below[label]
        return as_fraction(row_hash) < sum(self.test_below) / max(len(self.test_below), 1)


class FileRow(NamedTuple):
    """One row of the user's file."""

    location: str
    """Where the row is in the file, such as `row 12`."""
    inputs: list[str]
    label: str
    hash: str
    """A hash of the seed and the inputs only, so duplicates share it. It must not change."""

    @property
    def has_answer(self) -> bool:
        """Whether the label's cell is neither blank nor a spreadsheet error."""
        return bool(self.label) and self.label not in SPREADSHEET_ERRORS


def read_rows(columns: Columns, options: ReadOptions, seed: int) -> Iterator[FileRow]:
    """Yield the file's rows, except blank ones. The last of `columns` holds the label."""
    for location, (*inputs, label) in read_columns(columns, options):
        if label or any(inputs):
            row_hash = digest("\n".join([str(seed), *map(normalised, inputs)]))
            yield FileRow(location, inputs, label, row_hash)


def as_fraction(row_hash: str) -> float:
    """Map a hash to a number that is uniform in [0, 1)."""
    return int(row_hash[:12], 16) / 16**12
