"""The leaderboard of everything that has been compared in a folder."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence
from statistics import fmean
from typing import Literal, NamedTuple

import numpy as np
from pydantic import BaseModel

from lm_eval_icl_select.analysis.ranking import Ranking, is_negative, rank_selectors
from lm_eval_icl_select.analysis.uncertainty import (
    ALPHA,
    Mean,
    Table,
    against_random,
    holm,
    ranks,
)
from lm_eval_icl_select.core.identity import model_names
from lm_eval_icl_select.storage.result_file import Result

COLLAPSE_THRESHOLD = 0.9


class LeaderboardRow(BaseModel):
    model: str
    task: str
    template: str
    selector: str
    num_fewshot: int
    variant: str
    metric: str
    higher_is_better: bool
    is_share_right: bool
    """Whether each row is right or wrong, so that the metric is a fraction of them."""
    test_rows: int
    by_seed: dict[int, float]
    mean: float
    interval: tuple[float, float]
    difference: float | None = None
    """From `random`, on the same rows and seeds."""
    difference_interval: tuple[float, float] | None = None
    p_value: float | None = None
    """That the selector is no different from `random`. Corrected in its table, as is the next."""
    prompt_p_value: float | None = None
    """That the examples it picked this time are no different."""
    significant: bool = False
    prompt_significant: bool = False
    mean_rank: float | None = None
    scoring_tokens: int
    scoring_complete: bool
    one_label_seeds: int
    """Seeds at which nearly all predictions were one label."""
    one_label: bool
    """True if those are half of the seeds or more."""
    rank: float | None = None
    """In its own table, best first. Ties share the mean of their ranks."""
    comparisons: int = 0
    """How many comparisons its table's p-values are corrected for."""
    shortened_prompts: int | None = None
    """Test prompts that lost examples to fit the window, at the seed with the most."""

    @property
    def merit(self) -> float:
        return self.mean if self.higher_is_better else -self.mean

    @property
    def beats_random(self) -> bool:
        """Whether it is significantly better. Its interval then excludes zero too."""
        difference = self.difference or 0
        return self.significant and (difference > 0 if self.higher_is_better else difference < 0)


class Leaderboard(BaseModel):
    format: Literal[1] = 1
    rows: list[LeaderboardRow]
    comparisons: int
    """In all tables together."""
    positive: Ranking
    negative: Ranking
    left_out: int
    """Stored results that are unfinished, or were made at settings since changed."""


class RankedResult(NamedTuple):
    row: LeaderboardRow
    result: Result


def build_leaderboard(results: Sequence[Result]) -> Leaderboard:
    return leaderboard_and_tables(results)[0]


def leaderboard_and_tables(
    results: Sequence[Result],
) -> tuple[Leaderboard, list[list[RankedResult]]]:
    """With each table's rows, best first, beside the results that they come from."""
    groups = _comparable_groups(results)
    names = model_names({one.setting.model_key: one.model for group in groups for one in group})
    tables = [
        [_row(result, group, names[result.setting.model_key]) for result in group]
        for group in groups
    ]
    for table in tables:
        _rank_and_correct(table)
    means = [{row.selector: row.merit for row in table} for table in tables]
    positive, negative = rank_selectors(means, negative=False), rank_selectors(means, negative=True)
    rows = sorted(
        (row for table in tables for row in table),
        key=lambda row: (
            row.model,
            row.template,
            row.num_fewshot,
            row.variant,
            -row.merit,
            row.task,
        ),
    )
    for row in rows:
        side = negative if is_negative(row.selector) else positive
        row.mean_rank = side.mean_rank.get(row.selector)
    board = Leaderboard(
        rows=rows,
        comparisons=sum(table[0].comparisons for table in tables),
        positive=positive,
        negative=negative,
        left_out=len(results) - len(rows),
    )
    return board, [
        sorted(map(RankedResult, table, group), key=lambda one: (-one.row.merit, one.row.task))
        for table, group in zip(tables, groups, strict=True)
    ]


def _rank_and_correct(table: Sequence[LeaderboardRow]) -> None:
    """Within one table, so that no rank or verdict depends on what else the folder holds."""
    tested = [row for row in table if row.p_value is not None]
    table_ranks = ranks([row.merit for row in table], highest_first=True)
    for row, rank in zip(table, table_ranks, strict=True):
        row.rank, row.comparisons = rank, len(tested)
    for field, verdict in (("p_value", "significant"), ("prompt_p_value", "prompt_significant")):
        for row, p in zip(tested, holm([getattr(row, field) for row in tested]), strict=True):
            setattr(row, field, p)
            setattr(row, verdict, p < ALPHA)


def _comparable_groups(results: Sequence[Result]) -> list[list[Result]]:
    """For each model, template, k and variant, the results at the setting and seeds last used."""
    groups = defaultdict(list)
    for result in sorted(results, key=lambda result: result.updated):
        if result.is_finished:
            setting = result.setting
            key = (setting.model_key, setting.template, setting.num_fewshot, setting.variant)
            groups[key].append(result)
    return [list(_like_the_latest(group).values()) for group in groups.values()]


def _like_the_latest(group: Sequence[Result]) -> dict[str, Result]:
    latest = group[-1]
    return {
        result.selector: result.model_copy(update={"seeds": latest.seeds})
        for result in group
        if result.setting == latest.setting and set(result.seeds) >= set(latest.seeds)
    }


def _row(result: Result, group: Sequence[Result], model: str) -> LeaderboardRow:
    setting, table = result.setting, _table(result)
    evaluations = [result.evaluations[seed] for seed in result.seeds]
    is_share_right = all(one.right for member in group for one in member.evaluations.values())
    mean = Mean.of(table, is_share_right)
    one_label_seeds = sum(
        max(Counter(one.predictions).values(), default=0) >= COLLAPSE_THRESHOLD * setting.test_rows
        for one in evaluations
    )
    shortened = [evaluation.shortened_prompts for evaluation in evaluations]
    row = LeaderboardRow(
        model=model,
        task=result.task,
        template=setting.template,
        selector=result.selector,
        num_fewshot=setting.num_fewshot,
        variant=setting.variant,
        metric=setting.metric,
        higher_is_better=result.higher_is_better,
        is_share_right=is_share_right,
        test_rows=setting.test_rows,
        by_seed=dict(zip(result.seeds, table.mean(axis=1).tolist(), strict=True)),
        mean=mean.value,
        interval=mean.interval(lowest=0),
        scoring_tokens=round(fmean(one.scoring_tokens for one in evaluations)),
        scoring_complete=all(one.scoring_complete for one in evaluations),
        one_label_seeds=one_label_seeds,
        one_label=2 * one_label_seeds >= len(evaluations),
        shortened_prompts=max((count for count in shortened if count is not None), default=None),
    )
    random = next((one for one in group if one.selector == "random"), result)
    if random is not result:
        difference, row.p_value, row.prompt_p_value = against_random(
            table, _table(random), setting.varies_score_seed, is_share_right
        )
        row.difference, row.difference_interval = difference.value, difference.interval(lowest=-1)
    return row


def _table(result: Result) -> Table:
    return np.array([result.evaluations[seed].outcomes for seed in result.seeds])
