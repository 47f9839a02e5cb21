"""A test of whether a run's influences exceed noise, and the subsets needed to rely on them.

If it did not matter which examples a subset held, the subsets' metrics would be exchangeable. So
the test takes the ratio of the influences' variance to their variance under shuffling. If an
example is in c subsets, and its effect explains a fraction s of the variance of their metrics,

    ratio       = 1 + (c - 1) s
    reliability = c s / ratio

The reliability is the expected correlation with a second run of this length on the same dev rows.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np
from scipy import stats

from lm_eval_icl_select.analysis.subsets import FloatArray, SubsetTable
from lm_eval_icl_select.analysis.uncertainty import ALPHA, NUM_PERMUTATIONS, permutation_p_value

TARGET_RELIABILITY = 0.8
_MIN_EXAMPLES = 3


@dataclass(frozen=True)
class Signal:
    """The result of testing a run's influences against noise."""

    subsets: int
    coverage: float
    """c: the mean number of subsets per example, among the examples that were shown."""
    halves: tuple[FloatArray, FloatArray]
    """The influences from the even and from the odd subsets, for the examples that are in both."""
    noise: float
    """The standard deviation that influences would have by chance."""
    p_value: float
    ratio: float
    """The influences' variance divided by their variance under shuffling."""
    ratio_interval: tuple[float, float]

    @property
    def is_signal(self) -> bool:
        """Whether the influences vary significantly more than noise would."""
        return self.p_value < ALPHA and self.ratio > 1

    @property
    def reliability(self) -> float:
        fraction = self._variance_fraction(self.ratio)
        return self.coverage * fraction / (1 + (self.coverage - 1) * fraction)

    def subsets_needed(self, ratio: float) -> float:
        """Return the total subsets that give `TARGET_RELIABILITY`, if `ratio` is the true ratio."""
        if not (fraction := self._variance_fraction(ratio)):
            return math.inf
        coverage = TARGET_RELIABILITY / (1 - TARGET_RELIABILITY) * (1 - fraction) / fraction
        return math.ceil(self.subsets * coverage / self.coverage)

    def _variance_fraction(self, ratio: float) -> float:
        """Solve the module's first equation for s, clipped to [0, 1]."""
        return min(max(ratio - 1, 0) / (self.coverage - 1), 1) if self.coverage > 1 else 0


def detect_signal(table: SubsetTable) -> Signal | None:
    """Test the table's influences. Returns None if too few examples are in both halves of it."""
    if len(table) < 4:
        return None
    halves = np.array([table[0::2].influences(), table[1::2].influences()])
    halves = halves[:, np.isfinite(halves).all(axis=0)]
    if halves.shape[1] < _MIN_EXAMPLES:
        return None
    centred = (table.metric - table.metric.mean()).round(12)
    counts = table.weighted_counts
    squares = np.asarray(table.membership.power(2).sum(axis=0)).ravel()
    # The variance of an example's sum of centred metrics under shuffling, divided by `variance`.
    null_variance = squares - counts**2 / len(table)
    usable = null_variance > 1e-9
    by_example, variance = table.membership.T.tocsr()[usable], centred.var(ddof=1)

    def ratio_of(scores: FloatArray) -> float:
        return float(np.mean((by_example @ scores) ** 2 / null_variance[usable]) / (variance or 1))

    random, ratio, dof = np.random.default_rng(0), ratio_of(centred), usable.sum() - 1
    shuffled = [ratio_of(random.permutation(centred)) for _ in range(NUM_PERMUTATIONS)]
    high, low = ratio * dof / stats.chi2.ppf([ALPHA / 2, 1 - ALPHA / 2], dof)
    return Signal(
        subsets=len(table),
        coverage=float(counts[usable].mean()),
        halves=(halves[0], halves[1]),
        noise=math.sqrt(np.mean(variance / null_variance[usable])),
        p_value=permutation_p_value(ratio, shuffled),
        ratio=ratio,
        ratio_interval=(float(low), float(high)),
    )
