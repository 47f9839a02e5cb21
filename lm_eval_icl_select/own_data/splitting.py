"""Turn a file's rows into a train split in the file's order, and a shuffled test split."""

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
_HASH_COLUMN = "row hash"  # Not an identifier, so no input column has this name.
_NO_LABEL = -1
_ROWS_PER_BATCH = 50_000


def read_splits(path: Path, source: DataFile) -> dict[str, Any]:
    """An Arrow table for each of `train` and `test`. Doubtful rows are named in the log."""
    findings = Findings()
    train, test = _to_arrow(_usable_rows(path, source, findings), source)

    rows = pa.concat_tables([train, test]).drop_columns(list(source.inputs))  # Copies nothing.
    hashes, labels = rows[_HASH_COLUMN].to_numpy(), rows[LABEL_COLUMN].to_numpy()
    is_tested = np.arange(len(rows)) >= len(train)
    is_conflict = np.isin(hashes, _hashes_with_two_labels(hashes, labels))
    _note_conflicts(rows.filter(is_conflict), source, findings)
    if source.candidates is None:
        _note_rare_labels(rows, source, findings)
    findings.log(path)

    # A text that would be tested leaves both splits, so that it does not become an example instead.
    is_kept = ~np.isin(hashes, hashes[is_conflict & is_tested])
    tested = np.flatnonzero(is_tested & is_kept)
    order = _fair_order(hashes[tested].tolist(), labels[tested].tolist(), source.seed)
    test = test.take(tested[order] - len(train))
    if not is_kept[~is_tested].all():  # Filtering copies the rows.
        train = train.filter(is_kept[~is_tested])
    return {"train": train.drop_columns(_HASH_COLUMN), "test": test.drop_columns(_HASH_COLUMN)}


def _to_arrow(rows: Iterator[tuple[FileRow, int, bool]], source: DataFile) -> list[Any]:
    texts = [(name, pa.string()) for name in (*source.inputs, PLACE_COLUMN)]
    schema = pa.schema([*texts, (LABEL_COLUMN, pa.int64()), (_HASH_COLUMN, pa.uint64())])
    records = (
        (*row.inputs, row.place, label, int(row.hash, 16), is_tested)
        for row, label, is_tested in rows
    )
    train, test = [], []
    while chunk := list(islice(records, _ROWS_PER_BATCH)):
        *columns, is_tested = map(list, zip(*chunk, strict=True))
        batch, mask = pa.record_batch(columns, schema=schema), np.array(is_tested)
        train.append(batch.filter(~mask))
        test.append(batch.filter(mask))
    return [pa.Table.from_batches(batches, schema) for batches in (train, test)]


def _usable_rows(
    path: Path, source: DataFile, findings: Findings
) -> Iterator[tuple[FileRow, int, bool]]:
    """Each row that belongs in a split, with the index of its label and whether it is tested."""
    indices = {normalised(label): index for index, label in enumerate(source.labels)}
    has_labels, candidates = source.candidates is None, set(source.candidates or ())
    wanted = Columns(path, [*source.inputs.values(), source.label], optional=0 if has_labels else 1)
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


def _note_conflicts(conflicts: Any, source: DataFile, findings: Findings) -> None:
    places: dict[int, dict[int, str]] = defaultdict(dict)
    for row in conflicts.to_pylist():
        if row[LABEL_COLUMN] != _NO_LABEL:
            places[row[_HASH_COLUMN]].setdefault(row[LABEL_COLUMN], row[PLACE_COLUMN])
    for by_label in places.values():
        named = (f"{place} ({source.labels[label]})" for label, place in by_label.items())
        findings.add(Finding.CONFLICT, " and ".join(named))


def _note_rare_labels(rows: Any, source: DataFile, findings: Findings) -> None:
    labels = rows[LABEL_COLUMN].to_numpy()
    for label, count in enumerate(np.bincount(labels)):
        if 0 < count <= MAX_RARE_ROWS:
            places = " and ".join(rows[PLACE_COLUMN].filter(labels == label).to_pylist())
            findings.add(Finding.RARE_LABEL, f"{source.labels[label][:60]!r} in {places}")


def _unknown_label(path: Path, entry: FileRow, source: DataFile) -> UsageError:
    close = get_close_matches(entry.label, source.labels, n=1)
    return UsageError(
        f"In {path}, {entry.place} has the label {entry.label[:60]!r}, which is not one of "
        f"{', '.join(source.labels)}. Correct it{f' (to {close[0]}?)' if close else ''}, or add it "
        "at the end of both `labels` and `doc_to_choice` in the task's YAML."
    )
