"""The reader of Excel workbooks."""

from __future__ import annotations

import zipfile
from collections.abc import Iterator
from itertools import islice
from typing import IO, Any

import openpyxl
from openpyxl.utils.escape import unescape

from lm_eval_icl_select._util.log import logger
from lm_eval_icl_select.errors import UsageError
from lm_eval_icl_select.own_data.columns import MAX_HEADER_ROW, Columns, Records
from lm_eval_icl_select.own_data.file_access import check_size


def read(file: IO[bytes], columns: Columns, name: str | None) -> Records:
    """Read the sheet called `name`, or else the one that `find_sheet` returns."""
    name = name or find_sheet(file, columns)
    sheets = _visible_sheets(file, columns)
    if name not in sheets:
        raise UsageError(
            f"{columns.path} has no visible sheet {name!r}. Set `sheet` in the task's YAML to one "
            f"of {', '.join(map(repr, sheets))}."
        )
    number, header = _sheet_header(sheets[name], columns)
    return columns.select(header, islice(_sheet_rows(sheets[name]), number, None))


def find_sheet(file: IO[bytes], columns: Columns) -> str:
    """Return the name of the first visible sheet that has the columns, or that lacks the fewest."""
    sheets, all_required = _visible_sheets(file, columns), columns._replace(optional=0)
    headers = {name: _sheet_header(sheet, columns)[1] for name, sheet in sheets.items()}
    ranked = sorted(headers, key=lambda name: all_required.header_rank(headers[name]))
    if others := [name for name in ranked[1:] if not columns.missing_from(headers[name])]:
        logger.warning(
            f"{columns.path.name}: only the sheet {ranked[0]!r} is read. To use the rows of "
            f"{', '.join(map(repr, others))} too, move them into it."
        )
    return ranked[0]


def _visible_sheets(file: IO[bytes], columns: Columns) -> dict[str, Any]:
    check_size(columns.path, sum(part.file_size for part in zipfile.ZipFile(file).infolist()))
    book = openpyxl.load_workbook(file, read_only=True, data_only=True)
    return {sheet.title: sheet for sheet in book.worksheets if sheet.sheet_state == "visible"}


def _sheet_header(sheet: Any, columns: Columns) -> tuple[int, list[str]]:
    """Return the row number and the cells of the sheet's most likely header."""
    rows = islice(_sheet_rows(sheet), MAX_HEADER_ROW)
    return min(rows, key=lambda row: columns.header_rank(row[1]), default=(0, []))


def _sheet_rows(sheet: Any) -> Iterator[tuple[int, list[str]]]:
    sheet.reset_dimensions()  # Some programs record too small a size, which would cut rows off.
    return enumerate(([*map(_cell_text, row)] for row in sheet.iter_rows(values_only=True)), 1)


def _cell_text(value: object) -> str:
    """Return a cell's value as text, without its number format."""
    if isinstance(value, str):
        return str(unescape(value)).replace("\r\n", "\n")
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, float):
        return f"{value:.15g}"  # Excel's precision. It writes 1.0 as 1.
    return "" if value is None else str(value).removesuffix(" 00:00:00")  # A date is a datetime.
