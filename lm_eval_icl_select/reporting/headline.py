"""The headline result that opens each chapter, and the leaderboard section that supports it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from lm_eval_icl_select.analysis.leaderboard import LeaderboardRow, RankedResult
from lm_eval_icl_select.analysis.leaderboard_layout import (
    Rows,
    baseline_name,
    label,
    setting_title,
    table_shots,
)
from lm_eval_icl_select.analysis.leaderboard_tables import (
    footnotes,
    missing_notes,
    retrieval_table,
    selector_table,
)
from lm_eval_icl_select.analysis.metrics import heading
from lm_eval_icl_select.analysis.overview_tables import by_group, members_table
from lm_eval_icl_select.analysis.ranking import is_negative
from lm_eval_icl_select.analysis.score_notes import describe_gain, describe_run, score_warnings
from lm_eval_icl_select.analysis.text import Scale, join_nonempty, pluralize
from lm_eval_icl_select.analysis.verdicts import (
    answers,
    candidates,
    gain_text,
    interval_text,
    leading_row,
    prompt_verdict,
)
from lm_eval_icl_select.reporting.charts import ChartPoint, interval_chart
from lm_eval_icl_select.reporting.panels import Panel, Section
from lm_eval_icl_select.reporting.task_results import TaskResults
from lm_eval_icl_select.storage.result_file import Result
from lm_eval_icl_select.storage.score_file import ScoreFile

_NO_PROMPT = "No prompt is stored for this selection. icl-select export can write it as a task."
# The order is fixed, so that scoring one more selector for the report keeps the headline.
_PREFERRED = (
    "auto",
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
    """Return the best tested prompt, or else an untested selection, or else how to get one."""
    for table in results.tables:
        if panel := _best_prompt_panel(results, table):
            return panel
    if results.missing and not results.tables:
        return Panel("The group has no aggregate", missing_notes(results.missing))
    files = [file for file in results.current if file.is_usable and not is_negative(file.selector)]
    scores = min(files, key=_preference_index, default=None)
    if results.group:
        text = [f"Its test results are in the chapter on {results.group}."]
        if scores and scores.prompt:
            text.append(f"This is the prompt of {scores.selector}.")
        return Panel(f"A task of {results.group}", text, prompt=scores.prompt if scores else None)
    if scores:
        return _untested_panel(results, scores)
    for (row, _), *_ in results.tables:
        if row.name != "random":
            mean, interval = _percent(row, row.mean), interval_text(row, row.interval)
            text = ["Nothing was compared with a baseline."]
            return Panel(f"{label(row)} scores {mean} (95% CI {interval})", text)
    text = ["To search for a prompt and test it against random examples, run:"]
    return Panel("No examples are selected yet", text, command=results.command("compare", "search"))


def leaderboard_section(results: TaskResults, left_out: int) -> Section | None:
    """Return each table with its chart and best prompt. `left_out` counts hidden results."""
    if not (results.tables or results.members):
        return None
    panels, is_headline = [], True
    for table in results.tables:
        rows = [row for row, _ in table]
        panels.append(_table_panel(rows))
        if retrieval := retrieval_table(rows):
            panels.append(Panel(retrieval.title, [], below=retrieval, is_wide=True))
        if best := _best_prompt_panel(results, table):
            if not is_headline:  # The first one already opens the chapter.
                panels.append(replace(best, is_wide=True))
            is_headline = False
    for members in map(members_table, by_group(results.members)):
        panels.append(Panel(members.title, members.notes, below=members, is_wide=True))
    # With no table, the headline says what is missing.
    missing = missing_notes(results.missing) if results.tables else []
    return Section("Leaderboard", missing, panels, footnotes([], left_out))


def chart_point(row: LeaderboardRow, series: str, level: str) -> ChartPoint:
    """Return the row's mean and interval, in the unit of `axis_name`."""
    factor = Scale(row.is_share_right).factor
    return ChartPoint(series, level, factor * row.mean, [factor * bound for bound in row.interval])


def axis_name(row: LeaderboardRow) -> str:
    name = heading(row.metric, row.higher_is_better)
    return f"Test {name.lower()} (%)" if row.is_share_right else name


def _table_panel(rows: Rows) -> Panel:
    first, table = rows[0], selector_table(rows)
    points = [chart_point(row, "selector", row.name) for row in rows]
    points += [chart_point(row, row.name, "") for row in rows if row.name == row.baseline]
    chart = interval_chart(
        f"leaderboard-k{first.num_fewshot}", points, axis_name(first), "Selector"
    )
    text = [*table.notes, *footnotes(rows)]
    return Panel(setting_title(rows), text, chart, below=table, is_wide=True)


