"""The leaderboard as tables of text, for the terminal, the report, Markdown and CSV alike."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import groupby

from lm_eval_icl_select.analysis.leaderboard import COLLAPSE_THRESHOLD, Leaderboard, LeaderboardRow
from lm_eval_icl_select.analysis.metrics import heading
from lm_eval_icl_select.analysis.text import (
    Scale,
    TextTable,
    escape_markdown,
    pluralize,
    short_count,
    to_csv,
    verdict,
)

_HEADERS = ("Interval", "vs random", "Interval", "Stands", "Rank", "Tokens", "One label")


def text_tables(board: Leaderboard) -> list[TextTable]:
    return [
        *(selector_table(list(rows)) for _, rows in groupby(board.rows, _title)),
        *rank_tables(board),
    ]


def selector_table(rows: Sequence[LeaderboardRow]) -> TextTable:
    headers = ("Selector", _metric(rows[0]), *_HEADERS)
    if not any(row.shortened_prompts for row in rows):
        return TextTable(_title(rows[0]), headers, [*map(_cells, rows)])
    cells = [(*_cells(row), _shortened(row)) for row in rows]
    return TextTable(_title(rows[0]), (*headers, "Short"), cells)


def rank_tables(board: Leaderboard) -> list[TextTable]:
    return [
        TextTable(
            f"Mean rank over {ranking.groups} tables, {which} first",
            ("Selector", "Mean rank"),
            [(name, f"{rank:.2f}") for name, rank in ranking.mean_rank.items()],
        )
        for ranking, which in ((board.positive, "best"), (board.negative, "worst"))
        if ranking.groups > 1
    ]


def legend(board: Leaderboard) -> list[str]:
    lines = [
        "Intervals are 95%, and cover both seeds and test rows. Differences are paired.",
        "Stands: the difference from random, corrected for the comparisons in its table "
        '(Holm, 5%). "prompt only": these examples differ from random ones, but so might a lucky '
        "or unlucky draw. --vary_score_seed tests the selector more sharply.",
        "Rank: within the table, best first.",
        f"One label: seeds at which {COLLAPSE_THRESHOLD:.0%} or more of predictions were one label.",
    ]
    if any(row.shortened_prompts for row in board.rows):
        lines.append(
            "Short: test prompts that lost examples to fit the model's window, and so hold "
            "fewer than k, at the seed with the most. ?: they were not counted."
        )
    if any(len(row.by_seed) == 1 for row in board.rows):
        lines.append("With one seed, an interval covers the test rows alone.")
    if not all(row.scoring_complete for row in board.rows):
        lines.append("*: a budget stopped this scoring early.")
    if board.left_out:
        lines.append(
            f"{board.left_out} stored results are left out: they are unfinished, or were made "
            "with other flags than the latest comparison of their task."
        )
    return lines


def as_markdown(board: Leaderboard) -> str:
    def line(cells: tuple[str, ...]) -> str:
        return f"| {' | '.join(map(escape_markdown, cells))} |\n"

    parts = ["# Leaderboard\n"]
    for title, headers, rows, _ in text_tables(board):
        rule = "|---" + "|--:" * (len(headers) - 1) + "|\n"
        parts += [
            f"## {escape_markdown(title)}\n",
            line(headers) + rule + "".join(map(line, rows)),
        ]
    parts.append("".join(f"- {escape_markdown(note)}\n" for note in legend(board)))
    return "\n".join(parts)


def as_csv(board: Leaderboard) -> str:
    return to_csv(
        dict(("seeds", len(value)) if name == "by_seed" else (name, value) for name, value in row)
        for row in board.rows
    )


def _title(row: LeaderboardRow) -> str:
    metric = "" if _metric(row) == "Accuracy" else heading(row.metric, row.higher_is_better)
    parts = (row.model, row.template, f"k={row.num_fewshot}", row.variant, metric)
    counts = f"{row.test_rows} test rows, {pluralize(len(row.by_seed), 'seed')}"
    return f"{', '.join(filter(None, parts))}: {counts}"


def _metric(row: LeaderboardRow) -> str:
    return "Accuracy" if heading(row.metric, row.higher_is_better) == "Accuracy" else "Metric"


def _shortened(row: LeaderboardRow) -> str:
    return "?" if row.shortened_prompts is None else str(row.shortened_prompts)


def _cells(row: LeaderboardRow) -> tuple[str, ...]:
    scale, against_random = Scale(row.is_share_right), ("", "", "")
    if row.difference is not None and row.difference_interval:
        against_random = (
            scale.number(row.difference, "+"),
            scale.interval(row.difference_interval, "+"),
            verdict(row.p_value, row.prompt_p_value),
        )
    return (
        row.selector,
        scale.number(row.mean),
        scale.interval(row.interval),
        *against_random,
        f"{row.rank:g}",
        short_count(row.scoring_tokens) + ("" if row.scoring_complete else "*"),
        f"{row.one_label_seeds} of {len(row.by_seed)}" if row.one_label_seeds else "",
    )
