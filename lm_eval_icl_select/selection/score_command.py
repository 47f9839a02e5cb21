"""The `icl-select score` command that an evaluation lacks."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lm_eval.api.registry import model_registry

from lm_eval_icl_select._util.folders import is_installed
from lm_eval_icl_select.backends.info import backend_info
from lm_eval_icl_select.core.identity import ModelIdentity
from lm_eval_icl_select.core.options import Options
from lm_eval_icl_select.core.shell import ModelSpec, as_argument, command, format_flags
from lm_eval_icl_select.prompting.builder import PromptBuilder
from lm_eval_icl_select.prompting.task import FewShotTask
from lm_eval_icl_select.selection.mismatch import has_metric
from lm_eval_icl_select.storage.flags_file import encoder_path, last_model
from lm_eval_icl_select.storage.score_file import ScoreFile
from lm_eval_icl_select.storage.store import Store


def score_command(
    builder: PromptBuilder,
    model: ModelIdentity,
    options: Options,
    k: int | None,
    like: ScoreFile | None,
    changes: Mapping[str, object],
    spec: ModelSpec | None = None,
) -> str:
    """With the sizes of `like`, and then `changes`. `spec` names the model, if that is known."""
    task, lm, store = builder.task, builder.lm, Store(options.icl_dir)
    source = Path((task.config.metadata or {}).get("config_source", "inline"))
    flags: dict[str, object] = {
        "tasks": task.requested_as,
        "include_path": source.parent if source.is_file() and not is_installed(source) else None,
        "num_fewshot": k,
        **(_flags_of(like, task, k, store) if like else {}),
        "gen_kwargs": as_argument(task.gen_kwargs),
        "set_aside": options.icl_set_aside or None,
        "confirm_run_unsafe_code": task.is_unsafe,
        "dir": options.icl_dir,
        **format_flags(builder.format),
        **changes,
    }
    if lm is None:
        spec = last_model(store.flags_path(model, task.template.name))
    line = command("icl-select score", spec or model_spec_of(lm, model, builder.model_args), flags)
    if builder.backend.in_memory_name:
        line += "\n  For a model held in memory, pass the LM to lm_eval_icl_select.score."
    return line


def model_spec_of(lm: Any, model: ModelIdentity, arguments: Mapping[str, Any] | None) -> ModelSpec:
    """The flags that load `lm` again. Without its `arguments`, they are read from `lm` itself."""
    if arguments is None:
        arguments = _arguments_of(lm, model)
    names = [name for name, backend in model_registry.items() if backend is type(lm)]
    backend = (
        "hf" if lm is None or backend_info(lm).is_hugging_face else next(iter(names), "BACKEND")
    )
    return ModelSpec(backend, {k: v for k, v in arguments.items() if not k.startswith("icl_")})


def _arguments_of(lm: Any, model: ModelIdentity) -> dict[str, Any]:
    attributes = vars(lm) if lm else {}
    names = ("pretrained", "model", "base_url", "peft", "delta", "think_end_token")
    arguments = {name: attributes[name] for name in names if isinstance(attributes.get(name), str)}
    if not arguments.keys() & {"pretrained", "model"}:
        arguments = {"pretrained": model.name, **arguments}
    if model.weights.revision:
        arguments["revision"] = model.weights.revision
    return arguments


def _flags_of(
    scores: ScoreFile, task: FewShotTask, k: int | None, store: Store
) -> dict[str, object]:
    """Without those that are the task's defaults."""
    made = scores.made
    default_k = scores.num_fewshot == task.template.num_fewshot or made.reduced_from
    flags_path = store.flags_path(scores.identity, task.template.name)
    return scores.flags | {
        "num_fewshot": k or (None if default_k else scores.num_fewshot),
        "pool": made.pool_flag if made.pool_flag != task.splits.sizes.pool else None,
        "dev": made.dev_flag if made.dev_flag != task.splits.sizes.dev else None,
        "encoder": made.encoder and encoder_path(flags_path, made.encoder),
        "metric": made.metric if has_metric(task, made.metric) else None,
        # The subsets that it copied were measured for another evaluation.
        "warm_start": None,
        "budget": None,
        **({} if made.complete else {"subsets": made.asked_subsets}),
    }
