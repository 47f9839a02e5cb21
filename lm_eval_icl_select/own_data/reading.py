"""Read the named columns of a file, with every value as the text that was typed."""

from __future__ import annotations

import csv
import json
import re
import unicodedata
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from difflib import get_close_matches
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple, TextIO

import pyarrow as pa
import pyarrow.parquet as pq

from lm_eval_icl_select.errors import UsageError

MOST_BYTES = 2**30
MOST_ROWS = 5_000_000
_DELIMITERS = ",;|\t"
_LINES_ABOVE_HEADER = 50
_HALF_CHARACTER = re.compile(r"[\ud800-\udfff]")
_INVISIBLE = re.compile(r"[\u200b\u2060\ufeff]")
_QUOTED = re.compile('"(?:[^"]|"")*"')


class Record(NamedTuple):
    place: str
    """Where to find it, such as `row 12`."""
    values: list[str]


def normalised(name: str) -> str:
    """Two headers or two labels are the same if this is. Splits depend on it, so it must stay."""
    return " ".join(unicodedata.normalize("NFKC", _INVISIBLE.sub("", name)).split()).casefold()


def read_columns(path: Path, columns: Sequence[str], optional: int = 0) -> Iterator[Record]:
    """The last `optional` columns may be missing, and are then blank."""
    read = _READERS.get(path.suffix.lower())
    if read is None:
        raise UsageError(
            f"Cannot read {path}: its name must end in one of {', '.join(_READERS)}. From a "
            'spreadsheet, save it as "CSV UTF-8".'
        )
    with _errors(path):
        _check_size(path, path.stat().st_size, 0)
        for count, (place, values) in enumerate(read(path, _Wanted(path, columns, optional)), 1):
            _check_size(path, 0, count)
            yield Record(place, [value.strip() for value in values])


class _Wanted(NamedTuple):
    path: Path
    names: Sequence[str]
    optional: int

    def missing_from(self, header: Iterable[str]) -> list[str]:
        present = set(map(normalised, header))
        required = self.names[: max(len(self.names) - self.optional, 0)]
        return [name for name in required if normalised(name) not in present]

    def _misspelt_in(self, header: Sequence[str]) -> list[str]:
        """An optional column would otherwise be read as blank."""
        present, wanted = set(map(normalised, header)), set(map(normalised, self.names))
        last = normalised(self.names[-1])
        is_near = last not in present and get_close_matches(last, present - wanted, cutoff=0.65)
        return [self.names[-1]] if self.optional == 1 and is_near else []

    def places_in(self, header: Sequence[str]) -> list[int | None]:
        found = [name.strip() for name in header if name.strip()]
        if missing := self.missing_from(header) or self._misspelt_in(found):
            close = get_close_matches(missing[0], found, n=1)
            raise UsageError(
                f"{self.path} has no column {missing[0]!r}. It has "
                f"{', '.join(f'{name[:40]!r}' for name in found[:20]) or 'none'}."
                f"{f' Did you mean {close[0]!r}?' if close else ' Name one of those.'}"
            )
        known = [normalised(name) for name in header]
        if twice := [name for name in self.names if known.count(normalised(name)) > 1]:
            raise UsageError(f"{self.path} has two columns called {twice[0]!r}. Rename one.")
        return [known.index(one) if one in known else None for one in map(normalised, self.names)]


def _delimited(path: Path, wanted: _Wanted) -> Iterator[tuple[str, list[str]]]:
    with _open(path) as file:
        delimiter, above, header = _find_header(list(islice(file, _LINES_ABOVE_HEADER)), wanted)
        places, same = wanted.places_in(header), [normalised(name) for name in header]
        quoting: Any = csv.QUOTE_MINIMAL
        if delimiter == "\t" and _has_bare_quotes(_lines_after(file, above), len(header)):
            quoting = csv.QUOTE_NONE
        rows = _rows(_lines_after(file, above), delimiter, strict=True, quoting=quoting)
        number = above + 1
        try:
            for number, cells in enumerate(rows, above + 2):
                if any(map(str.strip, cells[len(header) :])):
                    raise csv.Error(f"it has {len(cells)} cells, and the header {len(header)}")
                cells += [""] * (len(header) - len(cells))
                # Files that were joined end to end repeat their header.
                if normalised(cells[0]) != same[0] or [*map(normalised, cells)] != same:
                    yield f"row {number}", ["" if at is None else cells[at] for at in places]
        except csv.Error as error:
            row = number + (not str(error).startswith("it has"))
            raise UsageError(
                f"Cannot read row {row} of {path}: {error}. A cell that holds {delimiter!r}, a "
                "quote or a line break must be in quotes, with its own quotes doubled."
            ) from None


def _find_header(lines: Sequence[str], wanted: _Wanted) -> tuple[str, int, list[str]]:
    """The first line that names the columns gives the delimiter. Otherwise, the nearest to that."""
    # A file of one column has no delimiter to show, so its name decides.
    delimiters = _DELIMITERS if wanted.path.suffix.lower() == ".csv" else _DELIMITERS[::-1]
    candidates = [
        (delimiter, above, next(_rows([line[: csv.field_size_limit()]], delimiter), []))
        for above, line in enumerate(lines)
        for delimiter in delimiters
    ]

    def unlikeness(candidate: tuple[str, int, list[str]]) -> tuple[int, bool, int, int]:
        _, above, cells = candidate
        filled = sum(map(bool, cells))
        return len(wanted.missing_from(cells)), filled < 2, above, -filled

    return min(candidates, key=unlikeness, default=(",", 0, []))


