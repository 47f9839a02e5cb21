"""The answer that the page opens with, and the leaderboard behind it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from lm_eval_icl_select.analysis.leaderboard import LeaderboardRow, RankedResult
from lm_eval_icl_select.analysis.leaderboard_tables import legend, selector_table
from lm_eval_icl_select.analysis.metrics import heading
from lm_eval_icl_select.analysis.ranking import is_negative
from lm_eval_icl_select.analysis.score_notes import stated_gain, warnings_about
from lm_eval_icl_select.analysis.text import Scale, pluralize, verdict
from lm_eval_icl_select.reporting.charts import ChartPoint, interval_chart
from lm_eval_icl_select.reporting.panels import Panel, Section
from lm_eval_icl_select.reporting.task_results import TaskResults
from lm_eval_icl_select.storage.score_file import ScoreFile

_VERDICTS = {
    "yes": "The difference stands after correcting for its table's comparisons.",
    "prompt only": "This prompt differs from the average random one, but so might a lucky draw.",
    "no": "After correcting for its table's comparisons, that could be chance.",
    "untested": "With one seed, the difference cannot be tested.",
}


_NO_PROMPT = "No prompt is stored for it. icl-select export writes it as a task."
_PREFERRED = ("search", "best_set", "datamodel", "influence", "cbs_maxig", "maxig", "one_shot")


def answer(results: TaskResults) -> Panel:
    for table in results.tables:
        if panel := _best_of(results, table):
            return panel
    files = [one for one in results.current if one.is_usable and not is_negative(one.selector)]
    if scores := min(files, key=_place_in_preference, default=None):
        return _unevaluated(results, scores)
    text = ["This finds a prompt, and tests it against random examples:"]
    return Panel(
        "No prompt has been picked yet", text, command=results.command("compare", "search")
    )


def leaderboard(results: TaskResults) -> Section | None:
    if not results.tables:
        return None
    panels: list[Panel] = []
    is_first = True
    for table in results.tables:
        panels.append(_board(table, [] if panels else legend(results.directory.board)))
        if best := _best_of(results, table):
            panels += [] if is_first else [replace(best, is_wide=True)]
            is_first = False
    return Section("Leaderboard", panels=panels)


def _board(table: Sequence[RankedResult], notes: Sequence[str]) -> Panel:
    rows = [one.row for one in table]
    first, text = rows[0], selector_table(rows)
    factor, name = Scale(first.is_share_right).factor, heading(first.metric, first.higher_is_better)
    marks = [
        ChartPoint(
            "selector", row.selector, factor * row.mean, [factor * end for end in row.interval]
        )
        for row in rows
    ]
    marks += [mark._replace(series="random", level="") for mark in marks if mark.level == "random"]
    value_name = f"Test {name.lower()} (%)" if first.is_share_right else name
    chart = interval_chart(f"leaderboard-k{first.num_fewshot}", marks, value_name, "Selector")
    title = text.title.removeprefix(f"{first.model}, {first.template}, ")
    return Panel(title, notes, chart, below=text, is_wide=True)


def _best_of(results: TaskResults, table: Sequence[RankedResult]) -> Panel | None:
    rivals = [one for one in table if one.row.difference is not None]
    rivals = [one for one in rivals if not is_negative(one.row.selector)]
    if not rivals:
        return None
    row, result = next((rival for rival in rivals if rival.row.beats_random), rivals[0])
    evaluations = [result.evaluations[seed] for seed in result.seeds]
    text = [f"{_figures(row)} {_VERDICTS[verdict(row.p_value, row.prompt_p_value)]}"]
    if row is not rivals[0].row:
        text.append(f"{rivals[0].row.selector} scored higher, but its gain could be chance.")
    elif len(rivals) > 1:
        text[0] += f" As the best of {len(rivals)} on these rows, its figure may be a little high."
    if is_negative((highest := table[0].row).selector) and highest.merit > row.merit:
        text.append(f"{highest.selector}, which is meant to pick badly, scored higher still.")
    if row.one_label:
        text.append("It answers nearly every row with one label, so it may not do the task at all.")
    if row.shortened_prompts:
        text.append(
            f"{row.shortened_prompts} of {row.test_rows} test prompts lost examples to fit the "
            f"model's window, and hold fewer than {row.num_fewshot}."
        )
    if results.scores and not all(results.is_current(one.scores) for one in evaluations):
        text.append(f"{row.task} now uses another prompt. Run compare with no sizes to test that.")
    first = evaluations[0]
    if first.prompt is None:
        text.append(_NO_PROMPT)
    elif len({one.prompt for one in evaluations}) > 1:
        text.append(
            f"The prompt differs by seed. This is that of seed {result.seeds[0]}, which scored "
            f"{Scale(row.is_share_right).number(row.by_seed[result.seeds[0]])}."
        )
    if row.metric == "acc_calibrated":
        text.append("The figures are calibrated, which the prompt alone does not reproduce.")
    return Panel(_headline(row, table), text, prompt=first.prompt)


def _headline(row: LeaderboardRow, table: Sequence[RankedResult]) -> str:
    assert row.difference is not None and row.difference_interval
    scale = Scale(row.is_share_right)
    unit = " points" if row.is_share_right else ""
    figures = (
        f"{scale.number(row.difference, '+')}{unit} against random "
        f"(95% interval {scale.interval(row.difference_interval, '+')})"
    )
    if row.beats_random:
        return f"Best: {row.selector}, {figures}"
    closest = f"Closest: {row.selector}, {figures}"
    if any(standing.row.beats_random for standing in table):
        return f"Only a selector that is meant to pick badly beat random. {closest}"
    if (row.difference if row.higher_is_better else -row.difference) > 0:
        return f"Nothing beat random by more than chance. {closest}"
    return f"Nothing beat random. {closest}"


def _figures(row: LeaderboardRow) -> str:
    scale, unit = Scale(row.is_share_right), "%" if row.is_share_right else ""
    own, random = (scale.number(row.mean - one) + unit for one in (0, row.difference or 0))
    setting = ", ".join(filter(None, [f"k={row.num_fewshot}", row.variant]))
    return (
        f"{heading(row.metric, row.higher_is_better)} {own} against {random}, at {setting}, on "
        f"{pluralize(row.test_rows, 'test row')} and {pluralize(len(row.by_seed), 'seed')}."
    )


def _place_in_preference(scores: ScoreFile) -> int:
    """Fixed, so that scoring one more selector for the report does not change its answer."""
    return _PREFERRED.index(scores.selector) if scores.selector in _PREFERRED else len(_PREFERRED)


def _unevaluated(results: TaskResults, scores: ScoreFile) -> Panel:
    is_search, picks = scores.is_search, scores.examples[: scores.num_fewshot]
    text = [*([stated_gain(scores)] if is_search else []), *warnings_about(scores)]
    if bare := [one.place or repr(one.text[:60]) for one in picks if one.answer is None]:
        text.append(f"These need a label, as do some others for a test set: {'; '.join(bare)}.")
    elif scores.prompt is None:
        text.append(_NO_PROMPT)
    text.append("To test it against random examples on the test rows, run:")
    title = f"{scores.selector} has picked {pluralize(len(picks), 'example')}"
    command = results.command("compare", scores.selector, scores)
    return Panel(title, text, prompt=scores.prompt, command=command)
