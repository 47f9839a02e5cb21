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
        right = self.problem.queries[query].label or 0
        return np.array([answer[right] - np.delete(answer, right).max(initial=answer.min())])

    def scores(self, vectors: Floats, queries: Sequence[int], variance: float) -> Floats:
        """One for each prompt, from [prompts, queries, width] and a coordinate's variance."""
        margins, width = vectors[..., 0], vectors.shape[2]
        if not self.problem.metric.has_choices:
            return np.asarray(margins.mean(axis=1))
        if width > 1:
            labels = np.array([self.problem.queries[query].label for query in queries])
            right = labels[:, None] == np.arange(width)
            margins = vectors[:, right] - np.where(right, -np.inf, vectors).max(axis=2)
            variance *= 2 * width / (width - 1)
        weights = [self._worth[query] for query in queries] if self._worth else None
        return np.asarray(np.average(ndtr(margins / np.sqrt(variance)), 1, weights))

    @cached_property
    def _worth(self) -> dict[int, float] | None:
        """What getting each row right adds to a metric such as F1, when half of all are right."""
        metric, guides = self.problem.metric, self.problem.guides
        if metric.is_smoothable:
            return None
        right, wrong = [], []
        for query in guides:
            example = self.problem.queries[query]
            right.append(metric.item_if(query, example.label or 0))
            wrong.append(metric.item_if(query, ((example.label or 0) + 1) % len(example.choices)))
        half = metric.aggregate(right + wrong)
        gains = (
            metric.aggregate([*right, right[at], *wrong[:at], *wrong[at + 1 :]]) - half
            for at in range(len(guides))
        )
        return {
            query: max(1e-12, metric.sign * gain) for query, gain in zip(guides, gains, strict=True)
        }
