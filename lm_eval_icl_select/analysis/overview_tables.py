"""The compact tables that stand for many: model by selector, and a group's tasks by selector."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import chain
from statistics import fmean

from lm_eval_icl_select.analysis.leaderboard_layout import (
    Rows,
    baseline_name,
    grouped,
    metric_name,
    table_shots,
    template_name,
)
from lm_eval_icl_select.analysis.leaderboard_row import LeaderboardRow
from lm_eval_icl_select.analysis.text import Scale, TextTable, join_nonempty, natural_key

_MAX_COLUMNS_WITH_DIFFERENCES = 6


def across_models(tables: Sequence[Rows]) -> list[list[Rows]]:
    """Return each set of tables that differ only in the model. Members of groups are left out."""

    def key(rows: Rows) -> tuple[object, ...]:
        return *rows[0].table[1:], rows[0].metric

    sets = grouped((rows for rows in tables if not rows[0].group), key)
    return [models for models in sets if len(models) > 1]


def by_group(tables: Sequence[Rows]) -> list[list[Rows]]:
    """Return the members' tables, for each model, group and variant."""
    members = (rows for rows in tables if rows[0].group)
    return grouped(members, lambda rows: (rows[0].model, rows[0].group, rows[0].variant))


def models_table(tables: Sequence[Rows]) -> TextTable:
    """Return the table of model by selector, from one table for each model."""
    first, names = tables[0][0], _column_names(tables)
    columns = [("Model", [rows[0].model for rows in tables])]
    columns += _if_varies("Baseline", tables, lambda rows: rows[0].baseline or "-")
    columns += _if_varies("Examples", tables, table_shots)
    text_columns, baselines = len(columns), {rows[0].baseline for rows in tables}
    baseline = baseline_name(tables[0]) if len(baselines) == 1 else "each model's baseline"
    notes = []
    if len({rows[0].test_set for rows in tables}) > 1:
        columns.append(("Rows", [f"{rows[0].test_rows:,}" for rows in tables]))
        notes.append("These models were not all tested on the same rows.")
    columns += _if_varies("Seeds", tables, lambda rows: str(len(rows[0].by_seed)))
    for name in names:
        cells = _column(tables, name)
        if len(names) > _MAX_COLUMNS_WITH_DIFFERENCES:
            columns.append((name, [_mark(row) + _mean(row) for row in cells]))
            continue
        columns.append((name, [_mean(row) for row in cells]))
        if any(differences := [_mark(row) + _difference(row) for row in cells]):
            columns.append(("diff", differences))
    if any(header == "diff" for header, _ in columns):
        notes.append(f"diff: the difference from {baseline}.")
    if any(row.prompt_significant for row in chain(*tables)):
        notes.append(
            f"*: the prompt differs from {baseline} by more than chance, corrected for the "
            "comparisons of that model alone."
        )
    if any(rows[0].baseline_missing for rows in tables):
        notes.append("The baseline that --baseline names is missing for at least one model.")
    setting = join_nonempty(template_name(first), _shared_shots(tables), first.variant)
    title = f"{metric_name(first) or 'Accuracy'} by model: {setting}"
    return _as_table(title, columns, text_columns, notes)


def members_table(tables: Sequence[Rows]) -> TextTable:
    """Return the table of task by selector, from the tables of one group's members."""
    tables = sorted(tables, key=lambda rows: (natural_key(rows[0].template), rows[0].num_fewshot))
    first = tables[0][0]
    columns = [("Task", [rows[0].template.removesuffix("+") for rows in tables])]
    metrics = _if_varies("Metric", tables, lambda rows: rows[0].metric)
    columns += metrics
    text_columns = len(columns)
    columns += _if_varies("k", tables, lambda rows: str(rows[0].num_fewshot))
    columns.append(("Rows", [f"{rows[0].test_rows:,}" for rows in tables]))
    columns += [(name, [*map(_mean, _column(tables, name))]) for name in _column_names(tables)]
    metric = "Results" if metrics else metric_name(first) or "Accuracy"
    setting = join_nonempty(first.model, first.group or "", _shared_shots(tables), first.variant)
    note = "Each task's intervals and verdicts are in the leaderboard's JSON and CSV files."
    return _as_table(f"{metric} by task: {setting}", columns, text_columns, [note])


def _shared_shots(tables: Sequence[Rows]) -> str:
    """Return the number of examples for a title. If it varies, a column gives it instead."""
    shots = set(map(table_shots, tables))
    return shots.pop() if len(shots) == 1 else ""


def _column_name(row: LeaderboardRow) -> str:
    """Return the row's name. The members of a plain group share a column under its name."""
    if not (row.group and row.is_plain):
        return row.name
    return row.group if row.template == f"{row.task}+" else row.named_through or row.name


def _column_names(tables: Sequence[Rows]) -> list[str]:
    """Return the rows' names: the baseline, the zero-shot line, and then the rest, best first."""

    def order(rows: Rows) -> tuple[bool, bool, float]:
        is_baseline = all(row.name == row.baseline for row in rows)
        is_compared = any(row.difference is not None for row in rows)
        return not is_baseline, is_compared, -fmean(row.gain for row in rows)

    columns = sorted(grouped(chain(*tables), _column_name), key=order)
    return [_column_name(rows[0]) for rows in columns]


def _column(tables: Sequence[Rows], name: str) -> list[LeaderboardRow | None]:
    return [next((row for row in rows if _column_name(row) == name), None) for rows in tables]


def _if_varies(
    header: str, tables: Sequence[Rows], cell: Callable[[Rows], str]
) -> list[tuple[str, list[str]]]:
    """Return the column in a list, or an empty list if all its cells are equal."""
    cells = list(map(cell, tables))
    return [(header, cells)] if len(set(cells)) > 1 else []


def _mean(row: LeaderboardRow | None) -> str:
    return Scale(row.is_share_right).number(row.mean) if row else "-"


def _difference(row: LeaderboardRow | None) -> str:
    if row is None or row.difference is None:
        return ""
    return Scale(row.is_share_right).number(row.difference, "+")


def _mark(row: LeaderboardRow | None) -> str:
    return "* " if row and row.prompt_significant else ""


def _as_table(
    title: str, columns: Sequence[tuple[str, list[str]]], text_columns: int, notes: Sequence[str]
) -> TextTable:
    headers, cells = zip(*columns, strict=True)
    return TextTable(title, headers, list(zip(*cells, strict=True)), text_columns, notes)
