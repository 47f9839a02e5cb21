"""What the surrogate models for each row, and how that becomes a score to maximise.

A row counts by the chance that it stays right when its margin is disturbed as much as changing
the prompt disturbs it. That is accuracy with less noise, and it does not depend on the scale of a
model's log-likelihoods. The probability of the right answer would reward a timid prompt.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import ndtr

from lm_eval_icl_select.search.likeness import Floats
from lm_eval_icl_select.search.problem import Problem


@dataclass(frozen=True)
class SmoothAccuracy:
    problem: Problem

    def vector(self, query: int, values: Sequence[float]) -> Floats:
        """Centred log-likelihoods, or only the margin where choices differ by row."""
        answer = np.array(values)
        if self.problem.has_labels:
            return np.asarray(answer - answer.mean())
        right = self.problem.queries[query].label or 0
        return np.array([answer[right] - np.delete(answer, right).max(initial=answer.min())])

    def scores(self, vectors: Floats, queries: Sequence[int], variance: float) -> Floats:
        """One for each prompt, from [prompts, queries, width] and a coordinate's variance."""
        margins, width = vectors[..., 0], vectors.shape[2]
        if width > 1:
            labels = np.array([self.problem.queries[query].label for query in queries])
            right = labels[:, None] == np.arange(width)
            margins = vectors[:, right] - np.where(right, -np.inf, vectors).max(axis=2)
            variance *= 2 * width / (width - 1)
        return np.asarray(ndtr(margins / np.sqrt(variance)).mean(axis=1))
