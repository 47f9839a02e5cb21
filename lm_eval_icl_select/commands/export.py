"""`icl-select export`: write the selected examples for use without this package."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from lm_eval_icl_select._util.files import output_target, replace_file
from lm_eval_icl_select._util.log import logger
from lm_eval_icl_select.analysis.calibration import Calibrator
from lm_eval_icl_select.backends import system_role
from lm_eval_icl_select.backends.failures import as_model_error
from lm_eval_icl_select.backends.loading import Model
from lm_eval_icl_select.core.identity import PromptFormat
from lm_eval_icl_select.core.shell import ModelSpec
from lm_eval_icl_select.core.specs import ExportSpec
from lm_eval_icl_select.data.rows import Row
from lm_eval_icl_select.errors import UsageError
from lm_eval_icl_select.exporting.source import (
    as_scored,
    check_exportable,
    export_lookup,
    model_to_evaluate,
)
from lm_eval_icl_select.exporting.standalone import exported_name, group_file, task_files
from lm_eval_icl_select.harness.loading import TaskLoader
from lm_eval_icl_select.prompting import contexts
from lm_eval_icl_select.prompting.builder import PromptBuilder
from lm_eval_icl_select.prompting.task import FewShotTask
from lm_eval_icl_select.scoring.loaded_model import LoadedModel
from lm_eval_icl_select.selection.calibration import prompt_calibrator
from lm_eval_icl_select.selection.lookup import ScoreLookup
from lm_eval_icl_select.selection.policy import select
from lm_eval_icl_select.selection.result import Selection

DEFAULT_FOLDER = "icl_export"


@dataclass(frozen=True)
class Exported:
    """The result of `export`."""

    text: str | None
    """The exported text. None for the `yaml` format."""
    files: list[Path]
    """The files that were written. Empty for a text format with no output path."""
    tasks: list[str]
    """For `yaml`, the task names to give `lm_eval`. Otherwise empty."""
    model: str | None
    """The name of the model that the examples were scored for. None if there is no score file."""
    prompt_format: PromptFormat
    """The chat template and system instruction that the examples were scored with."""
    model_spec: ModelSpec | None = None
    """How plain `lm_eval` loads the model. None if no model was scored or named."""
    runs_unsafe_code: bool = False
    """Whether `lm_eval` needs `--confirm_run_unsafe_code`."""


def export(spec: ExportSpec, model: Model | None = None) -> Exported:
    """Export the examples that `lm_eval` would use, as a standalone task or as text.

    Args:
        spec: The tasks, the format and the output path.
        model: The model whose score files to use, as a `ModelSpec` or a loaded `LM`. With None, no
            model is loaded, and the task must have been scored for only one.

    Returns:
        The exported text, or the written files and the names of their tasks.

    Raises:
        UsageError: The task cannot be exported in this format, a prompt does not fit the context
            window, or a check or a calibration needs the model and none was given.
        ScoresError: A score file is missing or out of date, or several models have one.
        ModelError: The model fails to load.
        StorageError: A file cannot be read or written.
    """
    scoring = spec.scoring
    options = {"icl_dir": scoring.dir, **spec.metadata}
    options = {key: value for key, value in options.items() if value is not None}

    def members_of(group: str) -> list[FewShotTask]:
        return TaskLoader(replace(scoring, tasks=group, selectors=()), options).load(group).tasks

    loader = TaskLoader(replace(scoring, selectors=()), options)
    loaded = {name: loader.load(name) for name in loader.names}
    tasks = [as_scored(task, members_of) for named in loaded.values() for task in named.tasks]
    if spec.format != "yaml" and len(tasks) > 1:
        raise UsageError(
            f"--format {spec.format} holds the prompt of one task. Name one, such as "
            f"{tasks[0].name}, or use --format yaml."
        )
    for task in tasks:
        check_exportable(task, spec.format)
    loaded_model = None if model is None else LoadedModel.load(model, scoring, tasks)
    lookups = [export_lookup(task, loaded_model, scoring) for task in tasks]
    needs_labels = spec.format != "jsonl"
    with as_model_error("Cannot pick the examples", "Check the task and the model.", {}):
        selections = [select(lookup, spec.seed, needs_labels=needs_labels) for lookup in lookups]
    for file in filter(None, (selection.source for selection in selections)):
        logger.info("%s: exporting %s (%s)", file.scores.task, file.path, file.scores.summary)
    first, source = lookups[0], selections[0].source
    result = Exported(
        text=None,
        files=[],
        tasks=[],
        model=source.scores.model if source else None,
        prompt_format=first.builder.format,
        model_spec=model_to_evaluate(model, lookups, selections),
        runs_unsafe_code=any(task.is_unsafe for task in tasks),
    )
    if spec.format != "yaml":
        text = _as_text(spec.format, first.builder, selections[0], result.model_spec)
        paths = [Path(spec.output_path).expanduser()] if spec.output_path else []
        for path in paths:
            _check_not_a_source(path, tasks)
            replace_file(path, text.encode())
        return replace(result, text=text, files=paths)

    files: dict[str, bytes] = {}
    for lookup, selection in zip(lookups, selections, strict=True):
        _check_standalone(lookup.builder, selection)
        comment, calibrator = _comment(lookup, selection), _calibrator(lookup.builder, selection)
        files |= task_files(lookup.builder.task, selection.shots, comment, calibrator)
    names = []
    for named in loaded.values():
        for group in named.groups:
            files |= group_file(group, f"The group {group.name}, exported by icl-select.")
        names += [named.groups[0].name] if named.groups else [task.name for task in named.tasks]
    _check_not_a_source(path := Path(spec.output_path or DEFAULT_FOLDER).expanduser(), tasks)
    paths = _write(files, path)
    return replace(result, files=paths, tasks=[*map(exported_name, names)])


def _as_text(
    format: str, builder: PromptBuilder, selection: Selection, model: ModelSpec | None
) -> str:
    """Return the examples in the `text`, `messages` or `jsonl` format."""
    task = builder.task
    if selection.calibration:
        logger.warning(
            f"These examples were selected for use with calibration, which --format {format} "
            "cannot hold. --format yaml includes it."
        )
    if format == "jsonl":
        return "".join(_json_line(row) for row in selection.shots)
    if not contexts.has_fixed_prefix(task):
        raise UsageError(
            f"The description of {task.name} changes with the question, so no one prompt prefix "
            "serves them all. Use --format yaml or jsonl."
        )
    is_chat = builder.format.chat_template is not None
    if selection.source and is_chat != (format == "messages"):
        template, measured = ("a", "messages") if is_chat else ("no", "text")
        logger.warning(
            f"The examples were scored with {template} chat template. --format {measured} gives "
            "the prompt that was measured."
        )
    if format == "text":
        return contexts.prefix_text(task, selection.shots, builder.format)
    return _json(_messages(builder, selection, model), indent=1)


def _json_line(row: Row) -> str:
    example = row.example
    return _json({"id": example.id, "text": example.text, "answer": example.answer, "row": row})


def _messages(
    builder: PromptBuilder, selection: Selection, model: ModelSpec | None
) -> list[dict[str, str]]:
    """Return the prompt prefix as the chat messages that the model was shown."""
    messages = contexts.prefix_messages(builder.task, selection.shots, builder.format)
    if contexts.is_single_turn(builder.format):
        logger.info("This chat is single-turn: append the question to the last message.")
    has_system = bool(messages) and messages[0]["role"] == "system"
    if has_system and not _was_shown_system_message(builder, selection, model):
        logger.warning(
            "This model's chat template takes no system message, so the examples were measured "
            "without the description and the system instruction. They are left out here too."
        )
        return messages[1:]
    return messages


def _was_shown_system_message(
    builder: PromptBuilder, selection: Selection, model: ModelSpec | None
) -> bool:
    """Whether the chat template kept the system message when the examples were scored."""
    if builder.format.chat_template is None:
        return True
    if builder.lm is not None:
        return system_role.shows_system_message(builder.lm.apply_chat_template)
    if model and model.model == "hf":
        is_shown = system_role.tokenizer_shows_system_message(model.model_args, builder.format)
        if is_shown is not None:
            return is_shown
    scores = selection.source.scores if selection.source else None
    if scores and scores.prompt and scores.prompt_format == builder.format:
        return any(message["role"] == "system" for message in json.loads(scores.prompt))
    raise UsageError(
        "Only the model can tell whether its chat template takes a system message. Name it with "
        "--model_args, and give the chat flags that it was scored with."
    )


def _json(value: object, indent: int | None = None) -> str:
    return json.dumps(value, ensure_ascii=False, default=str, indent=indent) + "\n"


def _check_standalone(builder: PromptBuilder, selection: Selection) -> None:
    """Raise if a test prompt is too long, since plain lm-eval would silently truncate it."""
    test, k = builder.task.splits.test, len(selection.shots)
    builder.task.test_docs  # noqa: B018 (It raises if there is no test row.)
    scores = selection.source.scores if selection.source else None
    if builder.lm is not None:
        is_too_long = any(builder.build(selection.shots, row).dropped for row in test)
    elif scores and scores.made.runs and k > scores.num_fewshot:
        raise UsageError(
            f"{builder.task.name} was scored at k={scores.num_fewshot}, so only the model "
            f"can tell whether {k} examples fit its context window. Name it with --model_args."
        )
    elif scores and scores.made.fits_test is not None and k <= scores.num_fewshot:
        is_too_long = not scores.made.fits_test
    else:
        is_too_long = bool(scores and scores.made.shortened_prompts)
        logger.info("To check that every test prompt fits the context window, give --model_args.")
    if is_too_long:
        raise UsageError(
            f"With {k} examples, some prompts of {builder.task.name} do not fit the context "
            "window, and a standalone task would cut them. Use a smaller --num_fewshot, with "
            "--model_args so that every test prompt is checked."
        )


def _calibrator(builder: PromptBuilder, selection: Selection) -> Calibrator | None:
    """Measure the prompt's calibration, if it has one."""
    if selection.calibration is None:
        return None
    if builder.lm is None:
        raise UsageError(
            f"The {selection.calibration} calibration of {builder.task.name} is measured with the "
            "model. Name it with --model_args."
        )
    with as_model_error("Cannot measure the calibration", "Check the task and the model.", {}):
        return prompt_calibrator(builder, selection)


def _check_not_a_source(path: Path, tasks: Sequence[FewShotTask]) -> None:
    """Raise if writing to `path` would overwrite a task's YAML or its data file."""
    for task in tasks:
        source = Path(task.config.metadata.get("config_source", "inline"))
        data = (task.config.dataset_kwargs or {}).get("table", {}).get("path", source.name)
        if path.resolve() in (source.resolve(), (source.parent / data).resolve()):
            raise UsageError(f"{task.name} is read from {path}. Give another --output_path.")


def _comment(lookup: ScoreLookup, selection: Selection) -> str:
    scored = f", scored for {selection.source.scores.identity}" if selection.source else ""
    return f"The examples of {lookup.builder.task.name}{scored}. Exported by icl-select."


def _write(files: dict[str, bytes], path: Path) -> list[Path]:
    """Write the files, and return their paths. The first is in the folder for `--include_path`."""
    folder, file = output_target(path, "yaml")
    paths = {name: folder / name for name in sorted(files, key=lambda name: "/" in name)}
    if file:
        paths[[name for name in files if name.endswith(".yaml") and "/" not in name][-1]] = file
    for name, content in files.items():
        replace_file(paths[name], content)
    return list(paths.values())
