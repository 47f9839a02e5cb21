"""The `best_set` selector: the random subset that did best on dev.

    prompt   = argmax over the measured subsets S of metric(S)
    score(i) = max of metric(S) over the subsets S that show example i

This is random search over prompts, on the runs that `influence` measures. It judges a subset as a
whole, so it keeps any benefit from examples that work well together, but the winner may only suit
the dev rows. `best_set_neg` takes the minimum in both lines.

Nguyen and Wong 2023, "In-context Example Selection with Influences", section 3.2.
"""

from __future__ import annotations

from collections import Counter
from dataclasses import replace
from functools import partial

from lm_eval_icl_select.selectors.base import Estimate, Evidence, Scoring, Selector


def extreme_subset(evidence: Evidence, sign: int) -> Scoring:
    """Pick the best subset if `sign` is 1, or the worst if it is -1. Ties break by example ids."""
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
        # A subset that was truncated in every prompt was never measured, so it ranks last.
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
