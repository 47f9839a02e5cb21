"""The leaderboard as tables of text, for the terminal, Markdown and CSV alike."""

from __future__ import annotations

import csv
import io
import re
from itertools import groupby
from typing import NamedTuple

from lm_eval_icl_select.analysis.leaderboard import ONE_LABEL_SHARE, Leaderboard, LeaderboardRow

_HEADERS = ("Interval", "vs random", "Interval", "Stands", "Rank", "Tokens", "One label")


class TextTable(NamedTuple):
    title: str
    headers: tuple[str, ...]
    rows: list[tuple[str, ...]]


def text_tables(board: Leaderboard) -> list[TextTable]:
    tables = [
        TextTable(title, ("Selector", metric, *_HEADERS), [_cells(row) for row in rows])
        for (title, metric), rows in groupby(board.rows, lambda row: (_title(row), _metric(row)))
    ]
    for ranking, which in ((board.positive, "best"), (board.negative, "worst")):
        if ranking.groups > 1:
            title = f"Mean rank over {ranking.groups} tables, {which} first"
            rows = [(name, f"{rank:.2f}") for name, rank in ranking.mean_rank.items()]
            tables.append(TextTable(title, ("Selector", "Rank"), list(rows)))
    return tables


def legend(board: Leaderboard) -> list[str]:
    lines = [
        "Intervals are 95%, and cover both seeds and test rows. Differences are paired.",
        f"Stands: the difference from random, corrected for {board.comparisons} comparisons "
        '(Holm, 5%). "prompt only": these examples differ from random ones, but so might a lucky '
        "or unlucky draw. --vary_score_seed tests the selector more sharply.",
        "Rank: mean rank. Selectors ending in _neg rank apart, worst first.",
        f"One label: seeds at which {ONE_LABEL_SHARE:.0%} or more of predictions were one label.",
    ]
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
        return f"| {' | '.join(map(_as_markdown_text, cells))} |\n"

    parts = ["# Leaderboard\n"]
    for title, headers, rows in text_tables(board):
        rule = "|---" + "|--:" * (len(headers) - 1) + "|\n"
        parts += [
            f"## {_as_markdown_text(title)}\n",
            line(headers) + rule + "".join(map(line, rows)),
        ]
    parts.append("".join(f"- {_as_markdown_text(note)}\n" for note in legend(board)))
    return "\n".join(parts)


def as_csv(board: Leaderboard) -> str:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    for number, row in enumerate(board.rows):
        cells: dict[str, object] = {}
        for name, value in row.model_dump().items():
            if name.endswith("interval"):
                cells[f"{name}_low"], cells[f"{name}_high"] = value or (None, None)
            elif name == "by_seed":
                cells["seeds"] = len(value)
            else:
                cells[name] = _as_spreadsheet_text(value) if isinstance(value, str) else value
        writer.writerows([cells.values()] if number else [cells, cells.values()])
    return text.getvalue()


def _title(row: LeaderboardRow) -> str:
    metric = "" if _metric(row) == "Accuracy" else row.metric
    metric += "" if row.higher_is_better else " (lower is better)"
    parts = (row.model, row.template, f"k={row.num_fewshot}", row.variant, metric)
    seeds = f"{len(row.by_seed)} seeds" if len(row.by_seed) > 1 else "1 seed"
    return f"{', '.join(filter(None, parts))}: {row.test_rows} test rows, {seeds}"


def _metric(row: LeaderboardRow) -> str:
    return "Accuracy" if row.metric in ("acc", "acc_calibrated") else "Metric"


def _cells(row: LeaderboardRow) -> tuple[str, ...]:
    def number(value: float, sign: str = "", decimals: int = 1) -> str:
        if row.is_share_right:
            return f"{100 * value:{sign}.{decimals}f}"
        return f"{value:{sign}.{decimals + 3}g}"

    difference = interval = ""
    if row.difference is not None and row.difference_interval:
        difference = number(row.difference, "+")
        interval = " to ".join(number(end, "+", 0) for end in row.difference_interval)
    return (
        row.selector,
        number(row.mean),
        " to ".join(number(end, decimals=0) for end in row.interval),
        difference,
        interval,
        _verdict(row),
        "" if row.mean_rank is None else f"{row.mean_rank:.1f}",
        _count(row.scoring_tokens) + ("" if row.scoring_complete else "*"),
        f"{row.one_label_seeds} of {len(row.by_seed)}" if row.one_label_seeds else "",
    )


def _verdict(row: LeaderboardRow) -> str:
    if row.difference is None:
        return ""
    if row.p_value is None:
        return "untested"
    return "yes" if row.significant else "prompt only" if row.prompt_significant else "no"


def _count(tokens: int) -> str:
    if tokens < 10_000:
        return f"{tokens:,}"
    return f"{tokens / 1e3:.0f}k" if tokens < 999_500 else f"{tokens / 1e6:.1f}M"


def _as_markdown_text(text: str) -> str:
    # An underscore inside a word is no emphasis, and escaping it would make the source unreadable.
    return re.sub(r"[\\`*\[\]<>|&~$]|(?<!\w)_|_(?!\w)", r"\\\g<0>", " ".join(text.split()))


def _as_spreadsheet_text(text: str) -> str:
    return f"'{text}" if text.startswith(("=", "+", "-", "@", "\t", "\r")) else text
