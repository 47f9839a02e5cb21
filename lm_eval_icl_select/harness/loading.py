"""Loading the tasks of `icl-select --tasks`, with the names and globs that `lm_eval` takes."""

from __future__ import annotations

import glob
from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

from lm_eval.tasks import TaskManager

from lm_eval_icl_select._util.log import logger
from lm_eval_icl_select.backends.failures import as_model_error
from lm_eval_icl_select.core.specs import ScoreSpec
from lm_eval_icl_select.data.processing import default_seeds
from lm_eval_icl_select.errors import UsageError
from lm_eval_icl_select.harness.catalog import explain_plus_on_template, selection_entries
from lm_eval_icl_select.harness.registration import register
from lm_eval_icl_select.prompting.plain_task import PlainTask
from lm_eval_icl_select.prompting.task import FewShotTask
from lm_eval_icl_select.selectors import SELECTORS, task_names
from lm_eval_icl_select.storage.result_file import PLAIN


class LoadedTasks(NamedTuple):
    """The tasks and the lm-eval groups that one name stands for."""

    tasks: list[FewShotTask]
    groups: list[Any]


def task_manager(
    include_path: str | Path | None = None,
    metadata: dict[str, Any] | None = None,
    built_in: bool = False,
) -> Any:
    """Return a `TaskManager` with our tasks, and with lm-eval's own only if `built_in`."""
    register()
    return TaskManager(include_path=include_path, include_defaults=built_in, metadata=metadata)


def load_tasks(spec: ScoreSpec) -> list[FewShotTask]:
    """Load every task that the spec names. With `pooled`, a group gives one `PooledTask`."""
    loader = TaskLoader(spec)
    tasks = [task for name in loader.names for task in loader.load(name).tasks]
    if not spec.pooled:
        return tasks
    require_group(tasks)
    return list(
        dict.fromkeys(task.pooled_with(task.group) if task.group else task for task in tasks)
    )


def require_group(tasks: Sequence[FewShotTask]) -> None:
    """Refuse `--pooled` if none of the tasks was named through a group or a tag."""
    if tasks and not any(task.group for task in tasks):
        raise UsageError(
            f"--pooled needs a group or a tag, such as mmlu+search, and {tasks[0].name} is one "
            "task. Name the group, or leave out --pooled."
        )


