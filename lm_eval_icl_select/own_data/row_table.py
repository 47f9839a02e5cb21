"""The usable rows of one of a task's files as Arrow tables, each with its label and its hash."""

from __future__ import annotations

from collections.abc import Iterator
from difflib import get_close_matches
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from lm_eval_icl_select.core.example import LOCATION_COLUMN
from lm_eval_icl_select.errors import UsageError
from lm_eval_icl_select.own_data.columns import Columns, normalised
from lm_eval_icl_select.own_data.data_file import (
    SPREADSHEET_ERRORS,
    DataFile,
    FileRow,
    TestFile,
    read_rows,
)
from lm_eval_icl_select.own_data.row_warnings import RowIssue, RowWarnings

LABEL_COLUMN = "label"
"""The column of each row's index in `labels`, or of its free-text answer."""
HASH_COLUMN = "row hash"  # Not an identifier, so no input column has this name.
NO_LABEL = -1
_ROWS_PER_BATCH = 50_000
_MAX_LISTED_LABELS = 20


class UnknownLabelError(UsageError):
    """A row's label is not one of the task's. `cause` is the message without how to add it."""

    def __init__(self, cause: str) -> None:
        super().__init__(
            f"{cause}, or add it at the end of both `labels` and `doc_to_choice` in the task's "
            "YAML."
        )
        self.cause = cause


def read_tables(
    path: Path, data_file: DataFile, test_file: TestFile | None, warnings: RowWarnings
) -> list[Any]:
    """Return the train rows and the test rows of `path`, which is the test file if one is given.

    Rows are converted a batch at a time, since they take a third of the memory in Arrow.
    """
    texts = [(name, pa.string()) for name in (*data_file.inputs, LOCATION_COLUMN)]
    label_type = pa.string() if data_file.free_text else pa.int64()
    schema = pa.schema([*texts, (LABEL_COLUMN, label_type), (HASH_COLUMN, pa.uint64())])
    records = (
        (*row.inputs, row.location, label, int(row.hash, 16), is_in_test_set)
        for row, label, is_in_test_set in _usable_rows(path, data_file, test_file, warnings)
    )
    train, test = [], []
    while chunk := list(islice(records, _ROWS_PER_BATCH)):
        *columns, is_in_test_set = map(list, zip(*chunk, strict=True))
        batch, mask = pa.record_batch(columns, schema=schema), np.array(is_in_test_set)
        train.append(batch.filter(~mask))
        test.append(batch.filter(mask))
    return [pa.Table.from_batches(batches, schema) for batches in (train, test)]


def _usable_rows(
    path: Path, data_file: DataFile, test_file: TestFile | None, warnings: RowWarnings
) -> Iterator[tuple[FileRow, int | str, bool]]:
    """Yield each row that belongs in a split, its label or answer, and whether it is a test row."""
    indices = {normalised(label): index for index, label in enumerate(data_file.labels)}
    has_labels = test_file is not None or data_file.candidates is None
    candidates = set() if has_labels else set(data_file.candidates or ())
    names = [*data_file.inputs.values(), data_file.label]
    columns, is_free_text = Columns(path, names, 0 if has_labels else 1), data_file.free_text
    for row in read_rows(columns, test_file or data_file, data_file.seed):
        if not any(row.inputs):
            warnings.add(RowIssue.NO_INPUT, row.location)
            continue
        if is_free_text:  # All answers count as one label, so the split is not stratified.
            label = 0 if row.has_answer else NO_LABEL
        else:
            label = indices.get(normalised(row.label), NO_LABEL)
        if label != NO_LABEL:
            if errors := SPREADSHEET_ERRORS.intersection([*row.inputs, row.label]):
                warnings.add(RowIssue.ERROR_KEPT, f"{row.location} ({min(errors)})")
        elif row.label in SPREADSHEET_ERRORS:
            warnings.add(RowIssue.ERROR_LABEL, f"{row.location} ({row.label})")
        elif row.label:
            raise _unknown_label_error(path, row, data_file.labels)
        elif has_labels:
            warnings.add(RowIssue.NO_LABEL, row.location)
        if row.hash in candidates:
            yield row, label, False
        elif label == NO_LABEL:
            continue
        elif has_labels:
            is_in_test_set = test_file is not None or data_file.is_in_test_set(row.hash, label)
            yield row, row.label if is_free_text else label, is_in_test_set
        elif data_file.test_file:
            warnings.add(RowIssue.NOT_A_CANDIDATE, row.location)
        else:
            yield row, label, True


def _unknown_label_error(path: Path, row: FileRow, labels: list[str]) -> UsageError:
    similar = get_close_matches(row.label, labels, n=1)
    hint = f" (to {similar[0]}?)" if similar else ""
    is_short = len(labels) <= _MAX_LISTED_LABELS
    known = ", ".join(labels) if is_short else f"the task's {len(labels)} labels"
    return UnknownLabelError(
        f"In {path}, {row.location} has the label {row.label[:60]!r}, which is not one of "
        f"{known}. Correct it{hint}"
    )
