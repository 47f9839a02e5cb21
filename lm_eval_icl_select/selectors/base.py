"""What a selector is given, and what it gives back."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Literal, NamedTuple

from lm_eval_icl_select.analysis.metrics import Metric

if TYPE_CHECKING:
    from lm_eval_icl_select.core.example import Example
    from lm_eval_icl_select.storage.run_log import Measurement

Need = Literal[
    "subsets", "one_shot", "zero_shot", "content_free", "perplexity", "embeddings", "search"
]


@dataclass(frozen=True)
class Recorded:
    """One run: its queries, and a function that reads its measurements from the start."""

    queries: Sequence[Example]
    measurements: Callable[[], Iterable[Measurement]]
    chosen_metric: Metric | None = None

    @property
    def metric(self) -> Metric:
        """What the user asked dev to be measured by."""
        return self.chosen_metric or Metric(self.queries)

    def by_query(self) -> Iterator[tuple[Example, list[float]]]:
        """Each query with the values measured for it, such as its choices' log-likelihoods."""
        for measurement in self.measurements():
            for index, values in zip(measurement.queries, measurement.values, strict=True):
                yield self.queries[index], values


@dataclass(frozen=True)
class Evidence:
    pool: Sequence[Example]
    runs: Mapping[Need, Recorded]


class Estimate(NamedTuple):
    score: float | None = None
    stderr: float | None = None
    subsets: int | None = None
    """How many subsets showed the example."""


@dataclass(frozen=True)
class Scoring:
    estimates: Sequence[Estimate]
    """One for each example of the pool."""
    ordered_set: Sequence[int] | None = None
    """Pool indices, from a selector that picks a whole prompt."""
    diagnostics: Mapping[str, float | None] = field(default_factory=dict)


class ShotPolicy(ABC):
    """The rule that decides which examples a query gets, and in which order."""

    @abstractmethod
    def shots_for(self, query: Example) -> Sequence[Example]:
        """The examples to show before `query`.

        Args:
            query: The test question. Its `label` is always None.

        Returns:
            Up to k examples from the pool, in prompt order. If they do not all fit the model's
            context window, the last ones are dropped.
        """


@dataclass(frozen=True)
class FixedShots(ShotPolicy):
    """The policy that gives every query the same examples."""

    shots: Sequence[Example]

    def shots_for(self, query: Example) -> Sequence[Example]:
        return self.shots


@dataclass(frozen=True)
class Selector:
    score: Callable[[Evidence], Scoring] | None
    """None picks at random."""
    score_name: str | None
    needs: tuple[Need, ...]
    reads_labels: bool = True
    """Such a selector gets a pool that is stratified by label."""
    higher_is_better: bool = True
    picks_worst: bool = False
    keeps_order: bool = False
    """Its ordered set is evaluated as it stands, and not shuffled by the seed."""
    picks_set: bool = False
    """It picks one whole prompt, so its scores do not rank examples, and hold for one k."""
    policy: Callable[[Sequence[Example], int, int], ShotPolicy] | None = None
    """For a selector that picks examples per query: a function of the ranked pool, k and the
    few-shot seed. With None, every query gets the first k examples of the ranking."""
    description: str = ""
    """One line for `icl-select score --help`."""

    @property
    def highest_first(self) -> bool:
        return self.higher_is_better != self.picks_worst

    @property
    def has_length(self) -> bool:
        """Whether `--subsets` sets how long it is scored for."""
        return "subsets" in self.needs or "search" in self.needs

    @property
    def has_metric(self) -> bool:
        return self.has_length or "one_shot" in self.needs

    @property
    def uses_dev(self) -> bool:
        return self.has_metric or "embeddings" in self.needs

    def negative(self) -> Selector:
        end = "lowest" if self.higher_is_better else "highest"
        description = f"Negative control: the examples with the {end} {self.score_name or 'score'}"
        return replace(self, picks_worst=True, description=description)


RANDOM = Selector(None, None, needs=(), description="Random examples, balanced by label (baseline)")
