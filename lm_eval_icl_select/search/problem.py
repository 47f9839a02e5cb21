"""The search problem: the pool of candidates, the search set and the held-out rows.

    held-out rows = every second dev row of each label
    search set    = the other dev rows, and up to 1.5 pool rows for each dev row

Every decision of the search rests on the search set. The held-out rows only measure the gain over
random examples, so selection does not bias that figure. A prompt is never measured on one of its
own examples.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TypeVar

from lm_eval_icl_select.analysis.metrics import Metric
from lm_eval_icl_select.core.example import Example

T = TypeVar("T")
Shots = tuple[int, ...]
"""A prompt: the pool indices of its examples, in prompt order."""

POLICY_VERSION = 3
"""The method's version, which is hashed into run ids. Raise it if any decision changes."""
_POOL_ROWS_PER_DEV_ROW = 1.5


def search_queries(pool: Sequence[T], dev: Sequence[T]) -> list[T]:
    """Return the rows that a search may measure: dev, then the first pool rows.

    Pool rows are labelled too, so they can test any prompt that does not contain them.
    """
    return [*dev, *pool[: round(_POOL_ROWS_PER_DEV_ROW * len(dev))]]


@dataclass(frozen=True)
class SearchProblem:
    """The pool to pick from, and the metric to maximise. Rows are indices into `queries`."""

    pool: Sequence[Example]
    metric: Metric
    """The metric, whose `queries` come from `search_queries`."""
    version: int = POLICY_VERSION
    """The version of the method. A run log goes on under the one that it was started with."""

    @property
    def queries(self) -> Sequence[Example]:
        return self.metric.queries

    @cached_property
    def has_labels(self) -> bool:
        """Whether all rows share one list of choices, as in classification."""
        return len({example.choices for example in (*self.pool, *self.queries)}) == 1

    @cached_property
    def held_out(self) -> list[int]:
        """The held-out rows: every second dev row of each label."""
        dev = [query for query, index in enumerate(self.pool_indices) if index is None]
        return sorted(sorted(dev, key=lambda query: self.label(self.queries[query]))[1::2])

    @cached_property
    def search_set(self) -> list[int]:
        """All rows that are not held out."""
        return sorted(set(range(len(self.queries))).difference(self.held_out))

    def search_set_for(self, shots: Shots) -> list[int]:
        """Return the search set without the rows that are examples in `shots`."""
        return [query for query in self.search_set if self.pool_indices[query] not in shots]

    def label(self, example: Example) -> int:
        """Return the example's label, or 0 if the task has no shared list of labels."""
        return (example.label or 0) if self.has_labels else 0

    @cached_property
    def pool_indices(self) -> list[int | None]:
        """Each query's index in the pool, or None for a dev row."""
        indices = {example.id: index for index, example in enumerate(self.pool)}
        return [indices.get(query.id) for query in self.queries]
