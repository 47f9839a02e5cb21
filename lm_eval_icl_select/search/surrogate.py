"""Predict what any prompt would make the model answer on each row, from those measured so far.

    answer(prompt, row) = usual(row) + shared(prompt) + own(row, prompt)

`shared` moves every row alike. On a task with labels it is the prompt's bias towards each, which
is most of what a prompt does, so a few rows tell much about all the others. `shared` and each
row's `own` are Gaussian processes over prompts, whose sizes are fitted by maximum likelihood. Rows
are independent given `shared`, so the exact fit is one small solve for each row and one for all.
"""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from lm_eval_icl_select.search.likeness import Floats

_USUAL_VARIANCE = 1e3
_NOISE = 0.05
_SHARED_TO_OWN = np.logspace(-3, 2, 16)


class Surrogate:
    def __init__(self, likeness: Floats, rows: list[Mapping[int, Floats]]) -> None:
        """`rows` holds, for each row, its answer vectors by the prompt's index in `likeness`."""
        count, width = len(likeness), len(next(iter(rows[0].values())))
        likeness = likeness + _NOISE * np.eye(count)
        precision, pull = np.zeros((count, count)), np.zeros((count, width))
        squares, solved = 0.0, []
        self._usual = np.array([np.mean(list(row.values()), axis=0) for row in rows])
        for row, usual in zip(rows, self._usual, strict=True):
            seen, centred = list(row), np.array(list(row.values())) - usual
            inverse = np.linalg.inv(likeness[np.ix_(seen, seen)] + _USUAL_VARIANCE)
            precision[np.ix_(seen, seen)] += inverse
            pull[seen] += inverse @ centred
            squares += float((centred * (inverse @ centred)).sum())
            solved.append((seen, centred, inverse))

        freedom = max(sum(len(row) - 1 for row in rows), 1)
        ratio, self.own_variance = _sizes(likeness, precision, pull, squares, freedom)
        shared = np.linalg.solve(np.eye(count) / ratio + precision @ likeness, pull)
        fitted = likeness @ shared
        self._weights = np.repeat(shared[:, None], len(rows), axis=1)  # [known, rows, width]
        for place, (seen, centred, inverse) in enumerate(solved):
            own = inverse @ (centred - fitted[seen])
            self._weights[seen, place] += own
            self._usual[place] += _USUAL_VARIANCE * own.sum(axis=0)
        self._noise_effect = _NOISE * shared

    def predict(self, likeness: Floats) -> Floats:
        """[prompts, rows, width], from each prompt's likeness to the known ones."""
        return np.asarray(self._usual + np.tensordot(likeness, self._weights, axes=1))

    def predict_known(self, likeness: Floats) -> Floats:
        """The same for the known prompts themselves, with what is peculiar to each."""
        return self.predict(likeness) + self._noise_effect[:, None]


def _sizes(
    likeness: Floats, precision: Floats, pull: Floats, squares: float, freedom: int
) -> tuple[float, float]:
    """The likeliest ratio of `shared`'s variance to `own`'s, and `own`'s for one coordinate."""
    root = np.linalg.cholesky(likeness)
    strengths, directions = np.linalg.eigh(root.T @ precision @ root)
    along = ((directions.T @ root.T @ pull) ** 2).sum(axis=1)
    ratios = _SHARED_TO_OWN[:, None]
    left = np.maximum(squares - (along / (1 / ratios + strengths)).sum(axis=1), 1e-12)
    best = np.argmin(freedom * np.log(left) + np.log1p(ratios * strengths).sum(axis=1))
    return float(_SHARED_TO_OWN[best]), float(left[best]) / (freedom * pull.shape[1])
