"""What the measurements so far say about each prompt. It never sees a held-aside row."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from lm_eval_icl_select.search.gaussian_process import GaussianProcess
from lm_eval_icl_select.search.kernel import Floats, PromptKernel
from lm_eval_icl_select.search.objective import Objective
from lm_eval_icl_select.search.problem import Problem, Shots
from lm_eval_icl_select.storage.run_log import Measurement

# Only the latest prompts are kept, so that a round costs the same however long the search is.
_MAX_PROMPTS = 400
# Estimates that agree this far tie, so that rounding error decides nothing.
_SCORE_DECIMALS = 7
_BIAS_DISCOUNT = 0.7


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
    half_measured_in: int | None = None
    """The round in which it had been measured on half of its guide rows."""


class History:
    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        self.objective = Objective(problem)
        self.results: dict[Shots, PromptResult] = {}
        self.tried: set[Shots] = set()
        self.rounds = 0

    def add(self, measurement: Measurement) -> None:
        shots = tuple(measurement.shots)
        search_set = set(self.problem.search_set_for(shots))
        self.rounds = measurement.round or 0
        self.tried.add(shots)
        result = self.results[shots] = self.results.pop(shots, PromptResult())
        metric = self.problem.metric
        answers = metric.search_signal(measurement)
        items = [] if metric.is_smoothable else metric.items(measurement)
        for position, query in enumerate(measurement.queries):
            if query in search_set and query not in result.answers:
                result.answers[query] = self.objective.vector(query, answers[position])
                if items:
                    result.items.append(items[position])
                result.shortened += measurement.shown[position] < len(shots)
        if len(result.answers) == len(search_set) and result.items:
            result.value = metric.sign * metric.aggregate(result.items)
        if result.half_measured_in is None and 2 * len(result.answers) >= len(search_set):
            result.half_measured_in = self.rounds
        if len(self.results) > _MAX_PROMPTS:
            del self.results[next(iter(self.results))]


class Posterior:
    def __init__(self, history: History) -> None:
        self._objective, self._results = history.objective, dict(history.results)
        self._kernel = PromptKernel(history.problem, list(self._results))
        rows: dict[int, dict[int, Floats]] = {}
        for index, result in enumerate(self._results.values()):
            for query, answer in result.answers.items():
                rows.setdefault(query, {})[index] = answer
        self._rows = dict(sorted(rows.items()))
        self._known_kernel = self._kernel(list(self._results))
        self._surrogate = GaussianProcess(self._known_kernel, list(self._rows.values()))

    def predict(self, prompts: Sequence[Shots], discount_bias: bool) -> Floats:
        vectors = self._surrogate.predict(self._kernel(prompts))
        scores = self._scores(vectors)
        if not (discount_bias and vectors.shape[2] > 1):
            return scores
        unbiased = self._scores(vectors - vectors.mean(axis=1, keepdims=True))
        return _BIAS_DISCOUNT * unbiased + (1 - _BIAS_DISCOUNT) * scores

    @cached_property
    def estimates(self) -> dict[Shots, float]:
        """Best first: each row as measured, and as predicted where it was not."""
        vectors = self._surrogate.predict_known(self._known_kernel)
        for position, row in enumerate(self._rows.values()):
            vectors[list(row), position] = list(row.values())
        estimates = dict(zip(self._results, self._scores(vectors).tolist(), strict=True))

        def rank(shots: Shots) -> tuple[bool, float]:
            result = self._results[shots]  # One that mostly does not fit is not a prompt of k.
            return 2 * result.shortened > len(result.answers), -estimates[shots]

        return {shots: estimates[shots] for shots in sorted(estimates, key=rank)}

    @cached_property
    def incumbent(self) -> Shots:
        """The best prompt that has met half of the guide rows, or the best of all until one has.

        Where the estimates are only a guide to the metric, the metric itself decides.
        """
        ranked = {shots: self._results[shots] for shots in self.estimates}
        exact = {shots: value for shots in ranked if (value := ranked[shots].value) is not None}
        if exact:
            return max(exact, key=exact.__getitem__)
        return min(ranked, key=lambda shots: ranked[shots].half_measured_in is None)

    def _scores(self, vectors: Floats) -> Floats:
        scores = self._objective.scores(vectors, list(self._rows), self._surrogate.variance)
        return np.round(scores, _SCORE_DECIMALS)