def _best_prompt_panel(results: TaskResults, table: Sequence[RankedResult]) -> Panel | None:
    """Describe the best prompt that significantly beats the baseline, or else the top scorer."""
    rows = [row for row, _ in table]
    if (row := leading_row(rows)) is None:
        return None
    result = next(result for other, result in table if other is row)
    text, rivals = (
        [*answers(row, baseline_name(rows)), _describe_means(row, rows)],
        candidates(rows),
    )
    if row is not rivals[0]:
        text.append(f"{rivals[0].name} scored higher, but its gain could be chance.")
    elif len(rivals) > 1:
        text[-1] += f" As the best of {len(rivals)}, its result may be optimistic."
    if row.baseline_missing:
        text.append(f"The baseline that --baseline names is missing, so {row.baseline} is used.")
    if is_negative((top := rows[0]).name) and top.signed_mean > row.signed_mean:
        text.append(f"{top.selector}, which is meant to pick badly, scored even higher.")
    if row.one_label:
        text.append("Predictions collapsed to one label, so the model may not be doing the task.")
    shortened = f"{row.shortened_prompts} of {row.test_rows} test prompts"
    if row.shortened_prompts and row.is_plain:
        text.append(f"{shortened} exceed the model's context window, and lm-eval cuts them.")
    elif row.shortened_prompts:
        text.append(
            f"{shortened} lost examples to fit the model's context window, and have fewer than "
            f"{row.shots}."
        )
    prompt = result.evaluations[next(iter(row.by_seed))].prompt
    if row.num_fewshot and not row.is_plain:
        text += _describe_selection(results, row, result)
    if prompt and row.group_tasks:
        text.append(f"Each task has its own prompt. This one is that of {result.task}.")
    if row.metric == "acc_calibrated":
        text.append("These results use calibration, so the prompt alone will not reproduce them.")
    return Panel(_title(row, rows), text, prompt=prompt)


def _describe_selection(results: TaskResults, row: LeaderboardRow, result: Result) -> list[str]:
    """Return what the shown prompt leaves out: retrieved examples, other seeds or a newer file."""
    evaluations, text = [result.evaluations[seed] for seed in row.by_seed], []
    is_replaced = any(run.scores not in results.current_hashes for run in evaluations)
    if results.scores and is_replaced and not row.group_tasks:
        text.append(f"{row.task} now uses another prompt. Run compare with no scoring flags.")
    prompt, seed = evaluations[0].prompt, next(iter(row.by_seed))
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
    return text


def _title(row: LeaderboardRow, rows: Rows) -> str:
    """Return the headline. It calls a prompt best only if its gain is significant."""
    assert row.difference_interval
    interval, baseline = interval_text(row, row.difference_interval, "+"), baseline_name(rows)
    summary = f"{row.name}, {gain_text(row)} vs {baseline} (95% CI {interval})"
    if prompt_verdict(row) == "better":
        return f"Best: {summary}"
    if any(is_negative(other.name) and prompt_verdict(other) == "better" for other in rows):
        return f"Only a selector that is meant to pick badly beat {baseline}. Closest: {summary}"
    if any(prompt_verdict(other) == "better" for other in rows):
        return f"Only random examples beat {baseline}. Closest of the others: {summary}"
    if row.gain > 0:
        return f"Nothing beat {baseline} by more than chance. Closest: {summary}"
    return f"Nothing beat {baseline}. Closest: {summary}"


def _describe_means(row: LeaderboardRow, rows: Rows) -> str:
    ours, theirs = _percent(row, row.mean), _percent(row, row.mean - (row.difference or 0))
    tasks = pluralize(row.group_tasks, "task") if row.group_tasks else ""
    sizes = pluralize(row.test_rows, "test row"), pluralize(len(row.by_seed), "seed")
    setting = join_nonempty(table_shots(rows), row.variant, tasks, *sizes)
    metric = heading(row.metric, row.higher_is_better)
    return f"{metric}: {label(row)} {ours}, {baseline_name(rows)} {theirs} ({setting})."


def _percent(row: LeaderboardRow, value: float) -> str:
    return Scale(row.is_share_right).number(value) + ("%" if row.is_share_right else "")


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
    elif scores.strategy:
        text = [*describe_run(scores), *text]
    elif scores.made.retrieval_pool:
        text.append("They are a fixed block, which each query's retrieved examples follow.")
    elif scores.prompt is None:
        text.append(_NO_PROMPT)
    text.append("To test this selection against random examples on the test rows, run:")
    title = (
        f"{scores.selector} has selected {scores.strategy or pluralize(len(selected), 'example')}"
    )
    command = results.command("compare", scores.selector, scores)
    return Panel(title, text, prompt=scores.prompt, command=command)
