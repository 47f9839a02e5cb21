"""The surrogate model: a Gaussian process that predicts any prompt's answer on any row.

Each coordinate of the answer vector y, for prompt p and row r, is modelled as

    y(p, r) = m_r + g(p) + h_r(p)

    m_r ~ N(the row's sample mean, c v)              the row's mean over prompts
    g   ~ GP(0, s v G)                               the effect that all rows share
    h_r ~ GP(0, v (K_examples + K_labels + eta I))   the effect on row r alone
    G   = K_examples + w K_labels + eta I

The nugget eta is the variance of the part of a prompt's effect that the kernel does not explain. On
a task with labels, g is the prompt's bias towards each label. That is most of what a prompt does,
so a few rows say much about all the others.

Rows are independent given g, so exact inference takes one small solve for each row, and one for g.
Let C_r be the covariance of m_r + h_r over the prompts measured on row r, divided by v, and let y_r
be that row's centred answers. The posterior means are then

    P   = sum_r C_r^-1,   b = sum_r C_r^-1 y_r       (each term padded with zeros)
    g   = G (I / s + P G)^-1 b
    h_r = (K_examples + K_labels) C_r^-1 (y_r - g)

The hyperparameters eta, s and w maximise the marginal likelihood over a grid, and v has a closed
form. The constant c is large, which makes the prior on m_r nearly flat.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from operator import itemgetter

import numpy as np

from lm_eval_icl_select.search.kernel import Floats, KernelMatrices

Observations = Sequence[Mapping[int, Floats]]
"""For each row, its answer vectors, keyed by the prompt's index among the known prompts."""

_ROW_MEAN_VARIANCE = 1e3  # c
_NUGGETS = (0.01, 0.1, 1.0)  # eta
_SHARED_SCALES = np.logspace(-3, 2, 16)  # s
_LABEL_WEIGHTS = (1, 4, 16)  # w


class GaussianProcess:
    """The surrogate, fitted to `rows`. `known` is the kernel among the measured prompts.

    Attributes:
        variance: (1 + eta) v, the variance across prompts of one coordinate of h_r.
    """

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
        """Return the posterior mean for new prompts, with shape [prompts, rows, width].

        `kernel` is between the new prompts and the known ones.
        """
        shared = (kernel.examples + self._label_weight * kernel.labels) @ self._shared_weights
        row_effects = np.tensordot(kernel.examples + kernel.labels, self._row_weights, axes=1)
        row_effects += self._row_means + shared[:, None]
        return np.asarray(row_effects)

    def predict_known(self, known: KernelMatrices) -> Floats:
        """Return the posterior mean for the known prompts, including the nugget term of g."""
        return self.predict(known) + self._nugget_effects[:, None]


class _RowLikelihood:
    """The likelihood of the shared effect g, with every m_r and h_r integrated out.

    Attributes:
        precision: P, with shape [known, known].
        information: b, with shape [known, width].
        inverses: C_r^-1 for each row.
    """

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
        """Find the scale s with the highest marginal likelihood, given G as `shared`.

        Returns:
            The deviance (-2 log-likelihood per coordinate, up to a constant), s, and (1 + eta) v.
        """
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
