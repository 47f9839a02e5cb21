"""The patches that make lm-eval's `TaskManager` accept our task names.

`TEMPLATE_selector` names, such as `trec_search`, are added to its index. `TASK+selector` names,
such as `piqa+search`, are not indexed: they are parsed when they are matched or loaded.

This file uses private names of lm-eval. compatibility.py checks them before this file is imported.
"""

from __future__ import annotations

import fnmatch
import functools
import glob
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from lm_eval.api.group import Group
from lm_eval.api.task import ConfigurableTask
from lm_eval.tasks._factory import TaskFactory
from lm_eval.tasks._index import Entry, Kind, TaskIndex

from lm_eval_icl_select._util.folders import TASK_CONFIGS
from lm_eval_icl_select._util.log import logger
from lm_eval_icl_select.harness.groups import LoadedGroups
from lm_eval_icl_select.selectors import SELECTORS, task_names
from lm_eval_icl_select.selectors.task_names import tag_name, task_name

_GROUPING_KEYS = ("tag", "group", "task_list")


@dataclass
class SelectionEntry(Entry):
    """An index entry for a template's YAML with one selector, or for a tag (no selector)."""

    template: str = ""
    selector: str | None = None


class _PlusFactory(TaskFactory):
    """lm-eval's task factory, changed to build each task as a `SelectionTask`."""

    def __init__(self, metadata: dict[str, Any] | None, selector: str, requested_as: str) -> None:
        super().__init__(meta=metadata)
        self._selector, self._requested_as = selector, requested_as

    def _build_task(self, entry: Entry, overrides: Any) -> Any:
        config = self._load_full_config(entry, overrides)
        return self._task({key: config[key] for key in config if key not in _GROUPING_KEYS})

    def _task(self, config: dict[str, Any]) -> Any:
        # Imported late: every lm-eval process imports catalog.py, but few need `SelectionTask`.
        from lm_eval_icl_select.harness.task import SelectionTask

        return SelectionTask(config, self._selector, self._requested_as)

    def add_selector(self, built: Any) -> Any:
        """Add the selector to a group's name, and to tasks that are defined in its YAML."""
        if isinstance(built, Group):
            name = f"{built.name}+{self._selector}"
            alias = f"{built.alias}+{self._selector}" if built.alias else built.alias
            group = Group.from_config(replace(built._config, group=name, group_alias=alias))
            for child in built:
                group.add(self.add_selector(child))
            return group
        if type(built) is ConfigurableTask:  # Written out inside a group's YAML.
            settings = vars(built.config).items()
            return self._task({key: value for key, value in settings if value is not None})
        return built


def extend_task_manager(manager_class: Any) -> None:
    """Patch `TaskManager` to list, match and load our tasks. Other names behave as before."""
    load_config = TaskFactory._load_full_config
    initialise, match = manager_class.__init__, manager_class.match_tasks
    load = manager_class._load_spec

    @functools.wraps(initialise)
    def with_our_tasks(self: Any, *args: Any, **kwargs: Any) -> None:
        initialise(self, *args, **kwargs)
        try:
            _add_entries(self)
        except Exception as error:  # A fault of ours must not stop lm-eval's own tasks.
            logger.warning("lm_eval_icl_select could not add its tasks: %s", error)

    @functools.wraps(match)
    def match_tasks(self: Any, task_list: str | list[str]) -> list[str]:
        matched: set[str] = set()
        for pattern in [task_list] if isinstance(task_list, str) else task_list:
            names = match(self, [pattern]) or _match_plus(self, pattern)
            if not names:
                _warn_of_unknown_name(self, pattern)
            # If a glob matches other tasks, drop ours, so that installing us does not change it.
            ours = {name for name in names if isinstance(self._index.get(name), SelectionEntry)}
            matched.update(set(names) - ours or names)
        return sorted(matched)

    @functools.wraps(load)
    def load_spec(self: Any, spec: Any) -> Any:
        if isinstance(spec, str) and spec not in self._index:
            base, _, selector = spec.rpartition("+")
            if selector in SELECTORS and (entry := _entry_of(self, base)):
                factory = _PlusFactory(self.metadata, selector, spec)
                built = factory.add_selector(factory.build(entry, registry=self._index))
                vars(self).setdefault("_icl_groups", LoadedGroups(self)).add(spec, built)
                return built
            _warn_of_unknown_name(self, spec)
        return load(self, spec)

    @functools.wraps(load_config)
    def load_full_config(self: Any, entry: Entry, overrides: Any = None) -> dict[str, Any]:
        config: dict[str, Any] = load_config(self, entry, overrides)
        if isinstance(entry, SelectionEntry):
            config["task"] = entry.name
            config["icl"] = {**config["icl"], "selector": entry.selector}
        return config

    # Patch the class instead of replacing the manager's factory, which may be the user's own.
    TaskFactory._load_full_config = load_full_config
    manager_class.__init__ = with_our_tasks
    manager_class.match_tasks = match_tasks
    manager_class._load_spec = load_spec


