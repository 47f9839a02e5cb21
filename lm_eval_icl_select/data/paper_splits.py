"""The splits of the papers' templates, which sample the test set as well."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain

from lm_eval_icl_select.data.rows import Row, SplitTable, Stratum
from lm_eval_icl_select.data.splits import DrawnRows, Sizes, Splits, interleave


@dataclass(eq=False, repr=False)
class PaperSplits(Splits):
    """The splits of a template from the papers.

    The test set is fixed first. It depends on no seed, nor on the size of the pool or the dev set.
    """

    train: SplitTable
    held_out: SplitTable
    """The split that the test set is drawn from."""
    test_size: int
    dev_reserve: int
    """The number of held-out rows to reserve for dev sets.

    If it is not 0, the test set is drawn from the other held-out rows and topped up from `train`.
    If it is 0, the test set has held-out rows only, and the dev set is drawn from `train`.
    """
    balanced: bool
    """Whether each set has its labels in equal numbers."""
    sizes: Sizes
    labels: tuple[str, ...] | None

    def __post_init__(self) -> None:
        self._pool_table = self.train
        self._dev_table = self.held_out if self.dev_reserve else self.train

    @cached_property
    def test(self) -> list[Row]:
        strata = self.held_out.strata("test", by_label=self.balanced)
        if self.dev_reserve:
            for label, extra in self.train.strata("test", by_label=self.balanced).items():
                first = strata.get(label, Stratum(0, iter(())))
                strata[label] = Stratum(first.size + extra.size, chain(first.rows, extra.rows))
        return interleave(strata, self.test_size, self._reserved, self.balanced)

    def draw(self, pool_size: int, dev_size: int, seed: int, stratified: bool) -> DrawnRows:
        skipped: set[int] = set()
        strata = self._candidates(self.train, ["pool", seed], stratified, skipped)
        pool = interleave(strata, pool_size, self._reserved, self.balanced, ["pool", seed])
        dev = self._draw_dev(dev_size, seed, pool, skipped)
        return DrawnRows(pool, dev, self._count_duplicates(skipped))

    def whole_pool(self, limit: int) -> DrawnRows:
        skipped: set[int] = set()
        strata = self._candidates(self.train, "whole pool", False, skipped)
        pool = interleave(strata, limit, self._reserved, balanced=False)
        return DrawnRows(pool, [], self._count_duplicates(skipped))

    def draw_dev(self, size: int, seed: int, pool: Sequence[Row]) -> list[Row]:
        return self._draw_dev(size, seed, pool, skipped=set())

    def _count_duplicates(self, skipped: set[int]) -> int | None:
        # Test rows that came from train were skipped too, but they are not duplicates.
        return len(skipped - set(map(id, self.test))) or None

    @cached_property
    def _reserved(self) -> list[Row]:
        """The held-out rows that are reserved for dev sets."""
        strata = self.held_out.strata("dev", by_label=True)
        return interleave(strata, self.dev_reserve, [], self.balanced)

    def _draw_dev(self, size: int, seed: int, pool: Sequence[Row], skipped: set[int]) -> list[Row]:
        if not self.dev_reserve:
            strata = self._candidates(self.train, ["dev", seed], True, skipped)
            return interleave(strata, size, pool, self.balanced, ["dev", seed])
        reserved = {row.key for row in self._reserved}
        strata = self._candidates(self.held_out, ["dev", seed], True, skipped, reserved)
        return interleave(strata, min(size, len(reserved)), [], self.balanced, ["dev", seed])

    def _candidates(
        self,
        table: SplitTable,
        seed: object,
        by_label: bool,
        skipped: set[int],
        keys: set[str] | None = None,
    ) -> dict[int | None, Stratum]:
        """Return the strata of rows that may be in the pool or dev set.

        If `keys` is given, only rows with those keys are included. As the strata are consumed, the
        `id` of each row that duplicates a test row is added to `skipped`.
        """

        def usable(rows: Iterator[Row]) -> Iterator[Row]:
            for row in rows:
                if (keys is not None and row.key not in keys) or table.shows_missing_value(row):
                    continue
                if self.is_in_test_set(row):
                    skipped.add(id(row))
                else:
                    yield row

        strata = table.strata(seed, by_label)
        return {label: Stratum(group.size, usable(group.rows)) for label, group in strata.items()}
