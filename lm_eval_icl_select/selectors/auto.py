"""The `auto` selector: whichever strategy wins on rows that did not guide it.

    candidates = zero-shot, `search`, `search_knn`, `bm25` and `knn`
    strategy   = the cheapest candidate, for each query, of those within one point of the best
    gain       = metric(strategy) - mean metric of random prompts, on the same rows

The rows that choose the winner also measure its gain. The interval therefore has Bonferroni's
correction for the number of candidates, so that it holds whichever of them wins.

The method is this package's own, and `lm_eval_icl_select.search.race` states it.
"""

from __future__ import annotations

from dataclasses import replace
from statistics import fmean
from typing import Any

from lm_eval_icl_select.analysis.alpha import ALPHA
from lm_eval_icl_select.search.race import Candidate, Race
from lm_eval_icl_select.selectors.base import Estimate, Evidence, Scoring
from lm_eval_icl_select.selectors.search import gain_diagnostics
from lm_eval_icl_select.selectors.search_knn import SEARCH_KNN
from lm_eval_icl_select.storage.score_file import Strategy


def best_strategy(evidence: Evidence) -> Scoring:
    """Return the winner of the race, with its gains over random examples and over none."""
    race = evidence.runs["race"].race
    assert race is not None
    winner, alpha = race.winner, ALPHA / len(race.candidates)
    candidates = [winner, *(other for other in race.candidates if other != winner)]
    strategies = [_strategy(race, candidate, winner) for candidate in candidates]
    over_random = _items(race, [winner, *race.baselines])
    diagnostics = gain_diagnostics(race.metric, over_random, alpha)
    diagnostics["held_aside_rows"] = len(over_random[0])
    diagnostics["is_near_tie"] = int(winner != race.leader)
    if winner.k:
        zero_shot = next(candidate for candidate in candidates if not candidate.k)
        gain = gain_diagnostics(race.metric, _items(race, [winner, zero_shot]), alpha)
        diagnostics |= {
            f"zero_shot_{name}": gain[name] for name in ("gain", "gain_low", "gain_high")
        }
    shown = Estimate(race.metric.sign * strategies[0].value)
    estimates = [shown if i in winner.block else Estimate() for i in range(len(evidence.pool))]
    return Scoring(estimates, winner.block or None, diagnostics, strategies)


def _strategy(race: Race, candidate: Candidate, winner: Candidate) -> Strategy:
    items = _items(race, [candidate, winner])
    value, chosen_value = (fmean(race.metric.row_values(part)) for part in items)
    fields = {"selector": candidate.selector, "num_fewshot": candidate.k, "rows": len(items[0])}
    figures = {"value": value, "chosen_value": chosen_value}
    return Strategy.model_validate(
        {**fields, **figures, "query_tokens": race.query_tokens(candidate)}
    )


def _items(race: Race, candidates: list[Candidate]) -> list[list[Any]]:
    """Return each candidate's items of the metric, on the rows that all of them have answered."""
    answers = [race.answers[candidate] for candidate in candidates]
    rows = min((measurement.queries for measurement in answers), key=len)
    return [race.metric.held_out_items(measurement, rows) for measurement in answers]


AUTO = replace(
    SEARCH_KNN,
    score=best_strategy,
    score_name="held-out accuracy",
    needs=("search", "search_knn", "race"),
    description="Tries zero-shot, search and retrieval, and keeps what wins on held-out rows",
)
