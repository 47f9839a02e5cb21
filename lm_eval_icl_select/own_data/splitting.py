"""The division of a user's file into a train split in file order and a shuffled test split."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from difflib import get_close_matches
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from lm_eval_icl_select._util.hashing import digest
from lm_eval_icl_select.core.example import LOCATION_COLUMN
from lm_eval_icl_select.errors import UsageError
from lm_eval_icl_select.own_data.columns import Columns, normalised
from lm_eval_icl_select.own_data.data_file import (
    SPREADSHEET_ERRORS,
    DataFile,
    FileRow,
    as_fraction,
    read_rows,
)
from lm_eval_icl_select.own_data.label_stats import MAX_RARE_ROWS
from lm_eval_icl_select.own_data.row_warnings import RowIssue, RowWarnings

LABEL_COLUMN = "label"
_HASH_COLUMN = "row hash"  # Not an identifier, so no input column has this name.
_NO_LABEL = -1
_ROWS_PER_BATCH = 50_000


def read_splits(path: Path, data_file: DataFile) -> dict[str, Any]:
    """Return the `train` and `test` splits as Arrow tables, and warn of suspect rows."""
    warnings = RowWarnings()
    train, test = _to_arrow(_usable_rows(path, data_file, warnings), data_file)

    table = pa.concat_tables([train, test]).drop_columns(list(data_file.inputs))  # Copies nothing.
    hashes, labels = table[_HASH_COLUMN].to_numpy(), table[LABEL_COLUMN].to_numpy()
    is_in_test_set = np.arange(len(table)) >= len(train)
    is_conflict = np.isin(hashes, _hashes_with_two_labels(hashes, labels))
    _warn_of_conflicts(table.filter(is_conflict), data_file, warnings)
    if data_file.candidates is None:
        _warn_of_rare_labels(table, data_file, warnings)
    warnings.log(path)

    # If a text with conflicting labels is in the test split, drop its rows from both splits, so
    # that it does not become an example either.
    is_kept = ~np.isin(hashes, hashes[is_conflict & is_in_test_set])
    tested = np.flatnonzero(is_in_test_set & is_kept)
    order = _stratified_order(hashes[tested].tolist(), labels[tested].tolist(), data_file.seed)
    test = test.take(tested[order] - len(train))
    if not is_kept[~is_in_test_set].all():  # Filtering copies the rows.
        train = train.filter(is_kept[~is_in_test_set])
    return {"train": train.drop_columns(_HASH_COLUMN), "test": test.drop_columns(_HASH_COLUMN)}


def _to_arrow(rows: Iterator[tuple[FileRow, int, bool]], data_file: DataFile) -> list[Any]:
    """Return the train table and the test table.

    Rows are converted a batch at a time, since they take a third of the memory in Arrow.
    """
    texts = [(name, pa.string()) for name in (*data_file.inputs, LOCATION_COLUMN)]
    schema = pa.schema([*texts, (LABEL_COLUMN, pa.int64()), (_HASH_COLUMN, pa.uint64())])
    records = (
        (*row.inputs, row.location, label, int(row.hash, 16), is_in_test_set)
        for row, label, is_in_test_set in rows
    )
    train, test = [], []
    while chunk := list(islice(records, _ROWS_PER_BATCH)):
        *columns, is_in_test_set = map(list, zip(*chunk, strict=True))
        batch, mask = pa.record_batch(columns, schema=schema), np.array(is_in_test_set)
        train.append(batch.filter(~mask))
        test.append(batch.filter(mask))
    return [pa.Table.from_batches(batches, schema) for batches in (train, test)]


def _usable_rows(
    path: Path, data_file: DataFile, warnings: RowWarnings
) -> Iterator[tuple[FileRow, int, bool]]:
    """Yield each row that belongs in a split, its label's index, and whether it is a test row."""
    indices = {normalised(label): index for index, label in enumerate(data_file.labels)}
    has_labels, candidates = data_file.candidates is None, set(data_file.candidates or ())
    names = [*data_file.inputs.values(), data_file.label]
    columns = Columns(path, names, optional=0 if has_labels else 1)
    for row in read_rows(columns, data_file, data_file.seed):
        if not any(row.inputs):
            warnings.add(RowIssue.NO_INPUT, row.location)
            continue
        label = indices.get(normalised(row.label), _NO_LABEL)
        if label != _NO_LABEL:
            if errors := SPREADSHEET_ERRORS.intersection([*row.inputs, row.label]):
                warnings.add(RowIssue.ERROR_KEPT, f"{row.location} ({min(errors)})")
        elif row.label in SPREADSHEET_ERRORS:
            warnings.add(RowIssue.ERROR_LABEL, f"{row.location} ({row.label})")
        elif row.label:
            raise _unknown_label_error(path, row, data_file)
        elif has_labels:
            warnings.add(RowIssue.NO_LABEL, row.location)
        if row.hash in candidates:
            yield row, label, False
        elif label != _NO_LABEL:
            yield row, label, not has_labels or data_file.is_in_test_set(row.hash, label)


