"""The folders that hold the task YAMLs of lm-eval and of this package."""

from __future__ import annotations

from pathlib import Path

import lm_eval

_PACKAGE = Path(__file__).resolve().parents[1]
# `task_configs` is inside the package in a wheel, and beside it in a checkout.
_ROOT = _PACKAGE if (_PACKAGE / "task_configs").is_dir() else _PACKAGE.parent
TASK_CONFIGS = _ROOT / "task_configs"
BUILT_IN_TASKS = Path(lm_eval.__file__).resolve().parent / "tasks"


def is_installed(path: Path) -> bool:
    """Return whether a task file ships with lm-eval or this package, and is not a user's."""
    return any(map(path.resolve().is_relative_to, (TASK_CONFIGS, BUILT_IN_TASKS)))
