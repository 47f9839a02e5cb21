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
_ZONE_VARIANCE = 0.5
_LABEL_COUNT_VARIANCE = 4.0
_FIRST_LABEL_VARIANCE, _LAST_LABEL_VARIANCE = 1.0, 0.5
_NUM_ZONES = 4
# The share of the examples' effect that is no sum, and so is common only to near neighbours.
_INTERACTION_WEIGHT = 0.25


class KernelMatrices(NamedTuple):
    """Each is [prompts, known]. In `examples`, a prompt's variance about an unrelated one is 1."""

    examples: Floats
    labels: Floats


class PromptKernel:
    def __init__(self, problem: Problem, known: Sequence[Shots]) -> None:
        k = len(known[0])
        self._labels = np.array([problem.label(example) for example in problem.pool])
        distances = np.linspace(0, _NUM_ZONES - 1, k)[:, None] - np.arange(_NUM_ZONES)
        zones = np.sqrt(_ZONE_VARIANCE * np.maximum(1 - np.abs(distances), 0))
        self._scale = 1 / np.sqrt(k * (1 + _ZONE_VARIANCE))
        self._example_slots = np.hstack([np.ones((k, 1)), zones])
        self._label_slots = np.hstack([np.zeros((k, 2)), zones])
        self._label_slots[[0, -1], [0, 1]] = np.sqrt([_FIRST_LABEL_VARIANCE, _LAST_LABEL_VARIANCE])
        shots = np.array(known)
        self._known_examples = self._example_features(shots).T.tocsr()
        self._known_labels = self._label_features(shots).T

    def __call__(self, prompts: Sequence[Shots]) -> KernelMatrices:
        shots = np.array(prompts)
        overlap = (self._example_features(shots) @ self._known_examples).toarray()
        interactions = np.exp(2 * (overlap - 1))
        examples = (1 - _INTERACTION_WEIGHT) * overlap + _INTERACTION_WEIGHT * interactions
        return KernelMatrices(examples, self._label_features(shots) @ self._known_labels)

    def _example_features(self, shots: NDArray[np.intp]) -> Any:
        positions, slots = np.nonzero(self._example_slots)
        columns = shots[:, positions] * (_NUM_ZONES + 1) + slots
        weights = np.tile(self._scale * self._example_slots[positions, slots], len(shots))
        return csr_matrix(
            (weights, columns.ravel(), np.arange(len(shots) + 1) * len(positions)),
            shape=(len(shots), len(self._labels) * (_NUM_ZONES + 1)),
        )

    def _label_features(self, shots: NDArray[np.intp]) -> Floats:
        one_hot = self._labels[shots][:, None] == np.unique(self._labels)[:, None]
        nth = np.arange(1, shots.shape[1] + 1)
        has_nth = one_hot.sum(axis=2, keepdims=True) >= nth
        counts = has_nth * np.sqrt(_LABEL_COUNT_VARIANCE / nth**1.5)
        features = np.concatenate([counts, one_hot @ self._label_slots], axis=2)
        return np.asarray(self._scale * features.reshape(len(shots), -1))
