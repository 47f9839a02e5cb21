"""Tell whether the installed lm-eval is one that this package can extend.

This file must load under any lm-eval, so it imports none of its modules at the top.
"""

from __future__ import annotations

import inspect
import re
import sys
from functools import reduce
from importlib import import_module

from lm_eval_icl_select.errors import UsageError

REQUIREMENT = "lm-eval>=0.4.12,<0.5"
_MIN_VERSION, _FIRST_UNSUPPORTED = (0, 4, 12), (0, 5)

# The parameters of what we wrap, override or call. `...` stands for any further ones.
SIGNATURES = {
    "lm_eval.tasks.manager": {
        "TaskManager._load_spec": "self spec",
        "TaskManager.match_tasks": "self task_list",
        "TaskFactory.__init__": "self meta",
        "TaskFactory.build": "self entry overrides registry",
        "TaskFactory._build_task": "self entry overrides",
        "TaskFactory._load_full_config": "self entry overrides",
        "TaskIndex.build": "paths resolve_includes",
        "Entry": "name kind yaml_path cfg tags",
        "load_yaml": "path resolve_func recursive _seen",
    },
    "lm_eval.evaluator": {
        "evaluate": "lm task_dict ...",
        "simple_evaluate": "model model_args ...",
    },
}


def check_supported() -> None:
    """Raise a `UsageError` unless the installed lm-eval is one that this package can extend."""
    if problem := version_problem():
        raise UsageError(problem)
    for name in SIGNATURES:
        import_module(name)
        if problem := signature_problem(name):
            raise UsageError(problem)


def version_problem() -> str | None:
    """Return one line with the cause and the fix, or None if lm-eval's version is supported."""
    release = tuple(map(int, re.findall(r"\d+", _version())[:3]))
    return None if _MIN_VERSION <= release < _FIRST_UNSUPPORTED else unsupported()


def signature_problem(module_name: str) -> str | None:
    """Return the cause and the fix if an imported module differs from `SIGNATURES`, or None."""
    for path, expected in SIGNATURES.get(module_name, {}).items():
        try:
            function = reduce(getattr, path.split("."), sys.modules[module_name])
            actual = list(inspect.signature(function).parameters)  # type: ignore[arg-type]
        except (AttributeError, TypeError, ValueError):
            return unsupported(f"it has no {path}")
        names = expected.split()
        if names[-1] == "...":
            actual = [*actual[: len(names) - 1], "..."]
        if actual != names:
            return unsupported(f"its {path} takes other arguments")
    return None


def unsupported(detail: str | None = None) -> str:
    """Return the message for an unsupported lm-eval. Without `detail`, its version is the cause."""
    cause = f"lm_eval_icl_select does not work with the installed lm-eval {_version()}"
    if detail is None:
        return f"{cause}. Install one that it supports: pip install '{REQUIREMENT}'"
    # The installed version meets the requirement, so a plain `pip install` would keep it.
    return (
        f"{cause} ({detail}). Install one that it was tested with: "
        "pip install --force-reinstall --no-deps lm-eval==0.4.13"
    )


def _version() -> str:
    import lm_eval

    return str(getattr(lm_eval, "__version__", "of unknown version"))
