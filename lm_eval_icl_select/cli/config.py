"""`--config`: filling in flags from the YAML file of `lm_eval run --config`.

As in lm-eval, a flag replaces its whole key, so `--model_args` is not merged with the file's.
"""

from __future__ import annotations

from argparse import Namespace
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from lm_eval_icl_select._util.redaction import is_argument_name, public_arguments
from lm_eval_icl_select.core.options import Options
from lm_eval_icl_select.core.shell import ModelSpec, command, format_key_values
from lm_eval_icl_select.errors import UsageError
from lm_eval_icl_select.harness.config_file import ConfigFile, read_config
from lm_eval_icl_select.storage.score_file import StoredScores
from lm_eval_icl_select.storage.store import Store

_MODEL_KEYS = ("model", "model_args", "device", "batch_size")
_OPTIONS_WITH_FLAGS = {
    "icl_dir": "dir",
    "icl_set_aside": "set_aside",
    "icl_encoder": "encoder",
    "icl_pooled": "pooled",
}


def apply_config(typed: Namespace) -> tuple[Namespace, list[str]]:
    """Return the flags with the unset ones taken from `--config`, and any warnings to show.

    The result also holds the original flags as `typed`, and the file's content as `config_file`.

    Raises:
        UsageError: The file is invalid, or has a key that the command cannot honour.
    """
    config, path, given = read_config(typed.config), typed.config, vars(typed)
    values = config.model_dump()
    warnings = [
        f"As in lm_eval, --{key} replaces all of {key} in {path}, so this drops {_names(dropped)}."
        for key in ("model_args", "gen_kwargs", "metadata")
        if given.get(key) and (dropped := values[key].keys() - given[key].keys())
    ]
    values = {key: value for key, value in values.items() if value not in (None, [], {})}
    if typed.command == "demo":
        warnings.append(f"demo has its own task, and takes only the model from {path}.")
        values = {key: values.get(key) for key in _MODEL_KEYS}
    else:
        _check(typed, config)
        values["metadata"] = None
        if not given.get("metadata"):
            from_metadata, ignored = _metadata_flags(typed, config.metadata)
            values |= from_metadata
            if ignored:
                warnings.append(
                    f"{typed.command} does not apply {_names(ignored)} from the metadata in "
                    f"{path}, so its figures may differ from those of lm_eval."
                )
    if typed.command in ("compare", "study"):
        if config.num_fewshot is not None:
            values["num_fewshot"] = [config.num_fewshot]
        if typed.seeds is not None:
            values["seed"] = None
        elif typed.seed is None and config.seed is not None:
            warnings.append(f"Using the one seed in {path}. To test significance, add --seeds 7.")
    unset = {name: values.get(name) for name, value in given.items() if value is None}
    flags = Namespace(**given | unset, typed=typed, config_file=config)
    if flags.model_args:
        flags.model_args = {**_implied_model_args(config), **flags.model_args}
    if config.trust_remote_code:
        import datasets

        datasets.config.HF_DATASETS_TRUST_REMOTE_CODE = True  # As lm-eval does.
    return flags, warnings


def show_config_command(
    flags: Namespace, model: ModelSpec, score_files: Sequence[StoredScores]
) -> None:
    """Print the `lm_eval` command for `score_files`: the config file, and flags that override it.

    Args:
        flags: The flags of `score`, from `apply_config`.
        model: The model as it was loaded, with this package's defaults.
        score_files: The files that `score` wrote.
    """
    typed, config = flags.typed, flags.config_file
    usable = [stored.scores for stored in score_files if stored.scores.is_usable]
    if not usable:
        return
    overrides = {
        key: getattr(typed, key, None)
        for key in ("output_path", *ConfigFile.model_fields)
        if key not in _MODEL_KEYS
    }
    if typed.tasks or typed.selectors:
        tasks = dict.fromkeys(scores.made.part_of or scores.task for scores in usable)
        overrides["tasks"] = ",".join(tasks)
    if typed.fewshot_as_multiturn is False:
        overrides["fewshot_as_multiturn"] = "false"
    overrides["limit"] = f"{typed.limit:.15g}" if typed.limit else None
    overrides["gen_kwargs"] = format_key_values(typed.gen_kwargs or {})
    notes, metadata = [], _metadata_of_new_scores(flags, config.metadata)
    if metadata != config.metadata:
        shown = public_arguments(metadata) | _options_in(metadata)
        overrides["metadata"] = format_key_values(shown)
        if hidden := metadata.keys() - shown.keys():
            notes.append(f"  Add your own {_names(hidden)} to --metadata.")
    if pinned := config.metadata.get("icl_scores"):
        notes.append(
            f"  {flags.config} pins {pinned}. To pin the new score files, copy them there."
        )
    line = command(
        "lm_eval run", _model_override(flags, model), {"config": flags.config, **overrides}
    )
    print("\nTo evaluate the selected examples, run:", line, *notes, sep="\n")


