"""Finding the score file that an export uses, and the model that it was made for."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from lm_eval_icl_select._util.log import logger
from lm_eval_icl_select.backends.loading import Model, with_defaults
from lm_eval_icl_select.core.identity import ModelIdentity, ModelSettings, PromptFormat
from lm_eval_icl_select.core.shell import ModelSpec
from lm_eval_icl_select.core.specs import ScoreSpec
from lm_eval_icl_select.errors import ScoresError, StorageError, UsageError
from lm_eval_icl_select.exporting.prompt_format import check_fits_prompt_file
from lm_eval_icl_select.prompting.builder import PromptBuilder
from lm_eval_icl_select.prompting.objective import config_hash
from lm_eval_icl_select.prompting.task import FewShotTask
from lm_eval_icl_select.scoring.loaded_model import LoadedModel
from lm_eval_icl_select.selection.lookup import ScoreLookup
from lm_eval_icl_select.selection.mismatch import objective_mismatch
from lm_eval_icl_select.selection.options import check_options
from lm_eval_icl_select.selection.result import Selection
from lm_eval_icl_select.storage.flags_file import read_flags
from lm_eval_icl_select.storage.pinned import pinned_files
from lm_eval_icl_select.storage.score_file import StoredScores
from lm_eval_icl_select.storage.store import Store, by_precedence

_DTYPES = ("float32", "float16", "bfloat16", "float64")


def as_scored(task: FewShotTask, load: Callable[[str], Sequence[FewShotTask]]) -> FewShotTask:
    """Return the task with its group's overrides if it was scored only with those, or else as it
    is.
    """
    provenances = [file.scores.made for file in _files_of(task) if not file.scores.made.members]
    if task.requested_as != task.name or not provenances:
        return task
    for provenance in provenances:
        same_config = provenance.task_config in (None, config_hash(task))
        if provenance.part_of is None or (same_config and not objective_mismatch(task, provenance)):
            return task
    group = str(provenances[0].part_of)
    logger.info("%s was scored as part of %s, and has that group's settings.", task.name, group)
    return next((member for member in load(group) if member.name == task.name), task)


def check_exportable(task: FewShotTask, format: str, k: int | None) -> None:
    """Raise if the format cannot hold the task's selector or calibration. It needs no model."""
    if task.selector.chooses_strategy:
        k = 0  # What it chose is checked once its score file has been read.
    if format == "prompt":
        check_fits_prompt_file(task, k)
    elif task.selector.is_per_query and k != 0:
        raise UsageError(
            f"{task.name} selects examples for each query, and --format {format} holds one fixed "
            "set of examples. Use --format prompt, or a selector such as search."
        )
    if task.options.icl_calibrate and format not in ("yaml", "prompt"):
        raise UsageError(
            f"--format {format} cannot hold a calibration. Use --format yaml or prompt, or "
            "leave out icl_calibrate."
        )
    if task.options.icl_calibrate and not task.can_fit_calibration:
        raise UsageError(
            "An export holds a calibration only if each row has one correct label from the same "
            f"list, which is not so for {task.name}. Leave out icl_calibrate."
        )


def export_lookup(
    task: FewShotTask, loaded: LoadedModel | None, spec: ScoreSpec, k: int | None
) -> ScoreLookup:
    """Return the task's score lookup. With no model, it uses the one that was scored."""
    options, k = task.options, check_options(task, task.options, k)
    if loaded:
        return ScoreLookup(loaded.builder(task), loaded.identity, options, k)
    if options.icl_order == "probe":
        raise UsageError("icl_order=probe asks the model. Name it with --model_args.")
    files = _files_of(task)
    files = [file for file in files if _has_chat_flags(file.scores.prompt_format, spec)] or files
    files = [file for file in files if file.scores.num_fewshot == k] or files
    identity = files[0].scores.identity if files else ModelIdentity(name="MODEL")
    format = files[0].scores.prompt_format if files else PromptFormat()
    for other in (file.scores for file in files):
        if not other.identity.same_as(identity) or other.prompt_format != format:
            raise ScoresError(
                f"{task.name} was scored for both {identity} with {format} and "
                f"{other.identity} with {other.prompt_format}. Give the --model_args and chat "
                f"flags of one, or its file, as in --metadata icl_scores={files[0].path}."
            )
    if not _has_chat_flags(format, spec):
        if spec.apply_chat_template:
            raise UsageError("--apply_chat_template needs the model. Name it with --model_args.")
        format = PromptFormat(system_instruction=spec.system_instruction)
    if files and not spec.gen_kwargs:
        task.apply_gen_kwargs(files[0].scores.made.gen_kwargs)
    return ScoreLookup(PromptBuilder(task, None, format), identity, options, k)


def _files_of(task: FewShotTask) -> list[StoredScores]:
    """Return the task's own and pooled score files for all models, or those in `icl_scores`."""
    if task.options.icl_scores:
        return pinned_files(task.options.icl_scores, task.name)
    store = Store(task.options.icl_dir)
    pooled = [] if task.options.icl_pooled is False else store.pooled_files(task.name, None)
    return by_precedence([*store.score_files(task.name, None), *pooled])


def _has_chat_flags(format: PromptFormat, spec: ScoreSpec) -> bool:
    """Whether `format` agrees with each chat flag that `spec` sets."""
    has_same_turns = format.fewshot_as_multiturn == spec.fewshot_as_multiturn
    has_chat = (bool(format.chat_template) and has_same_turns) or not spec.apply_chat_template
    return has_chat and (spec.system_instruction or None) in (None, format.system_instruction)


def model_to_evaluate(
    named: Model | None, lookups: Sequence[ScoreLookup], selections: Sequence[Selection]
) -> ModelSpec | None:
    """Return the model that was named, or else the scored one with its settings at that time."""
    if isinstance(named, ModelSpec):
        return _for_plain_lm_eval(with_defaults(named))
    for lookup, selection in zip(lookups, selections, strict=True):
        if selection.source is None:
            continue
        scores, template = selection.source.scores, selection.task.template.name
        try:
            path = Store(lookup.options.icl_dir).flags_path(scores.identity, template)
            model = _for_plain_lm_eval(read_flags(path).model_spec)
        except StorageError:  # The score file was copied without its logs.
            model = ModelSpec.named(scores.model)
        # The flags may leave the dtype to our default, or be those of a later run.
        if model.model == "hf" and scores.made.dtype in _DTYPES:
            model = replace(model, model_args={**model.model_args, "dtype": scores.made.dtype})
        return _with_settings(model, scores.made.model_settings)
    return None


def _with_settings(model: ModelSpec, settings: ModelSettings | None) -> ModelSpec:
    """Restore the score file's generation settings, since the stored flags may be a later run's."""
    if settings is None:
        return model
    arguments = dict(model.model_args)
    for name in ("think_end_token", "max_gen_toks", "eos_string"):
        if str(arguments.get(name)) != str(settings.known.get(name)):
            arguments.pop(name, None)
            value = settings.known.get(name)
            if value is not None:
                arguments[name] = int(value) if value.isdigit() else value
    return replace(model, model_args=arguments)


def _for_plain_lm_eval(model: ModelSpec) -> ModelSpec:
    """Convert a spec for plain `lm_eval`.

    It has no `hf-shared`, and fails on a device or batch size in `--model_args`.
    """
    arguments = dict(model.model_args)
    device = arguments.pop("device", model.device)
    batch_size = arguments.pop("batch_size", model.batch_size)
    return ModelSpec(model.model.removesuffix("-shared"), arguments, device, batch_size)
