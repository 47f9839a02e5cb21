"""A task's templates for a new row, in the form that a prompt file holds."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from lm_eval_icl_select._util.hashing import digest
from lm_eval_icl_select._util.log import logger
from lm_eval_icl_select.application.prompt_file import Template
from lm_eval_icl_select.core.identity import PromptFormat
from lm_eval_icl_select.data.rows import Row
from lm_eval_icl_select.errors import UsageError
from lm_eval_icl_select.prompting.rendering import columns_in
from lm_eval_icl_select.prompting.task import FewShotTask

_OTHER_FORMATS = "or use --format yaml, text or jsonl."


def template_of(task: FewShotTask, format: PromptFormat) -> Template:
    """Return the task's template. Raises a `UsageError` if a part of it is Python code."""
    config, features = task.config, task.lm_eval_task.features
    task.test_docs  # noqa: B018 (It raises if there is no test row.)
    if task.choices_are_contexts:
        raise UsageError(
            f"Each choice of {task.name} has a prompt of its own, and a prompt file gives one for "
            f"a row. Write the task with its choices as continuations, {_OTHER_FORMATS}"
        )
    templates: dict[str, Any] = {
        "description": config.description or "",
        "doc_to_text": config.use_prompt or config.doc_to_text,
        "gen_prefix": config.gen_prefix or "",
    }
    shown = {name for template in templates.values() for name in columns_in(template, features)}
    choices = config.doc_to_choice
    is_shown = isinstance(choices, str) and shown.intersection(columns_in(choices, features))
    if isinstance(choices, list | dict) or (task.has_labels and not is_shown):
        choices = list(task.splits.test[0].example.choices)
    templates["doc_to_choice"] = choices
    for key, template in templates.items():
        if callable(template) or (key == "doc_to_text" and config.use_prompt):
            raise UsageError(
                f"The {key} of {task.name} is Python code, and a prompt file holds no code. "
                f"Write it as a Jinja template in a copy of the task's YAML, {_OTHER_FORMATS}"
            )
    variables = sorted(shown.union(columns_in(choices, features)).intersection(features))
    table, row = _table(task), task.splits.test[0]
    ending = continuations(task, row, format)[0] if task.has_choices else ""
    return Template(
        columns={name: table.get("inputs", {}).get(name, name) for name in variables},
        cleans_cells=bool(table),
        line_breaks=_line_breaks(table),
        system_instruction=format.system_instruction or "",
        target_delimiter=config.target_delimiter,
        fewshot_delimiter=config.fewshot_delimiter,
        choice_delimiter=ending.removesuffix(row.example.choices[0]),
        **templates,
    )


def labels_of(task: FewShotTask) -> list[str] | None:
    """Return the task's labels. Those of a task from `init` are spelt as in the user's file."""
    if not task.splits.labels:
        return None
    return list(_table(task).get("labels") or task.splits.labels)


def continuations(task: FewShotTask, row: Row, format: PromptFormat) -> list[str]:
    """Return the text that lm-eval scores for each choice of the row."""
    is_chat = format.chat_template is not None
    requests = task.lm_eval_task.construct_requests(row, "", apply_chat_template=is_chat)
    return [request.args[1] for request in requests[: len(row.example.choices)]]


def check_raw_columns(task: FewShotTask, template: Template) -> None:
    """Raise if `process_docs` rewrites a column that the prompt shows, and warn if it adds one."""
    config, variables = task.config, template.columns
    if config.process_docs is None:
        return
    raw = task.lm_eval_task.dataset[config.test_split or config.validation_split]
    for name in [name for name in variables if name in raw.column_names]:
        if {digest(row[name]) for row in task.splits.test} - set(map(digest, raw[name])):
            raise UsageError(
                f"The process_docs of {task.name} rewrites the column {name!r}, and a prompt file "
                "holds no code to do the same to a new row. Move that step into the Jinja "
                f"template in a copy of the task's YAML, {_OTHER_FORMATS}"
            )
    if added := [name for name in variables if name not in raw.column_names]:
        logger.warning(
            f"The process_docs of {task.name} adds the columns {', '.join(added)}, and a prompt "
            "file holds no code. Your application must add them to each row in the same way."
        )


def _table(task: FewShotTask) -> dict[str, Any]:
    """Return the `table` block of a task that `init` wrote. It is empty for any other task."""
    loader = getattr(task.config.custom_dataset, "__module__", "")
    is_from_init = loader.startswith("lm_eval_icl_select.own_data")
    return dict(task.config.dataset_kwargs["table"]) if is_from_init else {}


def _line_breaks(table: dict[str, Any]) -> list[Any]:
    """Return the line breaks that become line feeds as the table's file is read."""
    suffixes = set(Path(table.get("path", "").lower()).suffixes[-2:])
    if not table or suffixes & {".json", ".jsonl", ".ndjson", ".parquet"}:
        return []
    return ["\r\n"] if suffixes & {".xlsx", ".xlsm"} else ["\r\n", "\r"]
