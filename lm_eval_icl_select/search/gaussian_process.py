"""Predict what any prompt would make the model answer on each row, from those measured so far.

    answer(prompt, row) = usual(row) + shared(prompt) + own(row, prompt) + noise

`shared` moves every row alike. On a task with labels it is the prompt's bias towards each, which
is most of what a prompt does, so a few rows tell much about all the others. `shared` and each
row's `row_effects` are Gaussian processes over prompts. Rows are independent given `shared`, so the exact
fit is one small solve for each row and one for all. The variances are the likeliest of a grid.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from operator import itemgetter

import numpy as np

from lm_eval_icl_select.search.kernel import Floats, KernelMatrices

Observations = Sequence[Mapping[int, Floats]]
"""For each row, its answer vectors by the prompt's index among the known ones."""

# Relative to the variance of `row_effects`.
_ROW_MEAN_VARIANCE = 1e3
_NUGGETS = (0.01, 0.1, 1.0)
_SHARED_SCALES = np.logspace(-3, 2, 16)
# How much more the labels count in `shared` than in `row_effects`.
_LABEL_WEIGHTS = (1, 4, 16)


class GaussianProcess:
    def __init__(self, known: KernelMatrices, rows: Observations) -> None:
        self._row_means = np.array([np.mean(list(row.values()), axis=0) for row in rows])
        centred = [list(row.values()) - self._row_means[index] for index, row in enumerate(rows)]
        observed = [list(row) for row in rows]
        candidates = []
        for nugget in _NUGGETS:
            fit = _RowLikelihood(known, nugget, observed, centred)
            for weight in _LABEL_WEIGHTS:
                gram = known.examples + weight * known.labels + nugget * np.eye(len(known.labels))
                candidates.append((*fit.best_shared_scale(gram), weight, gram, fit))
        _, scale, self.variance, self._label_weight, gram, fit = min(candidates, key=itemgetter(0))

        system = np.eye(len(gram)) / scale + fit.precision @ gram
        self._shared_weights = np.linalg.solve(system, fit.information)
        self._nugget_effects = fit.nugget * self._shared_weights
        shared_effects = gram @ self._shared_weights
        self._row_weights = np.zeros((len(gram), *self._row_means.shape))
        for row, (prompts, inverse) in enumerate(zip(observed, fit.inverses, strict=True)):
            self._row_weights[prompts, row] = inverse @ (centred[row] - shared_effects[prompts])
        self._row_means += _ROW_MEAN_VARIANCE * self._row_weights.sum(axis=0)

    def predict(self, kernel: KernelMatrices) -> Floats:
        """[prompts, rows, width], from each prompt's likeness to the known ones."""
        shared = (kernel.examples + self._label_weight * kernel.labels) @ self._shared_weights
        row_effects = np.tensordot(kernel.examples + kernel.labels, self._row_weights, axes=1)
        return np.asarray(self._row_means + shared[:, None] + row_effects)

    def predict_known(self, known: KernelMatrices) -> Floats:
        """The same for the known prompts themselves, with what is peculiar to each."""
        return self.predict(known) + self._nugget_effects[:, None]


class _RowLikelihood:
    """All that the rows say about `shared`, with each row's `row_mean` and `row_effects` integrated out."""

    def __init__(
        self, known: KernelMatrices, nugget: float, observed: list[list[int]], answers: list[Floats]
    ) -> None:
        count = len(known.labels)
        covariance = known.examples + known.labels + nugget * np.eye(count) + _ROW_MEAN_VARIANCE
        self.nugget = nugget
        self.precision = np.zeros((count, count))
        self.information = np.zeros((count, answers[0].shape[1]))
        self.inverses = []
        self._quadratic_form = self._log_determinant = 0.0
        self._dof = max(sum(len(prompts) - 1 for prompts in observed), 1)
        for prompts, answer in zip(observed, answers, strict=True):
            block = np.ix_(prompts, prompts)
            self.inverses.append(inverse := np.linalg.inv(covariance[block]))
            self.precision[block] += inverse
            self.information[prompts] += inverse @ answer
            self._quadratic_form += float((answer * (inverse @ answer)).sum())
            self._log_determinant += float(np.linalg.slogdet(covariance[block])[1])

    def best_shared_scale(self, shared: Floats) -> tuple[float, float, float]:
        """The deviance, the size of `shared`, and the variance of `row_effects` and noise."""
        cholesky = np.linalg.cholesky(shared)
        eigenvalues, eigenvectors = np.linalg.eigh(cholesky.T @ self.precision @ cholesky)
        projections = ((eigenvectors.T @ (cholesky.T @ self.information)) ** 2).sum(axis=1)
        scales = _SHARED_SCALES[:, None]
        explained = (projections / (1 / scales + eigenvalues)).sum(axis=1)
        residuals = np.maximum(self._quadratic_form - explained, 1e-12)
        deviances = self._dof * np.log(residuals) + np.log1p(scales * eigenvalues).sum(axis=1)
        best = deviances.argmin()
        variance = (1 + self.nugget) * residuals[best] / (self._dof * self.information.shape[1])
        return deviances[best] + self._log_determinant, _SHARED_SCALES[best], variance
