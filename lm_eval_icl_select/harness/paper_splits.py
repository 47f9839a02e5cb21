"""The papers' splits, in which the test set is drawn too."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cached_property
from itertools import chain

from lm_eval_icl_select.harness.rows import Row, Stratum, Table
from lm_eval_icl_select.harness.splits import Draw, Sizes, Splits, interleave


class PaperSplits(Splits):
    """The test set is fixed first. It depends on no seed, and not on the size of pool or dev.

    With a `dev_reserve`, that many held-out rows are kept for dev, and test is the rest, topped
    up from train. Without one, test is held-out rows only, and dev comes from train.
    """

    def __init__(
        self,
        train: Table,
        held_out: Table,
        test_size: int,
        dev_reserve: int,
        balanced: bool,
        sizes: Sizes,
        labels: tuple[str, ...] | None,
    ) -> None:
        self._sizes, self._labels = sizes, labels
        self._train = train
        self._held_out = held_out
        self._test_size = test_size
        self._dev_reserve = dev_reserve
        self._balanced = balanced

    @property
    def labels(self) -> tuple[str, ...] | None:
        return self._labels

    @property
    def sizes(self) -> Sizes:
        return self._sizes

    @cached_property
    def test(self) -> list[Row]:
        strata = self._held_out.strata("test", by_label=self._balanced)
        if self._dev_reserve:
            for label, extra in self._train.strata("test", by_label=self._balanced).items():
                own = strata.get(label, Stratum(0, iter(())))
                strata[label] = Stratum(own.size + extra.size, chain(own.rows, extra.rows))
        return self._take(strata, self._test_size, excluded=self._reserved)

    def draw(self, pool_size: int, dev_size: int, seed: int, stratified: bool) -> Draw:
        candidates = self._train.strata(["pool", seed], by_label=stratified)
        pool = self._take(candidates, pool_size, excluded=[*self.test, *self._reserved])
        return Draw(pool, self.draw_dev(dev_size, seed, pool))

    def draw_dev(self, size: int, seed: int, pool: Sequence[Row]) -> list[Row]:
        if not self._dev_reserve:
            rest = self._train.strata(["dev", seed], by_label=True)
            return self._take(rest, size, excluded=[*self.test, *pool])
        reserved = {row.key for row in self._reserved}
        strata = self._held_out.strata(["dev", seed], by_label=True)
        for stratum in strata.values():
            stratum.rows = (row for row in stratum.rows if row.key in reserved)
        return self._take(strata, min(size, len(reserved)), excluded=[])

    def is_tested(self, row: Row) -> bool:
        return row.example.id in self._tested

    @cached_property
    def _tested(self) -> set[str]:
        return {row.example.id for row in self.test}

    def find_in_pool_split(self, keys: Sequence[str]) -> Mapping[str, list[Row]]:
        return self._train.find(keys)

    def find_in_dev_split(self, keys: Sequence[str]) -> Mapping[str, list[Row]]:
        return (self._held_out if self._dev_reserve else self._train).find(keys)

    @cached_property
    def _reserved(self) -> list[Row]:
        strata = self._held_out.strata("dev", by_label=True)
        return self._take(strata, self._dev_reserve, excluded=[])

    def _take(
        self, strata: Mapping[int | None, Stratum], size: int, excluded: Sequence[Row]
    ) -> list[Row]:
        return interleave(strata, size, excluded, self._balanced)
