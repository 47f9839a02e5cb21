"""Predict what any prompt would make the model answer on each row, from those measured so far.

    answer(prompt, row) = usual(row) + shared(prompt) + own(row, prompt) + noise

`shared` moves every row alike. On a task with labels it is the prompt's bias towards each, which
is most of what a prompt does, so a few rows tell much about all the others. `shared` and each
row's `own` are Gaussian processes over prompts. Rows are independent given `shared`, so the exact
fit is one small solve for each row and one for all. The variances are the likeliest of a grid.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from lm_eval_icl_select.search.kernel import Floats, Kernel

Rows = Sequence[Mapping[int, Floats]]
"""For each row, its answer vectors by the prompt's index among the known ones."""

# Relative to the variance of `own`.
_USUAL_VARIANCE = 1e3
_NOISES = (0.01, 0.1, 1.0)
_SHARED_VARIANCES = np.logspace(-3, 2, 16)
# How much more the labels count in `shared` than in `own`.
_LABEL_WEIGHTS = (1, 4, 16)


class GaussianProcess:
    def __init__(self, known: Kernel, rows: Rows) -> None:
        self._usual = np.array([np.mean(list(row.values()), axis=0) for row in rows])
        centred = [
            np.array(list(row.values())) - usual
            for row, usual in zip(rows, self._usual, strict=True)
        ]
        seen = [list(row) for row in rows]
        fits = [_RowFit(known, noise, seen, centred) for noise in _NOISES]
        (_, size, self.variance), self._label_weight, fit = min(
            (
                (fit.likeliest(self._for_shared(known, weight, fit.noise)), weight, fit)
                for fit in fits
                for weight in _LABEL_WEIGHTS
            ),
            key=lambda choice: choice[0][0],
        )
        among = self._for_shared(known, self._label_weight, fit.noise)
        self._shared = np.linalg.solve(np.eye(len(among)) / size + fit.precision @ among, fit.pull)
        self._peculiar = fit.noise * self._shared
        fitted = among @ self._shared
        self._own = np.zeros((len(among), *self._usual.shape))
        for row, inverse in enumerate(fit.inverses):
            self._own[seen[row], row] = inverse @ (centred[row] - fitted[seen[row]])
        self._usual += _USUAL_VARIANCE * self._own.sum(axis=0)

    def predict(self, likeness: Kernel) -> Floats:
        """[prompts, rows, width], from each prompt's likeness to the known ones."""
        shared = (likeness.examples + self._label_weight * likeness.labels) @ self._shared
        own = np.tensordot(likeness.examples + likeness.labels, self._own, axes=1)
        return np.asarray(self._usual + shared[:, None] + own)

    def predict_known(self, known: Kernel) -> Floats:
        """The same for the known prompts themselves, with what is peculiar to each."""
        return self.predict(known) + self._peculiar[:, None]

    @staticmethod
    def _for_shared(known: Kernel, label_weight: float, noise: float) -> Floats:
        return known.examples + label_weight * known.labels + noise * np.eye(len(known.labels))


class _RowFit:
    """All that the rows say about `shared`, with each row's `usual` and `own` integrated out."""

    def __init__(
        self, known: Kernel, noise: float, seen: list[list[int]], answers: list[Floats]
    ) -> None:
        count = len(known.labels)
        among = known.examples + known.labels + noise * np.eye(count) + _USUAL_VARIANCE
        self.noise = noise
        self.precision, self.pull = np.zeros((count, count)), np.zeros((count, answers[0].shape[1]))
        self.inverses = []
        self._squares = self._log_determinant = 0.0
        self._freedom = max(sum(len(prompts) - 1 for prompts in seen), 1)
        for prompts, answer in zip(seen, answers, strict=True):
            block = np.ix_(prompts, prompts)
            self.inverses.append(inverse := np.linalg.inv(among[block]))
            self.precision[block] += inverse
            self.pull[prompts] += inverse @ answer
            self._squares += float((answer * (inverse @ answer)).sum())
            self._log_determinant += float(np.linalg.slogdet(among[block])[1])

    def likeliest(self, shared: Floats) -> tuple[float, float, float]:
        """The deviance, the size of `shared`, and the variance of `own` and noise."""
        root = np.linalg.cholesky(shared)
        strengths, directions = np.linalg.eigh(root.T @ self.precision @ root)
        along = ((directions.T @ (root.T @ self.pull)) ** 2).sum(axis=1)
        sizes = _SHARED_VARIANCES[:, None]
        left = np.maximum(self._squares - (along / (1 / sizes + strengths)).sum(axis=1), 1e-12)
        deviances = self._freedom * np.log(left) + np.log1p(sizes * strengths).sum(axis=1)
        best = deviances.argmin()
        variance = (1 + self.noise) * left[best] / (self._freedom * self.pull.shape[1])
        return deviances[best] + self._log_determinant, _SHARED_VARIANCES[best], variance
