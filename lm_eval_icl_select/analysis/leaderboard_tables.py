"""The leaderboard formatted as tables, for the terminal, the report, Markdown and CSV."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import chain

from lm_eval_icl_select.analysis.groups import MissingAggregate
from lm_eval_icl_select.analysis.leaderboard import COLLAPSE_THRESHOLD, Leaderboard, LeaderboardRow
from lm_eval_icl_select.analysis.leaderboard_layout import (
    Rows,
    baseline_name,
    grouped,
    label,
    metric_name,
    setting_title,
    shown_tables,
    template_name,
)
from lm_eval_icl_select.analysis.overview_tables import (
    across_models,
    by_group,
    members_table,
    models_table,
)
from lm_eval_icl_select.analysis.text import (
    Scale,
    TextTable,
    escape_markdown,
    join_nonempty,
    pluralize,
    short_count,
    to_csv,
)
from lm_eval_icl_select.analysis.uncertainty import ALPHA
from lm_eval_icl_select.analysis.verdicts import (
    answers,
    interval_text,
    leading_row,
    method_verdict,
    prompt_verdict,
)

_MAX_NAME_IN_HEADER = 16
_MAX_MISSING_NAMED = 5


def text_tables(board: Leaderboard, brief: bool = False) -> list[TextTable]:
    """Return the tables of model by selector, of each setting, of groups' tasks and of mean ranks.

    With `brief`, a model that is in a table of model by selector gets its own tables only if it is
    the latest.
    """
    shown = shown_tables(board.rows)
    tables = [models_table(models) for models in across_models(shown)]
    detailed = _detailed(board, shown, brief)
    for rows in detailed:
        if not rows[0].group:
            table, leader = selector_table(rows), leading_row(rows)
            verdicts = answers(leader, baseline_name(rows)) if leader else []
            tables.append(table._replace(notes=[*table.notes, *verdicts]))
            tables += filter(None, [retrieval_table(rows)])
    return [*tables, *map(members_table, by_group(detailed)), *rank_tables(board)]


def board_notes(board: Leaderboard, brief: bool = False) -> list[str]:
    """Return the notes that follow `text_tables(board, brief)`."""
    shown = shown_tables(board.rows)
    detailed = _detailed(board, shown, brief)
    rows = [row for row in chain(*detailed) if not row.group]
    notes = missing_notes(board.missing_aggregates) + footnotes(rows, board.left_out)
    if len(detailed) < len(shown):
        notes.append("The other models' own tables are in the Markdown file and in the report.")
    return notes


def retrieval_table(rows: Sequence[LeaderboardRow]) -> TextTable | None:
    """Return what each query costs and what the neighbours alone score, if any row retrieves."""
    if not any(row.retrieval_pool for row in rows):
        return None
    metric = _metric_header(rows[0])
    table = [
        [
            row.name,
            Scale(row.is_share_right).number(row.mean),
            "" if row.neighbour_vote is None else Scale(True).number(row.neighbour_vote),
            f"{row.retrieval_pool:,}" if row.retrieval_pool else "",
            f"{row.query_tokens:,.0f}" if row.query_tokens else "-",
            (row.encoder or "").rpartition("/")[2],
        ]
        for row in rows
    ]
    headers = ["Selector", metric, "Neighbours' vote", "Retrieval pool", "Tokens per query"]
    return TextTable("Retrieval: its control and its cost", [*headers, "Encoder"], table)


def selector_table(rows: Rows) -> TextTable:
    """Return the table of the selectors and plain tasks that were compared at one setting.

    A column appears only if some row has something to show in it.
    """
    first = rows[0]
    columns: list[tuple[str, Sequence[str]]] = [
        ("Selector", list(map(label, rows))),
        (_metric_header(first), [Scale(row.is_share_right).number(row.mean) for row in rows]),
        ("95% CI", [interval_text(row, row.interval) for row in rows]),
    ]
    if any(row.difference is not None for row in rows):
        versus = first.baseline if len(str(first.baseline)) <= _MAX_NAME_IN_HEADER else "baseline"
        names = f"vs {versus}", "95% CI", "Prompt", "Method"
        columns += zip(names, zip(*map(_comparison_cells, rows), strict=True), strict=True)
    columns += [
        ("Rank", [f"{row.rank:g}" if row.rank else "" for row in rows]),
        ("Tokens", list(map(_tokens, rows))),
        ("Collapsed", list(map(_collapsed, rows))),
    ]
    if any(row.shortened_prompts for row in rows):
        counts = [row.shortened_prompts for row in rows]
        columns.append(("Shortened", ["?" if count is None else str(count) for count in counts]))
    headers, cells = zip(*(column for column in columns if any(column[1])), strict=True)
    title = join_nonempty(first.model, template_name(first), setting_title(rows))
    return TextTable(title, headers, list(zip(*cells, strict=True)), notes=_table_notes(rows))


def rank_tables(board: Leaderboard) -> list[TextTable]:
    """Return the selectors' mean ranks, if there are several tables to average over."""
    return [
        TextTable(
            f"Mean rank over {ranking.groups} tables, {direction} first",
            ("Selector", "Mean rank"),
            [(name, f"{rank:.2f}") for name, rank in ranking.mean_rank.items()],
        )
        for ranking, direction in ((board.positive, "best"), (board.negative, "worst"))
        if ranking.groups > 1
    ]


