"""Simulated chat models that classify rows, for `paid_api.py`. Their true accuracy is known.

A model writes the label with the highest logit. A row's logits are its own fixed noise, plus a
margin for the correct label, plus what the prompt adds. Like a real model at temperature 0, it is
deterministic, and most rows get the same answer under every prompt.
"""

from __future__ import annotations

import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

LABELS = ("red", "green", "blue", "white", "black", "grey")
TRAIN_ROWS, TEST_ROWS = 300, 3000


class Kind(NamedTuple):
    """How much each part of a prompt moves the logits."""

    examples: float = 0
    """Each example changes the margin of every row, and the changes add up."""
    label_bias: float = 0
    """Each example favours its own label, by an amount of its own. Later examples count more."""
    whole_prompt: float = 0
    """Each ordered prompt changes the margin in a way that no other prompt predicts."""


KINDS = {
    "Examples add up": Kind(examples=0.3),
    "Label bias": Kind(label_bias=1.0),
    "Whole prompts only": Kind(whole_prompt=0.3),
    "All three": Kind(0.2, 0.7, 0.15),
    "All three, weakly": Kind(0.08, 0.25, 0.06),
    "No effect": Kind(),
}


class SimulatedModel:
    """A model of one kind. Rows and examples are numbers, and row r has the label r % 6."""

    def __init__(self, kind: Kind, seed: int) -> None:
        random, rows = np.random.default_rng(seed), TRAIN_ROWS + TEST_ROWS
        self._kind, self._seed = kind, seed
        self._labels = np.arange(rows) % len(LABELS)
        self._correct = np.eye(len(LABELS))[self._labels]
        margins = random.normal(2.0, 1.2, (rows, 1))
        self._logits = random.normal(size=self._correct.shape) + margins * self._correct
        self._quality = random.normal(size=rows)
        self._pull = random.lognormal(0, 0.5, rows)
        # An example also helps some rows and hurts others, which averages out over the test set.
        self._row_traits = random.normal(size=(rows, len(LABELS), 8)) / np.sqrt(8)
        self._example_traits = random.normal(size=(rows, 8))

    def predictions(self, shots: Sequence[int], rows: Any) -> Any:
        shots, k, kind = list(shots), len(shots), self._kind
        own = np.random.default_rng([self._seed, zlib.crc32(repr(shots).encode())])
        margin = kind.examples * self._quality[shots].sum() / np.sqrt(k)
        margin += kind.whole_prompt * own.normal()
        pulls = self._pull[shots] * np.linspace(0.5, 1.5, k) * 2 / np.sqrt(k)
        bias = kind.label_bias * np.bincount(self._labels[shots], pulls, len(LABELS))
        traits = self._example_traits[shots].sum(axis=0) / np.sqrt(k) + own.normal(size=8)
        noise = 1.2 * self._row_traits[rows] @ (traits / np.linalg.norm(traits))
        return (self._logits[rows] + margin * self._correct[rows] + bias + noise).argmax(axis=-1)

    def is_correct(self, shots: Sequence[int], rows: Any) -> Any:
        return self.predictions(shots, rows) == self._labels[rows]

    def accuracy(self, shots: Sequence[int]) -> float:
        """Return the accuracy on rows that no search sees."""
        return float(self.is_correct(shots, slice(TRAIN_ROWS, None)).mean())
