"""Confidence intervals and significance tests for a table of outcomes, [seeds, test rows].

Seeds and rows are crossed random effects, so the variance of the mean has a component from each.
With few seeds, their component is poorly known, so each component gets the t quantile for its own
degrees of freedom (Banerjee's method):

    half-width = sqrt(t_seeds^2 * seed_variance + t_rows^2 * row_variance)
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
NUM_PERMUTATIONS = 999
_MIN_P_VALUE = 1e-12
Table = NDArray[np.float64]


@dataclass(frozen=True)
class MeanEstimate:
    """The mean of a table of outcomes, with the two components of its variance."""

    value: float
    seed_variance: float
    row_variance: float
    seeds: int
    rows: int
    binary: bool
    """Whether the outcomes are 0 or 1, or differences of such outcomes."""

    @classmethod
    def of(cls, table: Table, binary: bool = True) -> MeanEstimate:
        """Estimate the mean and its variance components from a [seeds, rows] table."""
        seeds, rows = table.shape
        # The seed variance already includes the residual, so the row variance subtracts it.
        residual = _residual_variance(table) / seeds if rows > 1 else 0
        seed_variance = between_seeds(table) / seeds
        by_row = table.mean(axis=0).var(ddof=1) - residual if rows > 1 else 1.0
        # A floor, because a few rows or seeds may agree by chance and show no variance.
        all_agree = np.allclose(table, table[0, 0], rtol=1e-12, atol=0)
        floor = 2 / rows if binary or all_agree else max(residual - rows * seed_variance, 0)
        row_variance = max(by_row, floor) / rows
        return cls(float(table.mean()), seed_variance, float(row_variance), seeds, rows, binary)

    def half_width(self, alpha: float = ALPHA) -> float:
        """Return the half-width of the confidence interval at level 1 - alpha."""

        def term(variance: float, count: int) -> float:
            return float(special.stdtrit(max(count - 1, 1), alpha / 2) ** 2 * variance)

        return math.sqrt(term(self.seed_variance, self.seeds) + term(self.row_variance, self.rows))

    def interval(self, lowest: float) -> tuple[float, float]:
        """Return the 95% confidence interval. For binary outcomes it is clipped to [lowest, 1]."""
        width = self.half_width()
        if not self.binary:
            return self.value - width, self.value + width
        return max(self.value - width, lowest), min(self.value + width, 1.0)

    def p_value(self) -> float | None:
        """Return the two-sided p-value against zero.

        Returns None for a single seed, which cannot show how much seeds differ.
        """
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
    """A mean difference from a baseline, with two significance tests."""

    mean: MeanEstimate
    p_value: float | None
    """The p-value for the hypothesis that the selector is no different from the baseline."""
    prompt_p_value: float | None
    """The p-value for the hypothesis that these particular examples are no different."""


def against_random(
    table: Table, random: Table, picks_vary: bool, binary: bool = True
) -> Difference:
    """Compare a selector's outcomes with those of `random`.

    A useless selector's one set of examples varies as much as one seed of `random`, however many
    orders of it are evaluated. So unless the selector's picks vary with the seed, the whole
    variance between the seeds of `random` is added as selection variance.
    """
    selection_variance = 0 if picks_vary else between_seeds(random)
    return paired(table, random, selection_variance, binary)


def paired(table: Table, baseline: Table, selection_variance: float, binary: bool) -> Difference:
    """Compare two tables of outcomes, paired by seed and row.

    `selection_variance` is the variance due to a draw that all the seeds share.
    """
    mean = MeanEstimate.of(table - baseline, binary)
    widened = replace(mean, seed_variance=mean.seed_variance + selection_variance)
    return Difference(mean, widened.p_value(), mean.p_value())


def holm(p_values: Sequence[float]) -> list[float]:
    """Return Holm-adjusted p-values, which control the family-wise error rate."""
    order = np.argsort(p_values, kind="stable")
    scaled = np.asarray(p_values, dtype=float)[order] * np.arange(len(order), 0, -1)
    adjusted = np.empty(len(order))
    adjusted[order] = np.minimum(np.maximum.accumulate(scaled), 1)
    return [float(value) for value in adjusted]


def permutation_p_value(observed: float, shuffled: ArrayLike) -> float:
    """Return the one-sided p-value of a statistic, given its values under shuffling."""
    as_large = np.asarray(shuffled) >= observed - 1e-12
    return float((as_large.sum() + 1) / (as_large.size + 1))


def ranks(values: Sequence[float], highest_first: bool) -> list[float]:
    """Return ranks that start at 1. Tied values get the mean of their ranks."""
    signed = np.round(values, 12) * (-1 if highest_first else 1)
    return [float(rank) for rank in stats.rankdata(signed)]


def between_seeds(table: Table) -> float:
    """Return the sample variance of the seeds' means, or 0 for a single seed."""
    return float(table.mean(axis=1).var(ddof=1)) if len(table) > 1 else 0.0


def _residual_variance(table: Table) -> float:
    """Return the variance of an outcome that neither its seed nor its row explains."""
    seeds, rows = table.shape
    residuals = table - table.mean(axis=1, keepdims=True) - table.mean(axis=0) + table.mean()
    return float((residuals**2).sum() / (max(seeds - 1, 1) * (rows - 1)))
