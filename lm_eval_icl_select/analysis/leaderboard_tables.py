"""The leaderboard formatted as tables, for the terminal, the report, Markdown and CSV."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import groupby

from lm_eval_icl_select.analysis.leaderboard import COLLAPSE_THRESHOLD, Leaderboard, LeaderboardRow
from lm_eval_icl_select.analysis.metrics import heading
from lm_eval_icl_select.analysis.text import (
    Scale,
    TextTable,
    escape_markdown,
    join_nonempty,
    pluralize,
    short_count,
    significance,
    significance_notes,
    to_csv,
)


def text_tables(board: Leaderboard) -> list[TextTable]:
    """Return the tables of each setting, followed by the tables of mean ranks."""
    tables: list[TextTable] = []
    for _, group in groupby(board.rows, _title):
        rows = list(group)
        tables += filter(None, [selector_table(rows), retrieval_table(rows)])
    return [*tables, *rank_tables(board)]


def retrieval_table(rows: Sequence[LeaderboardRow]) -> TextTable | None:
    """Return what each query costs and what the neighbours alone score, if any row retrieves."""
    if not any(row.retrieval_pool for row in rows):
        return None
    metric = "Accuracy" if _is_accuracy(rows[0]) else "Metric"
    table = [
        [
            row.selector,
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


def selector_table(rows: Sequence[LeaderboardRow]) -> TextTable:
    """Return the table of the selectors that were compared at one setting.

    The Collapsed and Shortened columns appear only if some row has something to show in them.
    """
    metric = "Accuracy" if _is_accuracy(rows[0]) else "Metric"
    headers = ["Selector", metric, "95% CI", "vs random", "95% CI", "Significant", "Rank", "Tokens"]
    table = [_cells(row) for row in rows]
    if any(row.one_label_seeds for row in rows):
        headers.append("Collapsed")
        for row, cells in zip(rows, table, strict=True):
            count = row.one_label_seeds
            cells.append(f"{count} of {len(row.by_seed)}" if count else "")
    if any(row.shortened_prompts for row in rows):
        headers.append("Shortened")
        for row, cells in zip(rows, table, strict=True):
            cells.append("?" if row.shortened_prompts is None else str(row.shortened_prompts))
    return TextTable(_title(rows[0]), headers, table)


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


def footnotes(rows: Sequence[LeaderboardRow], left_out: int = 0) -> list[str]:
    """Return the notes that explain the tables of `rows`, and none that they do not need.

    `left_out` is the number of stored results that are not on the leaderboard.
    """
    verdicts = {significance(row) for row in rows if row.difference is not None}
    notes = []
    if any(len(row.by_seed) > 1 for row in rows):
        notes.append("95% CI: confidence interval, allowing for variation in seeds and test rows.")
    if any(len(row.by_seed) == 1 for row in rows):
        notes.append("With one seed, the 95% CI allows only for variation in test rows.")
    notes += significance_notes(verdicts, "the paired difference from random examples")
    if "prompt only" in verdicts:
        notes.append("To test the selector itself with more power, use --vary_score_seed.")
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
    for title, headers, rows, _ in text_tables(board):
        rule = "|---" + "|--:" * (len(headers) - 1) + "|\n"
        parts += [f"## {escape_markdown(title)}\n", line(headers) + rule + "".join(map(line, rows))]
    notes = footnotes(board.rows, board.left_out)
    parts.append("".join(f"- {escape_markdown(note)}\n" for note in notes))
    return "\n".join(parts)


def as_csv(board: Leaderboard) -> str:
    """Return the leaderboard's rows as CSV. `by_seed` becomes `seeds`, the number of seeds."""
    return to_csv(
        dict(("seeds", len(value)) if name == "by_seed" else (name, value) for name, value in row)
        for row in board.rows
    )


def _title(row: LeaderboardRow) -> str:
    metric = "" if _is_accuracy(row) else heading(row.metric, row.higher_is_better)
    setting = join_nonempty(row.model, row.template, f"{row.num_fewshot}-shot", row.variant, metric)
    return f"{setting}: {row.test_rows} test rows, {pluralize(len(row.by_seed), 'seed')}"


def _is_accuracy(row: LeaderboardRow) -> bool:
    return heading(row.metric, row.higher_is_better) == "Accuracy"


def _cells(row: LeaderboardRow) -> list[str]:
    scale, versus_random = Scale(row.is_share_right), ["", "", ""]
    if row.difference is not None and row.difference_interval:
        interval = scale.interval(row.difference_interval, "+")
        versus_random = [scale.number(row.difference, "+"), interval, significance(row)]
    mean = [scale.number(row.mean), scale.interval(row.interval)]
    tokens = short_count(row.scoring_tokens) if row.scoring_tokens else "-"
    tokens += "" if row.scoring_complete else "*"
    return [row.selector, *mean, *versus_random, f"{row.rank:g}", tokens]
