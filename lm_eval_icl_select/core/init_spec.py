"""`InitSpec`, the settings of `init`."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from lm_eval_icl_select.core.specs import split_at_commas
from lm_eval_icl_select.errors import UsageError

COMPRESSED = (".gz", ".bz2", ".xz", ".zst", ".zip")
"""The suffixes of the compressed files that `init` reads."""


@dataclass(frozen=True)
class InitSpec:
    """The settings of `init`, which writes an lm-eval task for a CSV, Excel, JSON or Parquet file.

    Example:
        >>> spec = InitSpec("tickets.csv", input="text", label="category")

    Raises:
        UsageError: A column or choice is listed twice, neither `label` nor `choices` is given, the
            task's name is invalid, a number is below 1, or two settings contradict each other.
    """

    file: str | Path
    """The data file, which may be compressed. Required."""
    input: str | Sequence[str]
    """The columns that the model reads, as a list or a comma-separated string. Required."""
    label: str | None = None
    """The column of correct answers. Required without `choices`, and `label` by default with it."""
    name: str | None = None
    """The task's name, in letters, digits, `_` and `-`. Default: the file's stem."""
    choices: str | Sequence[str] = ()
    """All the labels, in order. Required for unlabelled data. Default: the labels in the file."""
    test: int | None = None
    """The number of test rows. Default: all of `test_file`, or a quarter of `file`, up to 1,000."""
    pool: int = 100
    """For unlabelled data, the number of rows to select examples from. Default: 100."""
    output_path: str | Path | None = None
    """A `.yaml` file, or a folder to write `NAME.yaml` in. Default: the current folder."""
    encoding: str | None = None
    """The encoding of a text file, such as `cp1250`. Default: detect UTF-8, UTF-16 or cp1252."""
    test_file: str | Path | None = None
    """A separate file of test rows, with the same columns. Default: split `file`."""
    generate: bool = False
    """Whether the model writes its answer as text. Default: False, a multiple-choice task."""
    answers: Literal["labels", "text"] | None = None
    """Whether the answers are labels or free text, which needs `generate`. Default: detected."""
    test_encoding: str | None = None
    """The encoding of `test_file`. Default: UTF-8 or UTF-16 if it is, else as for `encoding`."""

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
        if self.answers not in (None, "labels", "text"):
            raise UsageError(f"--answers takes labels or text, not {self.answers!r}.")
        if self.answers == "text" and (self.choice_names or not self.generate):
            raise UsageError("--answers text needs --generate, and takes no --choices.")
        if self.test_encoding and self.test_file is None:
            raise UsageError(
                "--test_encoding needs --test_file. For the data file, use --encoding."
            )

    @property
    def task_name(self) -> str:
        """`name`, or its default."""
        file = Path(self.file)
        stem = Path(file.stem).stem if file.suffix.lower() in COMPRESSED else file.stem
        return self.name or re.sub(r"\W+", "_", stem).strip("_")

    @property
    def input_names(self) -> list[str]:
        """`input`, as a list."""
        return _split_unless_several(self.input)

    @property
    def choice_names(self) -> list[str]:
        """`choices`, as a list."""
        return _split_unless_several(self.choices)


def _split_unless_several(value: str | Sequence[str]) -> list[str]:
    """Split a single string at commas. Keep several strings whole, so that one may hold a comma."""
    if isinstance(value, str) or len(value) == 1:
        return split_at_commas(value)
    return [text for item in value if (text := item.strip(" ,"))]
