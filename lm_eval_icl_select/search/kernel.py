"""How alike two prompts are expected to behave: the covariance that the surrogate assumes.

A prompt acts through the examples that it holds and through their labels. Each also acts through
roughly where it stands, and the first and last labels have effects of their own. A label's first
example counts more than its second, and so on.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_matrix

from lm_eval_icl_select.search.problem import Problem, Shots

Floats = NDArray[np.float64]

# Variances, relative to that of having an example anywhere in the prompt.
_PLACE = 0.5
_FIRST_OF_ITS_LABEL = 4.0
_FIRST_LABEL, _LAST_LABEL = 1.0, 0.5
_ZONES = 4
# The share of the examples' effect that is no sum, and so is common only to near neighbours.
_INTERACTIONS = 0.25


class Kernel(NamedTuple):
    """Each is [prompts, known]. In `examples`, a prompt's variance about an unrelated one is 1."""

    examples: Floats
    labels: Floats


class Comparer:
    def __init__(self, problem: Problem, known: Sequence[Shots]) -> None:
        k = len(known[0])
        self._labels = np.array([problem.label(example) for example in problem.pool])
        apart = np.linspace(0, _ZONES - 1, k)[:, None] - np.arange(_ZONES)
        zones = np.sqrt(_PLACE * np.maximum(1 - np.abs(apart), 0))
        self._scale = 1 / np.sqrt(k * (1 + _PLACE))
        self._roles = np.hstack([np.ones((k, 1)), zones])
        self._label_roles = np.hstack([np.zeros((k, 2)), zones])
        self._label_roles[[0, -1], [0, 1]] = np.sqrt([_FIRST_LABEL, _LAST_LABEL])
        shots = np.array(known)
        self._known = self._by_example(shots).T.tocsr(), self._by_label(shots).T

    def __call__(self, prompts: Sequence[Shots]) -> Kernel:
        shots = np.array(prompts)
        overlap = (self._by_example(shots) @ self._known[0]).toarray()
        examples = (1 - _INTERACTIONS) * overlap + _INTERACTIONS * np.exp(2 * (overlap - 1))
        return Kernel(examples, self._by_label(shots) @ self._known[1])

    def _by_example(self, shots: NDArray[np.intp]) -> Any:
        places, roles = np.nonzero(self._roles)
        columns = shots[:, places] * (_ZONES + 1) + roles
        weights = np.tile(self._scale * self._roles[places, roles], len(shots))
        return csr_matrix(
            (weights, columns.ravel(), np.arange(len(shots) + 1) * len(places)),
            shape=(len(shots), len(self._labels) * (_ZONES + 1)),
        )

    def _by_label(self, shots: NDArray[np.intp]) -> Floats:
        holds = (
            self._labels[shots][:, None] == np.unique(self._labels)[:, None]
        )  # [., label, place]
        nth = np.arange(1, shots.shape[1] + 1)
        counts = (holds.sum(axis=2, keepdims=True) >= nth) * np.sqrt(_FIRST_OF_ITS_LABEL / nth**1.5)
        features = np.concatenate([counts, holds @ self._label_roles], axis=2)
        return np.asarray(self._scale * features.reshape(len(shots), -1))
