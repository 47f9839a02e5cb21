"""How alike two prompts are expected to behave: the covariance that the surrogate assumes.

A prompt acts through the examples and labels that it holds, and through where they stand. The
first and last places count most. What that sum misses is shared only between near neighbours.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_matrix

from lm_eval_icl_select.search.problem import Problem, Shots

Floats = NDArray[np.float64]

# Variances, relative to that of having an example anywhere in the prompt.
_LABEL = 1.0
_END_PLACE = 1.0
_MIDDLE_PLACE = 0.2
_INTERACTIONS = 0.3


class Likeness:
    def __init__(self, problem: Problem, known: Sequence[Shots]) -> None:
        k = len(known[0])
        self._labels = np.array([problem.label(example) for example in problem.pool])
        to_end = np.minimum(np.arange(k) * 2, np.arange(k)[::-1])
        self._places = _MIDDLE_PLACE + (_END_PLACE - _MIDDLE_PLACE) * 0.4**to_end
        self._known = self._features(known)

    def __call__(self, prompts: Sequence[Shots]) -> Floats:
        """[prompts, known]. A prompt's variance about an unrelated one is near 1."""
        ours = self._features(prompts)
        shared: Floats = (ours @ self._known.T).toarray()
        distance = _squares(ours)[:, None] + _squares(self._known) - 2 * shared
        return (1 - _INTERACTIONS) * shared + _INTERACTIONS * np.exp(-distance)

    def _features(self, prompts: Sequence[Shots]) -> Any:
        shots = np.array(prompts)
        (count, k), pool = shots.shape, len(self._labels)
        labels = pool + self._labels[shots]
        things = pool + self._labels.max() + 1
        placed = things * np.arange(1, k + 1)
        columns = np.hstack([shots, shots + placed, labels, labels + placed])
        one = np.concatenate([np.ones(k), self._places])
        weights = np.sqrt(
            np.concatenate([one, _LABEL * one]) / (one.sum() + _LABEL * one[k:].sum())
        )
        rows = np.repeat(np.arange(count), len(weights))
        return csr_matrix(
            (np.tile(weights, count), (rows, columns.ravel())), shape=(count, things * (k + 1))
        )


def _squares(features: Any) -> Floats:
    return np.asarray(features.multiply(features).sum(axis=1)).ravel()
