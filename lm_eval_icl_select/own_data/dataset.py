"""Read the file anew for each command, so that added rows and labels need no further step."""

from __future__ import annotations

import functools
from difflib import get_close_matches
from pathlib import Path
from typing import Any

import datasets
import pyarrow as pa
from pydantic import ValidationError

from lm_eval_icl_select.digest import digest, sha256_of_file
from lm_eval_icl_select.errors import UsageError
from lm_eval_icl_select.files import first_problem
from lm_eval_icl_select.log import logger
from lm_eval_icl_select.own_data.reading import MOST_BYTES, normalised
from lm_eval_icl_select.own_data.source import Entry, Source, entries
from lm_eval_icl_select.pool import PLACE_COLUMN

LABEL_COLUMN = "label"
_ROWS_PER_BATCH = 50_000


def load(table: Any = None, config_source: str = "", **metadata: Any) -> dict[str, Any]:
    """lm-eval passes the YAML's `dataset_kwargs`, its path, and all the other metadata."""
    try:
        source = Source.model_validate(table)
    except ValidationError as error:
        raise UsageError(
            f"Correct dataset_kwargs.table in {config_source}. {first_problem(error)}."
        ) from None
    path = Path(config_source).parent / source.path
    is_readable = path.is_file() and path.stat().st_size <= MOST_BYTES
    return dict(_splits(path, source.model_dump_json(), is_readable and sha256_of_file(path)))


@functools.lru_cache(maxsize=1)  # Each selector is a task of its own, and each asks.
def _splits(path: Path, settings: str, content: object) -> dict[str, datasets.Dataset]:
    source = Source.model_validate_json(settings)
    places = {normalised(label): place for place, label in enumerate(source.labels)}
    candidates = set(source.candidates or ())
    names = [*source.inputs, PLACE_COLUMN]
    schema = pa.schema([*((name, pa.string()) for name in names), (LABEL_COLUMN, pa.int64())])
    splits = {"train": _Split(schema), "test": _Split(schema)}
    has_labels, unlabelled = source.candidates is None, 0
    for entry in entries(path, [*source.inputs.values()], source.label, source.seed, has_labels):
        label = places.get(normalised(entry.label), -1)
        if label < 0 and entry.label:
            raise _unknown_label(path, entry, source)
        if label < 0 and entry.lot not in candidates:
            unlabelled += 1
            continue
        is_tested = (
            source.is_tested(entry.lot, label) if has_labels else entry.lot not in candidates
        )
        splits["test" if is_tested else "train"].add((*entry.inputs, entry.place, label))
    if unlabelled and has_labels:
        logger.warning("%s: %d rows have no label, and are left out.", path.name, unlabelled)
    return {
        name: datasets.Dataset(split.table(), fingerprint=digest([settings, content, name]))
        for name, split in splits.items()
    }


class _Split:
    """Rows go into Arrow a batch at a time, where they take a third of the memory."""

    def __init__(self, schema: Any) -> None:
        self._schema = schema
        self._batches: list[Any] = []
        self._rows: list[tuple[Any, ...]] = []

    def add(self, row: tuple[Any, ...]) -> None:
        self._rows.append(row)
        if len(self._rows) == _ROWS_PER_BATCH:
            self._flush()

    def table(self) -> Any:
        self._flush()
        return pa.Table.from_batches(self._batches, self._schema)

    def _flush(self) -> None:
        if self._rows:
            columns = [list(column) for column in zip(*self._rows, strict=True)]
            self._batches.append(pa.record_batch(columns, schema=self._schema))
            self._rows = []


def _unknown_label(path: Path, entry: Entry, source: Source) -> UsageError:
    close = get_close_matches(entry.label, source.labels, n=1)
    return UsageError(
        f"In {path}, {entry.place} has the label {entry.label[:60]!r}, which is not one of "
        f"{', '.join(source.labels)}. Correct it{f' (to {close[0]}?)' if close else ''}, or add it "
        "at the end of both `labels` and `doc_to_choice` in the task's YAML."
    )
