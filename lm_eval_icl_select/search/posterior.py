"""What the measurements so far say about each prompt. It never sees a held-aside row."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from lm_eval_icl_select.search.gaussian_process import GaussianProcess
from lm_eval_icl_select.search.kernel import Comparer, Floats
from lm_eval_icl_select.search.objective import Objective
from lm_eval_icl_select.search.problem import Problem, Shots
from lm_eval_icl_select.storage.run_log import Measurement

# Only the latest prompts are kept, so that a round costs the same however long the search is.
MOST_PROMPTS = 400
# Estimates that agree this far tie, so that rounding error decides nothing.
_DIGITS = 7
_FORGIVEN = 0.7


@dataclass
class PromptResult:
    answers: dict[int, Floats] = field(default_factory=dict)
    """By guide row."""
    items: list[Any] = field(default_factory=list)
    """What the metric aggregates, if the answers do not decide it."""
    shortened: int = 0
    """Rows that had no room for all the examples."""
    value: float | None = None
    """Their aggregate, once they cover every guide row."""
    proven_in: int | None = None
    """The round in which it had been measured on half of its guide rows."""


class History:
    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        self.objective = Objective(problem)
        self.trials: dict[Shots, PromptResult] = {}
        self.tried: set[Shots] = set()
        self.rounds = 0

    def add(self, measurement: Measurement) -> None:
        shots = tuple(measurement.shots)
        guides = set(self.problem.guides_for(shots))
        self.rounds = measurement.round or 0
        self.tried.add(shots)
        trial = self.trials[shots] = self.trials.pop(shots, PromptResult())
        metric = self.problem.metric
        answers = metric.search_signal(measurement)
        items = [] if metric.is_smoothable else metric.items(measurement)
        for place, query in enumerate(measurement.queries):
            if query in guides and query not in trial.answers:
                trial.answers[query] = self.objective.vector(query, answers[place])
                trial.items += items[place : place + 1]
                trial.shortened += measurement.shown[place] < len(shots)
        if len(trial.answers) == len(guides) and trial.items:
            trial.value = metric.sign * metric.aggregate(trial.items)
        if trial.proven_in is None and 2 * len(trial.answers) >= len(guides):
            trial.proven_in = self.rounds
        if len(self.trials) > MOST_PROMPTS:
            del self.trials[next(iter(self.trials))]


class Posterior:
    def __init__(self, history: History) -> None:
        self._objective, self._trials = history.objective, dict(history.trials)
        self._likeness = Comparer(history.problem, list(self._trials))
        rows: dict[int, dict[int, Floats]] = {}
        for index, trial in enumerate(self._trials.values()):
            for query, answer in trial.answers.items():
                rows.setdefault(query, {})[index] = answer
        self._rows = dict(sorted(rows.items()))
        self._among_known = self._likeness(list(self._trials))
        self._surrogate = GaussianProcess(self._among_known, list(self._rows.values()))

    def predict(self, prompts: Sequence[Shots], forgives_bias: bool) -> Floats:
        vectors = self._surrogate.predict(self._likeness(prompts))
        scores = self._scores(vectors)
        if not (forgives_bias and vectors.shape[2] > 1):
            return scores
        unbiased = self._scores(vectors - vectors.mean(axis=1, keepdims=True))
        return _FORGIVEN * unbiased + (1 - _FORGIVEN) * scores

    @cached_property
    def estimates(self) -> dict[Shots, float]:
        """Best first: each row as measured, and as predicted where it was not."""
        vectors = self._surrogate.predict_known(self._among_known)
        for place, row in enumerate(self._rows.values()):
            vectors[list(row), place] = list(row.values())
        estimates = dict(zip(self._trials, self._scores(vectors).tolist(), strict=True))

        def rank(shots: Shots) -> tuple[bool, float]:
            trial = self._trials[shots]  # One that mostly does not fit is not a prompt of k.
            return 2 * trial.shortened > len(trial.answers), -estimates[shots]

        return {shots: estimates[shots] for shots in sorted(estimates, key=rank)}

    @cached_property
    def leader(self) -> Shots:
        """The best prompt that has met half of the guide rows, or the best of all until one has.

        Where the estimates are only a guide to the metric, the metric itself decides.
        """
        valued = {one: self._trials[one].value for one in self.estimates}
        if known := {shots: value for shots, value in valued.items() if value is not None}:
            return max(known, key=known.__getitem__)
        proven = (shots for shots in self.estimates if self._trials[shots].proven_in is not None)
        return next(proven, next(iter(self.estimates)))

    def _scores(self, vectors: Floats) -> Floats:
        scores = self._objective.scores(vectors, list(self._rows), self._surrogate.variance)
        return np.round(scores, _DIGITS)
