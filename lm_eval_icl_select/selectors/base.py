"""What a selector is given, and what it gives back."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from lm_eval_icl_select.pool import Example
from lm_eval_icl_select.runlog import Measurement, RunKind


@dataclass(frozen=True)
class Recorded:
    """One run: its queries, and a function that reads its measurements from the start."""

    queries: Sequence[Example]
    measurements: Callable[[], Iterable[Measurement]]


@dataclass(frozen=True)
class Evidence:
    pool: Sequence[Example]
    runs: Mapping[RunKind, Recorded]


class Estimate(NamedTuple):
    score: float | None = None
    stderr: float | None = None
    subsets: int | None = None
    """How many subsets showed the example."""


@dataclass(frozen=True)
class Selector:
    score: Callable[[Evidence], list[Estimate]] | None
    """One estimate for each example of the pool. None picks at random."""
    score_name: str | None
    needs: tuple[RunKind, ...]
    reads_labels: bool
    """Such a selector gets a pool that is stratified by label."""
    higher_is_better: bool = True
    picks_worst: bool = False

    @property
    def highest_first(self) -> bool:
        return self.higher_is_better != self.picks_worst
