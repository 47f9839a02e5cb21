"""The distribution from which a search draws the examples of its new prompts.

On a task with one list of labels, the search prefers easy examples: those whose own label the model
predicts by a wide margin when they are asked as questions. Pool rows are in the search set, so
their margins cost nothing more. Within each label,

    weight(i) = 0.2 + 0.8 exp(-5 u_i) / mean(exp(-5 u))

where u_i is the quantile of i's margin, from 0 for the widest to 1, and 1/2 if i has not been asked
yet. Each label keeps its share of the pool. An ambiguous or mislabelled example is drawn less
often, and the uniform term keeps it within reach.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from heapq import nsmallest
from itertools import accumulate
from random import Random

import numpy as np
from scipy.stats import rankdata

from lm_eval_icl_select.search.problem import Shots

_PREFERENCE, _UNIFORM_SHARE = 5, 0.2


@dataclass(frozen=True)
class UniformSampler:
    """The sampler that draws each of `size` pool examples equally often."""

    size: int

    def example(self, random: Random) -> int:
        return random.choice(range(self.size))

    def prompt(self, k: int, random: Random) -> Shots:
        return tuple(random.sample(range(self.size), k))


@dataclass(frozen=True)
class EasyExampleSampler:
    """The sampler that prefers the examples with the widest margins."""

    labels: Sequence[int]
    """The label of each pool example."""
    margins: Mapping[int, float]
    """The margins of the pool examples that have been asked, by their index in the pool."""

    def example(self, random: Random) -> int:
        return random.choices(range(len(self.labels)), cum_weights=self._cumulative_weights)[0]

    def prompt(self, k: int, random: Random) -> Shots:
        # Taking the smallest of these exponential keys is weighted sampling without replacement.
        keys = [random.expovariate(weight) for weight in self._weights]
        return tuple(random.sample(nsmallest(k, range(len(keys)), key=keys.__getitem__), k))

    @cached_property
    def _weights(self) -> list[float]:
        labels, weights = np.array(self.labels), np.zeros(len(self.labels))
        margins = np.array([self.margins.get(index, np.nan) for index in range(len(labels))])
        for label in np.unique(labels):
            ranks = rankdata(-margins[labels == label], nan_policy="omit")
            quantiles = (ranks - 0.5) / max(np.isfinite(ranks).sum(), 1)
            unscaled = np.exp(-_PREFERENCE * np.nan_to_num(quantiles, nan=0.5))
            weights[labels == label] = unscaled / unscaled.mean()
        return list(map(float, _UNIFORM_SHARE + (1 - _UNIFORM_SHARE) * weights))

    @cached_property
    def _cumulative_weights(self) -> list[float]:
        return list(accumulate(self._weights))


ExampleSampler = UniformSampler | EasyExampleSampler
