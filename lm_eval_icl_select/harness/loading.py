"""Turn `--tasks` into loaded tasks, with the names and globs that `lm_eval` takes."""

from __future__ import annotations

import glob
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from lm_eval.tasks import TaskManager

from lm_eval_icl_select.errors import UsageError
from lm_eval_icl_select.harness.catalog import selection_entries
from lm_eval_icl_select.harness.names import explain_unknown, explain_unknown_selector, task_name
from lm_eval_icl_select.harness.registration import register
from lm_eval_icl_select.harness.task import SelectionTask
from lm_eval_icl_select.selectors import SELECTORS


def task_manager(
    include_path: str | Path | None = None,
    metadata: dict[str, Any] | None = None,
    built_in: bool = False,
) -> Any:
    register()
    return TaskManager(include_path=include_path, include_defaults=built_in, metadata=metadata)


def load_tasks(
    patterns: Sequence[str], selectors: Sequence[str] = (), include_path: str | Path | None = None
) -> list[SelectionTask]:
    """With `selectors`, the named tasks' templates are loaded with each of those instead."""
    for selector in selectors:
        if selector not in SELECTORS:
            raise UsageError(explain_unknown_selector(selector))
    # Indexing the built-in tasks takes seconds, and only a glob's meaning depends on them.
    manager = task_manager(include_path, built_in=any(map(glob.has_magic, patterns)))
    ours = selection_entries(manager)
    names: list[str] = []
    for pattern in patterns:
        matches = manager.match_tasks([pattern]) if glob.has_magic(pattern) else [pattern]
        if glob.has_magic(pattern) and matches and matches[0] not in ours:
            raise UsageError(
                f"{pattern!r} matches other lm-eval tasks, such as {matches[0]}, so it matches "
                "none of ours. Name the tasks, or use a template's tag, such as icl_openbookqa."
            )
        for name in matches or [pattern]:
            if name not in ours:
                raise UsageError(explain_unknown(name, {one.template for one in ours.values()}))
            entry = ours[name]
            names += [task_name(entry.template, selector) for selector in selectors] or (
                [name] if entry.selector else sorted(entry.tags)
            )
    return list(manager.load(list(dict.fromkeys(names)))["tasks"].values())
