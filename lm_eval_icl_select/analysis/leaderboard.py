"""The leaderboard: every selector's test result in a run directory, compared with `random`.

It has one table for each model, template, number of examples and variant. Ranks and corrected
p-values are computed within a table, so they do not depend on what else the directory holds.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from itertools import chain
from statistics import fmean
from typing import Literal, NamedTuple

import numpy as np
from pydantic import BaseModel

from lm_eval_icl_select.analysis.ranking import Ranking, is_negative, rank_selectors
from lm_eval_icl_select.analysis.uncertainty import (
    ALPHA,
    MeanEstimate,
    Table,
    against_random,
    holm,
    ranks,
)
from lm_eval_icl_select.core.identity import model_names
from lm_eval_icl_select.storage.result_file import Result

COLLAPSE_THRESHOLD = 0.9
"""A seed has collapsed if at least this fraction of its predictions are the same label."""


class LeaderboardRow(BaseModel):
    """One selector's result in one table. The field names are the JSON keys and CSV columns."""

    model: str
    task: str
    template: str
    selector: str
    num_fewshot: int
    variant: str
    metric: str
    higher_is_better: bool
    is_share_right: bool
    """Whether each test row is correct or incorrect, so that the metric is a fraction of rows."""
    test_rows: int
    by_seed: dict[int, float]
    mean: float
    interval: tuple[float, float]
    difference: float | None = None
    """The mean minus that of `random`, on the same test rows and seeds."""
    difference_interval: tuple[float, float] | None = None
    p_value: float | None = None
    """Holm-corrected p-value for the null hypothesis that the selector equals `random`."""
    prompt_p_value: float | None = None
    """The same for the particular examples that were selected, ignoring selection variance."""
    significant: bool = False
    prompt_significant: bool = False
    mean_rank: float | None = None
    scoring_tokens: int
    scoring_complete: bool
    one_label_seeds: int
    """The number of seeds at which the predictions collapsed to a single label."""
    one_label: bool
    """Whether the predictions collapsed at half of the seeds or more."""
    rank: float | None = None
    """The rank within the table, best first. Ties share the mean of their ranks."""
    comparisons: int = 0
    """The number of comparisons that the table's p-values are corrected for."""
    shortened_prompts: int | None = None
    """Test prompts that lost examples to fit the context window, at the seed with the most."""
    query_tokens: float | None = None
    """The mean number of prompt tokens that the model computed for a test row."""
    retrieval_pool: int | None = None
    """For a retrieval selector, the number of rows that it retrieved from."""
    encoder: str | None = None
    """The name of the selector's encoder, if it has one."""
    neighbour_vote: float | None = None
    """For a retrieval selector, the accuracy of the retrieved examples' majority vote."""

    @property
    def signed_mean(self) -> float:
        """The mean, negated if lower is better, so that higher is always better."""
        return self.mean if self.higher_is_better else -self.mean

    @property
    def beats_random(self) -> bool:
        """Whether the selector is significantly better. Its interval then excludes zero too."""
        difference = self.difference or 0
        return self.significant and (difference > 0 if self.higher_is_better else difference < 0)


class Leaderboard(BaseModel):
    """The rows of all tables and the selectors' mean ranks, as saved in `leaderboard.json`."""

    format: Literal[1] = 1
    rows: list[LeaderboardRow]
    comparisons: int
    """The number of comparisons with `random` in all tables together."""
    positive: Ranking
    """Mean ranks of the selectors that pick the best examples."""
    negative: Ranking
    """Mean ranks of the `_neg` selectors, which pick the worst."""
    left_out: int
    """The number of stored results that are unfinished or were made with earlier settings."""


class RankedResult(NamedTuple):
    """A leaderboard row and the stored result that it was computed from."""

    row: LeaderboardRow
    result: Result


def build_leaderboard(results: Sequence[Result]) -> Leaderboard:
    """Return the leaderboard of `results`."""
    return leaderboard_and_tables(results)[0]


