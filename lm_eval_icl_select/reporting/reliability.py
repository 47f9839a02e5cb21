"""Whether the scores can be believed."""

from __future__ import annotations

import math
from collections.abc import Iterator

from scipy import stats

from lm_eval_icl_select.analysis.score_notes import how_to_enlarge_dev
from lm_eval_icl_select.analysis.signal import WANTED_RELIABILITY, Signal
from lm_eval_icl_select.analysis.subsets import Values, correlation
from lm_eval_icl_select.analysis.text import pluralize
from lm_eval_icl_select.analysis.uncertainty import ALPHA
from lm_eval_icl_select.core.specs import MAX_SUBSETS
from lm_eval_icl_select.reporting.charts import histogram, scatter_chart
from lm_eval_icl_select.reporting.noise_check import NoiseCheck
from lm_eval_icl_select.reporting.panels import Panel, Section
from lm_eval_icl_select.reporting.task_results import TaskResults
from lm_eval_icl_select.storage.score_file import ScoreFile

_TITLE = "Are the scores signal?"
_NOISE = "The scores cannot be told from noise"


def signal_sections(results: TaskResults) -> Iterator[Section]:
    for check in results.checks:
        run = f"{check.scores.setting}, {pluralize(check.scores.made.subsets or 0, 'subset')}"
        title = _TITLE if len(results.checks) == 1 else f"{_TITLE} ({run})"
        yield Section(title, panels=[_verdict(results, check), *_figures(check)])
    if results.checks or not results.current:
        return
    text = ["The checks of noise need a run of random subsets:"]
    offer = Panel("Not measured", text, command=results.command("score", "influence"))
    ranking = next((one for one in results.current if not one.ordered_set), None)
    yield Section(_TITLE, panels=[*([_distribution(ranking, None)] if ranking else []), offer])


def _verdict(results: TaskResults, check: NoiseCheck) -> Panel:
    title, text, subsets = _finding(check)
    made, command = check.scores.made, None
    if check.table and made.complete and (made.asked_subsets or 0) > len(check.table):
        text += " The run has tried every different prompt, so more needs a larger pool or k."
    elif subsets and subsets <= MAX_SUBSETS:
        text += f" To measure {subsets:,} subsets in all:" * bool(check.table)
        command = results.command("score", check.scores.method, check.scores, subsets=subsets)
    return Panel(title, [text], command=command, is_wide=bool(check.signal))


def _finding(check: NoiseCheck) -> tuple[str, str, float | None]:
    """With the number of subsets to measure next."""
    scores, signal = check.scores, check.signal
    if check.table is None or check.header is None:
        text = "This needs the run log, and a score file made from it. This command renews both:"
        return "Not checked", text, scores.made.subsets
    if scores.num_fewshot == 1:
        text = "A prompt of one example is measured once, so this run cannot check itself."
        return "Not checked", text, None
    if signal is None:
        text = "Too few examples were shown twice for the run to check itself."
        return "Too few subsets to tell", text, 4 * len(check.table)
    if signal.is_signal:
        return _how_reliable(signal)
    can_refine = len(check.header.queries[0].choices) > 1 and scores.made.metric is None
    advice = (
        " --metric probability is often less noisy, and is read from the same log." * can_refine
    )
    if not signal.ratio:
        return _NOISE, f"Every subset scored the same. {how_to_enlarge_dev(scores)}{advice}", None
    text = (
        f"The influences of these {signal.subsets:,} subsets spread no more than shuffled ones "
        f"would (p = {signal.p_value:.2f})."
    )
    if (fewest := signal.subsets_needed(signal.ratio_interval[1])) > signal.subsets:
        least = f"at least {fewest:,}" if math.isfinite(fewest) else "far more"
        text += f" Reliable scores would take {least} subsets, if the examples differ at all."
    doubled = 2 * signal.subsets
    return _NOISE, text + advice, fewest if doubled < fewest <= MAX_SUBSETS else doubled


def _how_reliable(signal: Signal) -> tuple[str, str, float | None]:
    text = (
        f"The influences spread more than shuffled ones would (p = {signal.p_value:.2g}). A second "
        f"run of {signal.subsets:,} subsets on these dev rows would correlate with them by about "
        f"{signal.reliability:.2f}."
    )
    if (needed := signal.subsets_needed(signal.ratio)) <= signal.subsets:
        return "The scores are signal", f"{text} No more subsets are needed.", None
    most, fewest = map(signal.subsets_needed, signal.ratio_interval)
    span = f"{fewest:,} to {most:,}" if math.isfinite(most) else f"{fewest:,} or more"
    text += (
        f" Reaching {WANTED_RELIABILITY} would take about {needed - signal.subsets:,} more subsets "
        f"(95% interval for the total: {span})."
    )
    return "The scores are part signal, part noise", text, needed


def _figures(check: NoiseCheck) -> Iterator[Panel]:
    scores, signal, k = check.scores, check.signal, check.scores.num_fewshot
    if not scores.ordered_set:
        yield _distribution(
            scores, signal.noise if signal and scores.method == "influence" else None
        )
    if signal:
        names = "Influence, from the even subsets", "From the odd subsets"
        yield Panel(
            f"Two halves of the run: {_r(*signal.halves)}",
            ["Each dot is an example.", _chance(signal.halves[0])],
            scatter_chart(f"halves-k{k}", *signal.halves, *names),
        )
    if check.table and k > 1 and len((pairs := check.table.held_out_predictions())[0]):
        name = "Measured score on dev" if scores.made.metric else "Measured dev accuracy"
        yield Panel(
            f"Held-out datamodel: {_r(*pairs)}",
            [
                f"A linear model predicts {len(pairs[0]):,} subsets that it was not fitted to.",
                _chance(pairs[0]),
            ],
            scatter_chart(f"datamodel-k{k}", *pairs, "Predicted", name),
        )


def _distribution(scores: ScoreFile, noise: float | None) -> Panel:
    values = [one.score for one in scores.examples if one.score is not None]
    name = str(scores.score_name).capitalize()
    chart = histogram(f"distribution-k{scores.num_fewshot}", values, name, noise)
    text = f"The {len(values):,} scores of {scores.method}."
    return Panel("Distribution", [text + " Signal shows as wider tails." * bool(noise)], chart)


def _chance(points: Values) -> str:
    t = stats.t.isf(ALPHA / 2, freedom := len(points) - 2)
    return f"By chance, r is within ±{t / math.sqrt(freedom + t**2):.2f}, 19 times in 20."


def _r(first: Values, second: Values) -> str:
    r = correlation(first, second)
    return "nothing varies" if r is None else f"r = {r:.2f}"
