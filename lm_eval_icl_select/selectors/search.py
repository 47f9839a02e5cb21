"""The `search` selector: the best prompt that Bayesian optimisation has found.

    prompt   = the search's incumbent
    score(i) = the estimate of the best prompt that shows example i
    gain     = metric(prompt) - mean metric of the first random prompts, on the held-out rows

It optimises the ordered prompt as a whole, so it can use order and label balance, which scores for
single examples cannot express. The held-out rows take no part in any decision, so selection does
not inflate the gain.

The method is this package's own, and `lm_eval_icl_select.search` states it. This module only turns
a search's history into scores.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from lm_eval_icl_select.analysis.alpha import ALPHA
from lm_eval_icl_select.analysis.metrics import Metric
from lm_eval_icl_select.analysis.uncertainty import MeanEstimate
from lm_eval_icl_select.selectors.base import Estimate, Evidence, Recorded, Scoring, Selector
from lm_eval_icl_select.storage.run_log import Measurement


def best_prompt(evidence: Evidence) -> Scoring:
    """Return the search's incumbent, with its gain as diagnostics."""
    run = evidence.runs["search"]
    history = run.history
    assert history is not None
    posterior = history.posterior
    scores: dict[int, float] = {}
    for shots, estimate in posterior.estimates.items():
        for index in shots:
            scores.setdefault(index, estimate)
    counts = Counter(index for shots in history.tried for index in shots)
    diagnostics = {
        "prompts_tried": len(history.tried),
        "prompts_from_log": history.warm_start_prompts,
        "guide_rows": len(history.results[posterior.incumbent].answers),
        "held_aside_rows": len(history.problem.held_out),
        **_gain(run, history.held_out_runs.get(posterior.incumbent), history.baselines),
    }
    estimates = [Estimate(scores.get(i), None, counts[i]) for i in range(len(evidence.pool))]
    return Scoring(estimates, posterior.incumbent, diagnostics)


def _gain(
    run: Recorded, held_out_run: Measurement | None, baselines: Sequence[Measurement]
) -> dict[str, float]:
    """Return the gain over the random prompts and its 95% interval, as diagnostics.

    The result is empty with fewer than two held-out rows or two random prompts.
    """
    if held_out_run is None or min(len(baselines), len(held_out_run.queries)) < 2:
        return {}

    metric, rows = run.metric, held_out_run.queries
    if len(baselines[0].queries) == 1:  # Each row had a random prompt of its own.
        by_row = {entry.queries[0]: metric.items(entry)[0] for entry in baselines}
        random_items = [[by_row[row] for row in rows]]
    else:
        random_items = [metric.held_out_items(entry, rows) for entry in baselines]
    items = [metric.held_out_items(held_out_run, rows), *random_items]
    return gain_diagnostics(metric, items)


def gain_diagnostics(
    metric: Metric, items: Sequence[Sequence[Any]], alpha: float = ALPHA
) -> dict[str, float]:
    """Return the first prompt's gain over the others, given their items on the same rows."""
    table = np.array(list(map(metric.row_values, items)))
    selected, random = table[0], table[1:]
    gain = MeanEstimate.of(metric.sign * (selected - random), metric.is_binary(table.flat))
    low, high = gain.interval(-1, alpha)
    return {
        "held_aside_found": float(selected.mean()),
        "held_aside_random": float(np.mean(random)),
        "gain": gain.value,
        "gain_low": low,
        "gain_high": high,
        "is_share_right": int(gain.binary),
    }


SEARCH = Selector(
    best_prompt,
    "best estimate",
    needs=("search",),
    keeps_order=True,
    picks_set=True,
    description="Bayesian optimisation of the examples and their order, on dev",
)