def _lines_after(file: TextIO, above: int) -> Iterator[str]:
    file.seek(0)
    return islice(file, above + 1, None)


def _has_bare_quotes(lines: Iterable[str], width: int) -> bool:
    """Tab-separated files are often written with no quoting. Each line is then a whole row."""
    found = False
    for line in filter(str.strip, lines):
        cells = line.split("\t")
        if len(cells) != width:
            return False
        found = found or any('"' in one and not _QUOTED.fullmatch(one.strip()) for one in cells)
    return found


def _rows(lines: Iterable[str], delimiter: str, **dialect: Any) -> Iterator[list[str]]:
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=True, **dialect)


def _json_lines(path: Path, wanted: _Wanted) -> Iterator[tuple[str, list[str]]]:
    def objects(file: TextIO) -> Iterator[tuple[str, Any]]:
        for number, line in enumerate(file, 1):
            if line.strip():
                try:
                    yield f"line {number}", _parse_json(line)
                except json.JSONDecodeError as error:
                    raise UsageError(
                        f"Line {number} of {path} is not JSON ({error.msg}). Each line must be "
                        "one whole object. A list of objects belongs in a .json file."
                    ) from None

    with _open(path) as file:
        yield from _from_objects(objects(file), wanted)


def _json(path: Path, wanted: _Wanted) -> Iterator[tuple[str, list[str]]]:
    try:
        with _open(path) as file:
            items = _parse_json(file.read())
    except json.JSONDecodeError as error:
        if error.msg == "Extra data":  # As `datasets` saves a .json file.
            return _json_lines(path, wanted)
        raise
    if isinstance(items, dict):
        lists = [value for value in items.values() if isinstance(value, list)]
        items = lists[0] if len(lists) == 1 else None
    if not isinstance(items, list):
        raise UsageError(f"{path} must hold a list of objects, one for each row. Save it so.")
    return _from_objects(((f"item {at}", item) for at, item in enumerate(items, 1)), wanted)


def _from_objects(
    objects: Iterable[tuple[str, Any]], wanted: _Wanted
) -> Iterator[tuple[str, list[str]]]:
    seen: dict[str, None] = {}
    lenient = wanted._replace(optional=len(wanted.names) + 1)  # One object may lack any key.
    layouts: dict[tuple[str, ...], list[int | None]] = {}
    for place, item in objects:
        if not isinstance(item, Mapping):
            raise UsageError(f"In {wanted.path}, {place} is not an object. Correct it.")
        keys, values = tuple(item), list(item.values())
        if keys not in layouts:
            layouts[keys] = lenient.places_in(keys)
            seen |= dict.fromkeys(keys)
        cells = [None if at is None else values[at] for at in layouts[keys]]
        if any(isinstance(cell, str) and _HALF_CHARACTER.search(cell) for cell in cells):
            raise UsageError(f"In {wanted.path}, {place} has half of an emoji's escape. Delete it.")
        if any(isinstance(cell, list | dict) for cell in cells):
            raise UsageError(
                f"In {wanted.path}, {place} has a list or an object for text. Flatten it."
            )
        yield (
            place,
            [
                cell if isinstance(cell, str) else "" if cell is None else json.dumps(cell)
                for cell in cells
            ],
        )
    wanted.places_in(list({normalised(key): key for key in seen}.values()))


def _parquet(path: Path, wanted: _Wanted) -> Iterator[tuple[str, list[str]]]:
    with pq.ParquetFile(path) as file:
        groups = map(file.metadata.row_group, range(file.metadata.num_row_groups))
        _check_size(path, sum(group.total_byte_size for group in groups), file.metadata.num_rows)
        header, number = file.schema_arrow.names, 0
        names = [None if at is None else header[at] for at in wanted.places_in(header)]
        for batch in file.iter_batches(columns=[name for name in names if name]):
            blank = [None] * len(batch)
            columns = [_as_texts(batch[name]) if name else blank for name in names]
            for cells in zip(*columns, strict=True):
                yield f"row {(number := number + 1)}", [cell or "" for cell in cells]


def _as_texts(column: Any) -> list[Any]:
    texts = column.cast(pa.large_string()).to_pylist()
    # pandas stores a missing number as NaN.
    return (
        [None if one == "nan" else one for one in texts]
        if pa.types.is_floating(column.type)
        else list(texts)
    )


def _parse_json(text: str) -> Any:
    return json.loads(text, parse_int=str, parse_float=str, parse_constant=lambda _: None)


def _open(path: Path) -> TextIO:
    return path.open(encoding="utf-8-sig")


def _check_size(path: Path, size: int, rows: int) -> None:
    if size > MOST_BYTES or rows > MOST_ROWS:
        raise UsageError(
            f"{path} is past the limit of 1 GiB and {MOST_ROWS:,} rows. Selection uses a few "
            "thousand rows at most, so give it a sample."
        )


@contextmanager
def _errors(path: Path) -> Iterator[None]:
    try:
        yield
    except UnicodeDecodeError:
        raise UsageError(
            f'{path} is not UTF-8 text. Save it again as UTF-8: in a spreadsheet, as "CSV UTF-8".'
        ) from None
    except (OSError, ValueError, csv.Error, pa.ArrowException) as error:
        cause = getattr(error, "strerror", None) or error
        raise UsageError(f"Cannot read {path}: {cause}. Correct the file or its name.") from None


_READERS = {
    **dict.fromkeys((".csv", ".tsv", ".txt"), _delimited),
    **dict.fromkeys((".jsonl", ".ndjson"), _json_lines),
    ".json": _json,
    ".parquet": _parquet,
}
