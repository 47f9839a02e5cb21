"""The papers' splits, in which the test set is drawn too."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from itertools import chain

from lm_eval_icl_select.data.deduplication import NearCopyIndex
from lm_eval_icl_select.data.rows import Row, Stratum, Table
from lm_eval_icl_select.data.splits import DrawnRows, Sizes, Splits, interleave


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
        return interleave(strata, self._test_size, self._reserved, self._balanced)

    def draw(self, pool_size: int, dev_size: int, seed: int, stratified: bool) -> DrawnRows:
        copies: set[int] = set()
        strata = self._candidates(self._train, ["pool", seed], stratified, copies)
        pool = interleave(strata, pool_size, self._reserved, self._balanced, ["pool", seed])
        dev = self._draw_dev(dev_size, seed, pool, copies)
        # Test rows that came from train are met again here, and are no copies.
        return DrawnRows(pool, dev, len(copies - set(map(id, self.test))) or None)

    def draw_dev(self, size: int, seed: int, pool: Sequence[Row]) -> list[Row]:
        return self._draw_dev(size, seed, pool, copies=set())

    def is_tested(self, row: Row) -> bool:
        return self._test_index.has_copy_of(row.example.text, row.example.choices)

    def find_in_pool_split(self, keys: Sequence[str]) -> Mapping[str, list[Row]]:
        return self._train.find(keys)

    def find_in_dev_split(self, keys: Sequence[str]) -> Mapping[str, list[Row]]:
        return (self._held_out if self._dev_reserve else self._train).find(keys)

    @cached_property
    def _reserved(self) -> list[Row]:
        strata = self._held_out.strata("dev", by_label=True)
        return interleave(strata, self._dev_reserve, [], self._balanced)

    @cached_property
    def _test_index(self) -> NearCopyIndex:
        return NearCopyIndex((row.example.text, row.example.choices) for row in self.test)

    def _draw_dev(self, size: int, seed: int, pool: Sequence[Row], copies: set[int]) -> list[Row]:
        if not self._dev_reserve:
            strata = self._candidates(self._train, ["dev", seed], True, copies)
            return interleave(strata, size, pool, self._balanced, ["dev", seed])
        reserved = {row.key for row in self._reserved}
        strata = self._candidates(self._held_out, ["dev", seed], True, copies, reserved)
        return interleave(strata, min(size, len(reserved)), [], self._balanced, ["dev", seed])

    def _candidates(
        self,
        table: Table,
        seed: object,
        by_label: bool,
        copies: set[int],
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
                    copies.add(id(row))
                else:
                    yield row

        strata = table.strata(seed, by_label)
        return {label: Stratum(group.size, usable(group.rows)) for label, group in strata.items()}
