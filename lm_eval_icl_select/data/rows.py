"""The rows of a split, and seeded orders of them that depend on content and not on position."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import datasets
import numpy as np
from numpy.typing import NDArray

from lm_eval_icl_select._util.hashing import digest
from lm_eval_icl_select.core.example import Example
from lm_eval_icl_select.data.documents import Documents

_ROWS_PER_READ = 500

Render = Callable[[dict[str, Any]], Example]
"""A function that renders a document with the task's template."""


class Row(dict[str, Any]):
    """A document, with a cache of its rendered forms.

    Attributes:
        key: A hash of the raw input columns, which finds the row again without rendering it.
        rendered: A cache for the code that builds prompts.
        false_label: If set, the label to show in the prompt in place of the true one.
    """

    def __init__(self, doc: dict[str, Any], render: Render, key: str = "") -> None:
        super().__init__(doc)
        self.key = key
        self.rendered: dict[tuple[str, object], Any] = {}
        self.shown_label: int | None = None
        self._render = render

    @cached_property
    def example(self) -> Example:
        return self._render(self)

    def relabelled(self, label: int) -> Row:
        """Return a copy that is shown with `label` in place of its true label."""
        row = Row(self, self._render, self.key)
        row.shown_label = label
        return row


@dataclass
class Stratum:
    """A group of rows, usually those with one label. `size` counts them before any filtering."""

    size: int
    rows: Iterator[Row]


class SplitTable:
    """One split of a data set. A row is rendered only when a draw reaches it.

    Args:
        dataset: The documents.
        input_columns: The columns that are hashed into each row's key.
        label_columns: The columns that determine the label. Empty if each row has its own choices,
            so that labels cannot be compared between rows.
        render: Renders a document.
        shows_missing_value: Whether the template would print a missing value for a row.
    """

    def __init__(
        self,
        dataset: datasets.Dataset | Documents,
        input_columns: Sequence[str],
        label_columns: Sequence[str],
        render: Render,
        shows_missing_value: Callable[[Row], bool] = lambda row: False,
    ) -> None:
        self.shows_missing_value = shows_missing_value
        self._dataset = dataset if isinstance(dataset, Documents) else Documents([dataset])
        self._input_columns = input_columns
        self._label_columns = label_columns
        self._render = render
        self._rows: dict[int, Row] = {}

    def __len__(self) -> int:
        return len(self._dataset)

    def order(self, seed: object) -> NDArray[np.intp]:
        """Return the row indices, sorted by a hash of the seed and each row's key."""
        return np.argsort(_splitmix64(self._keys ^ np.uint64(int(digest(seed), 16))), kind="stable")

    def strata(self, seed: object, by_label: bool) -> dict[int | None, Stratum]:
        """Return the labelled rows in the seed's order, by label or as one stratum under None."""
        order = self.order(seed)
        if not (by_label and self._label_columns):
            return {None: Stratum(len(order), self._labelled(order))}
        groups = {label: order[self._labels[order] == label] for label in np.unique(self._labels)}
        return {
            int(label): Stratum(len(group), self._labelled(group))
            for label, group in groups.items()
            if label >= 0
        }

    def find(self, keys: Sequence[str]) -> dict[str, list[Row]]:
        """Return the rows for each key, labelled ones first. Skip any with a missing value."""
        key_values = np.array([int(key, 16) for key in keys], dtype=np.uint64)
        rows_by_key = defaultdict(list)
        rows = map(self.row, np.flatnonzero(np.isin(self._keys, key_values)).tolist())
        usable = (row for row in rows if not self.shows_missing_value(row))
        for row in sorted(usable, key=lambda row: row.example.label is None):
            rows_by_key[row.key].append(row)
        return rows_by_key

    def _labelled(self, indices: NDArray[np.intp]) -> Iterator[Row]:
        return (row for row in self.rows(indices) if row.example.label is not None)

    def owns(self, row: Row) -> bool:
        """Return whether this very `Row` object came from this table."""
        return any(loaded is row for loaded in self._rows.values())

    def row(self, index: int) -> Row:
        """Return the row at `index`. Each call returns the same object."""
        if index not in self._rows:
            self._add(index, self._dataset[index])
        return self._rows[index]

    def rows(self, indices: NDArray[np.intp]) -> Iterator[Row]:
        """Yield the rows at `indices`, reading them a batch at a time."""
        for start in range(0, len(indices), _ROWS_PER_READ):
            batch = indices[start : start + _ROWS_PER_READ].tolist()
            for index, doc in self._dataset.take([i for i in batch if i not in self._rows]):
                self._add(index, doc)
            yield from map(self._rows.__getitem__, batch)

    def _add(self, index: int, doc: dict[str, Any]) -> None:
        self._rows[index] = Row(doc, self._render, f"{self._keys[index]:016x}")

    @cached_property
    def _keys(self) -> NDArray[np.uint64]:
        inputs = self._dataset.values(self._input_columns)
        hashes = (int(digest(values), 16) for values in inputs)
        return np.fromiter(hashes, dtype=np.uint64, count=len(self._dataset))

    @cached_property
    def _labels(self) -> NDArray[np.intp]:
        """Each row's label, or -1. Only one row is rendered for each distinct raw label."""
        label_by_value: dict[str, int] = {}
        labels = np.empty(len(self._dataset), dtype=np.intp)
        for index, values in enumerate(map(repr, self._dataset.values(self._label_columns))):
            if values not in label_by_value:
                label = self.row(index).example.label
                label_by_value[values] = -1 if label is None else label
            labels[index] = label_by_value[values]
        return labels


def _splitmix64(values: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """Mix the bits with the SplitMix64 finaliser, so that each seed gives an unrelated order."""
    values = (values ^ (values >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return values ^ (values >> np.uint64(31))
