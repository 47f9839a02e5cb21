"""The interface of a task's pool, dev and test sets, and the stratified sampler that draws them."""

from __future__ import annotations

import heapq
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from random import Random
from typing import Any, NamedTuple, TypeVar
from weakref import WeakValueDictionary

from lm_eval_icl_select._util.hashing import digest
from lm_eval_icl_select.data.deduplication import NearDuplicateIndex
from lm_eval_icl_select.data.documents import Documents
from lm_eval_icl_select.data.rows import Row, SplitTable, Stratum

T = TypeVar("T")


@dataclass(frozen=True)
class DrawnRows:
    """The pool and the dev set of one draw."""

    pool: list[Row]
    dev: list[Row]
    repeats_of_test: int | None = None
    """The number of rows that were skipped as duplicates or near duplicates of a test row."""


class Sizes(NamedTuple):
    """The numbers of rows in the pool and in the dev set."""

    pool: int
    dev: int


class Splits(ABC):
    """A task's fixed test set, and seeded draws of pool and dev. No two sets share a question."""

    labels: tuple[str, ...] | None
    """The choices, if every question has the same ones, and otherwise None."""
    sizes: Sizes
    """The default sizes of the pool and the dev set."""
    allows_unlabelled = False
    """Whether the pool may hold unlabelled rows, for a selector that reads no labels."""
    pool_can_be_queries = True
    """Whether pool rows can be rendered as queries. False if only few-shot templates fit them."""
    _pool_table: SplitTable
    _dev_table: SplitTable | None

    @property
    @abstractmethod
    def test(self) -> list[Row]:
        """The test rows, in the order that they are evaluated."""

    @abstractmethod
    def draw(self, pool_size: int, dev_size: int, seed: int, stratified: bool) -> DrawnRows:
        """Draw a pool and a dev set. With `stratified`, the pool is stratified by label."""

    @abstractmethod
    def draw_dev(self, size: int, seed: int, pool: Sequence[Row]) -> list[Row]:
        """Draw a stratified dev set that shares no question with `pool`."""

    @abstractmethod
    def whole_pool(self, limit: int) -> DrawnRows:
        """Return every labelled row that can be an example, or a fixed sample of `limit` of them.

        Its `dev` is empty. The pool holds the rows of any dev set that is drawn from its split.
        """

    def cached(self, key: Hashable, compute: Callable[[], T]) -> T:
        """Return `compute()`, which is called once for each key while these splits are in use."""
        if key not in self._derived:
            self._derived[key] = compute()
        result: T = self._derived[key]
        return result

    def is_in_test_set(self, row: Row) -> bool:
        """Return whether `row` is a test row or a near duplicate of one."""
        return self._test_index.has_duplicate_of(*self._question(row))

    def find_in_pool_split(self, keys: Sequence[str]) -> Mapping[str, list[Row]]:
        """Look rows up by key, in the split that the pool is drawn from."""
        return self._pool_table.find(keys)

    def find_in_dev_split(self, keys: Sequence[str]) -> Mapping[str, list[Row]]:
        """Look rows up by key, in the split that the dev set is drawn from."""
        return {} if self._dev_table is None else self._dev_table.find(keys)

    @cached_property
    def _derived(self) -> dict[Hashable, Any]:
        return {}

    @cached_property
    def _test_index(self) -> NearDuplicateIndex:
        return NearDuplicateIndex(map(self._question, self.test))

    def _question(self, row: Row) -> tuple[str, tuple[str, ...]]:
        """Return the input and the choices by which a row is compared with others."""
        return row.example.text, row.example.choices


_SHARED_SPLITS: WeakValueDictionary[str, Splits] = WeakValueDictionary()


def interleave(
    strata: Mapping[int | None, Stratum],
    size: int,
    excluded: Sequence[Row],
    balanced: bool,
    seed: object = None,
) -> list[Row]:
    """Take `size` distinct rows from the strata, so that every prefix is a stratified sample.

    Args:
        strata: The rows of each label, in the order to take them.
        size: The number of rows to take. Fewer are returned if the strata run out.
        excluded: Rows whose questions must not be taken.
        balanced: Whether labels get equal weight, and not weight in proportion to their size.
        seed: If there are more labels than `size`, this draws the labels that get a row, in
            proportion to their weight. With no seed, the first labels get one.
    """
    seen = {row.example.id for row in excluded}

    def priority(label: int | None, weight: int) -> float:
        if seed is None or len(strata) <= size:
            return label or 0
        # Sorting by these exponential keys is weighted sampling without replacement.
        return -math.log(1 - Random(digest(["labels", seed, label])).random()) / max(weight, 1)

    def positioned_rows(label: int | None, stratum: Stratum) -> Iterator[tuple[float, float, Row]]:
        weight = 1 if balanced else stratum.size
        tie_break, taken = priority(label, weight), 0
        for row in stratum.rows:
            if row.example.id not in seen:
                seen.add(row.example.id)
                # Each label's first row comes at the start, however rare the label is.
                position = (taken + 0.5) / weight if taken else 0
                yield position, tie_break, row
                taken += 1

    merged = heapq.merge(*(positioned_rows(label, stratum) for label, stratum in strata.items()))
    return [row for _, _, row in islice(merged, size)]


def share_splits(
    splits: Splits, config: Any, settings: object, sources: Sequence[Documents]
) -> Splits:
    """Return the live `Splits` that has the same template and data, or else `splits`.

    Each selector is a task of its own. Sharing lets them read and deduplicate the data only once.
    """
    ignored = dict.fromkeys(("task", "task_alias", "metadata", "num_fewshot"))
    content = [source.fingerprint for source in sources]
    key = digest([repr({**config.to_dict(), **ignored}), settings, content])
    return _SHARED_SPLITS.setdefault(key, splits)
