"""A task's own metric, computed from logged answers by its filters and `process_results`.

This file uses `_filters`, a private name of lm-eval.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from lm_eval.api.instance import Instance
from lm_eval.api.metrics import mean

from lm_eval_icl_select._util.hashing import digest
from lm_eval_icl_select.analysis.metrics import CalibratedAccuracy, Metric, Probability
from lm_eval_icl_select.data.rows import Row
from lm_eval_icl_select.errors import UsageError
from lm_eval_icl_select.prompting.task import FewShotTask
from lm_eval_icl_select.storage.run_log import Measurement

_ACCURACIES = ("acc", "acc_norm", "acc_bytes", "acc_mutual_info")
_CACHE_SIZE = 20_000


@dataclass(frozen=True, kw_only=True)
class TaskMetric(Metric):
    """A metric that the task's YAML declares, together with one filter pipeline."""

    task: FewShotTask
    rows: Sequence[Row]
    key: str
    """The metric's name without its filter."""
    pipeline: Any = field(repr=False)

    @property
    def has_choices(self) -> bool:
        return self.task.has_choices

    @property
    def higher_is_better(self) -> bool:
        return self.task.lm_eval_task.higher_is_better().get(self.key) is not False

    @property
    def is_mean(self) -> bool:
        return getattr(self._aggregation, "__name__", None) == "mean"

    @property
    def is_smoothable(self) -> bool:
        if self.task.generates:
            return self.is_mean
        is_stock = not (self.task.config.process_results or self.task.lm_eval_task.multiple_target)
        is_accuracy = self.key in _ACCURACIES and self.is_mean and self.higher_is_better
        return self.has_choices and is_stock and is_accuracy

    @property
    def identity(self) -> object:
        config = self.task.config
        metrics, filters = config.metric_list or (), config.filter_list or ()
        definition = [entry for entry in metrics if entry["metric"] == self.key] or metrics
        steps = [entry for entry in filters if entry["name"] == self.pipeline.name]
        return [self.name, digest([definition, steps, config.process_results], default=as_source)]

    def item_from_results(self, results: Mapping[str, Any]) -> Any:
        """Return this metric's value from the `process_results` of one row.

        A metric that is a function may report its values under other names.
        """
        declared = [entry["metric"] for entry in self.task.config.metric_list or ()]
        is_function = any(getattr(entry, "__name__", None) == self.key for entry in declared)
        names = [self.key, *(name for name in results if is_function and name not in declared)]
        if (name := next((name for name in names if name in results), None)) is None:
            raise UsageError(
                f"{self.task.name} gives {', '.join(results)} for a row, and not {self.key}. "
                "Name one that every row has with --metric."
            )
        return results[name]

    def items(self, measurement: Measurement) -> list[Any]:
        answers = zip(measurement.queries, measurement.responses or (), strict=True)
        return [self._compute_item(row, tuple(map(tuple, repeats))) for row, repeats in answers]

    def aggregate(self, items: Sequence[Any]) -> float:
        return float(self._aggregation(list(items)))

    def search_values(self, measurement: Measurement) -> list[list[float]]:
        if self.task.generates:
            return [[self.sign * self.aggregate([item])] for item in self.items(measurement)]
        answers = zip(measurement.queries, measurement.responses or (), strict=True)
        return [self._choice_scores(query, responses) for query, responses in answers]

    def item_for_choice(self, query: int, choice: int) -> Any:
        count = len(self.queries[query].choices)
        answers = [(-1e-3 if index == choice else -1e3, index == choice) for index in range(count)]
        if "acc_mutual_info" in self.task.lm_eval_task.aggregation():
            answers += [(-1.0, False)] * count
        return self._compute_item(query, tuple((answer,) for answer in answers))

    @property
    def _aggregation(self) -> Any:
        return self.task.lm_eval_task.aggregation().get(self.key, mean)

    def _choice_scores(self, query: int, responses: Sequence[Sequence[Any]]) -> list[float]:
        """Return a score for each choice. The metric predicts the choice with the highest."""
        choices, values = self.queries[query].choices, [repeats[0][0] for repeats in responses]
        if self.key == "acc_mutual_info":
            unconditional = values[len(choices) :]
            return [value - base for value, base in zip(values, unconditional, strict=False)]
        lengths = {"acc_norm": map(len, choices), "acc_bytes": map(len, map(str.encode, choices))}
        divisors = lengths.get(self.key, [1] * len(choices))
        return [value / max(divisor, 1) for value, divisor in zip(values, divisors, strict=False)]

    @cached_property
    def _compute_item(self) -> Callable[[int, tuple[tuple[Any, ...], ...]], Any]:
        # Cached, because computing the metric may run the model's answer as code.
        @functools.lru_cache(_CACHE_SIZE)
        def compute(query: int, responses: tuple[tuple[Any, ...], ...]) -> Any:
            doc = self.rows[query]
            requests = [Instance("loglikelihood", doc, (), 0, resps=[*item]) for item in responses]
            self.pipeline.apply(requests)
            filtered = [request.filtered_resps[self.pipeline.name] for request in requests]
            return self.item_from_results(self.task.lm_eval_task.process_results(doc, filtered))

        return compute


