"""Tell a task which model it is being evaluated with. lm-eval itself never does."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from types import TracebackType
from typing import Any

from lm_eval_icl_select.errors import IclSelectError, UsageError

_model: ContextVar[Any] = ContextVar("evaluated model", default=None)
_tasks: ContextVar[Any] = ContextVar("evaluated tasks", default=None)
_arguments: ContextVar[str | Mapping[str, Any] | None] = ContextVar("model_args", default=None)


def watching(evaluate: Callable[..., Any]) -> Callable[..., Any]:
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


def noting_arguments(simple_evaluate: Callable[..., Any]) -> Callable[..., Any]:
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


def shorten_tracebacks() -> None:
    """Let an error of ours end the stock command with its message alone."""
    if sys.excepthook is sys.__excepthook__:
        sys.excepthook = _report


def _report(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
    if isinstance(error, IclSelectError):
        print(f"\nError: {error}", file=sys.stderr)
    else:
        sys.__excepthook__(kind, error, trace)
