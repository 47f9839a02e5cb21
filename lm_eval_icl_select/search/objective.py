"""The search's objective: what is modelled for each row, and the score to maximise.

On a task with choices, the score is smoothed accuracy:

    margin(p, r) = log-likelihood of the correct choice - the highest of the other choices
    score(p)     = mean over rows r of Phi(margin(p, r) / sigma)

Phi is the standard normal CDF. Smoothed accuracy is less noisy than accuracy, and does not depend
on the scale of a model's log-likelihoods, as the probability of the correct choice would.

With one list of labels, sigma is a quarter of the standard deviation, across rows, of a difference
between two labels under that prompt. So a prompt gains nothing by being more confident. If choices
differ by row, and in version 1, sigma is the margin's standard deviation across prompts.

For `acc_calibrated`, the margins are taken after a calibration that is fitted to the prompt's
answers, measured or predicted, on the other rows, and the fraction is 0.4.

For a metric such as F1, the mean is weighted by each row's effect on that metric. On a task without
choices, the score is the plain mean of the per-row values.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.special import ndtr

from lm_eval_icl_select.analysis.label_regression import Labels, leave_one_out
from lm_eval_icl_select.analysis.metrics import CalibratedAccuracy
from lm_eval_icl_select.search.kernel import Floats
from lm_eval_icl_select.search.problem import SearchProblem

_SMOOTHING, _CALIBRATED_SMOOTHING = 0.25, 0.4
_MIN_VARIANCE = 1e-12


def label_margins(vectors: Floats, labels: Labels) -> Floats:
    """Return the margins, [prompts, rows], of log-likelihoods shaped [prompts, rows, labels]."""
    correct = labels[:, None] == np.arange(vectors.shape[2])
    # Labels first, because numpy is slow to reduce over a short last axis.
    wrong = vectors.transpose(2, 0, 1).copy()
    wrong[labels, :, np.arange(len(labels))] = -np.inf
    return np.asarray(vectors[:, correct] - wrong.max(axis=0))


@dataclass(frozen=True)
class Objective:
    """The mapping from a model's answers to vectors, and from vectors to a prompt's score."""

    problem: SearchProblem

    @property
    def is_calibrated(self) -> bool:
        """Whether scores are taken after calibration, so that label bias does not affect them."""
        return isinstance(self.problem.metric, CalibratedAccuracy)

    def vector(self, query: int, search_values: Sequence[float]) -> Floats:
        """Return the vector, of shape [width], that the Gaussian process models for one answer.

        It holds the centred log-likelihoods if all rows share their choices, the margin if choices
        differ by row, and the row's value if the task has no choices.
        """
        answer = np.array(search_values)
        if not self.problem.metric.has_choices:
            return answer
        if self.problem.has_labels:
            return np.asarray(answer - answer.mean())
        correct = self.problem.queries[query].label or 0
        return np.array([answer[correct] - np.delete(answer, correct).max(initial=answer.min())])

    def scores(self, vectors: Floats, queries: Sequence[int], variance: float | Floats) -> Floats:
        """Return the score of each prompt, with shape [prompts].

        Args:
            vectors: Measured or predicted answers, with shape [prompts, queries, width].
            queries: The row that each index of the second axis stands for.
            variance: The variance of one coordinate of a vector across prompts.
        """
        margins, width = vectors[..., 0], vectors.shape[2]
        if not self.problem.metric.has_choices:
            return np.asarray(margins.mean(axis=1))
        if width > 1:
            labels = np.array([self.problem.queries[query].label for query in queries])
            if self.is_calibrated:
                vectors = leave_one_out(vectors, labels)
            margins = label_margins(vectors, labels)
            if self.problem.version > 1:
                fraction = _CALIBRATED_SMOOTHING if self.is_calibrated else _SMOOTHING
                spread = vectors.var(axis=1).mean(axis=1, keepdims=True)
                variance = np.maximum(fraction**2 * spread, _MIN_VARIANCE)
            variance *= 2 * width / (width - 1)
        weights = [self._row_weights[query] for query in queries] if self._row_weights else None
        return np.asarray(np.average(ndtr(margins / np.sqrt(variance)), 1, weights))

    @cached_property
    def _row_weights(self) -> dict[int, float] | None:
        """Each row's weight in the score, or None if rows count equally.

        The weight is what a correct answer on that row adds to a metric such as F1, starting from
        answers that are half correct.
        """
        metric = self.problem.metric
        if metric.is_smoothable:
            return None
        correct, wrong = [], []
        for query in self.problem.search_set:
            label, choices = metric.queries[query].label or 0, metric.queries[query].choices
            correct.append(metric.item_for_choice(query, label))
            wrong.append(metric.item_for_choice(query, (label + 1) % len(choices)))
        baseline, weights = metric.aggregate(correct + wrong), {}
        for index, query in enumerate(self.problem.search_set):
            fixed = [*correct, correct[index], *wrong[:index], *wrong[index + 1 :]]
            weights[query] = max(1e-12, metric.sign * (metric.aggregate(fixed) - baseline))
        return weights
