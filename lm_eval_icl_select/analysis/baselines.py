"""The baseline of a table: which row it is, and each other row's paired difference from it.

A difference gets two tests. That of the prompt takes the selected examples as given. That of the
method adds the selection variance: a useless selector's one set of examples varies as much as one
seed of `random`, however many orders of it are evaluated.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from lm_eval_icl_select.analysis.entries import Entry
from lm_eval_icl_select.analysis.leaderboard_row import ZERO_SHOT, LeaderboardRow, preference
from lm_eval_icl_select.analysis.uncertainty import (
    ALPHA,
    MeanEstimate,
    Table,
    between_seeds,
    holm,
    seed_means,
)

ZERO_SHOT_NAMES = ("zero_shot", ZERO_SHOT)


class _Baseline(NamedTuple):
    name: str
    row: LeaderboardRow
    outcomes: list[Table]


def names_baseline(baseline: str, task: str, selector: str, num_fewshot: int | None) -> bool:
    """Whether `--baseline` names this row: by its selector or `plain`, its task, or `zero_shot`.

    For a member of a group, call it with the member's name and with the group's.
    """
    return baseline in (task, selector) or (baseline in ZERO_SHOT_NAMES and num_fewshot == 0)


def add_differences(
    table: Mapping[Entry, LeaderboardRow],
    requested: str | None,
    zero_shot: tuple[Entry, LeaderboardRow] | None,
) -> None:
    """Fill in each row's difference from the baseline, and its Holm-corrected p-values.

    Args:
        table: The rows of one table, by their entries.
        requested: The `--baseline`. A table that lacks it uses `random`, and its rows say so.
        zero_shot: The result at k=0 on the same test rows, if there is one.
    """
    asked_for = _find(table, requested or "random", zero_shot)
    baseline = asked_for or _find(table, "random", None)
    for row in table.values():
        row.baseline = baseline.name if baseline else None
        row.baseline_missing = bool(requested) and asked_for is None
    if baseline is None:
        return
    selection_variance = _selection_variance(table)
    for entry, row in table.items():
        if row.name == baseline.name == ZERO_SHOT and row is not baseline.row:
            row.difference, row.difference_interval = 0.0, (0.0, 0.0)  # It is the same prompt.
        elif row is not baseline.row:
            _compare(entry, row, baseline, selection_variance)
    _correct(list(table.values()))


def _find(
    table: Mapping[Entry, LeaderboardRow], name: str, zero_shot: tuple[Entry, LeaderboardRow] | None
) -> _Baseline | None:
    seeds = next(iter(table)).seeds
    if name in ZERO_SHOT_NAMES and zero_shot and zero_shot[0] not in table:
        outcomes = zero_shot[0].outcomes_at(seeds)
        return _Baseline(ZERO_SHOT, zero_shot[1], outcomes) if outcomes else None
    matches = [
        (entry, row)
        for entry, row in table.items()
        if names_baseline(name, row.task, row.selector, row.shots) or name == row.named_through
    ]
    if not matches:
        return None
    entry, row = min(matches, key=lambda match: preference(match[1]))
    return _Baseline(row.name, row, entry.outcomes)


def _selection_variance(table: Mapping[Entry, LeaderboardRow]) -> float | None:
    """Return the variance of the mean between picks of examples. None if `random` is missing."""
    for entry in table:
        if entry.latest.setting.varies_score_seed:
            return 0.0  # Each seed has its own pick, so the seed variance includes it.
        if entry.latest.selector == "random":
            return between_seeds(seed_means(entry.outcomes, entry.weights))
    return None


def _compare(
    entry: Entry, row: LeaderboardRow, baseline: _Baseline, selection_variance: float | None
) -> None:
    """Fill in the row's difference and its uncorrected p-values."""
    tables = [ours - theirs for ours, theirs in zip(entry.outcomes, baseline.outcomes, strict=True)]
    is_binary = row.is_share_right and baseline.row.is_share_right
    difference = MeanEstimate.of_tasks(tables, entry.weights, is_binary)
    row.difference, row.difference_interval = difference.value, difference.interval(lowest=-1)
    # One seed gives two prompts to compare, but cannot stand for all of the prompts of `random`.
    row.prompt_p_value = difference.p_value(2 if "random" in (row.name, baseline.name) else 1)
    picks = row.selects + baseline.row.selects
    if selection_variance is not None or not picks:
        row.p_value = difference.widened(picks * (selection_variance or 0)).p_value()


def _correct(rows: Sequence[LeaderboardRow]) -> None:
    """Apply Holm's correction to both tests. The identical rows at k=0 count as one comparison."""
    comparisons = 0
    for field, verdict in (("p_value", "significant"), ("prompt_p_value", "prompt_significant")):
        tested = [row for row in rows if getattr(row, field) is not None]
        raw = {(row.is_plain, row.name): getattr(row, field) for row in tested}
        corrected = dict(zip(raw, holm(list(raw.values())), strict=True))
        comparisons = max(comparisons, len(raw))
        for row in tested:
            setattr(row, field, p := corrected[row.is_plain, row.name])
            setattr(row, verdict, p < ALPHA)
    for row in rows:
        row.comparisons = comparisons
