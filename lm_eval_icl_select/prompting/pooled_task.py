"""`PooledTask`: the tasks of a group as one task, with one pool, one dev set and one selection.

Each row carries its member's name in an extra column, and the description is chosen by that column.
So a question is always asked as its own member asks it, and its examples come from any member.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import datasets

from lm_eval_icl_select._util.hashing import digest
from lm_eval_icl_select.core.example import MEMBER_COLUMN
from lm_eval_icl_select.core.identity import PromptFormat
from lm_eval_icl_select.data.documents import Documents
from lm_eval_icl_select.data.rows import Row
from lm_eval_icl_select.errors import UsageError
from lm_eval_icl_select.prompting.contexts import context_of
from lm_eval_icl_select.prompting.objective import with_text_keys
from lm_eval_icl_select.prompting.plus_task import PlusTask
from lm_eval_icl_select.prompting.task import FewShotTask
from lm_eval_icl_select.prompting.task_metric import as_source

_TEMPLATES = (
    *("doc_to_text", "doc_to_choice", "doc_to_target"),
    *("gen_prefix", "target_delimiter", "fewshot_delimiter"),
)
_METRICS = ("metric_list", "filter_list", "process_results", "repeats", "unsafe_code")


class PooledTask(PlusTask):
    """A group of `TASK+selector` tasks that differ only in their rows and their descriptions."""

    members: Sequence[PlusTask]

    def __init__(self, lm_eval_task: Any, members: Sequence[PlusTask], name: str) -> None:
        self.members, first = members, members[0]
        if cause := why_not_poolable(members):
            raise _cannot_pool(name, cause)
        config = {
            **first.given_config,
            "task": name.rpartition("+")[0],
            "task_alias": None,
            "num_fewshot": min(member.template.num_fewshot for member in members),
            "description": _description_by_member(members),
            "generation_kwargs": first.generation_with(None) or None,
            "custom_dataset": lambda **_: first.lm_eval_task.dataset,
        }
        super().__init__(lm_eval_task, config, first.template.selector, name)

    def finish_loading(self) -> None:
        super().finish_loading()
        # Two functions with the same source code may still read different constants.
        for member in self.members:
            for doc in member.test_docs.take(1):
                if _rendered(member, doc) != _rendered(self, _with_member(doc, member)):
                    names = f"{self.members[0].template.title} and {member.template.title}"
                    raise _cannot_pool(self.name, f"{names} word the same row differently")

    @cached_property
    def sources(self) -> tuple[Documents | None, Documents | None]:
        def joined(index: int) -> Documents | None:
            parts = {member.template.title: member.sources[index] for member in self.members}
            present = {name: part for name, part in parts.items() if part is not None}
            return Documents.joined(present, MEMBER_COLUMN) if present else None

        shots = joined(0)
        is_one_source = all(member.sources[0] is member.sources[1] for member in self.members)
        return shots, shots if is_one_source else joined(1)

    @property
    def examples_can_be_queries(self) -> bool:
        return all(member.examples_can_be_queries for member in self.members)

    @property
    def test_documents(self) -> Documents:
        parts = {member.template.title: member.test_documents for member in self.members}
        return Documents.joined(parts, MEMBER_COLUMN)

    @property
    def test_docs(self) -> datasets.Dataset:
        """One row, which lm-eval looks at as it builds the task. It evaluates only the members."""
        first = self.members[0]
        return datasets.Dataset.from_list([_with_member(first.test_docs[0], first)])

    @cached_property
    def test_rows_by_member(self) -> dict[str, list[Row]]:
        rows: dict[str, list[Row]] = {member.template.title: [] for member in self.members}
        for row in self.splits.test:
            rows[row[MEMBER_COLUMN]].append(row)
        return rows

    @property
    def set_aside(self) -> int:
        return self.members[0].set_aside


def why_not_poolable(tasks: Sequence[FewShotTask]) -> str | None:
    """Return the first setting that keeps the tasks from sharing examples, in words, or None."""
    first = _shared_settings(tasks[0])
    for task in tasks[1:]:
        for name, value in _shared_settings(task).items():
            if value != first[name]:
                return f"{tasks[0].template.title} and {task.template.title} differ in {name}"
    return None


def _shared_settings(task: FewShotTask) -> dict[str, str]:
    """Return a hash of each setting that the members must agree on."""
    settings = {name: getattr(task.config, name) for name in ("output_type", *_TEMPLATES)}
    for name in _TEMPLATES:
        settings[f"fewshot_config.{name}"] = getattr(task.fewshot_config, name)
    # From the YAML, because lm_eval's --gen_kwargs and --predict_only change a loaded task.
    settings |= {name: task.given_config.get(name) for name in _METRICS}
    settings["generation_kwargs"] = task.generation_with(None)
    return {name: digest(with_text_keys(value), as_source) for name, value in settings.items()}


def _cannot_pool(name: str, cause: str) -> UsageError:
    return UsageError(
        f"The tasks of {name} cannot share their examples: {cause}. Pooled tasks may differ only "
        "in their rows and their description. Leave out --pooled, or pool a smaller group."
    )


def _description_by_member(members: Sequence[PlusTask]) -> str:
    """Return one Jinja template that gives each row its own member's description."""
    descriptions = {member.config.description or "" for member in members}
    if len(descriptions) == 1:
        return descriptions.pop()
    branches = []
    for member in members:
        text = member.config.description or ""
        if text in member.lm_eval_task.features:  # lm-eval reads this as a column's name.
            text = f"{{{{{text}}}}}"
        condition = f"{MEMBER_COLUMN} == {member.template.title!r}"
        branches.append(f"{{% if {condition} %}}{text}{{% endif %}}")
    return "".join(branches)


def _with_member(doc: dict[str, Any], member: FewShotTask) -> dict[str, Any]:
    return {**doc, MEMBER_COLUMN: member.template.title}


def _rendered(task: FewShotTask, doc: dict[str, Any]) -> object:
    row = Row(doc, task.to_example)
    return row.example, context_of(task, [], row, PromptFormat(), None)
