"""What a prompt's answers on dev are worth. Computed from the log, so changing it costs nothing."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from lm_eval_icl_select.pool import Example
    from lm_eval_icl_select.runlog import Measurement


@dataclass(frozen=True)
class Metric:
    """Accuracy, and the base of the others."""

    queries: Sequence[Example]
    name: str = "acc"

    @property
    def title(self) -> str:
        return "accuracy" if self.name == "acc" else self.name

    def by_query(self, measurement: Measurement) -> list[float]:
        return [
            self._value(values, self.queries[query].label)
            for query, values in zip(measurement.queries, measurement.values, strict=True)
        ]

    def overall(self, measurement: Measurement) -> float:
        return fmean(self.by_query(measurement))

    def _value(self, values: list[float], label: int | None) -> float:
        return float(values.index(max(values)) == label)


@dataclass(frozen=True)
class Probability(Metric):
    """The right choice's share of the probability of all the choices."""

    name: str = "probability"

    def _value(self, values: list[float], label: int | None) -> float:
        weights = [math.exp(value - max(values)) for value in values]
        return 0.0 if label is None else weights[label] / sum(weights)


METRICS = {metric.name: metric for metric in (Metric, Probability)}
