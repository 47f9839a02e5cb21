"""The tasks that `compare` was given, loaded and sorted into those that share a table."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

from lm_eval_icl_select._util.workers import from_main_process, is_main_process
from lm_eval_icl_select.core.options import Options
from lm_eval_icl_select.errors import IclSelectError
from lm_eval_icl_select.harness.loading import TaskLoader
from lm_eval_icl_select.prompting.objective import config_hash
from lm_eval_icl_select.prompting.plain_task import PlainTask
from lm_eval_icl_select.prompting.task import FewShotTask
from lm_eval_icl_select.scoring.loaded_model import LoadedModel
from lm_eval_icl_select.selection.lookup import ScoreLookup
from lm_eval_icl_select.selection.pooling import applicable_lookup, scored_groups
from lm_eval_icl_select.storage.result_file import GroupRecord, Setting


class Failure(NamedTuple):
    """An error that stopped one task, while the others continued."""

    task: str
    """The name of the task or run."""
    num_fewshot: int | None
    """The k that failed, or None if it is unknown or the error affects every k."""
    message: str
    """The cause and the next step."""

    @property
    def where(self) -> str:
        """The task and k, for a message."""
        return self.task if self.num_fewshot is None else f"{self.task} at k={self.num_fewshot}"


ScoredTasks = dict[FewShotTask, list[FewShotTask]]
"""One template's task for each selector, with the tasks that are evaluated with its scores."""


@dataclass
class ComparedTasks:
    """The loaded tasks of a comparison, with `random` added to each template."""

    templates: dict[object, dict[str, FewShotTask]] = field(default_factory=dict)
    """For each template, its task for each selector."""
    plain: list[PlainTask] = field(default_factory=list)
    failures: list[Failure] = field(default_factory=list)
    _groups: dict[str, tuple[str, list[FewShotTask], Any]] = field(default_factory=dict)
    """For each member's name: its group's name, all the members, and lm-eval's `Group` or None."""

    @classmethod
    def load(cls, loader: TaskLoader) -> ComparedTasks:
        self = cls()
        for name in [*loader.names_with("random"), *loader.plain_names]:
            try:
                tasks, groups = loader.load(name)
                for task in tasks:
                    self._add(task)
                    if task.group:
                        self._groups[task.name] = name, tasks, groups[0] if groups else None
            except IclSelectError as error:
                self.failures.append(Failure(name, None, str(error)))
        return self

    def _add(self, task: FewShotTask) -> None:
        if isinstance(task, PlainTask):
            self.plain.append(task)
            return
        task.selector  # noqa: B018 (Another package's selector may fail to load.)
        key = task.template.name, config_hash(task)
        self.templates.setdefault(key, {})[task.template.selector] = task

    @property
    def with_selector(self) -> list[FewShotTask]:
        return [task for tasks in self.templates.values() for task in tasks.values()]

    def may_be_scored(self, options: Options) -> list[FewShotTask]:
        """Return the tasks and pooled groups that this comparison may store files for."""
        tasks: list[FewShotTask] = []
        for task in self.with_selector:
            with suppress(IclSelectError):  # Planning reports it, as this task's failure.
                if options.icl_pooled and task.group:
                    tasks.append(task.pooled_with(task.group))
                    continue
                tasks.append(task)
                if options.icl_pooled is not False and is_main_process():  # It alone reads --dir.
                    tasks += map(task.pooled_with, scored_groups(task, options, None))
        return list(dict.fromkeys(tasks)) or [*self.with_selector, *self.plain]

    def scored_together(
        self, loaded: LoadedModel, options: Options, k: int | None
    ) -> list[ScoredTasks]:
        """Return the tasks to score, by template. A pooled group stands in for its members."""
        by_template: dict[object, ScoredTasks] = defaultdict(lambda: defaultdict(list))
        for key, tasks in self.templates.items():
            try:
                choices = from_main_process(partial(_pooled_groups, tasks, loaded, options, k))
                for selector, group in choices:
                    task = tasks[selector]
                    scored = task.pooled_with(f"{group}+{selector}") if group else task
                    by_template[group or key][scored].append(task)
            except IclSelectError as error:
                names = dict.fromkeys(task.requested_as for task in tasks.values())
                self.failures += [Failure(name, k, str(error)) for name in names]
        mixed = self._mixed_groups([*by_template.values()])
        for name in mixed:
            message = (
                f"Some tasks of {name} were scored alone after the group was pooled, so its "
                "tasks have no one setting to be aggregated in. Add --pooled to compare the pooled "
                "selection, or --metadata icl_pooled=false for each task's own."
            )
            self.failures.append(Failure(name, k, message))
        return [
            scored
            for scored in by_template.values()
            if not any(task.group in mixed for tasks in scored.values() for task in tasks)
        ]

    @staticmethod
    def _mixed_groups(templates: Sequence[ScoredTasks]) -> list[str]:
        """Return the groups in which only some tasks use a pooled selection."""
        pools = defaultdict(set)
        for scored, tasks in chain.from_iterable(template.items() for template in templates):
            for task in tasks:
                if task.group and task.template.selector != "random":
                    pools[task.group].add(scored.name if scored.members else None)
        return [name for name, used in pools.items() if len(used) > 1]

    def group_of(self, name: str, metric: str, tables: Mapping[str, Setting]) -> GroupRecord | None:
        """Describe the group that a task was named through, and how it aggregates `metric`.

        `tables` gives the setting of the table that each task has joined, by the task's name.
        """
        if name not in self._groups:
            return None
        group_name, members, group = self._groups[name]
        aggregates = (group.aggregate_metric_list if group else None) or []
        matching = [entry for entry in aggregates if entry.metric == metric.partition(",")[0]]
        joined = [tables[member.name] for member in members if member.name in tables]
        failed = [member.template.name for member in members if member.name not in tables]
        return GroupRecord(
            name=group_name,
            members=[*(setting.template for setting in joined), *failed],
            test_rows={setting.template: setting.test_rows for setting in joined},
            weight_by_size=next((entry.weight_by_size for entry in matching or aggregates), True),
            is_defined_by_group=bool(matching),
        )


def _pooled_groups(
    tasks: Mapping[str, FewShotTask], loaded: LoadedModel, options: Options, k: int | None
) -> list[tuple[str, str | None]]:
    """Return each selector with the group whose pool it uses, such as `mmlu`, or with None.

    That is what `lm_eval` would use. A selector with no score file follows one that has, and
    `random` is compared on every pool that another selector uses.
    """
    selecting = [selector for selector in tasks if selector != "random"] or ["random"]
    groups: dict[str, str | None] = {}
    # Without a pooled file the model need not be recognised yet, which may cost requests.
    files = (scored_groups(tasks[selector], options, loaded.named) for selector in selecting)
    if options.icl_pooled or (options.icl_pooled is None and any(files)):
        for selector in selecting:
            builder = loaded.builder(tasks[selector])
            lookup = applicable_lookup(ScoreLookup(builder, loaded.identity, options, k))
            scored = lookup.builder.task
            if options.icl_pooled or lookup.in_use():
                groups[selector] = scored.template.title if scored.members else None
    default = next(iter(groups.values()), None)
    chosen = [(selector, groups.get(selector, default)) for selector in selecting]
    if "random" in tasks and selecting != ["random"]:
        return [*(("random", group) for group in dict.fromkeys(g for _, g in chosen)), *chosen]
    return chosen
