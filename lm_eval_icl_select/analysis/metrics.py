"""Metrics on dev. They are computed from the run log, so changing one needs no model call."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import TYPE_CHECKING, Any

import numpy as np

from lm_eval_icl_select.analysis import label_regression
from lm_eval_icl_select.analysis.calibration import CALIBRATED_ACCURACY, Calibrator

if TYPE_CHECKING:
    from lm_eval_icl_select.core.example import Example
    from lm_eval_icl_select.storage.run_log import Measurement

_JACKKNIFE_GROUPS = 50
_FOLDS = 10


def heading(metric: str, higher_is_better: bool) -> str:
    """Return a metric's name as a column heading or an axis label."""
    name = "Accuracy" if metric in ("acc", CALIBRATED_ACCURACY) else metric
    return name if higher_is_better else f"{name} (lower is better)"


@dataclass(frozen=True)
class Metric:
    """Accuracy, and the base class of the other metrics.

    As in lm-eval, each row gives an item, such as 1.0 for a correct answer, and the items are
    aggregated into the metric.
    """

    queries: Sequence[Example]
    """The rows that measurements refer to by index."""
    name: str = "acc"

    @property
    def title(self) -> str:
        """The name of what `overall` returns, for use in a sentence."""
        name = "accuracy" if self.name == "acc" else self.name
        return name if self.higher_is_better else f"negated {name}"

    @property
    def heading(self) -> str:
        return heading(self.name, self.higher_is_better)

    @property
    def has_choices(self) -> bool:
        """Whether the model scores answer choices, as opposed to generating text."""
        return True

    @property
    def higher_is_better(self) -> bool:
        return True

    @property
    def sign(self) -> int:
        """The factor, 1 or -1, that makes a higher value better."""
        return 1 if self.higher_is_better else -1

    @property
    def is_mean(self) -> bool:
        """Whether the metric is a mean over rows. F1, for example, is not."""
        return True

    @property
    def is_smoothable(self) -> bool:
        """Whether `search_values` determines the metric, so that a search needs nothing else."""
        return True

    @property
    def identity(self) -> object:
        """A value for run ids that changes with the metric's definition. None for accuracy."""
        return None if self.name == "acc" else self.name

    def items(self, measurement: Measurement) -> list[Any]:
        """Return the item of each query in the measurement."""
        answers = zip(measurement.queries, measurement.values, strict=True)
        return [self._item(values, self.queries[query].label) for query, values in answers]

    def held_out_items(self, measurement: Measurement, queries: Sequence[int]) -> list[Any]:
        """Return the items of `queries` for a reported figure. No other query affects them."""
        items = dict(zip(measurement.queries, self.items(measurement), strict=True))
        return [items[query] for query in queries]

    def item_from_results(self, results: Mapping[str, Any]) -> Any:
        """Pick this metric's item from the results that lm-eval reports for a row."""
        return results[self.name]

    def aggregate(self, items: Sequence[Any]) -> float:
        """Return the metric's value for these items."""
        return fmean(items)

    def search_values(self, measurement: Measurement) -> list[list[float]]:
        """Return what a search models for each query.

        That is a score for each choice or, on a task without choices, one value to maximise.
        """
        return measurement.values

    def item_for_choice(self, query: int, choice: int) -> Any:
        """Return the item that `query` would get if the model were certain of `choice`."""
        return float(choice == self.queries[query].label)

    def overall(self, measurement: Measurement) -> float:
        """Return the measurement's metric, negated if lower is better (as for perplexity)."""
        return self.sign * self.aggregate(self.items(measurement))

    def by_query(self, measurement: Measurement) -> list[float]:
        """Return a value for each query, signed like `overall`, whose mean is `overall`.

        If the metric is not a mean, every value equals `overall`.
        """
        if not self.is_mean:
            return [self.overall(measurement)] * len(measurement.queries)
        return [self.sign * float(item) for item in self.items(measurement)]

    def row_values(self, items: Sequence[Any]) -> list[float]:
        """Return values whose mean is the aggregate, and whose spread gives its standard error.

        For a mean, these are the items. Otherwise they are jackknife pseudo-values for groups of
        rows.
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
        mean = fmean(leave_one_out)
        return [overall + (groups - 1) * (mean - estimate) for estimate in leave_one_out]

    def is_binary(self, items: Iterable[Any]) -> bool:
        """Whether the metric is a mean of items that are all 0 or 1."""
        return self.is_mean and all(item in (0, 1) for item in items)

    def _item(self, values: list[float], label: int | None) -> float:
        return float(values.index(max(values)) == label)


@dataclass(frozen=True)
class Probability(Metric):
    """The mean probability of the correct choice, normalised over the choices."""

    name: str = "probability"

    @property
    def is_smoothable(self) -> bool:
        return False

    def _item(self, values: list[float], label: int | None) -> float:
        weights = [math.exp(value - max(values)) for value in values]
        return 0.0 if label is None else weights[label] / sum(weights)


@dataclass(frozen=True)
class CalibratedAccuracy(Metric):
    """Cross-validated accuracy after fitted calibration, on a task with one list of labels.

    Each row is predicted by a fit to other rows of the same measurement.
    """

    name: str = CALIBRATED_ACCURACY

    @property
    def title(self) -> str:
        return "calibrated accuracy"

    @property
    def heading(self) -> str:
        return self.title.capitalize()

    def items(self, measurement: Measurement) -> list[Any]:
        """Return whether each query is correct, by the closed form that approximates the fit."""
        labels = self._labels(measurement.queries)
        calibrated = label_regression.leave_one_out(np.array(measurement.values), labels)
        return list(map(float, calibrated.argmax(axis=1) == labels))

    def held_out_items(self, measurement: Measurement, queries: Sequence[int]) -> list[Any]:
        """Return whether each of two or more queries is correct under `Calibrator.fitted`."""
        values = np.array([measurement.values[measurement.queries.index(row)] for row in queries])
        labels, correct = self._labels(queries), np.zeros(len(queries))
        by_label = np.argsort(labels, kind="stable")
        for fold in range(min(_FOLDS, len(queries))):
            rows = by_label[fold::_FOLDS]
            calibrator = Calibrator.fitted(np.delete(values, rows, 0), np.delete(labels, rows))
            correct[rows] = [calibrator.predict(values[row]) == labels[row] for row in rows]
        return list(map(float, correct))

    def _labels(self, queries: Sequence[int]) -> label_regression.Labels:
        return np.array([self.queries[query].label for query in queries], np.intp)


LOGLIKELIHOOD_METRICS = {
    metric.name: metric for metric in (Metric, Probability, CalibratedAccuracy)
}
"""The metrics that need only the labels and the choices' log-likelihoods, by name."""
