"""The overlap between two models' best or worst examples (Nguyen and Wong 2023, section 4.2)."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from random import Random

from scipy import stats

from lm_eval_icl_select.analysis.uncertainty import ALPHA


@dataclass(frozen=True)
class Overlap:
    """The overlap of two top quintiles, with a hypergeometric test against chance."""

    size: int
    """The size of a quintile of the examples that both models have a score for."""
    shared: int
    """The number of examples that are in both top quintiles."""
    chance: float
    """The expected value of `shared` if the two rankings were unrelated."""
    chance_interval: tuple[float, float]
    p_value: float


def top_overlap(first: Mapping[str, float], second: Mapping[str, float]) -> Overlap | None:
    """Compare the top quintiles of two mappings from example ids to scores.

    Returns None if they have fewer than ten examples in common.
    """
    common, random = sorted(first.keys() & second.keys()), Random(0)
    size = len(common) // 5
    if size < 2:
        return None

    def top(scores: Mapping[str, float]) -> set[str]:
        # Ties break at random. Breaking them by id would look like agreement between the models.
        return set(sorted(random.sample(common, len(common)), key=scores.__getitem__)[-size:])

    shared = len(top(first) & top(second))
    null_distribution = stats.hypergeom(len(common), size, size)
    low, high = null_distribution.interval(1 - ALPHA)
    p_value = float(null_distribution.sf(shared - 1))
    return Overlap(size, shared, size**2 / len(common), (float(low), float(high)), p_value)
