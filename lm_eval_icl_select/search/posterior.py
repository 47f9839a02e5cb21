"""The posterior: what the measurements so far say about each prompt.

A prompt's estimate is the objective over all rows that have been measured under any prompt:

    estimate(p) = score(y(p, r) where it was measured, and its posterior mean elsewhere)

The incumbent is the prompt that the search would return if it stopped now. Answers on held-out rows
are discarded before they reach any estimate.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from lm_eval_icl_select.search.gaussian_process import GaussianProcess
from lm_eval_icl_select.search.kernel import Floats, PromptKernel
from lm_eval_icl_select.search.objective import Objective, label_margins
from lm_eval_icl_select.search.problem import SearchProblem, Shots
from lm_eval_icl_select.storage.run_log import Measurement

BASELINE_ROUNDS = 6
"""The number of first rounds whose random prompts are the baseline for the gain."""
# Only the latest prompts are kept, so that a round costs the same however long the search is.
_MAX_PROMPTS = 400
# Scores are rounded, so that floating-point error never breaks a tie.
_SCORE_DECIMALS = 7
_BIAS_DISCOUNT = 0.7


@dataclass
class PromptResult:
    """The measurements of one prompt on the search set."""

    answers: dict[int, Floats] = field(default_factory=dict)
    """The objective's vector for each measured row."""
    items: list[Any] = field(default_factory=list)
    """The metric's per-row items. Kept only for a metric that is not smoothable."""
    shortened: int = 0
    """The number of rows on which examples were dropped to fit the context window."""
    value: float | None = None
    """The aggregate of `items`, signed so that higher is better, once every row is measured."""
    half_measured_in: int | None = None
    """The round by which the prompt had been measured on half of its search set."""


class History:
    """The measurements of a search so far, grouped by prompt.

    Attributes:
        results: The most recently measured prompts, oldest first.
        tried: Every prompt that was ever measured.
        rounds: The number of the latest round.
        warm_start_prompts: The number of prompts that were copied from a log of subsets.
        baselines: The measurements of the first random prompts, which the gain is measured from.
        held_out_runs: The held-out measurement of each incumbent at which the search has stopped.
    """

    def __init__(self, problem: SearchProblem) -> None:
        self.problem = problem
        self.objective = Objective(problem)
        self.results: dict[Shots, PromptResult] = {}
        self.tried: set[Shots] = set()
        self.rounds = self.warm_start_prompts = 0
        self.baselines: list[Measurement] = []
        self.held_out_runs: dict[Shots, Measurement] = {}

    @cached_property
    def posterior(self) -> Posterior:
        """The posterior given the measurements so far. It is fitted once for each round."""
        return Posterior(self)

    def add(self, measurement: Measurement) -> None:
        """Record a measurement. Only its answers on the search set reach the posterior."""
        shots = tuple(measurement.shots)
        if measurement.round is None:
            self.held_out_runs[shots] = measurement
            return
        vars(self).pop("posterior", None)
        if measurement.round == 0:
            self.warm_start_prompts += 1
        elif self._is_baseline(measurement):
            self.baselines.append(measurement)
        search_set = set(self.problem.search_set_for(shots))
        self.rounds = measurement.round
        if measurement.queries and set(measurement.queries) <= set(self.problem.held_out):
            return
        self.tried.add(shots)
        result = self.results[shots] = self.results.pop(shots, PromptResult())
        metric = self.problem.metric
        answers = metric.search_values(measurement)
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

    def _is_baseline(self, measurement: Measurement) -> bool:
        return (measurement.round or 0) <= BASELINE_ROUNDS


class Posterior:
    """The Gaussian process fitted to a history, and the estimates that follow from it."""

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
        """Return the acquisition value of each new prompt: the score of its posterior mean.

        With `discount_bias`, the value is 0.7 times the score after removing the prompt's label
        bias (its mean vector over rows), plus 0.3 times the plain score.
        """
        vectors = self._surrogate.predict(self._kernel(prompts))
        scores = self._scores(vectors)
        if self._objective.is_calibrated or not (discount_bias and vectors.shape[2] > 1):
            return scores
        unbiased = self._scores(vectors - vectors.mean(axis=1, keepdims=True))
        return _BIAS_DISCOUNT * unbiased + (1 - _BIAS_DISCOUNT) * scores

    @cached_property
    def estimates(self) -> dict[Shots, float]:
        """The estimate of each measured prompt, best first.

        A prompt that was shortened on most of its rows ranks last, as it is not really k-shot.
        """
        vectors = self._surrogate.predict_known(self._known_kernel)
        for position, row in enumerate(self._rows.values()):
            vectors[list(row), position] = list(row.values())
        estimates = dict(zip(self._results, self._scores(vectors).tolist(), strict=True))

        def rank(shots: Shots) -> tuple[bool, float]:
            result = self._results[shots]
            return 2 * result.shortened > len(result.answers), -estimates[shots]

        return {shots: estimates[shots] for shots in sorted(estimates, key=rank)}

    @cached_property
    def incumbent(self) -> Shots:
        """The best prompt measured on at least half of the search set, or else the best of all.

        If the metric is not smoothable, the estimates only approximate it. The exact metric then
        decides, among the prompts that have been measured on the whole search set.
        """
        ranked = {shots: self._results[shots] for shots in self.estimates}
        exact = {shots: value for shots in ranked if (value := ranked[shots].value) is not None}
        if exact:
            return max(exact, key=exact.__getitem__)
        return min(ranked, key=lambda shots: ranked[shots].half_measured_in is None)

    @cached_property
    def pool_margins(self) -> dict[int, float]:
        """The margin of each pool example that has been asked, by its index in the pool.

        It is that of the mean prompt, with its label bias removed. The task must have labels.
        """
        problem = self._objective.problem
        usual = self._surrogate.predict_known(self._known_kernel).mean(axis=0)
        labels = np.array([problem.label(problem.queries[query]) for query in self._rows])
        (margins,) = label_margins((usual - usual.mean(axis=0))[None], labels)
        return {
            index: round(float(margin), _SCORE_DECIMALS)
            for query, margin in zip(self._rows, margins, strict=True)
            if (index := problem.pool_indices[query]) is not None
        }

    def _scores(self, vectors: Floats) -> Floats:
        scores = self._objective.scores(vectors, list(self._rows), self._surrogate.variance)
        return np.round(scores, _SCORE_DECIMALS)
