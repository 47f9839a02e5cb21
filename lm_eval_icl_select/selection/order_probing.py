"""Order probing: GlobalE of Lu et al. (2022), on dev rows.

Several orders of the selected examples are tried, and the order whose predicted labels have the
highest entropy is kept. It uses no gold labels.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from itertools import permutations
from random import Random
from typing import TypeVar

import numpy as np
from scipy.stats import entropy

T = TypeVar("T")
MAX_ORDERS_PROBED = 24


def orders_to_probe(shots: Sequence[T], seed: int) -> list[list[T]]:
    """Return every order of up to four examples, or else a seeded sample. `shots` is first."""
    if len(shots) <= 4:
        return [list(order) for order in permutations(shots)]
    indices = tuple(range(len(shots)))
    orders, random = {indices: None}, Random(f"orders {seed}")
    while len(orders) < MAX_ORDERS_PROBED:
        orders[tuple(random.sample(indices, len(indices)))] = None
    return [[shots[index] for index in order] for order in orders]


def best_orders(
    prompts: Iterable[tuple[Sequence[T], int]],
    measure: Callable[[list[list[T]]], Iterable[Sequence[Sequence[float]]]],
) -> list[list[T]]:
    """Return the best order of each prompt, which is given as its examples and its few-shot seed.

    `measure` takes orders, and returns for each the log-likelihoods, with shape [rows, labels].
    """
    candidates = [orders_to_probe(shots, seed) for shots, seed in prompts]
    answers = measure([order for orders in candidates for order in orders])
    entropies = iter([_prediction_entropy(answer) for answer in answers])
    return [orders[np.argmax([next(entropies) for _ in orders])] for orders in candidates]


def _prediction_entropy(loglikelihoods: Sequence[Sequence[float]]) -> float:
    counts = Counter(int(np.argmax(values)) for values in loglikelihoods)
    return float(entropy(sorted(counts.values())))
