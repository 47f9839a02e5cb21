"""The rows that people see in each table of the leaderboard, and the words that name them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import TypeVar

from lm_eval_icl_select.analysis.leaderboard_row import ZERO_SHOT, LeaderboardRow, zero_shot_row
from lm_eval_icl_select.analysis.metrics import heading
from lm_eval_icl_select.analysis.text import join_nonempty, pluralize

T = TypeVar("T")
Rows = Sequence[LeaderboardRow]
"""The rows of one table, best first. A zero-shot line from the table of k=0 comes last."""


def shown_tables(rows: Rows) -> list[Rows]:
    """Split the leaderboard's rows into tables, in which the zero-shot prompt is one line.

    That line joins the tables of the other k's. The table of k=0 stays only if it shows more.
    """
    tables = [_distinct(table) for table in grouped(rows, lambda row: row.table)]
    zero_shots = {
        row.series: row
        for table in tables
        if table[0].num_fewshot == 0 and (row := zero_shot_row(table))
    }
    with_examples = {table[0].series for table in tables if table[0].num_fewshot}
    shown: list[Rows] = []
    for table in tables:
        first = table[0]
        if first.num_fewshot and first.series in zero_shots:
            shown.append([*table, _reference_line(zero_shots[first.series], first)])
        elif first.series not in with_examples or not _is_only_zero_shot(table):
            shown.append(table)
    return shown


def grouped(items: Iterable[T], key: Callable[[T], Hashable]) -> list[list[T]]:
    """Group the items by `key`, in the order in which the keys first appear."""
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return list(groups.values())


def label(row: LeaderboardRow) -> str:
    """Return the row's name, with what `auto` chose, or a plain task's own number of examples."""
    if row.is_plain:
        return f"{row.name} (plain{'' if row.own_num_fewshot is None else ', ' + _shots(row)})"
    if not row.strategy:
        return row.name
    # The strategy's k is shown only where it differs from the k in the table's title.
    return f"{row.name} ({row.strategy.removesuffix(f', {row.num_fewshot}-shot')})"


def baseline_name(rows: Rows) -> str:
    """Return the table's baseline for use in a sentence, as in `random` or `plain mmlu`."""
    is_plain = any(row.is_plain and row.name == row.baseline for row in rows)
    return f"plain {rows[0].baseline}" if is_plain else str(rows[0].baseline)


def table_shots(rows: Rows) -> str:
    """Return the table's number of examples, as in `5-shot` or `3- to 5-shot`."""
    usual = next((row for row in rows if row.rank and row.own_num_fewshot is None), None)
    return _shots(usual) if usual else f"{rows[0].num_fewshot}-shot"


def template_name(row: LeaderboardRow) -> str:
    """Return the row's template, or for an aggregate the group's name and size."""
    if row.group_tasks is None:
        return row.template
    return f"{row.template.removesuffix('+')} ({pluralize(row.group_tasks, 'task')})"


def metric_name(row: LeaderboardRow) -> str:
    """Return the metric for a title. Accuracy goes without saying."""
    name = heading(row.metric, row.higher_is_better)
    return "" if name == "Accuracy" else name


def setting_title(rows: Rows) -> str:
    """Return what a table's rows share, apart from the model and the template."""
    first = rows[0]
    sizes = join_nonempty(
        pluralize(first.test_rows, "test row"), pluralize(len(first.by_seed), "seed")
    )
    return f"{join_nonempty(table_shots(rows), first.variant, metric_name(first))}: {sizes}"


def _shots(row: LeaderboardRow) -> str:
    fewest = "" if row.min_num_fewshot is None else f"{row.min_num_fewshot}- to "
    return f"{fewest}{row.shots}-shot"


def _distinct(table: Rows) -> Rows:
    """Keep one of the identical rows at k=0: the baseline itself, if it is among them."""
    alike = grouped(table, lambda row: (row.is_plain, row.name))
    return [min(rows, key=lambda row: row.difference is not None) for rows in alike]


def _is_only_zero_shot(table: Rows) -> bool:
    """Whether all rows repeat one figure, as a plain task at k=0 and its selectors do."""
    return all(row.shots == 0 and row.by_seed == table[0].by_seed for row in table)


def _reference_line(zero_shot: LeaderboardRow, beside: LeaderboardRow) -> LeaderboardRow:
    """Return the zero-shot row as a line of another table, where it has no rank or difference."""
    unset = dict.fromkeys(("difference", "difference_interval", "rank", "own_num_fewshot"))
    return zero_shot.model_copy(update=unset | {"selector": ZERO_SHOT, "baseline": beside.baseline})
