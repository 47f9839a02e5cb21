"""The report's section on whether the scores are signal or noise, and how to improve them."""

from __future__ import annotations

import math
from collections.abc import Iterator

from scipy import stats

from lm_eval_icl_select.analysis.score_notes import how_to_enlarge_dev
from lm_eval_icl_select.analysis.signal import TARGET_RELIABILITY, Signal
from lm_eval_icl_select.analysis.subsets import FloatArray, correlation
from lm_eval_icl_select.analysis.text import pluralize
from lm_eval_icl_select.analysis.uncertainty import ALPHA
from lm_eval_icl_select.core.specs import MAX_SUBSETS
from lm_eval_icl_select.reporting.charts import histogram, scatter_chart
from lm_eval_icl_select.reporting.noise_check import NoiseCheck
from lm_eval_icl_select.reporting.panels import Panel, Section
from lm_eval_icl_select.reporting.task_results import TaskResults
from lm_eval_icl_select.storage.score_file import ScoreFile

_TITLE = "Are the scores reliable?"
_NOISE = "The scores are indistinguishable from noise"


def reliability_sections(results: TaskResults) -> Iterator[Section]:
    """Yield a section for each run of subsets, or one with the command that makes such a run."""
    checks = results.noise_checks.values()
    for check in checks:
        run = f"{check.scores.setting}, {pluralize(check.scores.made.subsets or 0, 'subset')}"
        title = _TITLE if len(checks) == 1 else f"{_TITLE} ({run})"
        yield Section(title, panels=[_verdict_panel(results, check), *_chart_panels(check)])
    if results.current and not checks:
        text = ["The check for noise needs a run of random subsets. To make one, run:"]
        panels = [Panel("Not measured", text, command=results.command("score", "influence"))]
        if ranking := next((file for file in results.current if not file.ordered_set), None):
            panels.insert(0, _distribution_panel(ranking, None))
        yield Section(_TITLE, panels=panels)


def _verdict_panel(results: TaskResults, check: NoiseCheck) -> Panel:
    title, text, subsets = _verdict(check)
    run, command = check.scores.made, None
    if check.table and run.complete and (run.asked_subsets or 0) > len(check.table):
        text += " Every distinct prompt has been tried. For more, raise --pool or --num_fewshot."
    elif subsets and subsets <= MAX_SUBSETS:
        if check.table:
            text += f" To measure {subsets:,} subsets in total, run:"
        command = results.command("score", check.scores.method, check.scores, subsets=subsets)
    return Panel(title, [text], command=command, is_wide=bool(check.signal))


def _verdict(check: NoiseCheck) -> tuple[str, str, float | None]:
    """Return a title, an explanation and, if more would help, the total subsets to measure."""
    scores, signal = check.scores, check.signal
    if check.table is None or check.header is None:
        text = "This needs the run log, and a score file made from it. To recreate both, run:"
        return "Not checked", text, scores.made.subsets
    if scores.num_fewshot == 1:
        text = "A one-shot run measures each example only once, so its noise cannot be estimated."
        return "Not checked", text, None
    if signal is None:
        text = "Too few examples were in two or more subsets to estimate the noise."
        return "Too few subsets to tell", text, 4 * len(check.table)
    if signal.is_signal:
        return _signal_verdict(signal)
    advice = ""
    if len(check.header.queries[0].choices) > 1 and scores.made.metric is None:
        advice = " --metric probability is often less noisy, and needs no new measurements."
    if not signal.ratio:
        return _NOISE, f"Every subset scored the same. {how_to_enlarge_dev(scores)}{advice}", None
    text = (
        f"The influences from these {signal.subsets:,} subsets vary no more than chance would "
        f"explain (permutation test, p = {signal.p_value:.2f})."
    )
    if (minimum := signal.subsets_needed(signal.ratio_interval[1])) > signal.subsets:
        amount = f"at least {minimum:,}" if math.isfinite(minimum) else "far more"
        text += f" Reliable scores would take {amount} subsets, if the examples differ at all."
    doubled = 2 * signal.subsets
    return _NOISE, text + advice, minimum if doubled < minimum <= MAX_SUBSETS else doubled


def _signal_verdict(signal: Signal) -> tuple[str, str, float | None]:
    text = (
        f"The influences vary more than chance would explain (p = {signal.p_value:.2g}). Their "
        f"correlation with those of a second run of {signal.subsets:,} subsets on the same dev "
        f"rows would be about {signal.reliability:.2f}."
    )
    if (needed := signal.subsets_needed(signal.ratio)) <= signal.subsets:
        return "The scores are reliable", f"{text} No more subsets are needed.", None
    maximum, minimum = map(signal.subsets_needed, signal.ratio_interval)
    span = f"{minimum:,} to {maximum:,}" if math.isfinite(maximum) else f"{minimum:,} or more"
    text += (
        f" Reaching {TARGET_RELIABILITY} would take about {needed - signal.subsets:,} more subsets "
        f"(95% CI for the total: {span})."
    )
    return "The scores are part signal, part noise", text, needed


def _chart_panels(check: NoiseCheck) -> Iterator[Panel]:
    scores, signal, k = check.scores, check.signal, check.scores.num_fewshot
    if not scores.ordered_set:
        noise = signal.noise if signal and scores.method == "influence" else None
        yield _distribution_panel(scores, noise)
    if signal:
        names = "Influence from the even subsets", "Influence from the odd subsets"
        yield Panel(
            f"Split-half correlation: {_format_r(*signal.halves)}",
            ["Each dot is an example.", _chance_note(signal.halves[0])],
            scatter_chart(f"halves-k{k}", *signal.halves, *names),
        )
    if check.table and k > 1:
        predicted, measured = check.table.held_out_predictions()
        if count := len(predicted):
            name = "Measured score on dev" if scores.made.metric else "Measured dev accuracy"
            text = f"A linear model predicts {count:,} subsets that it was not fitted to."
            chart = scatter_chart(f"datamodel-k{k}", predicted, measured, "Predicted", name)
            title = f"Held-out datamodel: {_format_r(predicted, measured)}"
            yield Panel(title, [text, _chance_note(predicted)], chart)


def _distribution_panel(scores: ScoreFile, noise: float | None) -> Panel:
    values = list(scores.by_id.values())
    name = str(scores.score_name).capitalize()
    chart = histogram(f"distribution-k{scores.num_fewshot}", values, name, noise)
    text = f"The {len(values):,} scores of {scores.method}."
    if noise:
        text += " Real differences between examples make the histogram wider than the noise curve."
    return Panel("Distribution", [text], chart)


def _chance_note(points: FloatArray) -> str:
    """State the critical value of Pearson's r for this number of points."""
    degrees = len(points) - 2
    t = stats.t.isf(ALPHA / 2, degrees)
    return f"By chance alone, r is within ±{t / math.sqrt(degrees + t**2):.2f} in 95% of runs."


def _format_r(first: FloatArray, second: FloatArray) -> str:
    r = correlation(first, second)
    return "no variation" if r is None else f"r = {r:.2f}"
