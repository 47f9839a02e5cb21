"""The race by which `auto` chooses a strategy, on rows that guided none of the candidates.

Each round measures the remaining candidates on the same new rows. From 32 rows on, a candidate is
dropped once its paired 80% interval shows that it will not be chosen over the leader:

    upper bound of (candidate - leader) < +tolerance    if it costs more for each query
    upper bound of (candidate - leader) < -tolerance    if it costs less

The winner is the cheapest remaining candidate within `tolerance` of the best, which is one point
of accuracy, or 1% of any other metric. Random prompts run beside the first rounds, as the baseline
for the gain. Like a search, the race depends on its measurements and never on the budget.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from lm_eval_icl_select.analysis.metrics import Metric
from lm_eval_icl_select.analysis.uncertainty import MeanEstimate
from lm_eval_icl_select.search.kernel import Floats
from lm_eval_icl_select.search.problem import Shots
from lm_eval_icl_select.storage.run_log import Measurement

_ROUND_ENDS = (16, 32, 64, 96, 128, 192, 256, 384)
MAX_ROWS = _ROUND_ENDS[-1]
_MIN_ROWS_TO_DROP, BASELINE_ROWS = 32, 128
_TOLERANCE = 0.01
# Dropping a near tie by mistake costs little accuracy, so the interval need not be a 95% one.
_DROP_ALPHA = 0.2


class Candidate(NamedTuple):
    """One way of prompting: a selector at one k, or a random prompt of the baseline."""

    selector: str
    k: int
    block: Shots = ()
    """The fixed examples that start each prompt. The others of the k are retrieved."""


class Race:
    """The state of a race.

    Attributes:
        remaining: The candidates that have not been dropped.
        answers: The measurements of each candidate and baseline so far, joined into one.
        rows: The number of leading rows of `metric.queries` that the race has used.
    """

    def __init__(
        self, metric: Metric, candidates: Sequence[Candidate], baselines: Sequence[Candidate]
    ) -> None:
        self.metric, self.candidates, self.baselines = metric, candidates, baselines
        self.remaining = list(candidates)
        self.answers: dict[Candidate, Measurement] = {}
        self.rows = 0
        self._values: dict[Candidate, Floats] = {}

    def next_round(self) -> tuple[list[Candidate], range]:
        """Return what to measure next, and on which rows. At the end, that is nothing."""
        end = min(
            next((end for end in _ROUND_ENDS if end > self.rows), 0), len(self.metric.queries)
        )
        baselines = self.baselines if self.rows < BASELINE_ROWS else ()
        if end <= self.rows or (len(self.remaining) == 1 and not baselines):
            return [], range(0)
        return [*self.remaining, *baselines], range(self.rows, end)

    def add(self, measurements: Mapping[Candidate, Measurement]) -> None:
        """Record a whole round, and drop the candidates that can no longer win."""
        for candidate, new in measurements.items():
            old = self.answers.get(candidate)
            self.answers[candidate] = _joined(old, new) if old else new
        self.rows = len(self.answers[self.remaining[0]].queries)
        self._values = {other: self._row_values(other) for other in self.remaining}
        if self.rows < _MIN_ROWS_TO_DROP:
            return
        values, leader = self._values, self.leader
        tolerance = self._tolerance(values[leader])

        def can_win(candidate: Candidate) -> bool:
            difference = values[candidate] - values[leader]
            lead = MeanEstimate.of(difference[None], self.metric.is_binary(values[leader]))
            is_cheaper = self.query_tokens(candidate) < self.query_tokens(leader)
            upper_bound = lead.value + lead.half_width(_DROP_ALPHA)
            return upper_bound >= (-tolerance if is_cheaper else tolerance)

        self.remaining = [other for other in values if other == leader or can_win(other)]

    @property
    def leader(self) -> Candidate:
        """The remaining candidate with the best mean."""
        return max(self.remaining, key=lambda candidate: self._values[candidate].mean())

    @property
    def winner(self) -> Candidate:
        """The cheapest remaining candidate that nearly ties with the leader."""
        values, best = self._values, self._values[self.leader]
        lowest = best.mean() - self._tolerance(best) - 1e-9
        near_ties = (other for other in self.remaining if values[other].mean() >= lowest)
        return min(near_ties, key=self.query_tokens)

    def query_tokens(self, candidate: Candidate) -> float:
        """Return the mean number of tokens that a row has cost under the candidate."""
        return self.answers[candidate].tokens / len(self.answers[candidate].queries)

    def _row_values(self, candidate: Candidate) -> Floats:
        """Return the candidate's value on each row, signed so that higher is better."""
        items = self.metric.items(self.answers[candidate])
        return np.multiply(self.metric.sign, self.metric.row_values(items))

    def _tolerance(self, best: Floats) -> float:
        return _TOLERANCE * (1 if self.metric.is_binary(best) else abs(float(best.mean())))


def _joined(first: Measurement, second: Measurement) -> Measurement:
    names = ["queries", "shown", "values", "tokens", *(["responses"] if first.responses else [])]
    return first.model_copy(
        update={name: getattr(first, name) + getattr(second, name) for name in names}
    )
