"""The kernel over prompts: the prior covariance of their effects on the model's answers.

It has one part for the examples in a prompt and one for their labels:

    overlap(p, q)    = phi(p) . phi(q)
    K_examples(p, q) = 0.75 overlap + 0.25 exp(2 (overlap - 1))
    K_labels(p, q)   = psi(p) . psi(q)

phi(p) has unit length. It encodes which examples p holds, and the zone that each is in. The zones
are four overlapping ranges of positions, so nearby positions have similar features. The linear term
of K_examples makes the examples' effects additive. The exponential term is an RBF kernel, which
models interactions that only near-identical prompts share.

psi(p) encodes the first label, the last label, the labels in each zone, and the label counts. The
feature "at least n examples have this label" has variance 4 / n^1.5, so a label's first example
matters more than its second, and so on.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_matrix

from lm_eval_icl_select.search.problem import SearchProblem, Shots

Floats = NDArray[np.float64]

# Prior variances, relative to that of the feature "this example is in the prompt".
_ZONE_VARIANCE = 0.5
_LABEL_COUNT_VARIANCE = 4.0
_FIRST_LABEL_VARIANCE, _LAST_LABEL_VARIANCE = 1.0, 0.5
_NUM_ZONES = 4
_INTERACTION_WEIGHT = 0.25


class KernelMatrices(NamedTuple):
    """The kernel's two parts, K_examples and K_labels, each with shape [prompts, known].

    K_examples is 1 between a prompt and itself.
    """

    examples: Floats
    labels: Floats


class PromptKernel:
    """The kernel between any prompts and the known (already measured) prompts."""

    def __init__(self, problem: SearchProblem, known: Sequence[Shots]) -> None:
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
        """Return phi as a sparse matrix, [prompts, pool * (zones + 1)]. `shots` is [prompts, k]."""
        positions, slots = np.nonzero(self._example_slots)
        columns = shots[:, positions] * (_NUM_ZONES + 1) + slots
        weights = np.tile(self._scale * self._example_slots[positions, slots], len(shots))
        return csr_matrix(
            (weights, columns.ravel(), np.arange(len(shots) + 1) * len(positions)),
            shape=(len(shots), len(self._labels) * (_NUM_ZONES + 1)),
        )

    def _label_features(self, shots: NDArray[np.intp]) -> Floats:
        """Return psi, [prompts, labels * (k + 2 + zones)]. `shots` is [prompts, k]."""
        one_hot = self._labels[shots][:, None] == np.unique(self._labels)[:, None]
        nth = np.arange(1, shots.shape[1] + 1)
        has_nth = one_hot.sum(axis=2, keepdims=True) >= nth
        counts = has_nth * np.sqrt(_LABEL_COUNT_VARIANCE / nth**1.5)
        features = np.concatenate([counts, one_hot @ self._label_slots], axis=2)
        return np.asarray(self._scale * features.reshape(len(shots), -1))
