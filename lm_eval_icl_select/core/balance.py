"""Taking k examples evenly from each label: at random, or from a ranking."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from fractions import Fraction
from random import Random
from typing import Protocol, TypeVar

from lm_eval_icl_select.core.example import Example


class _HasAnswer(Protocol):
    @property
    def answer(self) -> str | None: ...


Labelled = TypeVar("Labelled", bound=_HasAnswer)


def take_balanced(ranking: Sequence[Labelled], k: int) -> list[Labelled]:
    """Take k examples in rounds: each label's best, then each label's second best, and so on.

    The result keeps the order of `ranking`.
    """
    seen = Counter[str | None]()
    rounds = []
    for position, example in enumerate(ranking):
        rounds.append((seen[example.answer], position))
        seen[example.answer] += 1
    taken = sorted(position for _, position in sorted(rounds)[:k])
    return [ranking[position] for position in taken]


class BalancedSampler:
    """A sampler of k examples whose labels are as evenly represented as the pool allows.

    Each label gets a quota of slots in the prompt, which may be fractional. If the examples do not
    all have the same choices, labels are not comparable and the sample is uniform.

    Args:
        pool: The examples to draw from.
        k: The number of examples in each draw.
        max_frequency: The largest fraction of draws that one example may appear in. It is raised to
            k / len(pool) if it is below that.
    """

    def __init__(
        self, pool: Sequence[Example], k: int, max_frequency: Fraction = Fraction(1)
    ) -> None:
        has_labels = len({example.choices for example in pool}) == 1
        by_label: dict[int | None, list[int]] = defaultdict(list)
        # In id order, so that a draw depends on the pool's content and not on its order.
        for index in sorted(range(len(pool)), key=lambda index: pool[index].id):
            by_label[pool[index].label if has_labels else None].append(index)
        groups = sorted(by_label.values(), key=len)
        frequency = max(max_frequency, Fraction(k, len(pool)))

        self._quotas: list[tuple[list[int], Fraction]] = []
        free_slots = Fraction(k)
        for index, group in enumerate(groups):
            quota = min(free_slots / (len(groups) - index), frequency * len(group))
            self._quotas.append((group, quota))
            free_slots -= quota

    def __call__(self, random: Random) -> tuple[int, ...]:
        """Return k pool indices in random order."""
        drawn = [
            index for group, count in self._counts(random) for index in random.sample(group, count)
        ]
        random.shuffle(drawn)
        return tuple(drawn)

    @property
    def has_fixed_counts(self) -> bool:
        """Whether each label has the same number of examples in every draw."""
        return all(quota.denominator == 1 for _, quota in self._quotas)

    def min_outcomes(self) -> int:
        """Return the number of distinct draws: exact if `has_fixed_counts`, else a lower bound."""
        counts = self._counts(Random(0))
        orders = math.factorial(sum(count for _, count in counts))
        return orders * math.prod(math.comb(len(group), count) for group, count in counts)

    def _counts(self, random: Random) -> list[tuple[list[int], int]]:
        """Round each quota up or down at random, without bias and so that the counts sum to k."""
        counts = []
        cumulative = Fraction(random.random())
        for group, quota in random.sample(self._quotas, len(self._quotas)):
            counts.append((group, math.floor(cumulative + quota) - math.floor(cumulative)))
            cumulative += quota
        return counts