def _hashes_with_two_labels(
    hashes: NDArray[np.uint64], labels: NDArray[np.int64]
) -> NDArray[np.uint64]:
    """Return the hashes of the inputs that appear with more than one label."""
    labelled = np.flatnonzero(labels != _NO_LABEL)
    by_hash = labelled[np.argsort(hashes[labelled])]
    hashes, labels = hashes[by_hash], labels[by_hash]
    return np.unique(hashes[1:][(hashes[1:] == hashes[:-1]) & (labels[1:] != labels[:-1])])


def _stratified_order(hashes: Sequence[int], labels: Sequence[int], seed: int) -> list[int]:
    """Return the row indices in a seeded order in which every prefix is a stratified sample.

    Each label's rows are shuffled, then spread evenly over the order from a random offset. Without
    the offset, a short prefix would never hold a rare label.
    """
    seen: Counter[int] = Counter()
    by_label = defaultdict(list)
    for index, (row_hash, label) in enumerate(zip(hashes, labels, strict=True)):
        seen[row_hash] += 1  # So that duplicates are not adjacent.
        by_label[label].append((digest([row_hash, seen[row_hash]]), index))
    positions = {}
    for label, rows in by_label.items():
        offset = as_fraction(digest([seed, label]))
        for rank, (_, index) in enumerate(sorted(rows)):
            positions[index] = (rank + offset) / len(rows)
    return sorted(positions, key=positions.__getitem__)


def _warn_of_conflicts(conflicts: Any, data_file: DataFile, warnings: RowWarnings) -> None:
    locations: dict[int, dict[int, str]] = defaultdict(dict)
    for row in conflicts.to_pylist():
        if row[LABEL_COLUMN] != _NO_LABEL:
            locations[row[_HASH_COLUMN]].setdefault(row[LABEL_COLUMN], row[LOCATION_COLUMN])
    for by_label in locations.values():
        rows = (f"{location} ({data_file.labels[label]})" for label, location in by_label.items())
        warnings.add(RowIssue.CONFLICT, " and ".join(rows))


def _warn_of_rare_labels(table: Any, data_file: DataFile, warnings: RowWarnings) -> None:
    labels = table[LABEL_COLUMN].to_numpy()
    for label, count in enumerate(np.bincount(labels)):
        if 0 < count <= MAX_RARE_ROWS:
            locations = " and ".join(table[LOCATION_COLUMN].filter(labels == label).to_pylist())
            warnings.add(RowIssue.RARE_LABEL, f"{data_file.labels[label][:60]!r} in {locations}")


def _unknown_label_error(path: Path, row: FileRow, data_file: DataFile) -> UsageError:
    similar = get_close_matches(row.label, data_file.labels, n=1)
    hint = f" (to {similar[0]}?)" if similar else ""
    return UsageError(
        f"In {path}, {row.location} has the label {row.label[:60]!r}, which is not one of "
        f"{', '.join(data_file.labels)}. Correct it{hint}, or add it at the end of both `labels` "
        "and `doc_to_choice` in the task's YAML."
    )
