"""The best subset seen while measuring influences (Nguyen and Wong 2023, section 3.2).

An example's score is the dev accuracy of the best subset that showed it. For the negative, both
are the worst.
"""

from __future__ import annotations

from collections import Counter
from functools import partial

from lm_eval_icl_select.selectors.base import Estimate, Evidence, Scoring, Selector


def extreme_subset(evidence: Evidence, sign: int) -> Scoring:
    run = evidence.runs["subsets"]
    best_metric: dict[int, float] = {}
    counts = Counter[int]()
    winner: tuple[tuple[bool, float, list[str]], list[int]] | None = None
    for measurement in run.measurements():
        signed = sign * run.metric.overall(measurement)
        shown = measurement.shown_shots
        counts.update(shown)
        for index in shown:
            best_metric[index] = max(signed, best_metric.get(index, signed))
        # A subset that never fitted whole was not measured as itself, so it comes last.
        ids = sorted(evidence.pool[index].id for index in measurement.shots)
        candidate = (shown != measurement.shots, -signed, ids), measurement.shots
        winner = min(candidate, winner or candidate)
    estimates = [
        Estimate(sign * best_metric[index] if index in best_metric else None, None, counts[index])
        for index in range(len(evidence.pool))
    ]
    assert winner is not None
    name = f"dev_{run.metric.title.replace(' ', '_')}"
    return Scoring(estimates, winner[1], {name: -sign * winner[0][1] + 0.0})


BEST_SET = Selector(
    partial(extreme_subset, sign=1), "best accuracy", needs=("subsets",), picks_set=True
)
BEST_SET_NEG = Selector(
    partial(extreme_subset, sign=-1),
    "worst accuracy",
    needs=("subsets",),
    picks_worst=True,
    picks_set=True,
)
