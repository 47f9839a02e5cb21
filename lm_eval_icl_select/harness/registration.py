"""Add our tasks and backend to lm-eval, which has no plugin discovery yet."""

from __future__ import annotations

from importlib import import_module
from types import ModuleType


def register() -> None:
    """Do what the start-up hook does, where it cannot run. Calling it again changes nothing."""
    for name in _EXTENSIONS:
        extend(import_module(name))


def extend(module: ModuleType) -> None:
    """Extend one lm-eval module that has just been imported."""
    if not getattr(module, "_icl_select_extended", False):
        _EXTENSIONS[module.__name__](module)
        module._icl_select_extended = True  # type: ignore[attr-defined]


def _add_backend(_: ModuleType) -> None:
    from lm_eval.api.registry import model_registry

    if "hf-shared" not in model_registry:
        model_registry.register(
            "hf-shared", target="lm_eval_icl_select.engine.backend:SharedPrefixLM"
        )


def _add_tasks(module: ModuleType) -> None:
    from lm_eval_icl_select.harness.catalog import extend_task_manager

    extend_task_manager(module.TaskManager)


def _watch_evaluate(module: ModuleType) -> None:
    from lm_eval_icl_select.harness.current_model import noting_arguments, watching

    module.evaluate = watching(module.evaluate)  # type: ignore[attr-defined]
    module.simple_evaluate = noting_arguments(module.simple_evaluate)  # type: ignore[attr-defined]


_EXTENSIONS = {
    "lm_eval.models": _add_backend,
    "lm_eval.tasks.manager": _add_tasks,
    "lm_eval.evaluator": _watch_evaluate,
}
