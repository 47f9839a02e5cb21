"""Put every template, with every selector, into lm-eval's task index.

This file uses private names of lm-eval. tests/harness/test_lm_eval_contract.py pins them.
"""

from __future__ import annotations

import functools
import glob
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lm_eval.tasks._factory import TaskFactory
from lm_eval.tasks._index import Entry, Kind, TaskIndex

from lm_eval_icl_select.harness.names import explain_unknown, tag_name, task_name
from lm_eval_icl_select.log import logger
from lm_eval_icl_select.selectors import SELECTORS

_PACKAGE = Path(__file__).parents[1]
# Inside the package in a wheel, and beside it in a checkout.
TASK_CONFIGS = (_PACKAGE if (_PACKAGE / "task_configs").is_dir() else _PACKAGE.parent) / (
    "task_configs"
)


@dataclass
class SelectionEntry(Entry):
    """A template's YAML with one selector. A tag has no selector."""

    template: str = ""
    selector: str | None = None


class _Factory(TaskFactory):
    def _load_full_config(self, entry: Entry, overrides: Any = None) -> dict[str, Any]:
        config: dict[str, Any] = super()._load_full_config(entry, overrides)
        if isinstance(entry, SelectionEntry):
            config["task"] = entry.name
            config["icl"] = {**config["icl"], "selector": entry.selector}
        return config


def extend_task_manager(manager_class: Any) -> None:
    initialise, match, load = (
        manager_class.__init__,
        manager_class.match_tasks,
        manager_class._load_spec,
    )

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
            names = match(self, [pattern])
            if not names:
                _hint(self, pattern)
            # A glob that worked before we were installed keeps its meaning.
            theirs = [name for name in names if not isinstance(self._index[name], SelectionEntry)]
            matched.update(theirs or names)
        return sorted(matched)

    @functools.wraps(load)
    def load_spec(self: Any, spec: Any) -> Any:
        if isinstance(spec, str) and spec not in self._index:
            _hint(self, spec)
        return load(self, spec)

    manager_class.__init__ = with_our_tasks
    manager_class.match_tasks = match_tasks
    manager_class._load_spec = load_spec


def selection_entries(manager: Any) -> dict[str, SelectionEntry]:
    index = manager.task_index
    return {name: entry for name, entry in index.items() if isinstance(entry, SelectionEntry)}


def _add_entries(manager: Any) -> None:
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
    manager._factory = _Factory(meta=manager.metadata)
    index.update(tasks | tags)
    manager._all_tasks = sorted(index)
    manager._all_subtasks = sorted({*manager._all_subtasks, *tasks})
    manager._all_tags = sorted({*manager._all_tags, *tags})


def _hint(manager: Any, name: str) -> None:
    """lm-eval's own error for an unknown task names no alternative."""
    templates = {entry.template for entry in selection_entries(manager).values() if entry.selector}
    if name.startswith(tuple(f"{template}_" for template in templates)) and not (
        glob.has_magic(name) or Path(name).exists()
    ):
        logger.warning("%s", explain_unknown(name, templates))
