"""The readers of JSON and JSON Lines."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Iterator
from typing import Any, TextIO

from lm_eval_icl_select.errors import UsageError
from lm_eval_icl_select.own_data.columns import Columns, Records, normalised

_LONE_SURROGATE = re.compile(r"[\ud800-\udfff]")


def read(text: TextIO, columns: Columns) -> Records:
    """Read a JSON document, or fall back to JSON Lines if it holds several."""
    try:
        items = _items(_parse(text.read()), columns)
    except json.JSONDecodeError as error:
        if error.msg != "Extra data":
            raise
        text.seek(0)
        return read_lines(text, columns)  # As `datasets` saves a .json file.
    return _from_objects(((f"item {n}", item) for n, item in enumerate(items, 1)), columns)


def read_lines(text: TextIO, columns: Columns) -> Records:
    """Read JSON Lines: one object on each line."""

    def objects() -> Iterator[tuple[str, Any]]:
        for number, line in enumerate(text, 1):
            try:
                if line.strip():
                    yield f"line {number}", _parse(line)
            except json.JSONDecodeError as error:
                raise UsageError(
                    f"Line {number} of {columns.path} is not JSON ({error.msg}). Each line must be "
                    "one whole object. A list of objects belongs in a .json file."
                ) from None

    return _from_objects(objects(), columns)


def _items(data: Any, columns: Columns) -> Iterable[Any]:
    """Return the rows of a JSON document. Comments name the `orient` of pandas' `to_json`."""
    if isinstance(data, list):  # records
        return data
    parts = list(data.values()) if isinstance(data, dict) else []
    lists = [part for part in parts if isinstance(part, list)]
    if len(lists) == 1 and all(isinstance(item, dict) for item in lists[0][:1]):  # table
        return lists[0]
    if lists and all(isinstance(data.get(key), list) for key in ("columns", "data")):  # split
        names = [str(name) for name in data["columns"]]
        return (
            dict(zip(names, row, strict=True)) if isinstance(row, list) else row
            for row in data["data"]
        )
    if parts and len(lists) == len(parts):  # A list for each column.
        return (dict(zip(data, row, strict=True)) for row in zip(*lists, strict=True))
    if not parts or not all(isinstance(part, dict) for part in parts):
        raise UsageError(
            f"{columns.path} must hold a list of objects, one for each row. Save it in that form."
        )
    if len(columns.missing_from(parts[0])) < len(columns.missing_from(data)):  # index
        return parts
    index = dict.fromkeys(key for part in parts for key in part)  # columns
    return ({name: column.get(key) for name, column in data.items()} for key in index)


def _from_objects(objects: Iterable[tuple[str, Any]], columns: Columns) -> Records:
    """Yield the columns of each object. At the end, raise if no object had a required column."""
    lenient = columns._replace(optional=len(columns.names) + 1)  # One object may lack any key.
    indices_by_keys: dict[tuple[str, ...], list[int | None]] = {}

    def error(location: str, problem: str) -> UsageError:
        return UsageError(f"In {columns.path}, {location} {problem}")

    for location, item in objects:
        if not isinstance(item, dict):
            raise error(location, "is not an object with keys. Correct it.")
        keys, values = tuple(item), list(item.values())
        if keys not in indices_by_keys:
            indices_by_keys[keys] = lenient.indices_in(keys)
        cells = ["" if index is None else values[index] for index in indices_by_keys[keys]]
        if any(isinstance(cell, str) and _LONE_SURROGATE.search(cell) for cell in cells):
            raise error(location, "has half of an emoji's escape. Delete it.")
        if any(isinstance(cell, list | dict) for cell in cells):
            raise error(location, "has a list or an object. Flatten it.")
        texts = [json.dumps(cell) if isinstance(cell, bool) else cell or "" for cell in cells]
        yield location, texts
    all_keys = {normalised(key): key for keys in indices_by_keys for key in keys}
    columns.indices_in(list(all_keys.values()))


def _parse(text: str) -> Any:
    """Parse JSON, keeping numbers as they were written. NaN and infinities become None."""
    return json.loads(text, parse_int=str, parse_float=str, parse_constant=lambda _: None)