class TaskLoader:
    """A loader that resolves a spec's task names at once, and loads their data on request.

    If the spec has selectors, the names are the named tasks' templates with each selector.
    `options` holds further `icl_` options to load the tasks with.

    Tasks with no selector are skipped, so that one `--tasks` value serves `lm_eval` too. With
    `keeps_plain` they are listed in `plain_names`, as is `baseline` if it names such a task.
    """

    def __init__(
        self,
        spec: ScoreSpec,
        options: Mapping[str, Any] | None = None,
        keeps_plain: bool = False,
        baseline: str | None = None,
    ) -> None:
        patterns, selectors, include_path = spec.task_names, spec.selector_names, spec.include_path
        adds_plain = keeps_plain and (PLAIN in selectors or (selectors and baseline == PLAIN))
        selectors = [name for name in selectors if not (keeps_plain and name == PLAIN)]
        metadata = {**spec.task_metadata, **(options or {})}
        self._gen_kwargs = spec.gen_kwargs
        for selector in selectors:
            if selector not in SELECTORS:
                raise UsageError(task_names.explain_unknown_selector(selector))
        self._manager = task_manager(include_path, metadata)
        # Indexing the built-in tasks takes seconds, so it is done only if one may be meant.
        other = [baseline] if baseline and baseline not in (*SELECTORS, PLAIN, "zero_shot") else []
        if not all(map(self._needs_no_built_in, [*patterns, *other])):
            self._manager = task_manager(include_path, metadata, built_in=True)
        self._ours = selection_entries(self._manager)
        names = [name for pattern in patterns for name in self._tasks_in(pattern)]
        plain = [] if selectors else [name for name in names if self._is_plain(name)]
        if not keeps_plain:
            _report_skipped(plain, are_all=len(plain) == len(names))
        if adds_plain:
            templates = map(self._template, names)
            plain += [template[:-1] for template in templates if template.endswith("+")]
        if baseline and self._is_plain(baseline):
            plain.append(baseline)
        if selectors:
            names = self._combine(names, selectors)
        self.names = [name for name in dict.fromkeys(names) if not self._is_plain(name)]
        self.plain_names = list(dict.fromkeys(plain))

    def names_with(self, selector: str) -> list[str]:
        """Return the name of each template with `selector`, followed by `names`."""
        return list(dict.fromkeys([*self._combine(self.names, [selector]), *self.names]))

    def load(self, name: str) -> LoadedTasks:
        """Load one of `names` or `plain_names`. A group or a tag gives several tasks."""
        is_plain = self._is_plain(name)
        with (
            as_model_error(f"Cannot load the task {name}", "Check its YAML and its data.", {}),
            default_seeds() if is_plain else nullcontext(),
        ):
            loaded = self._manager.load([name])
        built = loaded["tasks"].values()
        tasks = [PlainTask(task, name) if is_plain else task.few_shot for task in built]
        for task in tasks:
            task.apply_gen_kwargs(self._gen_kwargs)
        return LoadedTasks(tasks, [*loaded["groups"].values()])

    def _needs_no_built_in(self, pattern: str) -> bool:
        """Whether the name is in the index without lm-eval's own tasks, as are all its members."""
        index = self._manager.task_index
        entry = index.get(pattern) or index.get(pattern.rpartition("+")[0])
        if entry is None or "group" not in (entry.cfg or {}):
            return entry is not None
        members = entry.cfg.get("task")
        if not isinstance(members, list) or any(
            isinstance(m, dict) and "group" in m for m in members
        ):
            return False
        names = [member.get("task") if isinstance(member, dict) else member for member in members]
        # A tag may hold built-in tasks too, and has no config.
        is_task = (isinstance(name, str) and name in index and index[name].cfg for name in names)
        return all(is_task) and not any("group" in index[name].cfg for name in names)

    def _template(self, name: str) -> str:
        if name in self._ours:
            return self._ours[name].template
        return f"{name if self._is_plain(name) else name.rpartition('+')[0]}+"

    def _is_plain(self, name: str) -> bool:
        """Return whether the name is an lm-eval task with no selector."""
        return name in self._manager.task_index and name not in self._ours

    def _combine(self, names: Sequence[str], selectors: Sequence[str]) -> list[str]:
        """Return the name of each task's template with each of the selectors."""
        pairs = product(map(self._template, names), selectors)
        combined = [task_names.task_name(template, selector) for template, selector in pairs]
        if taken := [name for name in combined if self._is_plain(name)]:
            raise UsageError(f"Another task has taken the name {taken[0]}. Rename that one.")
        return combined

    def _tasks_in(self, pattern: str) -> Iterator[str]:
        """Yield the task names that a name, a tag or a glob stands for."""
        base, _, selector = pattern.rpartition("+")
        if base in self._manager.task_index and not glob.has_magic(selector):
            if selector not in SELECTORS and pattern not in self._manager.task_index:
                raise UsageError(f"In {pattern}: {task_names.explain_unknown_selector(selector)}")
            yield pattern
            return
        may_match = glob.has_magic(pattern) or base
        matches = self._manager.match_tasks([pattern]) if may_match else []
        if matches and self._is_plain(matches[0]):
            raise UsageError(
                f"{pattern!r} matches other lm-eval tasks, such as {matches[0]}, so it matches "
                "none of ours. Name the tasks, or use a template's tag, such as icl_openbookqa. "
                f"For those tasks with a selector, write {pattern + '+search'!r}."
            )
        if not matches and pattern not in self._manager.task_index:
            raise UsageError(self._explain_unknown(pattern))
        for name in matches or [pattern]:
            is_our_tag = name in self._ours and not self._ours[name].selector
            yield from sorted(self._ours[name].tags) if is_our_tag else [name]

    def _explain_unknown(self, pattern: str) -> str:
        base, _, selector = pattern.rpartition("+")
        if (meant := task_names.task_name(base, selector)) in self._ours:
            return explain_plus_on_template(pattern, meant)
        if base:
            return (
                f"In {pattern}: lm-eval has no task {base!r}. For a task of your own, name its "
                "folder with --include_path, and check that its YAML can be read."
            )
        templates = {entry.template for entry in self._ours.values() if entry.selector}
        return task_names.explain_unknown(pattern, templates)


def _report_skipped(plain: Sequence[str], are_all: bool) -> None:
    """Log the tasks that have no selector, or raise if there are no others."""
    if are_all:
        raise UsageError(
            f"{plain[0]} has no selector. Name one, as in --tasks {plain[0]}+search, or give "
            "--selectors."
        )
    if plain:
        message = "Skipping %s: a task with no selector is for lm_eval and icl-select compare."
        logger.info(message, ", ".join(plain))
