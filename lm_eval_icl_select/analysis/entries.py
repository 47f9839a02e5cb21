"""The entries of the leaderboard: which stored results may be compared in one table."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from lm_eval_icl_select.analysis.uncertainty import Table
from lm_eval_icl_select.storage.result_file import PLAIN, Evaluation, GroupRecord, Result


@dataclass(frozen=True, eq=False)
class Entry:
    """The results behind one leaderboard row: one task's, or one for each task of a group."""

    results: Sequence[Result]
    seeds: Sequence[int]
    template: str
    group: GroupRecord | None = None
    """The group that this entry is the aggregate of, if it is one."""

    @property
    def task(self) -> str:
        return self.group.name if self.group else self.results[0].task

    @cached_property
    def latest(self) -> Result:
        """The most recently updated result. All share its selector, model and metric."""
        return max(self.results, key=lambda result: result.updated)

    @cached_property
    def weights(self) -> list[float]:
        """Each task's weight in the mean, as in lm-eval's `Group.aggregate`. They sum to 1."""
        by_size = self.group is None or self.group.weight_by_size
        sizes = [result.setting.test_rows if by_size else 1 for result in self.results]
        return [size / sum(sizes) for size in sizes]

    @cached_property
    def evaluations(self) -> list[list[Evaluation]]:
        """For each seed, the evaluation of each task."""
        return [[result.evaluations[seed] for result in self.results] for seed in self.seeds]

    @cached_property
    def is_binary(self) -> bool:
        return all(run.correct for runs in self.evaluations for run in runs)

    @cached_property
    def outcomes(self) -> list[Table]:
        """For each task, the per-row values of the metric, with shape (seeds, test rows)."""
        return [_table(runs) for runs in zip(*self.evaluations, strict=True)]

    def outcomes_at(self, seeds: Sequence[int]) -> list[Table] | None:
        """Return the outcomes at another table's seeds, or None if they are not known."""
        if set(seeds) <= set(self.seeds):
            return [table[[self.seeds.index(seed) for seed in seeds]] for table in self.outcomes]
        # With no examples, the seed matters only if the task samples its answers.
        if any(result.setting.details.get("samples") for result in self.results):
            return None
        return [table[[0] * len(seeds)] for table in self.outcomes]


def task_tables(results: Sequence[Result]) -> list[list[Entry]]:
    """Group the finished results into tables, keeping those that match each table's latest."""
    tables = defaultdict(list)
    for result in sorted(results, key=lambda result: result.updated):
        if result.is_finished:
            tables[result.setting.table].append(result)
    return [_matching_latest(table) for table in tables.values()]


def _matching_latest(results: Sequence[Result]) -> list[Entry]:
    """Return each selector's and plain task's newest result with the last setting and seeds."""
    latest = results[-1]
    newest = {
        (result.selector, result.task if result.selector == PLAIN else None): result
        for result in results
        if result.setting == latest.setting and set(result.seeds) >= set(latest.seeds)
    }
    return [Entry([result], latest.seeds, latest.setting.template) for result in newest.values()]


def _table(runs: Sequence[Evaluation]) -> Table:
    if any(run.row_values for run in runs):
        return np.array([run.outcomes for run in runs])
    digits = np.frombuffer("".join(run.correct or "" for run in runs).encode(), np.uint8)
    return np.array(digits == ord("1"), dtype=np.float64).reshape(len(runs), -1)