def as_source(value: Any) -> object:
    """Return a form of `value` that is the same in every process, unlike a function's `repr`."""
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    try:
        return inspect.getsource(value)
    except (TypeError, OSError):
        return qualified_name(value)


def qualified_name(value: Any) -> str:
    """Return the name of a function or a class, or else the name of the value's type."""
    return str(getattr(value, "__qualname__", type(value).__qualname__))


def task_metric(task: FewShotTask, name: str | None, rows: Sequence[Row]) -> Metric:
    """Return the metric called `name` in lm-eval's results: `metric` or `metric,filter`.

    If `name` is None, return the task's first metric.
    """
    if name == CalibratedAccuracy.name:
        return FewShotTask.metric(task, name, rows)
    queries = [row.example for row in rows]
    has_one_answer = task.has_choices and not task.lm_eval_task.multiple_target
    keys = [key for key in task.lm_eval_task.aggregation() if key != CalibratedAccuracy.name]
    if name == Probability.name and has_one_answer and name not in keys:
        return Probability(queries)
    pipelines = _pipelines(task)
    key, _, filter = (name or next(iter(keys), "")).partition(",")
    has_functions = any(callable(entry["metric"]) for entry in task.config.metric_list or ())
    if not (key in keys or has_functions) or (filter and filter not in pipelines):
        known = [*keys, Probability.name] if has_one_answer else keys
        if task.can_fit_calibration:
            known.append(CalibratedAccuracy.name)
        fix = f"Give --metric one of {', '.join(known)}."
        if len(pipelines) > 1:
            fix += f" A filter may follow a comma: {', '.join(pipelines)}."
        raise UsageError(f"{task.name} has no metric {name or 'at all'!r}. {fix}")
    if key == "bypass":
        raise UsageError(f"{task.name} only collects outputs. Give it a metric to select by.")
    metric = declared_metric(task, name or key, rows)
    is_accuracy = metric.name == "acc" and metric.is_smoothable and has_one_answer
    return Metric(queries) if is_accuracy else metric


def declared_metric(task: FewShotTask, name: str | None, rows: Sequence[Row]) -> TaskMetric:
    """Return one of `metric_names`, by default the first. With no filter, it takes the first."""
    key, _, filter = (name or metric_names(task)[0]).partition(",")
    pipeline = _pipelines(task)[filter] if filter else task.lm_eval_task._filters[0]
    queries, name = [row.example for row in rows], _name(key, pipeline.name)
    return TaskMetric(queries, name, task=task, rows=rows, key=key, pipeline=pipeline)


def metric_names(task: FewShotTask) -> list[str]:
    """Return the name of each of the task's metrics with each of its filters."""
    keys = task.lm_eval_task.aggregation()
    return [_name(key, filter) for key in keys for filter in _pipelines(task)]


def _name(key: str, filter: str) -> str:
    return key if filter == "none" else f"{key},{filter}"


def _pipelines(task: FewShotTask) -> dict[str, Any]:
    return {pipeline.name: pipeline for pipeline in task.lm_eval_task._filters}
