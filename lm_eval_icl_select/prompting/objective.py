"""Hashes of a task's objective: its metric, its filters and its generation settings.

A score file stores them, so that it goes out of date when the objective changes.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from lm_eval_icl_select._util.hashing import digest
from lm_eval_icl_select.analysis.metrics import Metric
from lm_eval_icl_select.prompting.task import FewShotTask
from lm_eval_icl_select.prompting.task_metric import qualified_name
from lm_eval_icl_select.task_code.hashing import code_hash

# A group sets these on its members without changing what they measure.
_LABELLING_KEYS = ("task", "task_alias", "tag", "group", "group_alias", "metadata")


def samples_answers(task: FewShotTask) -> bool:
    """Return whether the task samples its answers, so that they depend on the seed."""
    settings = task.config.generation_kwargs or {}
    # The API backends drop `do_sample`, and go by the temperature alone.
    return task.generates and bool(settings.get("do_sample") or settings.get("temperature"))


def objective_hash(
    task: FewShotTask, metric: str | None, generation: Mapping[str, Any] | None
) -> str | None:
    """Return a hash of the metric's definition and the generation settings, for a `PlusTask`."""
    identity = task.metric(metric or Metric.name, []).identity
    generation_hash = digest([generation or None, task.config.repeats])
    return digest([identity, generation_hash]) if task.is_plus else None


def has_metric_code(task: FewShotTask) -> bool:
    """Return whether the task names Python functions for its metrics or filters."""

    def holds_function(value: Any) -> bool:
        if isinstance(value, Mapping):
            value = list(value.values())
        return any(map(holds_function, value)) if isinstance(value, list) else callable(value)

    return holds_function(_metric_config(task))


def metric_code_hash(task: FewShotTask) -> str | None:
    """Return a hash of the code that the metric and filter functions call, or None if none."""
    return code_hash(_metric_config(task))


def _metric_config(task: FewShotTask) -> list[Any]:
    return [task.config.metric_list, task.config.filter_list, task.config.process_results]


def config_hash(task: FewShotTask) -> str:
    """Return a hash of the task's config, which differs in a group that overrides a setting."""
    config = {key: value for key, value in task.given_config.items() if key not in _LABELLING_KEYS}
    return digest([with_text_keys(config), task.template.num_fewshot], qualified_name)


def with_text_keys(value: Any) -> Any:
    """Convert all keys to strings. YAML allows keys of mixed types, which JSON cannot sort."""
    if isinstance(value, Mapping):
        return {str(key): with_text_keys(inner) for key, inner in value.items()}
    return [with_text_keys(inner) for inner in value] if isinstance(value, list) else value
