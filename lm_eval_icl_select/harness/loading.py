"""Turn `--tasks` into loaded tasks, with the names and globs that `lm_eval` takes."""

from __future__ import annotations

import glob
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from lm_eval.tasks import TaskManager

from lm_eval_icl_select.errors import UsageError
from lm_eval_icl_select.harness.catalog import selection_entries
from lm_eval_icl_select.harness.models import backend_errors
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
    loader = TaskLoader(patterns, selectors, include_path)
    return [loader.load(name) for name in loader.names]


class TaskLoader:
    """Checks every name at once, and loads data only when asked.

    With `selectors`, the names are those of the named tasks' templates with each of them.
    """

    def __init__(
        self, patterns: Sequence[str], selectors: Sequence[str], include_path: str | Path | None
    ) -> None:
        for selector in selectors:
            if selector not in SELECTORS:
                raise UsageError(explain_unknown_selector(selector))
        # Indexing the built-in tasks takes seconds, and only a glob's meaning depends on them.
        self._manager = task_manager(include_path, built_in=any(map(glob.has_magic, patterns)))
        self._ours = selection_entries(self._manager)
        names = [name for pattern in patterns for name in self._tasks_in(pattern)]
        self.names = list(dict.fromkeys(self._crossed(names, selectors) if selectors else names))

    def names_with(self, selector: str) -> list[str]:
        """`names`, after each of their templates with `selector`."""
        return list(dict.fromkeys([*self._crossed(self.names, [selector]), *self.names]))

    def load(self, name: str) -> SelectionTask:
        with backend_errors(f"Cannot load the task {name}", "Check its YAML and its data.", {}):
            task: SelectionTask = self._manager.load([name])["tasks"][name]
        return task

    def _crossed(self, names: Sequence[str], selectors: Sequence[str]) -> list[str]:
        templates = (self._ours[name].template for name in names)
        crossed = [task_name(one, selector) for one in templates for selector in selectors]
        if taken := [name for name in crossed if name not in self._ours]:
            raise UsageError(f"Another task has taken the name {taken[0]}. Rename that one.")
        return crossed

    def _tasks_in(self, pattern: str) -> Iterator[str]:
        matches = self._manager.match_tasks([pattern]) if glob.has_magic(pattern) else []
        if matches and matches[0] not in self._ours:
            raise UsageError(
                f"{pattern!r} matches other lm-eval tasks, such as {matches[0]}, so it matches "
                "none of ours. Name the tasks, or use a template's tag, such as icl_openbookqa."
            )
        for name in matches or [pattern]:
            if name not in self._ours:
                templates = {entry.template for entry in self._ours.values() if entry.selector}
                raise UsageError(explain_unknown(name, templates))
            yield from [name] if self._ours[name].selector else sorted(self._ours[name].tags)
