"""Dev accuracy with each example alone in the prompt (Nguyen and Wong 2023, section 3.2).

The standard error is over dev rows.
"""

from __future__ import annotations

import math
from itertools import compress
from statistics import fmean, pstdev

from lm_eval_icl_select.selectors.base import Estimate, Evidence, Scoring, Selector


def one_shot_scores(evidence: Evidence) -> Scoring:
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
    description="Examples that do best on dev when shown alone",
)
ONE_SHOT_NEG = ONE_SHOT.negative()
