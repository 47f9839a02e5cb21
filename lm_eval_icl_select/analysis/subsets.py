"""A run of random subsets as a table, and the estimators that work on it."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.sparse import csr_matrix

from lm_eval_icl_select.storage.run_log import Measurement

FloatArray = NDArray[np.float64]
_PAPER_ALPHA, _PAPER_POOL_SIZE = 1e-4, 400
_MIN_POINTS = 3


def influence(
    count_with: FloatArray, sum_with: FloatArray, count: int, total: FloatArray | float
) -> FloatArray:
    """Return the mean metric with an example minus the mean without it, elementwise.

    This is Eq. 1 of Nguyen and Wong 2023. The example is in `count_with` of `count` prompts, and
    needs at least one with it and one without. The metric sums to `sum_with` over the prompts with
    the example, and to `total` over all of them.
    """
    return sum_with / count_with - (total - sum_with) / (count - count_with)


@dataclass(frozen=True)
class SubsetTable:
    """The examples that each subset showed, and the subset's metric on dev."""

    membership: Any
    """The fraction of each subset's prompts that show each example: sparse, [subsets, pool].

    It is 0 or 1, unless the example was dropped from some prompts to fit the context window.
    """
    metric: FloatArray
    """Each subset's metric, [subsets]."""

    @classmethod
    def of(
        cls,
        measurements: Iterable[Measurement],
        metric_of: Callable[[Measurement], float],
        pool: int,
    ) -> SubsetTable:
        """Build the table from a run's measurements. `pool` is the number of pool examples."""
        rows, columns, fractions, values = [], [], [], []
        for row, measurement in enumerate(measurements):
            values.append(metric_of(measurement))
            shots = measurement.shown_shots
            rows += [row] * len(shots)
            columns += shots
            fractions += (np.arange(len(shots))[:, None] < measurement.shown).mean(axis=1).tolist()
        return cls(csr_matrix((fractions, (rows, columns)), (len(values), pool)), np.array(values))

    def __len__(self) -> int:
        return len(self.metric)

    def __getitem__(self, rows: slice | NDArray[np.bool_]) -> SubsetTable:
        return SubsetTable(self.membership[rows], self.metric[rows])

    @cached_property
    def counts(self) -> NDArray[np.intp]:
        """The number of subsets that showed each example in at least one prompt."""
        return np.bincount(self.membership.indices, minlength=self.membership.shape[1])

    @cached_property
    def weighted_counts(self) -> FloatArray:
        """Like `counts`, but a subset counts by the fraction of its prompts with the example."""
        return np.asarray(self.membership.sum(axis=0)).ravel()

    def influences(self) -> FloatArray:
        """Return each example's influence, or NaN if it was in no subset or in all."""
        counts = self.weighted_counts
        counts = np.where((counts > 0) & (counts < len(self)), counts, np.nan)
        centred_sums = self.membership.T @ (self.metric - self.metric.mean())
        return influence(counts, centred_sums, len(self), total=0)

    def datamodel(self) -> Any:
        """Fit and return a scikit-learn Lasso that predicts `metric` from `membership`."""
        # Imported here, so that evaluating with stored scores does not load scikit-learn.
        from sklearn.linear_model import Lasso, LinearRegression

        if np.ptp(self.metric) == 0:
            # Lasso's tolerance is relative to the variance, so it would run to its last iteration.
            return LinearRegression().fit(self.membership, self.metric)
        # A weight shrinks by alpha * pool / k, so a fixed alpha would zero all of a large pool's.
        alpha = _PAPER_ALPHA * min(_PAPER_POOL_SIZE / self.membership.shape[1], 1)
        return Lasso(alpha=alpha, tol=1e-10, max_iter=100_000).fit(self.membership, self.metric)

    def held_out_predictions(self) -> tuple[FloatArray, FloatArray]:
        """Hold out every fifth subset, and return its predicted and its measured metrics.

        The predictions come from a datamodel of the other subsets. With too few, both are empty.
        """
        held_out = np.arange(len(self)) % 5 == 4
        if held_out.sum() < _MIN_POINTS:
            return np.empty(0), np.empty(0)
        return self[~held_out].datamodel().predict(self.membership[held_out]), self.metric[held_out]


def correlation(first: ArrayLike, second: ArrayLike) -> float | None:
    """Return Pearson's r, or None if there are too few points or one side is constant."""
    pairs = np.array([first, second], dtype=float)
    if pairs.shape[1] < _MIN_POINTS or np.ptp(pairs, axis=1).min() < 1e-12:
        return None
    return float(np.corrcoef(pairs)[0, 1])
