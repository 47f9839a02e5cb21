"""What a prompt's answers on dev are worth. Computed from the log, so changing it costs nothing."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from lm_eval_icl_select.core.example import Example
    from lm_eval_icl_select.storage.run_log import Measurement

_JACKKNIFE_GROUPS = 50


def heading(metric: str, higher_is_better: bool) -> str:
    """For a column or an axis."""
    name = "Accuracy" if metric in ("acc", "acc_calibrated") else metric
    return name if higher_is_better else f"{name} (lower is better)"


@dataclass(frozen=True)
class Metric:
    """Accuracy, and the base of the others. Each row gives an item, and items are aggregated."""

    queries: Sequence[Example]
    name: str = "acc"

    @property
    def title(self) -> str:
        name = "accuracy" if self.name == "acc" else self.name
        return name if self.higher_is_better else f"negated {name}"

    @property
    def heading(self) -> str:
        return heading(self.name, self.higher_is_better)

    @property
    def has_choices(self) -> bool:
        return True

    @property
    def higher_is_better(self) -> bool:
        return True

    @property
    def sign(self) -> int:
        return 1 if self.higher_is_better else -1

    @property
    def is_mean(self) -> bool:
        """False for one such as F1, which a single row does not have."""
        return True

    @property
    def is_smoothable(self) -> bool:
        """Whether `search_signal` decides it, so that a search needs nothing else."""
        return True

    @property
    def identity(self) -> object:
        """None for accuracy. Otherwise it changes with the metric's definition."""
        return None if self.name == "acc" else self.name

    def items(self, measurement: Measurement) -> list[Any]:
        answers = zip(measurement.queries, measurement.values, strict=True)
        return [self._item(values, self.queries[query].label) for query, values in answers]

    def item_in(self, results: Mapping[str, Any]) -> Any:
        """From all that the harness reports for a row."""
        return results[self.name]

    def aggregate(self, items: Sequence[Any]) -> float:
        return fmean(items)

    def search_signal(self, measurement: Measurement) -> list[list[float]]:
        """For each query: a figure for each choice, or with no choices one to be raised."""
        return measurement.values

    def item_if(self, query: int, choice: int) -> Any:
        """The item of a model that is sure of `choice`."""
        return float(choice == self.queries[query].label)

    def overall(self, measurement: Measurement) -> float:
        """Higher is better, as in `by_query`: a metric such as perplexity is negated."""
        return self.sign * self.aggregate(self.items(measurement))

    def by_query(self, measurement: Measurement) -> list[float]:
        """Their mean is `overall`. If the metric is not a mean, each is `overall`."""
        if not self.is_mean:
            return [self.overall(measurement)] * len(measurement.queries)
        return [self.sign * float(item) for item in self.items(measurement)]

    def row_values(self, items: Sequence[Any]) -> list[float]:
        """Figures whose mean is the aggregate, and whose spread gives its standard error.

        They are the items, or else jackknife pseudo-values for groups of rows.
        """
        if self.is_mean:
            return [float(item) for item in items]
        overall, groups = self.aggregate(items), min(len(items), _JACKKNIFE_GROUPS)
        if groups < 2:
            return [overall]
        leave_one_out = [
            self.aggregate([item for index, item in enumerate(items) if index % groups != group])
            for group in range(groups)
        ]
        return [
            overall + (groups - 1) * (fmean(leave_one_out) - estimate) for estimate in leave_one_out
        ]

    def is_binary(self, items: Iterable[Any]) -> bool:
        """Whether each row is simply right or wrong."""
        return self.is_mean and all(item in (0, 1) for item in items)

    def _item(self, values: list[float], label: int | None) -> float:
        return float(values.index(max(values)) == label)


@dataclass(frozen=True)
class Probability(Metric):
    """The right choice's share of the probability of all the choices."""

    name: str = "probability"

    @property
    def is_smoothable(self) -> bool:
        return False

    def _item(self, values: list[float], label: int | None) -> float:
        weights = [math.exp(value - max(values)) for value in values]
        return 0.0 if label is None else weights[label] / sum(weights)
