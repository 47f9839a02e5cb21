"""Whether the scores can be believed."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

from lm_eval_icl_select.analysis.signal import WANTED_RELIABILITY, Signal, signal_in
from lm_eval_icl_select.analysis.subsets import SubsetTable, Values, correlation
from lm_eval_icl_select.metrics import Metric, Probability
from lm_eval_icl_select.reporting.cases import Case
from lm_eval_icl_select.reporting.charts import histogram, scatter
from lm_eval_icl_select.reporting.panels import Panel, Section
from lm_eval_icl_select.runlog import RunLog
from lm_eval_icl_select.scores import ScoreFile
from lm_eval_icl_select.specs import MOST_SUBSETS

_TITLE = "Are the scores signal?"


@dataclass(frozen=True)
class Check:
    scores: ScoreFile
    table: SubsetTable | None
    signal: Signal | None

    @property
    def is_noise(self) -> bool:
        return self.signal is not None and not self.signal.is_signal


def checks(case: Case) -> list[Check]:
    """One for each run of subsets in use. Those of one example come last."""
    runs: dict[object, ScoreFile] = {}
    for one in sorted(case.current, key=lambda x: (x.num_fewshot == 1, x.method != "influence")):
        if one.made.subsets and one.method in ("influence", "datamodel", "best_set"):
            runs.setdefault((*one.made.runs, one.made.metric), one)
    tables = (case.archive.from_log(x.made.runs[0], partial(_table, x)) for x in runs.values())
    return [
        Check(scores, table, signal_in(table) if table else None)
        for scores, table in zip(runs.values(), tables, strict=True)
    ]


def signal_sections(case: Case, found: list[Check]) -> Iterator[Section]:
    for check in found:
        words = filter(None, [f"k={check.scores.num_fewshot}", check.scores.made.metric])
        title = _TITLE if len(found) == 1 else f"{_TITLE} ({', '.join(words)})"
        yield Section(title, panels=[_verdict(case, check), *_figures(check)])
    if found or not case.current:
        return
    text = ["The checks of noise need a run of random subsets:"]
    offer = Panel("Not measured", text, command=case.command("score", "influence"))
    ranking = next((one for one in case.current if not one.ordered_set), None)
    yield Section(_TITLE, panels=[*([_distribution(ranking, None)] if ranking else []), offer])


def _table(scores: ScoreFile, log: RunLog) -> SubsetTable | None:
    count, header, stored = scores.made.subsets or 0, log.header, iter(scores.subset_metrics or ())
    if len(log) < count or len(scores.subset_metrics or range(count)) != count:
        return None
    if scores.subset_metrics:
        return SubsetTable.of(log.first(count), lambda _: next(stored), len(header.pool))
    if header.settings.get("responses"):  # Only the task's own code can judge them.
        return None
    metric = (Probability if scores.made.metric == Probability.name else Metric)(header.queries)
    return SubsetTable.of(log.first(count), metric.overall, len(header.pool))


def _verdict(case: Case, check: Check) -> Panel:
    scores, signal = check.scores, check.signal

    def panel(title: str, *text: str, subsets: float | None) -> Panel:
        is_possible = subsets is not None and subsets <= MOST_SUBSETS
        command = case.command("score", scores.method, scores, subsets=subsets)
        return Panel(title, text, command=command if is_possible else None, is_wide=bool(signal))

    if check.table is None:
        text = (
            "This needs the run log, and a score file made from it. The same command renews both:"
        )
        return panel("Not checked", text, subsets=scores.made.subsets)
    if scores.num_fewshot == 1:
        text = "A prompt of one example is measured once, so this run cannot check itself."
        return panel("Not checked", text, subsets=None)
    if signal is None:
        text = "Too few examples were shown twice for the run to check itself. To extend it:"
        return panel("Too few subsets to tell", text, subsets=4 * len(check.table))
    if not signal.ratio:
        text = "Every subset scored the same. Try a larger --dev, or --metric probability."
        return panel("The scores cannot be told from noise", text, subsets=None)
    fewest, most = (signal.subsets_needed(ratio) for ratio in signal.ratio_interval[::-1])
    if not signal.is_signal:
        least = f"at least {fewest:,}" if math.isfinite(fewest) else "far more"
        return panel(
            "The scores cannot be told from noise",
            f"The influences of these {signal.subsets:,} subsets spread no more than shuffled ones "
            f"would (p = {signal.p_value:.2f}). Reliable scores would take {least} subsets, if the "
            "examples differ at all. --metric probability is less noisy, and is read from the "
            "same log. To double the run:",
            subsets=2 * signal.subsets,
        )
    found = (
        f"The influences spread more than shuffled ones would (p = {signal.p_value:.2g}). A second "
        f"run of {signal.subsets:,} subsets on these dev rows would correlate with them by about "
        f"{signal.reliability:.2f}."
    )
    needed = signal.subsets_needed(signal.ratio)
    if needed <= signal.subsets:
        return panel("The scores are signal", f"{found} No more subsets are needed.", subsets=None)
    span = f"{fewest:,} to {most:,}" if math.isfinite(most) else f"{fewest:,} or more"
    return panel(
        "The scores are part signal, part noise",
        f"{found} Reaching {WANTED_RELIABILITY} would take about {needed - signal.subsets:,} more "
        f"subsets, or {needed:,} in all (95% interval {span}):",
        subsets=needed,
    )


def _figures(check: Check) -> Iterator[Panel]:
    scores, signal, k = check.scores, check.signal, check.scores.num_fewshot
    if not scores.ordered_set:
        yield _distribution(
            scores, signal.noise if signal and scores.method == "influence" else None
        )
    if signal:
        names = "Influence, from the even subsets", "From the odd subsets"
        yield Panel(
            f"Two halves of the run: {_r(*signal.halves)}",
            ["Each dot is an example. Noise gives a level line."],
            scatter(f"halves-k{k}", *signal.halves, *names),
        )
    if check.table and k > 1 and len((pairs := check.table.held_out_predictions())[0]):
        name = f"Measured dev {scores.made.metric or 'accuracy'}"
        yield Panel(
            f"Held-out datamodel: {_r(*pairs)}",
            [f"A linear model predicts {len(pairs[0]):,} subsets that it was not fitted to."],
            scatter(f"datamodel-k{k}", *pairs, "Predicted", name),
        )


def _distribution(scores: ScoreFile, noise: float | None) -> Panel:
    values = [one.score for one in scores.examples if one.score is not None]
    name = str(scores.score_name).capitalize()
    chart = histogram(f"distribution-k{scores.num_fewshot}", values, name, noise)
    text = f"The {len(values):,} scores of {scores.method}."
    return Panel("Distribution", [text + " Signal shows as wider tails." * bool(noise)], chart)


def _r(first: Values, second: Values) -> str:
    r = correlation(first, second)
    return "nothing varies" if r is None else f"r = {r:.2f}"
