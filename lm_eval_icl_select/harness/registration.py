"""Registration of our tasks and backends with lm-eval, which has no plugin discovery.

The start-up hook calls `extend` for each watched module. `register` does the same on request.
"""

from __future__ import annotations

from importlib import import_module
from types import ModuleType

from lm_eval_icl_select.backends.registry import register_shared_backend
from lm_eval_icl_select.errors import UsageError
from lm_eval_icl_select.harness import compatibility
from lm_eval_icl_select.harness.current_model import watch_evaluator
from lm_eval_icl_select.harness.tracebacks import explain_at_exit

_problem: str | None = None
"""Why lm-eval cannot be extended. Once it is set, nothing more is patched."""


def register() -> None:
    """Make this package's tasks and `-shared` backends available in lm-eval.

    The start-up hook normally does this when lm-eval is imported. Call `register` where the hook
    does not run, such as with `ICL_SELECT_DISABLE=1` or `python -S`. Call it before you create a
    `TaskManager`, and before you import `evaluate` or `simple_evaluate` by name. Calling it again
    changes nothing.

    Raises:
        UsageError: The installed lm-eval is not supported. The message says which to install.

    Example:
        >>> import lm_eval_icl_select
        >>> lm_eval_icl_select.register()
        >>> from lm_eval import simple_evaluate
        >>> simple_evaluate(model="hf", model_args="pretrained=gpt2", tasks=["piqa+random"])
    """
    if _problem is None:
        compatibility.check_supported()
        for name in _EXTENSIONS:
            extend(import_module(name))
    if _problem:
        raise UsageError(_problem)


def extend(module: ModuleType) -> None:
    """Patch one lm-eval module that has just been imported.

    If that is not possible, nothing is printed now. The cause is kept for `register` to raise, and
    for `lm_eval` to print if it then fails on one of our names.
    """
    global _problem
    if getattr(module, "_icl_select_extended", False):
        return
    name = module.__name__
    _problem = _problem or compatibility.version_problem() or compatibility.signature_problem(name)
    if not _problem:
        try:
            _EXTENSIONS[name](module)
            module._icl_select_extended = True  # type: ignore[attr-defined]
        except Exception as error:  # A fault of ours must not stop lm-eval's own tasks.
            _problem = compatibility.unsupported(f"extending {name} gave {error!r}")
    if _problem:
        explain_at_exit(_problem)


def _add_tasks(module: ModuleType) -> None:
    from lm_eval_icl_select.harness.catalog import extend_task_manager

    extend_task_manager(module.TaskManager)


_EXTENSIONS = {
    "lm_eval.models": lambda _: register_shared_backend(),
    "lm_eval.tasks.manager": _add_tasks,
    "lm_eval.evaluator": watch_evaluator,
}
