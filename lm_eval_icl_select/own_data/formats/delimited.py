"""The reader of CSV and other text that is delimited by commas, semicolons, tabs or bars."""

from __future__ import annotations

import csv
import re
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any, TextIO

from lm_eval_icl_select.errors import UsageError
from lm_eval_icl_select.own_data.columns import MAX_HEADER_ROW, Columns, Records
from lm_eval_icl_select.own_data.file_access import MAX_BYTES

_QUOTED = re.compile('"(?:[^"]|"")*"')


def read(text: TextIO, columns: Columns, delimiters: str) -> Records:
    """Read the rows below the header. The first line that names the columns sets the delimiter."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_BYTES))
    candidates = [
        (columns.header_rank(cells), number, -sum(map(bool, cells)), delimiter, cells)
        for number, line in enumerate(islice(text, MAX_HEADER_ROW), 1)
        for delimiter in delimiters
        for cells in csv.reader([line], delimiter=delimiter, skipinitialspace=True)
    ]
    _, number, _, delimiter, header = min(
        candidates, key=lambda candidate: candidate[:3], default=(0, 0, 0, ",", [])
    )
    return columns.select(header, _rows(text, number, len(header), delimiter, columns))


def _rows(
    text: TextIO, header_number: int, width: int, delimiter: str, columns: Columns
) -> Iterator[tuple[int, list[str]]]:
    """Yield the number and the cells of each row below the header, which has `width` cells."""
    quoting: Any = csv.QUOTE_MINIMAL
    if delimiter == "\t" and _has_bare_quotes(_lines_after(text, header_number), width):
        quoting = csv.QUOTE_NONE
    lines = _lines_after(text, header_number)
    rows = csv.reader(
        lines, delimiter=delimiter, skipinitialspace=True, strict=True, quoting=quoting
    )
    number = header_number + 1
    try:
        for cells in rows:
            if any(map(str.strip, cells[width:])):
                raise csv.Error(f"it has {len(cells)} cells, and the header {width}")
            yield number, cells
            number += 1
    except csv.Error as error:
        raise UsageError(
            f"Cannot read row {number} of {columns.path}: {error}. A cell that holds "
            f"{delimiter!r}, a quote or a line break must be in quotes, with its own quotes "
            "doubled."
        ) from None


def _lines_after(text: TextIO, line_number: int) -> Iterator[str]:
    text.seek(0)
    return islice(text, line_number, None)


def _has_bare_quotes(lines: Iterable[str], width: int) -> bool:
    """Return whether each line is a whole row, and some cell has a quote that is not CSV quoting.

    Tab-separated files are often written with no quoting, so their quotes are plain text.
    """
    has_bare_quote = False
    for line in filter(str.strip, lines):
        cells = [cell.strip() for cell in line.split("\t")]
        if len(cells) != width:
            return False
        if any('"' in cell and not _QUOTED.fullmatch(cell) for cell in cells):
            has_bare_quote = True
    return has_bare_quote
