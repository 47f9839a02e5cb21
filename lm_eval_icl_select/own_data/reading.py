"""The reader of named columns from a file in any supported format. Values are read as text."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import TextIO

from pydantic import BaseModel, field_validator

from lm_eval_icl_select.own_data.columns import Columns, Records
from lm_eval_icl_select.own_data.encoding import (
    codec_name,
    detect_encoding,
    is_mostly_unicode,
    open_text,
)
from lm_eval_icl_select.own_data.file_access import check_size, open_file
from lm_eval_icl_select.own_data.formats import delimited, excel, json_text, parquet

# A one-column file contains no delimiter, so the suffix decides which one is preferred.
_TEXT_READERS: dict[str, Callable[[TextIO, Columns], Records]] = {
    ".csv": partial(delimited.read, delimiters=",;|\t"),
    **dict.fromkeys((".tsv", ".txt"), partial(delimited.read, delimiters="\t|;,")),
    **dict.fromkeys((".jsonl", ".ndjson"), json_text.read_lines),
    ".json": json_text.read,
}
_WORKBOOKS = (".xlsx", ".xlsm")
_SUFFIXES = (*_TEXT_READERS, *_WORKBOOKS, ".parquet")


class ReadOptions(BaseModel, frozen=True, extra="forbid"):
    """The options for reading a file. `init` detects them once and records them in the YAML."""

    encoding: str | None = None
    """The encoding of a text file. Default: UTF-8."""
    sheet: str | None = None
    """The sheet of a workbook. Default: the first visible one that has the columns."""
    class_names: bool = False
    """Whether a Parquet `ClassLabel` column is read as names and not as numbers."""

    @field_validator("encoding")
    @classmethod
    def _standard_name(cls, encoding: str | None) -> str | None:
        return codec_name(encoding) if encoding else encoding


def detect_options(
    columns: Columns, encoding: str | None = None, unless_unicode: str | None = None
) -> ReadOptions:
    """Detect the options for reading a new file.

    Args:
        columns: The file and its columns.
        encoding: The encoding that the user gave for this file, which is kept.
        unless_unicode: The encoding to assume if the file is not in UTF-8 or UTF-16.
    """
    with open_file(columns.path, _SUFFIXES) as (file, suffix):
        if suffix == ".parquet":
            return ReadOptions(class_names=parquet.has_class_names(file))
        if suffix in _WORKBOOKS:
            return ReadOptions(sheet=excel.find_sheet(file, columns))
        if not encoding and unless_unicode and not is_mostly_unicode(file):
            encoding = unless_unicode
        file.seek(0)
        return ReadOptions(encoding=encoding or detect_encoding(columns.path, file))


def read_columns(columns: Columns, options: ReadOptions) -> Records:
    """Yield each row's location and its values in `columns`, without surrounding whitespace."""
    with open_file(columns.path, _SUFFIXES) as (file, suffix), ExitStack() as stack:
        if suffix == ".parquet":
            records = parquet.read(file, columns, options.class_names)
        elif suffix in _WORKBOOKS:
            records = excel.read(file, columns, options.sheet)
        else:
            encoding = options.encoding or "utf-8"
            text = stack.enter_context(open_text(columns.path, file, encoding))
            records = _TEXT_READERS[suffix](text, columns)
        for count, (location, values) in enumerate(records, 1):
            check_size(columns.path, rows=count)
            yield location, [value.strip() for value in values]
