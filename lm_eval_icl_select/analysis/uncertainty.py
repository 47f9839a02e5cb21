"""Confidence intervals and significance tests for a table of outcomes, [seeds, test rows].

Seeds and rows are crossed random effects, so the variance of the mean has a component from each.
With few seeds, their component is poorly known, so each component gets the t quantile for its own
degrees of freedom (Banerjee's method):

    half-width = sqrt(t_seeds^2 * seed_variance + t_rows^2 * row_variance)

A group's aggregate is a weighted mean of its tasks' means. The tasks are fixed strata, so their
row variances add up with squared weights. They share the seeds, so the seed variance is that of
the aggregate itself.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy import optimize, special, stats

from lm_eval_icl_select.analysis.alpha import ALPHA as ALPHA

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
    rows: float
    """The row variance's degrees of freedom plus one. For one task, the number of rows."""
    binary: bool
    """Whether the outcomes are 0 or 1, or differences of such outcomes."""

    @classmethod
    def of(cls, table: Table, binary: bool = True) -> MeanEstimate:
        """Estimate the mean and its variance components from a [seeds, rows] table."""
        return cls.of_tasks([table], [1.0], binary)

    @classmethod
    def of_tasks(
        cls, tables: Sequence[Table], weights: Sequence[float], binary: bool = True
    ) -> MeanEstimate:
        """Estimate the weighted mean of tables that share their seeds. The weights sum to 1."""
        seeds, sizes = len(tables[0]), np.array([table.shape[1] for table in tables])
        value = float(np.dot(weights, [table.mean() for table in tables]))
        seed_variance = between_seeds(seed_means(tables, weights)) / seeds
        # The factors turn the variance of a row into that of the mean. They sum to 1 / rows.
        factors = np.square(weights) / sizes
        row_means = [table.mean(axis=0) for table in tables]
        # A task with one row shows no variance of its own, so it takes that of all the rows.
        overall = np.concatenate(row_means).var(ddof=1) if sizes.sum() > 1 else 1.0
        by_row = factors @ [means.var(ddof=1) if len(means) > 1 else overall for means in row_means]
        # The seed variance already includes the residual, so the row variance subtracts it.
        residual = factors @ [_residual_variance(table) for table in tables] / seeds
        # A floor, because a few rows or seeds may agree by chance and show no variance.
        if binary or all(np.allclose(table, table[0, 0], rtol=1e-12, atol=0) for table in tables):
            floor = 2 * factors.sum() ** 2
        else:
            floor = max(residual - seed_variance, 0)
        freedom = factors.sum() ** 2 / (factors**2 / np.maximum(sizes - 1, 1)).sum()
        row_variance = float(max(by_row - residual, floor))
        return cls(value, seed_variance, row_variance, seeds, float(freedom) + 1, binary)

    def widened(self, selection_variance: float) -> MeanEstimate:
        """Return the estimate with the variance of a draw that all the seeds share."""
        return replace(self, seed_variance=self.seed_variance + selection_variance)

    def half_width(self, alpha: float = ALPHA) -> float:
        """Return the half-width of the confidence interval at level 1 - alpha."""

        def term(variance: float, count: float) -> float:
            return float(special.stdtrit(max(count - 1, 1), alpha / 2) ** 2 * variance)

        return math.sqrt(term(self.seed_variance, self.seeds) + term(self.row_variance, self.rows))

    def interval(self, lowest: float, alpha: float = ALPHA) -> tuple[float, float]:
        """Return the confidence interval. For binary outcomes it is clipped to [lowest, 1]."""
        width = self.half_width(alpha)
        if not self.binary:
            return self.value - width, self.value + width
        return max(self.value - width, lowest), min(self.value + width, 1.0)

    def p_value(self, min_seeds: int = 2) -> float | None:
        """Return the two-sided p-value against zero.

        By default it returns None for a single seed, which cannot show how much seeds differ.
        """
        if self.seeds < min_seeds:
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


def paired(table: Table, baseline: Table, selection_variance: float, binary: bool) -> Difference:
    """Compare two tables of outcomes, paired by seed and row.

    `selection_variance` is the variance due to a draw that all the seeds share.
    """
    mean = MeanEstimate.of(table - baseline, binary)
    return Difference(mean, mean.widened(selection_variance).p_value(), mean.p_value())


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


def seed_means(tables: Sequence[Table], weights: Sequence[float]) -> Table:
    """Return the weighted mean of the tables at each seed, as a [seeds, 1] table."""
    return np.asarray(np.dot(weights, [table.mean(axis=1) for table in tables]))[:, None]


def between_seeds(table: Table) -> float:
    """Return the sample variance of the seeds' means, or 0 for a single seed."""
    return float(table.mean(axis=1).var(ddof=1)) if len(table) > 1 else 0.0


def _residual_variance(table: Table) -> float:
    """Return the variance of an outcome that neither its seed nor its row explains."""
    seeds, rows = table.shape
    if rows == 1:
        return 0.0
    residuals = table - table.mean(axis=1, keepdims=True) - table.mean(axis=0) + table.mean()
    return float((residuals**2).sum() / (max(seeds - 1, 1) * (rows - 1)))
