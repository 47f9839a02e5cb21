"""Pure functions that rank a pool and take k examples from the ranking."""

from __future__ import annotations

from collections.abc import Sequence
from random import Random
from typing import TypeVar

from lm_eval_icl_select.core.balance import BalancedSampler
from lm_eval_icl_select.core.example import Example
from lm_eval_icl_select.errors import UsageError
from lm_eval_icl_select.storage.score_file import ScoredExample

T = TypeVar("T")


def ranked(
    examples: Sequence[ScoredExample], highest_first: bool, ordered_set: Sequence[str] | None = None
) -> list[ScoredExample]:
    """Sort the examples: any `ordered_set` first, then by score (ties by id), then the unscored."""
    sign = -1 if highest_first else 1
    positions = {id: position for position, id in enumerate(ordered_set or ())}

    def sort_key(example: ScoredExample) -> tuple[int, bool, float, str]:
        position = positions.get(example.id, len(positions))
        return position, example.score is None, sign * (example.score or 0), example.id

    return sorted(examples, key=sort_key)


def random_ranking(pool: Sequence[Example], k: int, seed: int) -> list[Example]:
    """Return the pool in a seeded random order whose first k examples are balanced by label."""
    first = [pool[index] for index in BalancedSampler(pool, k)(Random(seed))]
    rest = sorted(set(pool) - set(first), key=lambda example: example.id)
    return [*first, *shuffled(rest, seed)]


def as_labels(pattern: Sequence[str], choices: Sequence[str]) -> list[str]:
    """Return the pattern's labels as the task spells them, ignoring the case that was typed."""
    labels = {choice.casefold(): choice for choice in choices}
    if unknown := [name for name in pattern if name.casefold() not in labels]:
        raise UsageError(
            f"icl_labels names {unknown[0]!r}, which is not a label. Give gold, random, or a "
            f"pattern of {', '.join(choices)}, joined by /."
        )
    return [name if name in choices else labels[name.casefold()] for name in pattern]


def take_pattern(ranking: Sequence[Example], pattern: Sequence[str]) -> list[Example]:
    """For each label in the pattern, take the best remaining example that has that label."""
    remaining, taken = list(ranking), []
    for label in as_labels(pattern, ranking[0].choices):
        example = next((example for example in remaining if example.answer == label), None)
        if example is None:
            raise UsageError(
                f"icl_labels asks for more examples of {label} than can be picked. Change the "
                "pattern, or score more examples with that label."
            )
        remaining.remove(example)
        taken.append(example)
    return taken


def shuffled(items: Sequence[T], seed: int) -> list[T]:
    """Return a copy of the items in a seeded random order."""
    result = list(items)
    Random(seed).shuffle(result)
    return result