def _check(typed: Namespace, config: ConfigFile) -> None:
    """Raise if the command has no tasks, or would evaluate other rows than `lm_eval` does."""
    if not (typed.tasks or config.tasks):
        raise UsageError(f"{typed.config} has no tasks. Add them there, or give --tasks.")
    if config.samples and typed.command in ("compare", "study"):
        raise UsageError(
            f"{typed.config} has samples, and {typed.command} cannot evaluate a list of rows. "
            "Use a copy of the file without that key. --limit takes the first rows."
        )


def _metadata_flags(
    typed: Namespace, metadata: Mapping[str, Any]
) -> tuple[dict[str, Any], list[str]]:
    """Return the flags that a file's metadata stands for, and the keys that have no effect here."""
    options = _options_in(metadata)
    ignored = [key for key in metadata if key not in options]
    parsed = Options.from_metadata(options)
    if "metadata" in typed:  # compare and export take the other options as lm_eval does.
        overridden = [key for key, flag in _OPTIONS_WITH_FLAGS.items() if vars(typed).get(flag)]
        rest = {key: options[key] for key in options if key not in ("icl_dir", *overridden)}
        return {"dir": parsed.icl_dir, "metadata": rest}, ignored
    if typed.command == "study":
        ignored += [key for key in options if key not in _OPTIONS_WITH_FLAGS]
    elif parsed.icl_unlabelled:  # The other options leave the scores as they are.
        ignored.append("icl_unlabelled")
    flags = {flag: getattr(parsed, key) or None for key, flag in _OPTIONS_WITH_FLAGS.items()}
    return flags, ignored


def _metadata_of_new_scores(flags: Namespace, metadata: Mapping[str, Any]) -> dict[str, Any]:
    """Return the file's metadata, changed so that `lm_eval` finds what `score` has just written."""
    changed = {key: value for key, value in metadata.items() if key != "icl_scores"}
    for option, flag in _OPTIONS_WITH_FLAGS.items():
        value = getattr(flags.typed, flag)
        # A score file records its encoder and its pooling, so only a contradiction needs changing.
        if value and (option in metadata or flag in ("dir", "set_aside")):
            changed[option] = value
    # An empty --metadata would leave the file's in force.
    return changed or ({"icl_dir": str(Store().root)} if metadata else {})


def _model_override(flags: Namespace, model: ModelSpec) -> ModelSpec | None:
    """Return the model flags that `lm_eval` needs besides the file, or None if it needs none."""
    typed, config = flags.typed, flags.config_file
    # Of this package's defaults, only the dtype changes the figures. The others are for speed.
    if typed.model_args or model.model_args.get("dtype") != config.model_args.get("dtype"):
        implied = _implied_model_args(config)
        arguments = {key: value for key, value in model.model_args.items() if key not in implied}
        return replace(model, model_args=arguments)
    if typed.model or typed.batch_size or model.device != config.device:
        return replace(model, model_args={})
    return None


def _implied_model_args(config: ConfigFile) -> dict[str, Any]:
    """Return the keys of the file that lm-eval passes to the backend beside `model_args`."""
    arguments = config.model_dump(include={"max_batch_size", "trust_remote_code"})
    return {name: value for name, value in arguments.items() if value}


def _options_in(metadata: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in metadata.items() if key.lower().startswith("icl")}


def _names(keys: Iterable[str]) -> str:
    """Join the keys for a message, hiding any that may be a mistyped secret."""
    return ", ".join(sorted(key if is_argument_name(key) else "a key" for key in keys))
