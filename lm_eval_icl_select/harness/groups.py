"""`LoadedGroups`: the groups that a `TaskManager` has loaded with a selector, and their pooling."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from lm_eval_icl_select.errors import ScoresError

if TYPE_CHECKING:
    from lm_eval_icl_select.prompting.plus_task import PlusTask
    from lm_eval_icl_select.prompting.task import FewShotTask


class LoadedGroups:
    """The members of each `GROUP+selector`, from which its `PooledTask` is built on first use."""

    def __init__(self, manager: Any) -> None:
        self._manager = manager
        self._members: dict[str, list[PlusTask]] = {}
        self._pooled: dict[str, FewShotTask] = {}

    def add(self, name: str, built: Any) -> None:
        """Record what lm-eval has built for `name`: a task, a group, or the tasks of a tag."""
        tasks = built if isinstance(built, list) else [built]
        if hasattr(built, "get_all_tasks"):
            tasks = built.get_all_tasks()
        members = {task.task_name: task.few_shot for task in tasks if hasattr(task, "few_shot")}
        for member in members.values():
            member.load_pooled = self.pooled
        if name not in members:
            self._members[name] = list(members.values())
            self._pooled.pop(name, None)

    def pooled(self, name: str) -> FewShotTask:
        """Return the group's `PooledTask`. A member that is run alone loads the group here."""
        from lm_eval_icl_select.harness.task import SelectionTask

        if name not in self._members and name.rpartition("+")[0] in self._manager.task_index:
            self._manager.load([name])
        if not self._members.get(name):
            raise ScoresError(
                f"The examples were selected for the group {name}, which lm-eval cannot find. "
                "Name its folder with --include_path, or pass --metadata icl_pooled=false."
            )
        if name not in self._pooled:
            pooled = SelectionTask({}, requested_as=name, members=self._members[name]).few_shot
            pooled.load_pooled = self.pooled
            self._pooled[name] = pooled
        return self._pooled[name]
