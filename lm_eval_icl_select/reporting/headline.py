"""The headline result that opens each chapter, and the leaderboard section that supports it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from lm_eval_icl_select.analysis.leaderboard import LeaderboardRow, RankedResult
from lm_eval_icl_select.analysis.leaderboard_tables import (
    footnotes,
    retrieval_table,
    selector_table,
)
from lm_eval_icl_select.analysis.metrics import heading
from lm_eval_icl_select.analysis.ranking import is_negative
from lm_eval_icl_select.analysis.score_notes import describe_gain, score_warnings
from lm_eval_icl_select.analysis.text import Scale, join_nonempty, pluralize, significance
from lm_eval_icl_select.reporting.charts import ChartPoint, interval_chart
from lm_eval_icl_select.reporting.panels import Panel, Section
from lm_eval_icl_select.reporting.task_results import TaskResults
from lm_eval_icl_select.storage.score_file import ScoreFile

_VERDICTS = {
    "yes": "The difference is significant after correcting for multiple comparisons.",
    "prompt only": "This prompt differs from the average random one, but so might a lucky draw.",
    "no": "After correcting for multiple comparisons, the difference could be chance.",
    "untested": "With one seed, the difference cannot be tested.",
}
_NO_PROMPT = "No prompt is stored for this selection. icl-select export can write it as a task."
# The order is fixed, so that scoring one more selector for the report keeps the headline.
_PREFERRED = (
    "search",
    "search_knn",
    "best_set",
    "datamodel",
    "influence",
    "cbs_maxig",
    "maxig",
    "one_shot",
)


def headline_panel(results: TaskResults) -> Panel:
    """Return the best tested selector, or else an untested selection, or else how to get one."""
    for table in results.tables:
        if panel := _best_selector_panel(results, table):
            return panel
    files = [file for file in results.current if file.is_usable and not is_negative(file.selector)]
    if files:
        return _untested_panel(results, min(files, key=_preference_index))
    text = ["To search for a prompt and test it against random examples, run:"]
    return Panel("No examples are selected yet", text, command=results.command("compare", "search"))


def leaderboard_section(results: TaskResults, left_out: int) -> Section | None:
    """Return each table with its chart and best selector. `left_out` counts hidden results."""
    if not results.tables:
        return None
    panels, is_headline = [], True
    for table in results.tables:
        rows = [row for row, _ in table]
        panels.append(_table_panel(rows))
        if retrieval := retrieval_table(rows):
            panels.append(Panel(retrieval.title, [], below=retrieval, is_wide=True))
        if best := _best_selector_panel(results, table):
            if not is_headline:  # The first one already opens the chapter.
                panels.append(replace(best, is_wide=True))
            is_headline = False
    return Section("Leaderboard", panels=panels, notes=footnotes([], left_out))


def _table_panel(rows: Sequence[LeaderboardRow]) -> Panel:
    first, table, points = rows[0], selector_table(rows), []
    factor, name = Scale(first.is_share_right).factor, heading(first.metric, first.higher_is_better)
    for row in rows:
        value, interval = factor * row.mean, [factor * bound for bound in row.interval]
        points.append(ChartPoint("selector", row.selector, value, interval))
        if row.selector == "random":
            points.append(ChartPoint("random", "", value, interval))
    value_name = f"Test {name.lower()} (%)" if first.is_share_right else name
    chart = interval_chart(f"leaderboard-k{first.num_fewshot}", points, value_name, "Selector")
    title = table.title.removeprefix(f"{first.model}, {first.template}, ")
    return Panel(title, footnotes(rows), chart, below=table, is_wide=True)


def _best_selector_panel(results: TaskResults, table: Sequence[RankedResult]) -> Panel | None:
    """Describe the best selector that significantly beats random, or else the top scorer."""
    compared = [ranked for ranked in table if ranked.row.difference is not None]
    candidates = [ranked for ranked in compared if not is_negative(ranked.row.selector)]
    if not candidates:
        return None
    row, result = next((ranked for ranked in candidates if ranked.row.beats_random), candidates[0])
    evaluations = [result.evaluations[seed] for seed in result.seeds]
    text = [f"{_describe_means(row)} {_VERDICTS[significance(row)]}"]
    if row is not candidates[0].row:
        text.append(f"{candidates[0].row.selector} scored higher, but its gain could be chance.")
    elif len(candidates) > 1:
        text[0] += f" As the best of {len(candidates)} selectors, its result may be optimistic."
    if is_negative((top := table[0].row).selector) and top.signed_mean > row.signed_mean:
        text.append(f"{top.selector}, which is meant to pick badly, scored even higher.")
    if row.one_label:
        text.append("Predictions collapsed to one label, so the model may not be doing the task.")
    if row.shortened_prompts:
        text.append(
            f"{row.shortened_prompts} of {row.test_rows} test prompts lost examples to fit the "
            f"model's context window, and have fewer than {row.num_fewshot}."
        )
    if results.scores and any(run.scores not in results.current_hashes for run in evaluations):
        text.append(f"{row.task} now uses another prompt. Run compare with no scoring flags.")
    prompt, seed = evaluations[0].prompt, result.seeds[0]
    if row.retrieval_pool:
        after = ", which follow this fixed block" if prompt else ""
        text.append(f"Each query has examples retrieved from {row.retrieval_pool:,} rows{after}.")
        if row.neighbour_vote is not None:
            vote = Scale(True).number(row.neighbour_vote)
            text.append(f"Their majority vote alone, with no model, scores {vote}%.")
    elif prompt is None:
        text.append(_NO_PROMPT)
    elif any(run.prompt != prompt for run in evaluations):
        score = Scale(row.is_share_right).number(row.by_seed[seed])
        text.append(f"The prompt differs by seed. This one is from seed {seed} and scored {score}.")
    if row.metric == "acc_calibrated":
        text.append("These results use calibration, so the prompt alone will not reproduce them.")
    return Panel(_title(row, table), text, prompt=prompt)


def _title(row: LeaderboardRow, table: Sequence[RankedResult]) -> str:
    """Return the headline. It calls a selector best only if its gain is significant."""
    assert row.difference is not None and row.difference_interval
    scale, unit = Scale(row.is_share_right), " points" if row.is_share_right else ""
    gain, interval = scale.number(row.difference, "+"), scale.interval(row.difference_interval, "+")
    summary = f"{row.selector}, {gain}{unit} vs random (95% CI {interval})"
    if row.beats_random:
        return f"Best: {summary}"
    if any(ranked.row.beats_random for ranked in table):
        return f"Only a selector that is meant to pick badly beat random. Closest: {summary}"
    if (row.difference if row.higher_is_better else -row.difference) > 0:
        return f"Nothing beat random by more than chance. Closest: {summary}"
    return f"Nothing beat random. Closest: {summary}"


def _describe_means(row: LeaderboardRow) -> str:
    scale, unit = Scale(row.is_share_right), "%" if row.is_share_right else ""
    selected, random = scale.number(row.mean), scale.number(row.mean - (row.difference or 0))
    sizes = pluralize(row.test_rows, "test row"), pluralize(len(row.by_seed), "seed")
    setting = join_nonempty(f"{row.num_fewshot}-shot", row.variant, *sizes)
    metric = heading(row.metric, row.higher_is_better)
    return f"{metric}: selected {selected}{unit}, random {random}{unit} ({setting})."


def _preference_index(scores: ScoreFile) -> int:
    return _PREFERRED.index(scores.selector) if scores.selector in _PREFERRED else len(_PREFERRED)


def _untested_panel(results: TaskResults, scores: ScoreFile) -> Panel:
    """Describe a selection that has not been evaluated on the test rows."""
    selected, text = scores.selected, score_warnings(scores)
    if scores.is_search:
        text.insert(0, describe_gain(scores))
    if unlabelled := [example for example in selected if example.answer is None]:
        rows = "; ".join(example.place or repr(example.text[:60]) for example in unlabelled)
        text.append(f"Label these rows, and some others to use as a test set: {rows}.")
    elif scores.made.retrieval_pool:
        text.append("They are a fixed block, which each query's retrieved examples follow.")
    elif scores.prompt is None:
        text.append(_NO_PROMPT)
    text.append("To test this selection against random examples on the test rows, run:")
    title = f"{scores.selector} has selected {pluralize(len(selected), 'example')}"
    command = results.command("compare", scores.selector, scores)
    return Panel(title, text, prompt=scores.prompt, command=command)
