"""Turn a file's rows into a train split in the file's order, and a shuffled test split."""

from __future__ import annotations

from array import array
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from difflib import get_close_matches
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from lm_eval_icl_select._util.hashing import digest
from lm_eval_icl_select.core.example import PLACE_COLUMN
from lm_eval_icl_select.errors import UsageError
from lm_eval_icl_select.own_data.columns import Columns, normalised
from lm_eval_icl_select.own_data.findings import Finding, Findings
from lm_eval_icl_select.own_data.source import (
    SPREADSHEET_ERRORS,
    DataFile,
    FileRow,
    as_fraction,
    entries,
)
from lm_eval_icl_select.own_data.survey import MAX_RARE_ROWS

LABEL_COLUMN = "label"
_NO_LABEL = -1
_ROWS_PER_BATCH = 50_000


def read_splits(path: Path, source: DataFile) -> dict[str, Any]:
    """An Arrow table for each of `train` and `test`. Doubtful rows are named in the log."""
    findings = Findings()
    train, test = _Split(source), _Split(source)
    for entry, label, is_test_row in _usable_rows(path, source, findings):
        (test if is_test_row else train).add(entry, label)

    # Joining Arrow tables copies nothing.
    rows = pa.concat_tables([train.table(), test.table()])
    hashes = np.concatenate([np.asarray(split.hashes) for split in (train, test)])
    labels = rows[LABEL_COLUMN].to_numpy()
    is_tested = np.arange(len(rows)) >= len(train.hashes)
    is_conflict = np.isin(hashes, _hashes_with_two_labels(hashes, labels))
    _note_conflicts(rows, hashes, np.flatnonzero(is_conflict), source, findings)
    if source.candidates is None:
        _note_rare_labels(rows, labels, source, findings)
    findings.log(path)

    # A text that would be tested leaves both splits, so that it does not become an example instead.
    is_kept = ~np.isin(hashes, hashes[is_conflict & is_tested])
    tested = np.flatnonzero(is_tested & is_kept)
    order = _fair_order(hashes[tested].tolist(), labels[tested].tolist(), source.seed)
    is_train_kept = is_kept[~is_tested]
    return {
        "train": train.table() if is_train_kept.all() else train.table().filter(is_train_kept),
        "test": test.table().take(tested[order] - len(train.hashes)),
    }


class _Split:
    """Rows go into Arrow a batch at a time, where they take a third of the memory."""

    def __init__(self, source: DataFile) -> None:
        texts = [(name, pa.string()) for name in (*source.inputs, PLACE_COLUMN)]
        self._schema = pa.schema([*texts, (LABEL_COLUMN, pa.int64())])
        self._batches: list[Any] = []
        self._rows: list[tuple[Any, ...]] = []
        self.hashes = array("Q")

    def add(self, entry: FileRow, label: int) -> None:
        self._rows.append((*entry.inputs, entry.place, label))
        self.hashes.append(int(entry.hash, 16))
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


def _usable_rows(
    path: Path, source: DataFile, findings: Findings
) -> Iterator[tuple[FileRow, int, bool]]:
    """Each row that belongs in a split, with the index of its label and whether it is tested."""
    indices = {normalised(label): index for index, label in enumerate(source.labels)}
    has_labels, candidates = source.candidates is None, set(source.candidates or ())
    wanted = Columns(path, [*source.inputs.values(), source.label], optional=not has_labels)
    for entry in entries(wanted, source, source.seed):
        if not any(entry.inputs):
            findings.add(Finding.NO_INPUT, entry.place)
            continue
        label = indices.get(normalised(entry.label), _NO_LABEL)
        if label != _NO_LABEL:
            if errors := SPREADSHEET_ERRORS.intersection([*entry.inputs, entry.label]):
                findings.add(Finding.ERROR_KEPT, f"{entry.place} ({min(errors)})")
        elif entry.label in SPREADSHEET_ERRORS:
            findings.add(Finding.ERROR_LABEL, f"{entry.place} ({entry.label})")
        elif entry.label:
            raise _unknown_label(path, entry, source)
        elif has_labels:
            findings.add(Finding.NO_LABEL, entry.place)
        if entry.hash in candidates:
            yield entry, label, False
        elif label != _NO_LABEL:
            yield entry, label, not has_labels or source.is_tested(entry.hash, label)


def _hashes_with_two_labels(
    hashes: NDArray[np.uint64], labels: NDArray[np.int64]
) -> NDArray[np.uint64]:
    labelled = np.flatnonzero(labels != _NO_LABEL)
    by_hash = labelled[np.argsort(hashes[labelled])]
    hashes, labels = hashes[by_hash], labels[by_hash]
    return np.unique(hashes[1:][(hashes[1:] == hashes[:-1]) & (labels[1:] != labels[:-1])])


def _fair_order(hashes: Sequence[int], labels: Sequence[int], seed: int) -> list[int]:
    """Row indices in a seeded order, every prefix of which is a stratified sample.

    Each label's rows are shuffled, then spread evenly over the order from a random offset. Without
    the offset, a short prefix would never hold a rare label.
    """
    seen: Counter[int] = Counter()
    by_label = defaultdict(list)
    for index, (row_hash, label) in enumerate(zip(hashes, labels, strict=True)):
        seen[row_hash] += 1  # So that the repeats of a text do not come together.
        by_label[label].append((digest([row_hash, seen[row_hash]]), index))
    positions = {}
    for label, rows in by_label.items():
        offset = as_fraction(digest([seed, label]))
        for rank, (_, index) in enumerate(sorted(rows)):
            positions[index] = (rank + offset) / len(rows)
    return sorted(positions, key=positions.__getitem__)


def _note_conflicts(
    rows: Any,
    hashes: NDArray[np.uint64],
    indices: NDArray[np.intp],
    source: DataFile,
    findings: Findings,
) -> None:
    places: dict[int, dict[int, str]] = defaultdict(dict)
    for index in indices.tolist():
        if (label := rows[LABEL_COLUMN][index].as_py()) != _NO_LABEL:
            places[int(hashes[index])].setdefault(label, rows[PLACE_COLUMN][index].as_py())
    for by_label in places.values():
        named = (f"{place} ({source.labels[label]})" for label, place in by_label.items())
        findings.add(Finding.CONFLICT, " and ".join(named))


def _note_rare_labels(
    rows: Any, labels: NDArray[np.int64], source: DataFile, findings: Findings
) -> None:
    for label, count in enumerate(np.bincount(labels)):
        if 0 < count <= MAX_RARE_ROWS:
            places = (
                rows[PLACE_COLUMN][index].as_py() for index in np.flatnonzero(labels == label)
            )
            findings.add(
                Finding.RARE_LABEL, f"{source.labels[label][:60]!r} in {' and '.join(places)}"
            )


def _unknown_label(path: Path, entry: FileRow, source: DataFile) -> UsageError:
    close = get_close_matches(entry.label, source.labels, n=1)
    return UsageError(
        f"In {path}, {entry.place} has the label {entry.label[:60]!r}, which is not one of "
        f"{', '.join(source.labels)}. Correct it{f' (to {close[0]}?)' if close else ''}, or add it "
        "at the end of both `labels` and `doc_to_choice` in the task's YAML."
    )
