"""The report's panel on whether different models agree on the best and the worst examples."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from lm_eval_icl_select.analysis.overlap import Overlap, top_overlap
from lm_eval_icl_select.analysis.text import TextTable
from lm_eval_icl_select.reporting.charts import ChartPoint, interval_chart
from lm_eval_icl_select.reporting.panels import Panel
from lm_eval_icl_select.reporting.task_results import TaskResults
from lm_eval_icl_select.selectors import SELECTORS

_TITLE = "Overlap with other models"
# Similarity is left out, because it does not depend on the model.
_METHODS = ("influence", "datamodel", "one_shot", "cbs_maxig", "maxig", "perplexity")
_SPLIT_HALF = "split-half influence"
_HEADERS = ("Model", "Quintile", "Score", "Shared", "By chance", "p")
_EXPLANATION = (
    "How many examples in this model's best or worst quintile are also in the other model's. p is "
    "the probability of at least that many if the two models' scores were unrelated."
)
_SPLIT_HALF_NOTE = (
    "Split-half: both models were measured on the same subsets, and so share sampling noise. Each "
    "model's influences therefore come from a different half, which understates their agreement."
)


def overlap_panel(results: TaskResults, all_models: Sequence[TaskResults]) -> Panel:
    """Compare `results` with each other model in `all_models`, which share its template."""
    rows = []
    points: list[ChartPoint] = []
    for other in all_models:
        if other is results:
            continue
        for quintile, score_name, overlap in _overlaps(results, other):
            counts = f"{overlap.shared} of {overlap.size}", f"{overlap.chance:.1f}"
            rows.append((other.model, quintile, score_name, *counts, f"{overlap.p_value:.2g}"))
            points += _chart_points(overlap, f"{quintile}, {other.model}")
    if not rows:
        scores = results.newest(*_METHODS)
        command = results.command("score", scores.method if scores else "influence", scores)
        text = ["This needs scores and run logs from two models on one pool. For each model, run:"]
        return Panel(_TITLE, text, command=command)
    text = [_EXPLANATION]
    if any(_SPLIT_HALF in row for row in rows):
        text.append(_SPLIT_HALF_NOTE)
    chart = interval_chart("overlap", points, "Examples in common (%)", "Quintile and model")
    return Panel(_TITLE, text, chart, [TextTable("", _HEADERS, rows, 3)], is_wide=True)


def _overlaps(results: TaskResults, other: TaskResults) -> Iterator[tuple[str, str, Overlap]]:
    """Yield the quintile, the score's name and the overlap, for the best and the worst quintile.

    The score is that of the first method which both models have for the same pool.
    """
    for method in _METHODS:
        ours, direction = results.newest(method), 1 if SELECTORS[method].higher_is_better else -1
        files = [file for file in other.current if file.method == method]
        if not (ours and files):
            continue
        theirs = max(files, key=lambda file: file.setting == ours.setting)
        both = [ours.by_id, theirs.by_id]
        score_name = method if ours.setting == theirs.setting else f"{method} at {theirs.setting}"
        draws = {(file.num_fewshot, file.made.score_seed) for file in (ours, theirs)}
        if ours.made.subsets and ours.num_fewshot > 1 and len(draws) == 1:
            even = results.noise_check(ours).half_influences(0)
            both, score_name = [even, other.noise_check(theirs).half_influences(1)], _SPLIT_HALF
        for quintile, sign in (("best", direction), ("worst", -direction)):
            signed = ({id: sign * score for id, score in by_id.items()} for by_id in both)
            if (overlap := top_overlap(*signed)) is None:
                break  # The pools differ, so try the next method.
            yield quintile, score_name, overlap
        else:
            return


def _chart_points(overlap: Overlap, level: str) -> Iterator[ChartPoint]:
    counts = overlap.shared, overlap.chance, *overlap.chance_interval
    shared, chance, *interval = (100 * count / overlap.size for count in counts)
    yield ChartPoint("shared", level, shared, [shared, shared])
    yield ChartPoint("by chance", level, chance, interval)
