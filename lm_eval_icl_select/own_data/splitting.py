"""The division of a user's rows into a train split in file order and a shuffled test split."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from lm_eval_icl_select._util.hashing import digest
from lm_eval_icl_select.core.example import LOCATION_COLUMN
from lm_eval_icl_select.errors import UsageError
from lm_eval_icl_select.own_data.data_file import DataFile, TestFile, as_fraction
from lm_eval_icl_select.own_data.label_stats import MAX_RARE_ROWS
from lm_eval_icl_select.own_data.row_table import HASH_COLUMN, LABEL_COLUMN, NO_LABEL, read_tables
from lm_eval_icl_select.own_data.row_warnings import RowIssue, RowWarnings


def read_splits(path: Path, data_file: DataFile, test_path: Path | None = None) -> dict[str, Any]:
    """Return the `train` and `test` splits as Arrow tables, and warn of suspect rows.

    `test_path` is where `data_file.test_file` is, if there is one.
    """
    train, test = _split(path, data_file, None)
    if data_file.test_file and test_path:
        _, test = _split(test_path, data_file, data_file.test_file)
        if not len(test):
            raise UsageError(f"{test_path} has no row with an input and a label. Fill some in.")
        train = _without_copies(train, test, data_file, path, test_path)
        test = test.slice(0, data_file.test_file.rows)
    return {"train": train.drop_columns(HASH_COLUMN), "test": test.drop_columns(HASH_COLUMN)}


def _split(path: Path, data_file: DataFile, test_file: TestFile | None) -> tuple[Any, Any]:
    """Return the train rows and the test rows of one file. A test file has no train rows."""
    warnings = RowWarnings()
    train, test = read_tables(path, data_file, test_file, warnings)

    table = pa.concat_tables([train, test]).drop_columns(list(data_file.inputs))  # Copies nothing.
    hashes = table[HASH_COLUMN].to_numpy()
    if data_file.free_text:
        answers = table[LABEL_COLUMN].combine_chunks().dictionary_encode().indices.to_numpy()
        strata = np.zeros_like(answers)
    else:
        answers = strata = table[LABEL_COLUMN].to_numpy()
    is_in_test_set = np.arange(len(table)) >= len(train)
    is_conflict = np.isin(hashes, _hashes_with_two_labels(hashes, answers))
    _warn_of_conflicts(table.filter(is_conflict), data_file, warnings)
    if data_file.candidates is None and not (data_file.free_text or test_file):
        _warn_of_rare_labels(table, data_file, warnings)
    warnings.log(path)

    # If a text with conflicting labels is in the test split, drop its rows from both splits, so
    # that it does not become an example either.
    is_kept = ~np.isin(hashes, hashes[is_conflict & is_in_test_set])
    tested = np.flatnonzero(is_in_test_set & is_kept)
    order = _stratified_order(hashes[tested].tolist(), strata[tested].tolist(), data_file.seed)
    test = test.take(tested[order] - len(train))
    if not is_kept[~is_in_test_set].all():  # Filtering copies the rows.
        train = train.filter(is_kept[~is_in_test_set])
    return train, test


def _without_copies(train: Any, test: Any, data_file: DataFile, path: Path, test_path: Path) -> Any:
    """Return the train rows whose text is not in the test file.

    The plain task draws its examples from the whole train split, so they cannot stay there.
    """
    is_copy = np.isin(train[HASH_COLUMN].to_numpy(), test[HASH_COLUMN].to_numpy())
    if not is_copy.any():
        return train
    if is_copy.all():
        raise UsageError(
            f"Every row of {path} is also in {test_path}, which leaves no examples. Give a test "
            "file of other rows, or run `init` without --test_file to split one file."
        )
    tested = dict(zip(test[HASH_COLUMN].to_pylist(), test[LABEL_COLUMN].to_pylist(), strict=True))
    warnings = RowWarnings()
    for row in train.filter(is_copy).drop_columns(list(data_file.inputs)).to_pylist():
        location, here, there = row[LOCATION_COLUMN], row[LABEL_COLUMN], tested[row[HASH_COLUMN]]
        if here not in (there, NO_LABEL):
            location += f" ({_name(here, data_file)}, but {_name(there, data_file)} there)"
        warnings.add(RowIssue.TEST_COPY, location)
    warnings.log(path)
    return train.filter(~is_copy)


def _name(label: int | str, data_file: DataFile) -> str:
    """Return a label, or the start of a free-text answer, for a warning."""
    return repr(label[:60]) if isinstance(label, str) else data_file.labels[label]


def _hashes_with_two_labels(
    hashes: NDArray[np.uint64], labels: NDArray[np.int64]
) -> NDArray[np.uint64]:
    """Return the hashes of the inputs that appear with more than one label."""
    labelled = np.flatnonzero(labels != NO_LABEL)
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
    locations: dict[int, dict[int | str, str]] = defaultdict(dict)
    for row in conflicts.to_pylist():
        if row[LABEL_COLUMN] != NO_LABEL:
            locations[row[HASH_COLUMN]].setdefault(row[LABEL_COLUMN], row[LOCATION_COLUMN])
    for by_label in locations.values():
        rows = (f"{location} ({_name(label, data_file)})" for label, location in by_label.items())
        warnings.add(RowIssue.CONFLICT, " and ".join(rows))


def _warn_of_rare_labels(table: Any, data_file: DataFile, warnings: RowWarnings) -> None:
    labels = table[LABEL_COLUMN].to_numpy()
    for label, count in enumerate(np.bincount(labels)):
        if 0 < count <= MAX_RARE_ROWS:
            locations = " and ".join(table[LOCATION_COLUMN].filter(labels == label).to_pylist())
            warnings.add(RowIssue.RARE_LABEL, f"{data_file.labels[label][:60]!r} in {locations}")
