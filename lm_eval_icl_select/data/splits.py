"""Pool, dev and test: three sets that share no question."""

from __future__ import annotations

import heapq
import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from random import Random
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

from lm_eval_icl_select._util.hashing import digest
from lm_eval_icl_select.data.deduplication import NearCopyIndex
from lm_eval_icl_select.data.documents import Documents
from lm_eval_icl_select.data.rows import Row, Stratum, Table


@dataclass(frozen=True)
class DrawnRows:
    pool: list[Row]
    dev: list[Row]
    repeats_of_test: int | None = None
    """How many rows were left out as copies or near copies of a test row."""


class Sizes(NamedTuple):
    pool: int
    dev: int


class Splits(ABC):
    labels: tuple[str, ...] | None
    sizes: Sizes
    takes_unlabelled = False
    pool_can_be_queries = True
    _pool_table: Table
    _dev_table: Table | None

    @property
    @abstractmethod
    def test(self) -> list[Row]: ...

    @abstractmethod
    def draw(self, pool_size: int, dev_size: int, seed: int, stratified: bool) -> DrawnRows: ...

    @abstractmethod
    def draw_dev(self, size: int, seed: int, pool: Sequence[Row]) -> list[Row]: ...

    def is_tested(self, row: Row) -> bool:
        return self._test_index.has_copy_of(*self._question(row))

    def find_in_pool_split(self, keys: Sequence[str]) -> Mapping[str, list[Row]]:
        return self._pool_table.find(keys)

    def find_in_dev_split(self, keys: Sequence[str]) -> Mapping[str, list[Row]]:
        return {} if self._dev_table is None else self._dev_table.find(keys)

    @cached_property
    def _test_index(self) -> NearCopyIndex:
        return NearCopyIndex(map(self._question, self.test))

    def _question(self, row: Row) -> tuple[str, tuple[str, ...]]:
        return row.example.text, row.example.choices


_SHARED_SPLITS: WeakValueDictionary[str, Splits] = WeakValueDictionary()


def interleave(
    strata: Mapping[int | None, Stratum],
    size: int,
    excluded: Sequence[Row],
    balanced: bool,
    seed: object = None,
) -> list[Row]:
    """Interleave the strata, so that the first n rows have the right mix for every n.

    With more labels than rows, `seed` draws the labels that get one, each in proportion to its
    weight. With no seed, the first labels do.
    """
    seen = {row.example.id for row in excluded}

    def priority(label: int | None, weight: int) -> float:
        if seed is None or len(strata) <= size:
            return label or 0
        # Sorting by these is weighted sampling without replacement.
        return -math.log(1 - Random(digest(["labels", seed, label])).random()) / max(weight, 1)

    def positioned_rows(label: int | None, stratum: Stratum) -> Iterator[tuple[float, float, Row]]:
        weight = 1 if balanced else stratum.size
        tie_break, taken = priority(label, weight), 0
        for row in stratum.rows:
            if row.example.id not in seen:
                seen.add(row.example.id)
                # Every label's first row comes at once, however rare the label is.
                position = (taken + 0.5) / weight if taken else 0
                yield position, tie_break, row
                taken += 1

    merged = heapq.merge(*(positioned_rows(label, stratum) for label, stratum in strata.items()))
    return [row for _, _, row in islice(merged, size)]


def shared(splits: Splits, config: Any, settings: object, sources: Sequence[Documents]) -> Splits:
    """The splits that another selector of this template has already, so data is read once."""
    ignored = dict.fromkeys(("task", "task_alias", "metadata", "num_fewshot"))
    content = [source.fingerprint for source in sources]
    key = digest([repr({**config.to_dict(), **ignored}), settings, content])
    return _SHARED_SPLITS.setdefault(key, splits)
