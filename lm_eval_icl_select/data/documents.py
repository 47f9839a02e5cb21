"""`Documents`, which reads several splits or lists of samples as one sequence."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate, pairwise
from typing import Any

import datasets

from lm_eval_icl_select._util.hashing import digest


class Documents:
    """A concatenation of data sets and lists of samples, in which each keeps its own columns.

    A single Arrow table would drop any key that the first sample lacks, and fill gaps with None.
    """

    def __init__(self, parts: Sequence[datasets.Dataset | list[dict[str, Any]]]) -> None:
        self._parts = parts
        self._starts = [0, *accumulate(map(len, parts))]

    @classmethod
    def joined(cls, sources: Mapping[str, Documents], column: str) -> Documents:
        """Concatenate the named sources, with each document's source name in a new column."""
        return cls(
            [
                [{**sample, column: name} for sample in part]
                if isinstance(part, list)
                else part.add_column(column, [name] * len(part))
                for name, source in sources.items()
                for part in source._parts
                if len(part)
            ]
        )

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, index: int) -> dict[str, Any]:
        part = bisect_right(self._starts, index) - 1
        return dict(self._parts[part][index - self._starts[part]])

    def take(self, indices: Sequence[int]) -> Iterator[tuple[int, dict[str, Any]]]:
        """Yield these documents with their indices. Reading many at once is far faster."""
        for part, (start, stop) in zip(self._parts, pairwise(self._starts), strict=True):
            local = sorted(index - start for index in indices if start <= index < stop)
            if isinstance(part, list):
                yield from ((start + index, dict(part[index])) for index in local)
            elif local:
                columns = part[local]
                for index, *values in zip(local, *columns.values(), strict=True):
                    yield start + index, dict(zip(columns, values, strict=True))

    @property
    def column_names(self) -> list[str]:
        return list(dict.fromkeys(name for part in self._parts for name in _columns(part)))

    @property
    def fingerprint(self) -> str:
        """A hash of the content, which reuses the fingerprints that `datasets` keeps."""
        return digest(
            [repr(part) if isinstance(part, list) else part._fingerprint for part in self._parts]
        )

    def values(self, columns: Sequence[str]) -> Iterator[tuple[Any, ...]]:
        """Yield each document's values in `columns`, or all its values if it has none of them."""
        for part in self._parts:
            available = _columns(part)
            names = [name for name in columns if name in available] or sorted(available)
            if isinstance(part, list):
                yield from zip(*(_column_of_samples(part, name) for name in names), strict=True)
            else:
                for batch in part.select_columns(names).iter(batch_size=10_000):
                    yield from zip(*(batch[name] for name in names), strict=True)


def _columns(part: datasets.Dataset | list[dict[str, Any]]) -> list[str]:
    if isinstance(part, list):
        return list(dict.fromkeys(name for sample in part for name in sample))
    return list(part.column_names)


def _column_of_samples(samples: Sequence[dict[str, Any]], name: str) -> list[Any]:
    """Return one column of the samples, as strings if it mixes strings with other types.

    Stored row keys were hashed from this form, so it must not change.
    """
    values = [sample.get(name) for sample in samples]
    if any(isinstance(value, str) for value in values):
        return [None if value is None else str(value) for value in values]
    return values
