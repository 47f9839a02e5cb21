"""The papers' splits, in which the test set is drawn too."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain

from lm_eval_icl_select.data.rows import Row, Stratum, Table
from lm_eval_icl_select.data.splits import DrawnRows, Sizes, Splits, interleave


@dataclass(eq=False, repr=False)
class PaperSplits(Splits):
    """The test set is fixed first. It depends on no seed, and not on the size of pool or dev.

    With a `dev_reserve`, that many held-out rows are kept for dev, and test is the rest, topped
    up from train. Without one, test is held-out rows only, and dev comes from train.
    """

    train: Table
    held_out: Table
    test_size: int
    dev_reserve: int
    balanced: bool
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
        # Test rows that came from train are met again here, and are no copies.
        return DrawnRows(pool, dev, len(skipped - set(map(id, self.test))) or None)

    def draw_dev(self, size: int, seed: int, pool: Sequence[Row]) -> list[Row]:
        return self._draw_dev(size, seed, pool, skipped=set())

    @cached_property
    def _reserved(self) -> list[Row]:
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
        table: Table,
        seed: object,
        by_label: bool,
        skipped: set[int],
        keys: set[str] | None = None,
    ) -> dict[int | None, Stratum]:
        """The strata of rows that pool or dev may have, out of those with `keys` if it is given.

        As they are read, `copies` gains the `id` of each row that is skipped as a test row's copy.
        """

        def usable(rows: Iterator[Row]) -> Iterator[Row]:
            for row in rows:
                if (keys is not None and row.key not in keys) or table.shows_missing_value(row):
                    continue
                if self.is_tested(row):
                    skipped.add(id(row))
                else:
                    yield row

        strata = table.strata(seed, by_label)
        return {label: Stratum(group.size, usable(group.rows)) for label, group in strata.items()}
