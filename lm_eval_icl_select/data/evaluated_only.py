"""The splits of a task with no selector: a test set, and no pool or dev set."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from lm_eval_icl_select.data.documents import Documents
from lm_eval_icl_select.data.rows import Render, Row, SplitTable
from lm_eval_icl_select.data.splits import DrawnRows, Sizes, Splits


class EvaluatedOnly(Splits):
    """Splits in which every draw is empty."""

    labels, sizes, pool_can_be_queries = None, Sizes(0, 0), False

    def __init__(self, test: Documents, render: Render) -> None:
        table = SplitTable(test, test.column_names, (), render)
        self._test = list(table.rows(np.arange(len(table))))
        self._pool_table, self._dev_table = SplitTable(Documents([]), (), (), render), None

    @property
    def test(self) -> list[Row]:
        return self._test

    def draw(self, pool_size: int, dev_size: int, seed: int, stratified: bool) -> DrawnRows:
        return DrawnRows([], [])

    def draw_dev(self, size: int, seed: int, pool: Sequence[Row]) -> list[Row]:
        return []

    def whole_pool(self, limit: int) -> DrawnRows:
        return DrawnRows([], [])
