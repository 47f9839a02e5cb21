"""Whether models agree on the best and the worst examples."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from lm_eval_icl_select.analysis.overlap import Overlap, top_overlap
from lm_eval_icl_select.analysis.text import TextTable
from lm_eval_icl_select.reporting.charts import ChartPoint, interval_chart
from lm_eval_icl_select.reporting.panels import Panel
from lm_eval_icl_select.reporting.task_results import TaskResults
from lm_eval_icl_select.selectors import SELECTORS

_TITLE = "Overlap with other models"
# Similarity is left out, since no model changes it.
_METHODS = ("influence", "datamodel", "one_shot", "cbs_maxig", "maxig", "perplexity")
_HALVES = "influence, by halves"


class _Found(NamedTuple):
    model: str
    end: str
    measure: str
    overlap: Overlap


def overlap(results: TaskResults) -> Panel:
    rivals = (
        x
        for x in results.directory.all_results
        if x is not results and x.template == results.template
    )
    found = [one for other in rivals for one in _between(results, other)]
    if not found:
        like = results.newest(*_METHODS)
        command = results.command("score", like.method if like else "influence", like)
        text = ["This needs two models' scores for one pool, and their run logs. Run it for each:"]
        return Panel(_TITLE, text, command=command)
    text = [
        "How many of this model's best and worst fifth are in the other's too. p is the chance of "
        "so many or more if the two were unrelated."
    ]
    if any(one.measure == _HALVES for one in found):
        text.append(
            "By halves: the models met the same subsets, and so the same luck. Each is judged on "
            "another half of them, which understates how far they agree."
        )
    marks = [mark for one in found for mark in _marks(one)]
    chart = interval_chart("overlap", marks, "Examples in common (%)", "Fifth and model")
    headers = "Model", "Fifth", "By", "Shared", "Chance", "p"
    return Panel(
        _TITLE, text, chart, [TextTable("", headers, [*map(_cells, found)], 3)], is_wide=True
    )


def _between(results: TaskResults, other: TaskResults) -> Iterator[_Found]:
    """By the first method that both have for one pool."""
    for method in _METHODS:
        own, direction = results.newest(method), 1 if SELECTORS[method].higher_is_better else -1
        files = [one for one in other.current if one.method == method]
        if not (own and files):
            continue
        theirs = max(files, key=lambda one: one.setting == own.setting)
        first, second = own.by_id, theirs.by_id
        measure = method if own.setting == theirs.setting else f"{method} at {theirs.setting}"
        draws = [(one.num_fewshot, one.made.score_seed) for one in (own, theirs)]
        if own.made.subsets and own.num_fewshot > 1 and draws[0] == draws[1]:
            first, second = results.check_of(own).half(0), other.check_of(theirs).half(1)
            measure = _HALVES
        for end, sign in (("best", direction), ("worst", -direction)):
            signed = ({id: sign * score for id, score in one.items()} for one in (first, second))
            if (result := top_overlap(*signed)) is None:
                break
            yield _Found(other.model, end, measure, result)
        else:
            return


def _marks(found: _Found) -> list[ChartPoint]:
    result, level = found.overlap, f"{found.end}, {found.model}"
    shared, chance, *span = (
        100 * count / result.size
        for count in (result.shared, result.chance, *result.chance_interval)
    )
    return [
        ChartPoint("shared", level, shared, [shared] * 2),
        ChartPoint("by chance", level, chance, span),
    ]


def _cells(found: _Found) -> tuple[str, ...]:
    result = found.overlap
    figures = f"{result.shared} of {result.size}", f"{result.chance:.1f}", f"{result.p_value:.2g}"
    return found.model, found.end, found.measure, *figures
