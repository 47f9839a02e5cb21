"""Mean rank across tasks and models, as in Tables 1 and 2 of Nguyen and Wong 2023."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from statistics import fmean

from pydantic import BaseModel

from lm_eval_icl_select.analysis.uncertainty import ranks


class Ranking(BaseModel, frozen=True):
    groups: int
    """How many combinations of model, template and k the means are over."""
    mean_rank: dict[str, float]
    """Best first."""


def is_negative(selector: str) -> bool:
    return selector.endswith("_neg")


def rank_selectors(groups: Sequence[Mapping[str, float]], negative: bool) -> Ranking:
    """Each group maps selectors to figures of merit. Negative selectors rank lowest first.

    Ranks among different rivals cannot be averaged. So of the sets of selectors that occur, the
    one that covers the most results is ranked, in the groups that hold all of it.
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
