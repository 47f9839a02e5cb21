"""The only place that picks examples."""

from __future__ import annotations

from collections.abc import Sequence
from random import Random

from lm_eval_icl_select.balance import BalancedDraw
from lm_eval_icl_select.pool import Example
from lm_eval_icl_select.scores import ScoredExample


def ranked(examples: Sequence[ScoredExample], highest_first: bool) -> list[ScoredExample]:
    """In picking order. Ties break by id, and examples with no score come last."""
    sign = -1 if highest_first else 1
    return sorted(
        examples,
        key=lambda example: (example.score is None, sign * (example.score or 0), example.id),
    )


def pick_ranked(
    examples: Sequence[ScoredExample], k: int, highest_first: bool, seed: int
) -> list[str]:
    """The ids of the first k, shuffled by the seed."""
    ids = [example.id for example in ranked(examples, highest_first)[:k]]
    Random(seed).shuffle(ids)
    return ids


def pick_random(pool: Sequence[Example], k: int, seed: int) -> list[str]:
    """The ids of k examples drawn by the seed, balanced by label."""
    return [pool[index].id for index in BalancedDraw(pool, k)(Random(seed))]
