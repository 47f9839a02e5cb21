"""The influence of each example at each position (Nguyen and Wong 2023, section 4.5).

The examples are in k groups, and a prompt takes one from each. A block of prompts shows every
example once, with the groups in one order. If order did not matter, the blocks' orders could be
shuffled, which gives an exact test.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from itertools import permutations

import numpy as np
from numpy.typing import NDArray
from scipy import stats

from lm_eval_icl_select.analysis.subsets import Values
from lm_eval_icl_select.analysis.uncertainty import ALPHA, SHUFFLES, permutation_p_value

_MIN_BLOCKS = 24


@dataclass(frozen=True)
class Trend:
    by_example: Values
    """[examples, k]"""
    means: Values
    half_widths: Values
    difference: float
    """The last position's mean, less the first's."""
    half_width: float
    p_value: float


@dataclass(frozen=True)
class Layout:
    places: NDArray[np.intp]
    """[blocks, k]: the position of each group."""
    prompt_of: NDArray[np.intp]
    """[blocks, k, examples in a group]: which of the block's prompts shows each example."""

    @classmethod
    def draw(cls, examples: int, k: int, seed: int) -> Layout:
        """Every order up to k=4, and beyond that the rotations of a few random ones."""
        random, size = np.random.default_rng(seed % 2**32), examples // k
        if k <= 4:
            orders = [np.array(order) for order in permutations(range(k))]
            orders *= _MIN_BLOCKS // len(orders)
        else:
            starts = [random.permutation(k) for _ in range(math.ceil(_MIN_BLOCKS / k))]
            orders = [(start + shift) % k for start in starts for shift in range(k)]
        in_order = np.tile(np.arange(size), (len(orders), k, 1))
        return cls(np.array(orders), random.permuted(in_order, axis=2))

    def prompts(self) -> list[list[int]]:
        """Block by block, each as its examples' numbers."""
        _, k, size = self.prompt_of.shape
        indices = self.prompt_of.argsort(axis=2) + size * np.arange(k)[:, None]
        ordered = np.take_along_axis(indices, self.places.argsort(axis=1)[..., None], axis=1)
        prompts: list[list[int]] = ordered.transpose(0, 2, 1).reshape(-1, k).tolist()
        return prompts

    def influence(self, metric: Values) -> Trend:
        """From each prompt's metric. The means are of the influences' sizes."""
        blocks, k, _ = self.prompt_of.shape
        # The mean with an example, less the mean of all, is this share of Eq. 1's difference.
        scale = 1 - blocks / k / len(metric)
        excess = (metric - metric.mean()) / scale
        return self._trend(excess[self._prompt_indices], np.abs)

    def pull(self, predicted: Values, labels: NDArray[np.intp]) -> Trend:
        """How much more often than usual an example's own label is predicted.

        `predicted` is [prompts, labels], as shares of the rows.
        """
        excess = predicted - predicted.mean(axis=0)
        example_labels = labels.reshape(self.prompt_of.shape[1:])
        return self._trend(excess[self._prompt_indices, example_labels], np.positive)

    @property
    def _prompt_indices(self) -> NDArray[np.intp]:
        blocks, _, size = self.prompt_of.shape
        return self.prompt_of + np.arange(0, blocks * size, size).reshape(-1, 1, 1)

    def _trend(self, effects: Values, transform: Callable[[Values], Values]) -> Trend:
        blocks, k, _ = effects.shape

        def effects_at(position: int, places: NDArray[np.intp]) -> Values:
            weights = (places == position)[..., None] * k / blocks
            return np.ravel((effects * weights).sum(axis=0))

        def last_minus_first(places: NDArray[np.intp]) -> float:
            first, last = effects_at(0, places), effects_at(k - 1, places)
            return float(np.mean(transform(last) - transform(first)))

        random = np.random.default_rng(0)
        shuffled = [last_minus_first(random.permutation(self.places)) for _ in range(SHUFFLES)]
        by_example = np.array([effects_at(position, self.places) for position in range(k)]).T
        transformed, difference = transform(by_example), last_minus_first(self.places)
        quantile = stats.t.isf(ALPHA / 2, len(transformed) - 1)
        return Trend(
            by_example=by_example,
            means=transformed.mean(axis=0),
            half_widths=quantile * transformed.std(axis=0, ddof=1) / math.sqrt(len(transformed)),
            difference=difference,
            half_width=float(np.quantile(np.abs(shuffled), 1 - ALPHA)),
            p_value=permutation_p_value(abs(difference), np.abs(shuffled)),
        )
