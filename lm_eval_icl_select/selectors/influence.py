"""The `influence` selector: how much an example's presence raises the dev metric.

    influence(i) = mean metric of the subsets with i - mean metric of the subsets without i

The subsets are random, so the effects of the other examples average out, and the difference
estimates the effect of example i itself.

The difference is taken for each dev row and then averaged. That gives the same number when every
prompt fits the context window. When a long row pushes an example out of its prompt, that prompt
counts as one without the example.

The standard error is the pooled two-sample one over subsets, for this dev set. Pooling keeps it
valid for an example seen only once or twice, whose own variance may happen to be zero.

Nguyen and Wong 2023, "In-context Example Selection with Influences", Eq. 1.
"""

from __future__ import annotations

import math

import numpy as np

from lm_eval_icl_select.analysis.subsets import influence
from lm_eval_icl_select.selectors.base import Estimate, Evidence, Scoring, Selector


def influences(evidence: Evidence) -> Scoring:
    """Score each example by its influence. An example in no prompt, or in all, has no score."""
    run = evidence.runs["subsets"]
    shape = (len(evidence.pool), len(run.queries))
    count_with, sum_with = np.zeros(shape), np.zeros(shape)
    total_by_query = np.zeros(shape[1])
    subsets_with, subset_sum_with = np.zeros(shape[0], dtype=int), np.zeros(shape[0])
    subsets, sum_of_squares = 0, 0.0
    for measurement in run.measurements():
        values = np.array(run.metric.by_query(measurement))
        in_prompt = np.arange(len(measurement.shots))[:, None] < np.array(measurement.shown)
        count_with[measurement.shots] += in_prompt
        sum_with[measurement.shots] += in_prompt * values
        total_by_query += values
        members = measurement.shown_shots
        subsets_with[members] += 1
        subset_sum_with[members] += values.sum()
        subsets += 1
        sum_of_squares += float(values.sum()) ** 2

    def estimate(index: int) -> Estimate:
        count = int(subsets_with[index])
        comparable = (count_with[index] > 0) & (count_with[index] < subsets)
        if not comparable.any():
            return Estimate(subsets=count)
        counts, sums = count_with[index, comparable], sum_with[index, comparable]
        by_query = influence(counts, sums, subsets, total_by_query[comparable])
        total_with, total = float(subset_sum_with[index]), float(total_by_query.sum())
        error = _pooled_error(count, total_with, subsets, total, sum_of_squares)
        # Rounded so that equal influences tie, and the tie is not broken by float error.
        score = round(float(by_query.mean()), 12) + 0.0
        return Estimate(score, None if error is None else error / shape[1], count)

    return Scoring([estimate(index) for index in range(len(evidence.pool))])


def _pooled_error(
    count_with: int, sum_with: float, count: int, total: float, sum_of_squares: float
) -> float | None:
    """Return the standard error of a difference of two means, with a pooled variance.

    `count`, `total` and `sum_of_squares` cover both groups. Returns None if either group is empty,
    or if there are only two subsets.
    """
    count_without, sum_without, dof = count - count_with, total - sum_with, count - 2
    if not (count_with and count_without and dof):
        return None
    residual = sum_of_squares - sum_with**2 / count_with - sum_without**2 / count_without
    return math.sqrt(max(residual, 0) / dof * (1 / count_with + 1 / count_without))


INFLUENCE = Selector(
    influences,
    "influence",
    needs=("subsets",),
    balances=True,
    description="Examples whose presence in random subsets raises the dev metric most",
)
INFLUENCE_NEG = INFLUENCE.negative()
