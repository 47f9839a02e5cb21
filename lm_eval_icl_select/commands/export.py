"""`icl-select export`: write the selected examples for use without this package."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from lm_eval_icl_select._util.files import output_target, replace_file
from lm_eval_icl_select._util.log import logger
from lm_eval_icl_select.backends.failures import as_model_error
from lm_eval_icl_select.backends.loading import Model
from lm_eval_icl_select.core.identity import PromptFormat
from lm_eval_icl_select.core.shell import ModelSpec
from lm_eval_icl_select.core.specs import ExportSpec
from lm_eval_icl_select.errors import UsageError
from lm_eval_icl_select.exporting.measuring import count_shortened, measure_calibrator
from lm_eval_icl_select.exporting.prompt_format import prompt_file
from lm_eval_icl_select.exporting.source import (
    as_scored,
    check_exportable,
    export_lookup,
    model_to_evaluate,
)
from lm_eval_icl_select.exporting.standalone import exported_name, group_file, task_files
from lm_eval_icl_select.exporting.text_formats import as_text
from lm_eval_icl_select.harness.loading import TaskLoader
from lm_eval_icl_select.prompting.builder import PromptBuilder
from lm_eval_icl_select.prompting.task import FewShotTask
from lm_eval_icl_select.scoring.loaded_model import LoadedModel
from lm_eval_icl_select.selection.lookup import ScoreLookup
from lm_eval_icl_select.selection.policy import select
from lm_eval_icl_select.selection.result import Selection

DEFAULT_FOLDER = "icl_export"


@dataclass(frozen=True)
class Exported:
    """The result of `export`."""

    text: str | None
    """The exported text. None for the `yaml` and `prompt` formats."""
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
    """Export the examples that `lm_eval` would use, as a standalone task, a prompt file or text.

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
    options = {"icl_dir": scoring.dir, "icl_pooled": scoring.pooled or None, **spec.metadata}
    options = {key: value for key, value in options.items() if value is not None}

    def members_of(group: str) -> list[FewShotTask]:
        return TaskLoader(replace(scoring, tasks=group, selectors=()), options).load(group).tasks

    loader = TaskLoader(replace(scoring, selectors=()), options)
    loaded = {name: loader.load(name) for name in loader.names}
    tasks = [as_scored(task, members_of) for named in loaded.values() for task in named.tasks]
    if spec.format not in ("yaml", "prompt") and len(tasks) > 1:
        raise UsageError(
            f"--format {spec.format} holds the prompt of one task. Name one, such as "
            f"{tasks[0].name}, or use --format yaml or prompt."
        )
    for task in tasks:
        check_exportable(task, spec.format, spec.k)
    paths = _prompt_paths(spec, tasks) if spec.format == "prompt" else []
    loaded_model = None if model is None else LoadedModel.load(model, scoring, tasks)
    lookups = [export_lookup(task, loaded_model, scoring, spec.k) for task in tasks]
    needs_labels = spec.format != "jsonl"
    with as_model_error("Cannot pick the examples", "Check the task and the model.", {}):
        selections = [select(lookup, spec.seed, needs_labels=needs_labels) for lookup in lookups]
    for task, selection in zip(tasks, selections, strict=True):
        if (strategy := selection.source and selection.source.scores.strategy) and selection.k:
            check_exportable(task.with_selector(strategy.selector), spec.format, selection.k)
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
    if spec.format == "prompt":
        pairs = zip(lookups, selections, strict=True)
        contents = [prompt_file(*pair, result.model_spec) for pair in pairs]
        for path, content in zip(paths, contents, strict=True):
            replace_file(path, content)
        return replace(result, files=paths)
    if spec.format != "yaml":
        text = as_text(spec.format, first.builder, selections[0], result.model_spec)
        paths = [Path(spec.output_path).expanduser()] if spec.output_path else []
        for path in paths:
            _check_not_a_source(path, tasks)
            replace_file(path, text.encode())
        return replace(result, text=text, files=paths)

    files: dict[str, bytes] = {}
    for lookup, selection in zip(lookups, selections, strict=True):
        _check_standalone(lookup.builder, selection)
        comment = _comment(lookup, selection)
        calibrator = measure_calibrator(lookup.builder, selection)
        files |= task_files(lookup.builder.task, selection.shots, comment, calibrator)
    names = []
    for named in loaded.values():
        for group in named.groups:
            files |= group_file(group, f"The group {group.name}, exported by icl-select.")
        names += [named.groups[0].name] if named.groups else [task.name for task in named.tasks]
    _check_not_a_source(path := Path(spec.output_path or DEFAULT_FOLDER).expanduser(), tasks)
    paths = _write(files, path)
    return replace(result, files=paths, tasks=[*map(exported_name, names)])


def _check_standalone(builder: PromptBuilder, selection: Selection) -> None:
    """Raise if a test prompt is too long, since plain lm-eval would silently truncate it."""
    if count_shortened(builder, selection):
        raise UsageError(
            f"With {selection.k} examples, some prompts of {builder.task.name} do not fit the "
            "context window, and a standalone task would cut them. Use a smaller --num_fewshot, "
            "with --model_args so that every test prompt is checked."
        )


def _prompt_paths(spec: ExportSpec, tasks: Sequence[FewShotTask]) -> list[Path]:
    """Return the path of each task's prompt file."""
    folder, file = output_target(spec.output_path or DEFAULT_FOLDER, "json")
    if file and len(tasks) > 1:
        raise UsageError(
            f"A prompt file holds one task. Name one, such as {tasks[0].name}, or give a folder "
            "as --output_path."
        )
    paths = [file or folder / f"{exported_name(task.name, 'prompt')}.json" for task in tasks]
    for path in paths:
        _check_not_a_source(path, tasks)
    return paths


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