def missing_notes(aggregates: Sequence[MissingAggregate]) -> list[str]:
    """Return a note for each group that has no aggregate, with the tasks that it lacks."""
    notes = []
    for alike in grouped(aggregates, lambda one: one.model_dump_json(exclude={"task"})):
        first, tasks = alike[0], ", ".join(aggregate.task for aggregate in alike)
        names = ", ".join(first.missing[:_MAX_MISSING_NAMED])
        if (more := len(first.missing) - _MAX_MISSING_NAMED) > 0:
            names += f" and {more} more"
        setting = join_nonempty(first.model, f"{first.num_fewshot}-shot", first.variant)
        count = f"{len(first.missing)} of its {first.group_tasks} tasks"
        cause = (
            f"the metric is another one for {count}: {names}."
            if first.other_metric
            else f"there is no result with the same settings for {count}: {names}. Run compare on "
            "the group again to add what is missing."
        )
        notes.append(f"No aggregate for {tasks} ({setting}), because {cause}")
    return notes


def footnotes(rows: Rows, left_out: int = 0) -> list[str]:
    """Return the notes that explain the tables of `rows`, and none that they do not need.

    `left_out` is the number of stored results that are not on the leaderboard.
    """
    compared, notes = [row for row in rows if row.difference is not None], []
    if any(len(row.by_seed) > 1 for row in rows):
        notes.append("95% CI: confidence interval, allowing for variation in seeds and test rows.")
    if any(len(row.by_seed) == 1 for row in rows):
        notes.append("With one seed, the 95% CI allows only for variation in test rows.")
    if compared:
        notes.append("Prompt: whether the prompt that was tested is better than the baseline.")
    if any(row.selects for row in compared):
        notes.append(
            "Method: whether selecting again would be better too, or this pick may be lucky."
        )
    if compared:
        notes.append(
            f'"better" and "worse" need p < {ALPHA} after Holm\'s correction. "unclear" could be '
            "chance."
        )
    if any("untested" in _comparison_cells(row) for row in compared):
        notes.append('"untested": the test needs at least two seeds of random.')
    if any(row.scoring_tokens for row in rows):
        notes.append("Tokens: the cost of scoring the examples.")
    if any(row.neighbour_vote is not None for row in rows):
        notes.append(
            "Neighbours' vote: accuracy of the most common retrieved answer, with no model."
        )
    if any(row.retrieval_pool and row.query_tokens for row in rows):
        notes.append("Tokens per query: prompt tokens that the model computed, per test row.")
    if any(row.one_label_seeds for row in rows):
        notes.append(
            f"Collapsed: seeds at which {COLLAPSE_THRESHOLD:.0%} or more of the predictions were "
            "the same label."
        )
    if any(row.shortened_prompts for row in rows):
        notes.append(
            "Shortened: test prompts that lost examples to fit the model's context window, at the "
            "seed with the most."
        )
        if any(row.shortened_prompts and row.is_plain for row in rows):
            notes.append("For a plain task, it counts the prompts that lm-eval cuts to fit.")
        if any(row.shortened_prompts is None for row in rows):
            notes.append("?: shortened prompts were not counted for this result.")
    if not all(row.scoring_complete for row in rows):
        notes.append("*: --budget stopped this selector's scoring early.")
    if left_out:
        notes.append(
            f"Not shown: {pluralize(left_out, 'stored result')}, unfinished or made with other "
            "settings than the task's latest comparison. Rerun that command to show a result again."
        )
    return notes


