"""In-context influence (Nguyen and Wong 2023, Eq. 1).

    influence(i) = mean metric of the subsets with i - mean metric of those without

The difference is taken for each dev item and then averaged. That is the same number when every
prompt fits. When a long item pushes an example out, that prompt counts as one without it.

The standard error is the pooled two-sample one over subsets, for this dev set. Pooling keeps it
honest for an example seen only once or twice, whose own variance may happen to be zero.
"""

from __future__ import annotations

import math

import numpy as np

from lm_eval_icl_select.selectors.base import Estimate, Evidence, Scoring, Selector


def influences(evidence: Evidence) -> Scoring:
    run = evidence.runs["subsets"]
    shape = (len(evidence.pool), len(run.queries))
    shown, sum_when_shown = np.zeros(shape, dtype=int), np.zeros(shape)
    sum_overall = np.zeros(shape[1])
    subset_counts, subset_sums = np.zeros(shape[0], dtype=int), np.zeros(shape[0])
    subsets, squares = 0, 0.0
    for measurement in run.measurements():
        values = np.array(run.metric.by_query(measurement))
        in_prompt = np.arange(len(measurement.shots))[:, None] < np.array(measurement.shown)
        shown[measurement.shots] += in_prompt
        sum_when_shown[measurement.shots] += in_prompt * values
        sum_overall += values
        members = measurement.shown_shots
        subset_counts[members] += 1
        subset_sums[members] += values.sum()
        subsets += 1
        squares += float(values.sum()) ** 2

    def estimate(index: int) -> Estimate:
        count = int(subset_counts[index])
        comparable = (shown[index] > 0) & (shown[index] < subsets)
        if not comparable.any():
            return Estimate(subsets=count)
        times, sums = shown[index, comparable], sum_when_shown[index, comparable]
        difference = sums / times - (sum_overall[comparable] - sums) / (subsets - times)
        total_with, total = float(subset_sums[index]), float(sum_overall.sum())
        error = _pooled_error(count, total_with, subsets - count, total - total_with, squares)
        # Rounded so that equal influences tie, and the tie is not broken by float error.
        score = round(float(difference.mean()), 12) + 0.0
        return Estimate(score, None if error is None else error / shape[1], count)

    return Scoring([estimate(index) for index in range(len(evidence.pool))])


def _pooled_error(
    count_with: int, sum_with: float, count_without: int, sum_without: float, squares: float
) -> float | None:
    freedom = count_with + count_without - 2
    if not (count_with and count_without and freedom):
        return None
    residual = squares - sum_with**2 / count_with - sum_without**2 / count_without
    return math.sqrt(max(residual, 0) / freedom * (1 / count_with + 1 / count_without))


INFLUENCE = Selector(influences, "influence", needs=("subsets",))
INFLUENCE_NEG = INFLUENCE.negative()
