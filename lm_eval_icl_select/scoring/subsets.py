"""The random k-subsets that influences are measured on."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from fractions import Fraction
from itertools import islice
from random import Random

from lm_eval_icl_select.core.balance import BalancedSampler
from lm_eval_icl_select.core.example import Example

DEFAULT_COVERAGE = 30
"""The mean number of subsets that show each example, unless `--subsets` is given."""
# An influence needs subsets without the example, so a rare label is drawn less often.
_MAX_FREQUENCY = Fraction(1, 2)


class SubsetSampler:
    """A seeded sequence of distinct ordered subsets, as pool indices.

    A shorter run measures a prefix of the subsets of a longer one.
    """

    def __init__(self, pool: Sequence[Example], k: int, seed: int) -> None:
        self._draw = BalancedSampler(pool, k, _MAX_FREQUENCY)
        self._seed = seed
        self._singles = [(index,) for index in range(len(pool))] if k == 1 else []
        self._default_count = math.ceil(DEFAULT_COVERAGE * len(pool) / k)

    def __iter__(self) -> Iterator[tuple[int, ...]]:
        random = Random(f"subsets {self._seed}")
        seen: set[int] = set()
        duplicates = 0
        # This many duplicates in a row means that every possible prompt has been drawn.
        while duplicates < 1000 + 50 * len(seen):
            subset = self._draw(random)
            duplicates += 1
            if hash(subset) not in seen:
                seen.add(hash(subset))
                duplicates = 0
                yield subset
        # `one_shot` needs every example, however unlikely its draw.
        yield from (single for single in self._singles if hash(single) not in seen)

    def count(self, wanted: int | None) -> int:
        """Return `wanted` or else the default count, capped at the number of distinct prompts."""
        wanted = wanted or self._default_count
        lower_bound = len(self._singles) or self._draw.min_outcomes()
        if wanted <= lower_bound or self._singles or self._draw.has_fixed_counts:
            return min(wanted, lower_bound)
        return sum(1 for _ in islice(self, wanted))