def as_markdown(board: Leaderboard) -> str:
    """Return the leaderboard's tables and footnotes as a Markdown document."""

    def line(cells: Sequence[str]) -> str:
        return f"| {' | '.join(map(escape_markdown, cells))} |\n"

    parts = ["# Leaderboard\n"]
    for title, headers, rows, text_columns, notes in text_tables(board):
        rule = "|---" * text_columns + "|--:" * (len(headers) - text_columns) + "|\n"
        parts += [f"## {escape_markdown(title)}\n", line(headers) + rule + "".join(map(line, rows))]
        parts += [f"{escape_markdown(note)}\n" for note in notes]
    parts.append("".join(f"- {escape_markdown(note)}\n" for note in board_notes(board)))
    return "\n".join(parts)


def as_csv(board: Leaderboard) -> str:
    """Return the leaderboard's rows as CSV. `by_seed` becomes `seeds`, the number of seeds."""
    return to_csv(
        dict(("seeds", len(value)) if name == "by_seed" else (name, value) for name, value in row)
        for row in board.rows
    )


def _detailed(board: Leaderboard, shown: Sequence[Rows], brief: bool) -> list[Rows]:
    """Return the tables that are shown by themselves, and not only as a line for their model."""
    summarised = [rows[0] for rows in chain(*across_models(shown))] if brief else []
    hidden = {row.table for row in summarised if row.model != board.latest_model}
    groups = {
        (model, template.removesuffix("+"), variant) for model, template, _, variant in hidden
    }
    return [
        rows
        for rows in shown
        if rows[0].table not in hidden
        and (rows[0].model, rows[0].group, rows[0].variant) not in groups
    ]


def _table_notes(rows: Rows) -> list[str]:
    """Return what a reader must know about this table's baseline, and about an aggregate."""
    first, notes = rows[0], []
    if first.baseline_missing:
        instead = (
            f"its differences are from {first.baseline}"
            if first.baseline
            else "it has no differences"
        )
        notes.append(f"This table lacks the baseline that --baseline names, so {instead}.")
    elif first.baseline is None and len(rows) > 1:
        notes.append("This table has no random row. For differences, name a row with --baseline.")
    if first.group_tasks:
        weights = "weighted by their test rows" if first.weight_by_size else "all weighted equally"
        source = (
            "as in lm-eval"
            if all(row.is_defined_by_group for row in rows)
            else "although lm-eval prints no aggregate of this metric for the group"
        )
        notes.append(f"The figures are means over the group's tasks, {weights}, {source}.")
    if any(row.min_num_fewshot is not None for row in rows):
        notes.append("The tasks differ in their number of examples.")
    return notes


def _comparison_cells(row: LeaderboardRow) -> tuple[str, str, str, str]:
    """Return the difference, its interval and the two verdicts."""
    if row.difference is None or row.difference_interval is None:
        return "baseline" if row.name == row.baseline else "", "", "", ""
    return (
        Scale(row.is_share_right).number(row.difference, "+"),
        interval_text(row, row.difference_interval, "+"),
        prompt_verdict(row),
        method_verdict(row) if row.selects else "",
    )


def _metric_header(row: LeaderboardRow) -> str:
    return "Metric" if metric_name(row) else "Accuracy"


def _collapsed(row: LeaderboardRow) -> str:
    return f"{row.one_label_seeds} of {len(row.by_seed)}" if row.one_label_seeds else ""


def _tokens(row: LeaderboardRow) -> str:
    tokens = short_count(row.scoring_tokens) if row.scoring_tokens else "-"
    return tokens if row.scoring_complete else f"{tokens}*"
