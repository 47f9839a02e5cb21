"""What a search works on: the pool, the rows that guide it, and the rows that it never reads."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TypeVar

from lm_eval_icl_select.analysis.metrics import Metric
from lm_eval_icl_select.core.example import Example

T = TypeVar("T")
Shots = tuple[int, ...]
"""A prompt, as pool indices in order."""

_POOL_ROWS_PER_DEV_ROW = 1.5


def search_queries(pool: Sequence[T], dev: Sequence[T]) -> list[T]:
    """Dev, then pool rows: they are labelled too, and can test any prompt that they are not in."""
    return [*dev, *pool[: round(_POOL_ROWS_PER_DEV_ROW * len(dev))]]


@dataclass(frozen=True)
class Problem:
    pool: Sequence[Example]
    metric: Metric
    """Its queries are those of `search_queries`."""

    @property
    def queries(self) -> Sequence[Example]:
        return self.metric.queries

    @cached_property
    def has_labels(self) -> bool:
        """False if each question has choices of its own."""
        return len({example.choices for example in (*self.pool, *self.queries)}) == 1

    @cached_property
    def held_out(self) -> list[int]:
        """Every second dev row of each label."""
        dev = [query for query, index in enumerate(self._pool_indices) if index is None]
        return sorted(sorted(dev, key=lambda query: self.label(self.queries[query]))[1::2])

    @cached_property
    def search_set(self) -> list[int]:
        return sorted(set(range(len(self.queries))).difference(self.held_out))

    def search_set_for(self, shots: Shots) -> list[int]:
        return [query for query in self.search_set if self._pool_indices[query] not in shots]

    def label(self, example: Example) -> int:
        return (example.label or 0) if self.has_labels else 0

    @cached_property
    def _pool_indices(self) -> list[int | None]:
        indices = {example.id: index for index, example in enumerate(self.pool)}
        return [indices.get(query.id) for query in self.queries]
