"""The `one_shot` selector: each example's dev metric when it is the only one in the prompt.

    score(i) = mean over dev rows of the metric, with example i as the one shot

It measures each example directly, and assumes that one that helps alone also helps among k. The
standard error is over dev rows.

Nguyen and Wong 2023, "In-context Example Selection with Influences", section 3.2.
"""

from __future__ import annotations

import math
from itertools import compress
from statistics import fmean, pstdev

from lm_eval_icl_select.selectors.base import Estimate, Evidence, Scoring, Selector


def one_shot_scores(evidence: Evidence) -> Scoring:
    """Score each example by its one-shot metric, over the dev rows whose prompt it fits into."""
    run = evidence.runs["one_shot"]
    estimates = [Estimate(subsets=0)] * len(evidence.pool)
    for measurement in run.measurements():
        # Prompts that had no room for the example say nothing about it.
        if values := list(compress(run.metric.by_query(measurement), measurement.shown)):
            error = pstdev(values) / math.sqrt(len(values)) if run.metric.is_mean else None
            estimates[measurement.shots[0]] = Estimate(fmean(values), error, 1)
    return Scoring(estimates)


ONE_SHOT = Selector(
    one_shot_scores,
    "accuracy",
    needs=("one_shot",),
    balances=True,
    description="Examples that do best on dev when shown alone",
)
ONE_SHOT_NEG = ONE_SHOT.negative()
