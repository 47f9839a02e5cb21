"""The best subset seen while measuring influences (Nguyen and Wong 2023, section 3.2).

An example's score is the dev accuracy of the best subset that showed it. For the negative, both
are the worst.
"""

from __future__ import annotations

from collections import Counter
from dataclasses import replace
from functools import partial

from lm_eval_icl_select.selectors.base import Estimate, Evidence, Scoring, Selector


def extreme_subset(evidence: Evidence, sign: int) -> Scoring:
    run = evidence.runs["subsets"]
    best_metric: dict[int, float] = {}
    counts = Counter[int]()
    winner: tuple[bool, float, list[str], list[int]] | None = None
    for measurement in run.measurements():
        signed = sign * run.metric.overall(measurement)
        shown = measurement.shown_shots
        counts.update(shown)
        for index in shown:
            best_metric[index] = max(signed, best_metric.get(index, signed))
        # A subset that never fitted whole was not measured as itself, so it comes last.
        ids = sorted(evidence.pool[index].id for index in measurement.shots)
        candidate = shown != measurement.shots, -signed, ids, measurement.shots
        winner = candidate if winner is None else min(candidate, winner)
    assert winner is not None
    _, negated_metric, _, shots = winner
    estimates = [
        Estimate(sign * best_metric[index] if index in best_metric else None, None, counts[index])
        for index in range(len(evidence.pool))
    ]
    name = f"dev_{run.metric.title.replace(' ', '_')}"
    return Scoring(estimates, shots, {name: -sign * negated_metric + 0.0})


BEST_SET = Selector(
    partial(extreme_subset, sign=1),
    "best accuracy",
    needs=("subsets",),
    picks_set=True,
    description="The random subset of k examples that did best on dev",
)
BEST_SET_NEG = replace(
    BEST_SET.negative(),
    score=partial(extreme_subset, sign=-1),
    score_name="worst accuracy",
    description="Negative control: the random subset that did worst on dev",
)
