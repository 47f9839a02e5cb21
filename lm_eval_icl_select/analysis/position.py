"""The influence of each example at each position (Nguyen and Wong 2023, section 4.5).

The examples are split into k groups, and a prompt takes one example from each. A block of prompts
shows every example once, with the groups in one order. If order did not matter, the blocks' orders
would be exchangeable, which gives an exact permutation test.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from itertools import permutations

import numpy as np
from numpy.typing import NDArray
from scipy import stats

from lm_eval_icl_select.analysis.subsets import FloatArray
from lm_eval_icl_select.analysis.uncertainty import ALPHA, NUM_PERMUTATIONS, permutation_p_value

_MIN_BLOCKS = 24


@dataclass(frozen=True)
class PositionTrend:
    """An effect by position in the prompt, with a test of the last position against the first."""

    by_example: FloatArray
    """The effect of each example at each position, [examples, k]."""
    means: FloatArray
    """The mean effect at each position, [k]."""
    half_widths: FloatArray
    """The half-width of each mean's 95% confidence interval, [k]."""
    difference: float
    """The last position's mean minus the first's."""
    half_width: float
    """The 95th percentile of the absolute difference when the blocks' orders are shuffled."""
    p_value: float


@dataclass(frozen=True)
class PositionDesign:
    """The design of the experiment: which example is at which position of which prompt."""

    positions: NDArray[np.intp]
    """The position of each group in each block, [blocks, k]."""
    prompt_of: NDArray[np.intp]
    """Which of its block's prompts shows each example, [blocks, k, group size]."""

    @classmethod
    def draw(cls, examples: int, k: int, seed: int) -> PositionDesign:
        """Draw a design: every order up to k=4, or else the rotations of a few random orders."""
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
        """Return the prompts block by block, each as a list of example indices."""
        _, k, size = self.prompt_of.shape
        indices = self.prompt_of.argsort(axis=2) + size * np.arange(k)[:, None]
        ordered = np.take_along_axis(indices, self.positions.argsort(axis=1)[..., None], axis=1)
        prompts: list[list[int]] = ordered.transpose(0, 2, 1).reshape(-1, k).tolist()
        return prompts

    def influence(self, metric: FloatArray) -> PositionTrend:
        """Return the influences by position, given each prompt's metric.

        The trend's means are of the absolute influences.
        """
        blocks, k, _ = self.prompt_of.shape
        # The mean with an example minus the overall mean is Eq. 1's difference times this scale.
        scale = 1 - blocks / k / len(metric)
        excess = (metric - metric.mean()) / scale
        return self._trend(excess[self._prompt_indices], np.abs)

    def label_bias(self, predicted: FloatArray, labels: NDArray[np.intp]) -> PositionTrend:
        """Return, by position, how much more often than average an example's label is predicted.

        `predicted` is the fraction of rows that get each label, [prompts, labels].
        """
        excess = predicted - predicted.mean(axis=0)
        example_labels = labels.reshape(self.prompt_of.shape[1:])
        return self._trend(excess[self._prompt_indices, example_labels], np.positive)

    @property
    def _prompt_indices(self) -> NDArray[np.intp]:
        """`prompt_of`, as indices into the list of all prompts."""
        blocks, _, size = self.prompt_of.shape
        return self.prompt_of + np.arange(0, blocks * size, size).reshape(-1, 1, 1)

    def _trend(
        self, effects: FloatArray, transform: Callable[[FloatArray], FloatArray]
    ) -> PositionTrend:
        """Summarise `effects`, [blocks, k, group size]. `transform` applies before each mean."""
        blocks, k, _ = effects.shape

        def effects_at(position: int, positions: NDArray[np.intp]) -> FloatArray:
            weights = (positions == position)[..., None] * k / blocks
            return np.ravel((effects * weights).sum(axis=0))

        def last_minus_first(positions: NDArray[np.intp]) -> float:
            first, last = effects_at(0, positions), effects_at(k - 1, positions)
            return float(np.mean(transform(last) - transform(first)))

        random = np.random.default_rng(0)
        shuffled = [
            last_minus_first(random.permutation(self.positions)) for _ in range(NUM_PERMUTATIONS)
        ]
        by_example = np.array([effects_at(position, self.positions) for position in range(k)]).T
        transformed, difference = transform(by_example), last_minus_first(self.positions)
        quantile = stats.t.isf(ALPHA / 2, len(transformed) - 1)
        return PositionTrend(
            by_example=by_example,
            means=transformed.mean(axis=0),
            half_widths=quantile * transformed.std(axis=0, ddof=1) / math.sqrt(len(transformed)),
            difference=difference,
            half_width=float(np.quantile(np.abs(shuffled), 1 - ALPHA)),
            p_value=permutation_p_value(abs(difference), np.abs(shuffled)),
        )