def selection_entries(manager: Any) -> dict[str, SelectionEntry]:
    """Return the index entries that this package added, by name."""
    index = manager.task_index
    return {name: entry for name, entry in index.items() if isinstance(entry, SelectionEntry)}


def _add_entries(manager: Any) -> None:
    """Index every pair of a template and a selector, and a tag for each template and paper."""
    index = manager._index
    # The user's own templates come first, so that they override ours as they do built-in tasks.
    sources = [*index.values(), *TaskIndex.build([TASK_CONFIGS]).values()]
    tasks: dict[str, SelectionEntry] = {}
    tags: dict[str, SelectionEntry] = {}
    for source in sources:
        settings = (source.cfg or {}).get("icl")
        if not (isinstance(settings, dict) and isinstance(template := settings.get("name"), str)):
            continue
        tag = tag_name(template)
        tags.setdefault(tag, SelectionEntry(tag, Kind.TAG, None, template=template))
        for selector in SELECTORS:
            name = task_name(template, selector)
            if name not in tasks and index.get(name, source) is source:
                tasks[name] = SelectionEntry(
                    name, Kind.PY_TASK, source.yaml_path, source.cfg, set(), template, selector
                )
                tags[tag].tags.add(name)
                if settings.get("paper") and selector == settings.get("selector"):
                    paper = tag_name(f"paper_{settings['paper']}")
                    tags.setdefault(paper, SelectionEntry(paper, Kind.TAG, None)).tags.add(name)

    tags = {name: tag for name, tag in tags.items() if name not in index}
    index.update(tasks | tags)
    manager._all_tasks = sorted(index)
    manager._all_subtasks = sorted({*manager._all_subtasks, *tasks})
    manager._all_tags = sorted({*manager._all_tags, *tags})


def _entry_of(manager: Any, name: str) -> Entry | None:
    if name not in manager._index and name.endswith(".yaml"):
        return TaskIndex.entry_from_path(Path(name))
    return manager._index.get(name)


def _match_plus(manager: Any, pattern: str) -> list[str]:
    """Return the `TASK+selector` names that match. Either side of the plus may be a glob."""
    base, plus, selector = pattern.rpartition("+")
    if not plus:
        return []
    if _entry_of(manager, base):
        tasks = {base}
    else:
        tasks = set(fnmatch.filter(manager._all_tasks, base)) - selection_entries(manager).keys()
    return [f"{task}+{name}" for task in tasks for name in fnmatch.filter(SELECTORS, selector)]


def explain_plus_on_template(name: str, meant: str) -> str:
    """Return the message for a name such as `trec+search`, where `trec_search` was meant."""
    return f"Write {meant}, not {name}: a plus follows only the name of an lm-eval task."


def _warn_of_unknown_name(manager: Any, name: str) -> None:
    """Log what an unknown task name may have meant, which lm-eval's own error does not say."""
    base, _, selector = name.rpartition("+")
    ours = selection_entries(manager)
    templates = {entry.template for entry in ours.values() if entry.selector}
    starts_with_template = name.startswith(tuple(f"{template}_" for template in templates))
    if base in manager._index:
        logger.warning("In %s: %s", name, task_names.explain_unknown_selector(selector))
    elif (meant := task_name(base, selector)) in ours:  # `trec+search` for `trec_search`
        logger.warning("%s", explain_plus_on_template(name, meant))
    elif starts_with_template and not (glob.has_magic(name) or Path(name).exists()):
        logger.warning("%s", task_names.explain_unknown(name, templates))
