"""Intervals and tests for a table of outcomes with one line a seed and one column a test row.

Seeds and rows are crossed random effects, so the mean's variance has a part from each. With a
handful of seeds their part is poorly known, so each part gets the t quantile of its own degrees of
freedom (Banerjee's method): half-width = sqrt(t_seeds^2 * seed part + t_rows^2 * row part).
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy import optimize, special, stats

ALPHA = 0.05
SHUFFLES = 999
_MIN_P_VALUE = 1e-12
Table = NDArray[np.float64]


@dataclass(frozen=True)
class Mean:
    value: float
    seed_variance: float
    row_variance: float
    seeds: int
    rows: int
    binary: bool
    """Whether the outcomes are right or wrong, or differences of such."""

    @classmethod
    def of(cls, table: Table, binary: bool = True) -> Mean:
        seeds, rows = table.shape
        # The spread between seeds holds the noise of single outcomes, so the rows' part omits it.
        residual = _residual_variance(table) / seeds if rows > 1 else 0
        seed_variance = between_seeds(table) / seeds
        by_row = table.mean(axis=0).var(ddof=1) - residual if rows > 1 else 1.0
        # A few rows that happen to agree do not show that all rows would, and nor do a few seeds.
        all_agree = np.allclose(table, table[0, 0], rtol=1e-12, atol=0)
        floor = 2 / rows if binary or all_agree else max(residual - rows * seed_variance, 0)
        row_variance = max(by_row, floor) / rows
        return cls(float(table.mean()), seed_variance, float(row_variance), seeds, rows, binary)

    def half_width(self, alpha: float = ALPHA) -> float:
        def term(variance: float, count: int) -> float:
            return float(special.stdtrit(max(count - 1, 1), alpha / 2) ** 2 * variance)

        return math.sqrt(term(self.seed_variance, self.seeds) + term(self.row_variance, self.rows))

    def interval(self, lowest: float) -> tuple[float, float]:
        width = self.half_width()
        if not self.binary:
            return self.value - width, self.value + width
        return max(self.value - width, lowest), min(self.value + width, 1.0)

    def p_value(self) -> float | None:
        """Two-sided, against zero. One seed cannot show how much seeds differ."""
        if self.seeds < 2:
            return None

        def excess(log_alpha: float) -> float:
            return self.half_width(math.exp(log_alpha)) - abs(self.value)

        if excess(0) >= 0:
            return 1.0
        if excess(math.log(_MIN_P_VALUE)) <= 0:
            return _MIN_P_VALUE
        return math.exp(optimize.brentq(excess, math.log(_MIN_P_VALUE), 0))


class Difference(NamedTuple):
    mean: Mean
    p_value: float | None
    """That the selector is no different from `random`."""
    prompt_p_value: float | None
    """That the examples it picked this time are no different."""


def against_random(
    table: Table, random: Table, picks_vary: bool, binary: bool = True
) -> Difference:
    """A useless selector's one pick is as good or bad as one seed of `random`, however many orders
    of it are evaluated. So unless its picks vary, the variance between those seeds is added whole.
    """
    luck = 0 if picks_vary else between_seeds(random)
    return paired(table, random, luck, binary)


def paired(table: Table, baseline: Table, luck: float, binary: bool) -> Difference:
    """By seed and row. `luck` is the variance from a draw that all the seeds share."""
    mean = Mean.of(table - baseline, binary)
    widened = replace(mean, seed_variance=mean.seed_variance + luck)
    return Difference(mean, widened.p_value(), mean.p_value())


def holm(p_values: Sequence[float]) -> list[float]:
    """Adjusted so that the chance of any false claim among them is at most the level."""
    order = np.argsort(p_values, kind="stable")
    scaled = np.asarray(p_values, dtype=float)[order] * np.arange(len(order), 0, -1)
    adjusted = np.empty(len(order))
    adjusted[order] = np.minimum(np.maximum.accumulate(scaled), 1)
    return [float(value) for value in adjusted]


def permutation_p_value(observed: float, shuffled: ArrayLike) -> float:
    as_large = np.asarray(shuffled) >= observed - 1e-12
    return float((as_large.sum() + 1) / (as_large.size + 1))


def ranks(values: Sequence[float], highest_first: bool) -> list[float]:
    """From 1. Equal values share the mean of their ranks."""
    signed = np.round(values, 12) * (-1 if highest_first else 1)
    return [float(rank) for rank in stats.rankdata(signed)]


def between_seeds(table: Table) -> float:
    return float(table.mean(axis=1).var(ddof=1)) if len(table) > 1 else 0.0


def _residual_variance(table: Table) -> float:
    """The variance of an outcome that neither its seed nor its row explains."""
    seeds, rows = table.shape
    residuals = table - table.mean(axis=1, keepdims=True) - table.mean(axis=0) + table.mean()
    return float((residuals**2).sum() / (max(seeds - 1, 1) * (rows - 1)))
