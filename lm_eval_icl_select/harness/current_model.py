"""The model and tasks of the evaluation under way, which lm-eval never passes to a task."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Hashable, Mapping
from contextvars import ContextVar
from types import ModuleType
from typing import Any, TypeVar

from lm_eval_icl_select.errors import UsageError

T = TypeVar("T")
# For each wrapped function, the arguments of the call that is under way, by name.
_CALLS = {name: ContextVar[dict[str, Any]](name) for name in ("evaluate", "simple_evaluate")}


def watch_evaluator(evaluator: ModuleType) -> None:
    """Wrap the two entry points of `lm_eval.evaluator`, unless that has been done."""
    if not vars(evaluator).get("_icl_select_extended"):
        _record_arguments(evaluator, "evaluate", ("lm", "task_dict"))
        _record_arguments(evaluator, "simple_evaluate", ("model", "model_args"))
        vars(evaluator)["_icl_select_extended"] = True


def _record_arguments(evaluator: ModuleType, name: str, positional: tuple[str, ...]) -> None:
    """Wrap a function so that `_CALLS` has its arguments. `positional` names the first ones."""
    function = getattr(evaluator, name)

    @functools.wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        token = _CALLS[name].set(dict(zip(positional, args, strict=False), **kwargs))
        try:
            results = function(*args, **kwargs)
            if name == "evaluate" and results:  # Only the main process gets results.
                _add_example_ids(results.get("samples", {}))
            return results
        finally:
            _CALLS[name].reset(token)

    setattr(evaluator, name, wrapper)


def _add_example_ids(samples: Mapping[str, list[dict[str, Any]]]) -> None:
    """Add each prompt's example ids to the records of `--log_samples`, for our tasks only."""
    module = sys.modules.get("lm_eval_icl_select.harness.task")
    for name, task in evaluated_tasks().items():
        if module and isinstance(task, module.SelectionTask):
            for sample in samples.get(name, ()):
                sample["example_ids"] = task.evaluation.example_ids(sample["doc"])


def evaluated_arguments() -> Mapping[str, Any] | None:
    """Return the evaluation's `model_args`, or None if it was given a loaded model."""
    from lm_eval.utils import simple_parse_args_string

    call = _CALLS["simple_evaluate"].get({})
    if not isinstance(call.get("model"), str):
        return None
    arguments = call.get("model_args") or {}
    return dict(simple_parse_args_string(arguments)) if isinstance(arguments, str) else arguments


def evaluated_tasks() -> Mapping[str, Any]:
    """Return the tasks of the evaluation under way, by name."""
    task_dict = _CALLS["evaluate"].get({}).get("task_dict") or {}
    return dict(task_dict.get("tasks", task_dict))


def once_per_evaluation(key: Hashable, compute: Callable[[], T]) -> T:
    """Return `compute()`, which the tasks of the evaluation under way share for each key."""
    shared = _CALLS["evaluate"].get({}).setdefault("icl_shared", {})
    if key not in shared:
        shared[key] = compute()
    result: T = shared[key]
    return result


def evaluated_model(task: str) -> Any:
    """Return the `LM` or `CachingLM` that `lm_eval.evaluate` was given."""
    if (lm := _CALLS["evaluate"].get({}).get("lm")) is None:
        raise UsageError(
            f"{task} picks its examples for a model, so its prompts exist only inside "
            "lm_eval.evaluate or simple_evaluate. If you are calling one of those, call "
            "lm_eval_icl_select.register() before you import it."
        )
    return lm
