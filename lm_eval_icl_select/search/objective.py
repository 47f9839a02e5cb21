"""What the surrogate models for each row, and how that becomes a score to maximise.

With choices, a row counts by the chance that it stays right when its margin is disturbed as much
as changing the prompt disturbs it. That is accuracy with less noise, and it does not depend on the
scale of a model's log-likelihoods. The probability of the right answer would reward a timid prompt.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.special import ndtr

from lm_eval_icl_select.search.kernel import Floats
from lm_eval_icl_select.search.problem import Problem


@dataclass(frozen=True)
class Objective:
    problem: Problem

    def vector(self, query: int, search_signal: Sequence[float]) -> Floats:
        """With choices, their centred figures, or only the margin if they differ by row."""
        answer = np.array(search_signal)
        if not self.problem.metric.has_choices:
            return answer
        if self.problem.has_labels:
            return np.asarray(answer - answer.mean())
        correct = self.problem.queries[query].label or 0
        return np.array([answer[correct] - np.delete(answer, correct).max(initial=answer.min())])

    def scores(self, vectors: Floats, queries: Sequence[int], variance: float) -> Floats:
        """One for each prompt, from [prompts, queries, width] and a coordinate's variance."""
        margins, width = vectors[..., 0], vectors.shape[2]
        if not self.problem.metric.has_choices:
            return np.asarray(margins.mean(axis=1))
        if width > 1:
            labels = np.array([self.problem.queries[query].label for query in queries])
            correct = labels[:, None] == np.arange(width)
            margins = vectors[:, correct] - np.where(correct, -np.inf, vectors).max(axis=2)
            variance *= 2 * width / (width - 1)
        weights = [self._row_weights[query] for query in queries] if self._row_weights else None
        return np.asarray(np.average(ndtr(margins / np.sqrt(variance)), 1, weights))

    @cached_property
    def _row_weights(self) -> dict[int, float] | None:
        """What getting each row right adds to a metric such as F1, when half of all are right."""
        metric = self.problem.metric
        if metric.is_smoothable:
            return None
        correct, wrong = [], []
        for query in self.problem.search_set:
            label, choices = metric.queries[query].label or 0, metric.queries[query].choices
            correct.append(metric.item_if(query, label))
            wrong.append(metric.item_if(query, (label + 1) % len(choices)))
        baseline, weights = metric.aggregate(correct + wrong), {}
        for index, query in enumerate(self.problem.search_set):
            fixed = [*correct, correct[index], *wrong[:index], *wrong[index + 1 :]]
            weights[query] = max(1e-12, metric.sign * (metric.aggregate(fixed) - baseline))
        return weights
