"""The leaderboard: every test result in a run directory, compared with a baseline.

It has one table for each model, template, number of examples and variant, and one more for each
group's aggregates. Ranks and corrected p-values are computed within a table, so they do not depend
on what else the directory holds.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import chain
from typing import Literal, NamedTuple

from pydantic import BaseModel

from lm_eval_icl_select.analysis.baselines import add_differences, names_baseline
from lm_eval_icl_select.analysis.entries import Entry, task_tables
from lm_eval_icl_select.analysis.groups import MissingAggregate, find_aggregates
from lm_eval_icl_select.analysis.leaderboard_row import (
    COLLAPSE_THRESHOLD,
    LeaderboardRow,
    summarise,
    zero_shot_row,
)
from lm_eval_icl_select.analysis.ranking import Ranking, is_negative, rank_selectors
from lm_eval_icl_select.analysis.text import natural_key
from lm_eval_icl_select.analysis.uncertainty import ranks
from lm_eval_icl_select.core.identity import model_names
from lm_eval_icl_select.storage.result_file import Result

__all__ = [
    "COLLAPSE_THRESHOLD",
    "Leaderboard",
    "LeaderboardRow",
    "RankedResult",
    "build_leaderboard",
    "leaderboard_and_tables",
    "names_baseline",
]


class Leaderboard(BaseModel):
    """The rows of all tables and the selectors' mean ranks, as saved in `leaderboard.json`."""

    format: Literal[1] = 1
    rows: list[LeaderboardRow]
    """The groups' aggregates, then the tasks outside a group, and then the groups' members."""
    comparisons: int
    """The number of comparisons with a baseline in all tables together."""
    positive: Ranking
    """Mean ranks of the selectors that pick the best examples."""
    negative: Ranking
    """Mean ranks of the `_neg` selectors, which pick the worst."""
    left_out: int
    """The number of stored results that are unfinished or were made with earlier settings."""
    baseline: str | None = None
    """The baseline that was asked for. Each row names the one that it was compared with."""
    missing_aggregates: list[MissingAggregate] = []
    latest_model: str | None = None
    """The model that was compared last."""


class RankedResult(NamedTuple):
    """A leaderboard row and the stored result behind it. For an aggregate, the newest one."""

    row: LeaderboardRow
    result: Result


def build_leaderboard(results: Sequence[Result], baseline: str | None = None) -> Leaderboard:
    """Return the leaderboard of `results`.

    `baseline` is a selector, a task or group, `plain` or `zero_shot`. The default is `random`.
    """
    return leaderboard_and_tables(results, baseline)[0]


def leaderboard_and_tables(
    results: Sequence[Result], baseline: str | None = None, names: Mapping[str, str] | None = None
) -> tuple[Leaderboard, list[list[RankedResult]]]:
    """Return the leaderboard, and each of its tables with the best row first.

    `names` maps each model's key to its display name. By default, `results` decide the names.
    """
    tasks = task_tables(results)
    shown = sorted((entry.latest for entry in chain(*tasks)), key=lambda result: result.updated)
    names = names or model_names(
        {result.setting.model_key: result.model for result in shown},
        {result.setting.model_key: result.longer_names for result in shown if result.longer_names},
    )
    aggregates = find_aggregates(tasks, names)
    tables = [_rows(entries, names, aggregates.group_of) for entries in aggregates.tables + tasks]
    zero_shots = _zero_shot_results(tables)
    for table in tables:
        add_differences(table, baseline, zero_shots.get(next(iter(table.values())).series))
    ranked = [[RankedResult(row, entry.latest) for entry, row in table.items()] for table in tables]
    for rivals in ranked:
        rivals.sort(key=lambda rival: (-rival.row.signed_mean, rival.row.task))
    ranked.sort(key=lambda rivals: _table_order(rivals[0].row))
    positive, negative = _mean_ranks([[row for row, _ in rivals] for rivals in ranked])
    board = Leaderboard(
        rows=[row for row, _ in chain(*ranked)],
        comparisons=sum(rivals[0].row.comparisons for rivals in ranked),
        positive=positive,
        negative=negative,
        left_out=len(results) - len(shown),
        baseline=baseline,
        missing_aggregates=aggregates.missing,
        latest_model=names[shown[-1].setting.model_key] if shown else None,
    )
    return board, ranked


def _rows(
    entries: Sequence[Entry], names: Mapping[str, str], group_of: Mapping[Entry, str]
) -> dict[Entry, LeaderboardRow]:
    """Return the row of each entry of one table, with its rank."""
    model = names[entries[0].latest.setting.model_key]
    is_binary = all(entry.is_binary for entry in entries)
    rows = {entry: summarise(entry, model, is_binary) for entry in entries}
    # At k=0, all the selectors give one prompt, which takes one rank.
    means = {(row.is_plain, row.name): row.signed_mean for row in rows.values()}
    rank = dict(zip(means, ranks(list(means.values()), highest_first=True), strict=True))
    for entry, row in rows.items():
        row.rank, row.group = rank[row.is_plain, row.name], group_of.get(entry)
    return rows


def _zero_shot_results(
    tables: Sequence[Mapping[Entry, LeaderboardRow]],
) -> dict[tuple[str, ...], tuple[Entry, LeaderboardRow]]:
    """Return the result with no examples of each series of tables that has one."""
    found: dict[tuple[str, ...], tuple[Entry, LeaderboardRow]] = {}
    for table in tables:
        chosen = zero_shot_row([row for row in table.values() if row.num_fewshot == 0])
        found |= {row.series: (entry, row) for entry, row in table.items() if row is chosen}
    return found


def _mean_ranks(tables: Sequence[Sequence[LeaderboardRow]]) -> tuple[Ranking, Ranking]:
    """Rank the selectors over the tables, and give each selector's rows its mean rank.

    A group counts once, by its aggregate. Plain tasks and k=0 have no selector to rank.
    """
    selectors = [[row for row in rows if row.num_fewshot and not row.is_plain] for rows in tables]
    merits = [
        {row.selector: row.signed_mean for row in rows if not row.group} for rows in selectors
    ]
    positive, negative = (rank_selectors(merits, negative) for negative in (False, True))
    for row in chain(*selectors):
        ranking = negative if is_negative(row.selector) else positive
        row.mean_rank = ranking.mean_rank.get(row.selector)
    return positive, negative


def _table_order(row: LeaderboardRow) -> tuple[object, ...]:
    is_task, is_member = row.group_tasks is None, row.group is not None
    return is_task, is_member, natural_key(row.model), row.template, row.num_fewshot == 0, row.table