def leaderboard_and_tables(
    results: Sequence[Result],
) -> tuple[Leaderboard, list[list[RankedResult]]]:
    """Return the leaderboard, and each of its tables with the best row first."""
    groups = _comparable_groups(results)
    names = model_names({result.setting.model_key: result.model for result in chain(*groups)})
    tables = [_ranked_table(group, names) for group in groups]
    merits = [{row.selector: row.signed_mean for row, _ in table} for table in tables]
    positive = rank_selectors(merits, negative=False)
    negative = rank_selectors(merits, negative=True)
    for table in tables:
        table.sort(key=lambda ranked: (-ranked.row.signed_mean, ranked.row.task))
    # The sort is stable, so the rows of each table stay best first.
    rows = [row for row, _ in chain(*tables)]
    rows.sort(key=lambda row: (row.model, row.template, row.num_fewshot, row.variant))
    for row in rows:
        ranking = negative if is_negative(row.selector) else positive
        row.mean_rank = ranking.mean_rank.get(row.selector)
    board = Leaderboard(
        rows=rows,
        comparisons=sum(table[0].row.comparisons for table in tables),
        positive=positive,
        negative=negative,
        left_out=len(results) - len(rows),
    )
    return board, tables


def _ranked_table(group: Sequence[Result], model_names: Mapping[str, str]) -> list[RankedResult]:
    """Return a row for each result, with its rank and its Holm-corrected p-values."""
    rows = [_row(result, group, model_names[result.setting.model_key]) for result in group]
    tested = [row for row in rows if row.p_value is not None]
    for row, rank in zip(
        rows, ranks([row.signed_mean for row in rows], highest_first=True), strict=True
    ):
        row.rank, row.comparisons = rank, len(tested)
    for field, verdict in (("p_value", "significant"), ("prompt_p_value", "prompt_significant")):
        for row, p in zip(tested, holm([getattr(row, field) for row in tested]), strict=True):
            setattr(row, field, p)
            setattr(row, verdict, p < ALPHA)
    return list(map(RankedResult, rows, group))


def _comparable_groups(results: Sequence[Result]) -> list[list[Result]]:
    """Group the finished results into tables, keeping those that match each table's latest."""
    groups = defaultdict(list)
    for result in sorted(results, key=lambda result: result.updated):
        if result.is_finished:
            groups[result.setting.table].append(result)
    return [_matching_latest(group) for group in groups.values()]


def _matching_latest(group: Sequence[Result]) -> list[Result]:
    """Return each selector's newest result that has the setting and the seeds of the last one."""
    latest = group[-1]
    by_selector = {
        result.selector: result.model_copy(update={"seeds": latest.seeds})
        for result in group
        if result.setting == latest.setting and set(result.seeds) >= set(latest.seeds)
    }
    return list(by_selector.values())


def _row(result: Result, group: Sequence[Result], model: str) -> LeaderboardRow:
    setting, outcomes = result.setting, _outcomes(result)
    evaluations = [result.evaluations[seed] for seed in result.seeds]
    is_binary = all(run.correct for member in group for run in member.evaluations.values())
    mean = MeanEstimate.of(outcomes, is_binary)
    collapsed_seeds = sum(
        max(Counter(run.predictions).values(), default=0) >= COLLAPSE_THRESHOLD * setting.test_rows
        for run in evaluations
    )
    shortened = [run.shortened_prompts for run in evaluations]
    row = LeaderboardRow(
        model=model,
        task=result.task,
        template=setting.template,
        selector=result.selector,
        num_fewshot=setting.num_fewshot,
        variant=setting.variant,
        metric=setting.metric,
        higher_is_better=result.higher_is_better,
        is_share_right=is_binary,
        test_rows=setting.test_rows,
        by_seed=dict(zip(result.seeds, outcomes.mean(axis=1).tolist(), strict=True)),
        mean=mean.value,
        interval=mean.interval(lowest=0),
        scoring_tokens=round(fmean(run.scoring_tokens for run in evaluations)),
        scoring_complete=all(run.scoring_complete for run in evaluations),
        one_label_seeds=collapsed_seeds,
        one_label=2 * collapsed_seeds >= len(evaluations),
        shortened_prompts=max((count for count in shortened if count is not None), default=None),
        query_tokens=_mean_if_known([run.query_tokens for run in evaluations]),
        retrieval_pool=evaluations[0].retrieval_pool,
        encoder=evaluations[0].encoder,
        neighbour_vote=_mean_if_known([run.neighbour_vote for run in evaluations]),
    )
    random = next((other for other in group if other.selector == "random"), result)
    if random is not result:
        difference, row.p_value, row.prompt_p_value = against_random(
            outcomes, _outcomes(random), setting.varies_score_seed, is_binary
        )
        row.difference, row.difference_interval = difference.value, difference.interval(lowest=-1)
    return row


def _mean_if_known(values: Sequence[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return fmean(known) if known else None


def _outcomes(result: Result) -> Table:
    """Return the per-row values of the metric, with shape (seeds, test rows)."""
    return np.array([result.evaluations[seed].outcomes for seed in result.seeds])
