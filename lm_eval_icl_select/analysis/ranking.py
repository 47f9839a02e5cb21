"""Mean rank across tasks and models, as in Tables 1 and 2 of Nguyen and Wong 2023."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from statistics import fmean

from pydantic import BaseModel

from lm_eval_icl_select.analysis.uncertainty import ranks


class Ranking(BaseModel, frozen=True):
    """The mean rank of each selector."""

    groups: int
    """The number of combinations of model, template and k that the means are over."""
    mean_rank: dict[str, float]
    """The mean rank by selector name, best first."""


def is_negative(selector: str) -> bool:
    """Whether the name is that of a negative control, which picks the worst examples."""
    return selector.endswith("_neg")


def rank_selectors(groups: Sequence[Mapping[str, float]], negative: bool) -> Ranking:
    """Rank the positive selectors, or else the negative ones, together with `random`.

    Each group maps selector names to metric values for one model, template and k. Negative
    selectors rank lowest first.

    Ranks among different competitors cannot be averaged. So this takes the set of selectors that
    covers the most results, and ranks it in the groups that contain the whole set.
    """

    def is_ranked(name: str) -> bool:
        return is_negative(name) == negative or name == "random"

    eligible = [{name: group[name] for name in group if is_ranked(name)} for group in groups]

    def groups_with(names: list[str]) -> list[dict[str, float]]:
        return [group for group in eligible if group.keys() >= set(names)]

    names = max(
        (sorted(group) for group in eligible if len(group) > 1),
        key=lambda names: (len(names) * len(groups_with(names)), len(names), names),
        default=None,
    )
    if names is None:
        return Ranking(groups=0, mean_rank={})
    table = [ranks([group[name] for name in names], not negative) for group in groups_with(names)]
    means = zip(names, map(fmean, zip(*table, strict=True)), strict=True)
    return Ranking(groups=len(table), mean_rank=dict(sorted(means, key=lambda pair: pair[1])))
