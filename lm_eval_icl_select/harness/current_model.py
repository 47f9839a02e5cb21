"""Tell a task which model it is being evaluated with. lm-eval itself never does."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from types import ModuleType
from typing import Any

from lm_eval_icl_select.errors import UsageError

_model: ContextVar[Any] = ContextVar("evaluated model", default=None)
_tasks: ContextVar[Any] = ContextVar("evaluated tasks", default=None)
_arguments: ContextVar[str | Mapping[str, Any] | None] = ContextVar("model_args", default=None)


def watch_evaluator(evaluator: ModuleType) -> None:
    """Wrap the two entry points of `lm_eval.evaluator`, unless that has been done."""
    if not vars(evaluator).get("_icl_select_extended"):
        vars(evaluator).update(
            evaluate=_noting_model(evaluator.evaluate),
            simple_evaluate=_noting_arguments(evaluator.simple_evaluate),
            _icl_select_extended=True,
        )


def _noting_model(evaluate: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(evaluate)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        token = _model.set(args[0] if args else kwargs.get("lm"))
        tasks_token = _tasks.set(args[1] if len(args) > 1 else kwargs.get("task_dict"))
        try:
            return evaluate(*args, **kwargs)
        finally:
            _tasks.reset(tasks_token)
            _model.reset(token)

    return wrapper


def _noting_arguments(simple_evaluate: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(simple_evaluate)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        given = {**dict(zip(("model", "model_args"), args, strict=False)), **kwargs}
        is_named = isinstance(given.get("model"), str)
        token = _arguments.set((given.get("model_args") or {}) if is_named else None)
        try:
            return simple_evaluate(*args, **kwargs)
        finally:
            _arguments.reset(token)

    return wrapper


def evaluated_arguments() -> Mapping[str, Any] | None:
    """The `model_args` of the evaluation under way. None if it was given a loaded model."""
    from lm_eval.utils import simple_parse_args_string

    given = _arguments.get()
    return dict(simple_parse_args_string(given)) if isinstance(given, str) else given


def evaluated_tasks() -> Mapping[str, Any]:
    """The tasks of the evaluation under way, by name."""
    given = _tasks.get() or {}
    tasks: Mapping[str, Any] = given.get("tasks", given)
    return tasks


def evaluated_model(task: str) -> Any:
    """The `LM` or `CachingLM` that `lm_eval.evaluate` was given."""
    if (lm := _model.get()) is None:
        raise UsageError(
            f"{task} picks its examples for a model, so its prompts exist only inside "
            "lm_eval.evaluate or simple_evaluate. If you are calling one of those, call "
            "lm_eval_icl_select.register() before you import it."
        )
    return lm
