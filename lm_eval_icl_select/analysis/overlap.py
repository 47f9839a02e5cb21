"""How many of their best or worst examples two models share (Nguyen and Wong 2023, section 4.2)."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from random import Random

from scipy import stats

from lm_eval_icl_select.analysis.uncertainty import ALPHA


@dataclass(frozen=True)
class Overlap:
    size: int
    """A fifth of the examples that both models have a score for."""
    shared: int
    chance: float
    chance_interval: tuple[float, float]
    p_value: float


def top_overlap(first: Mapping[str, float], second: Mapping[str, float]) -> Overlap | None:
    """Of the highest-scored fifths. None if the two have under ten examples in common."""
    common, random = sorted(first.keys() & second.keys()), Random(0)
    size = len(common) // 5
    if size < 2:
        return None

    def top(scores: Mapping[str, float]) -> set[str]:
        # Ties go by lot. By id, they would fall the same way for both, and pass for agreement.
        return set(sorted(random.sample(common, len(common)), key=scores.__getitem__)[-size:])

    shared, null_distribution = (
        len(top(first) & top(second)),
        stats.hypergeom(len(common), size, size),
    )
    low, high = null_distribution.interval(1 - ALPHA)
    p_value = float(null_distribution.sf(shared - 1))
    return Overlap(size, shared, size**2 / len(common), (float(low), float(high)), p_value)
