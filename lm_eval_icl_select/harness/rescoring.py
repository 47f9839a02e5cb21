"""The `icl-select score` command that an evaluation lacks."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lm_eval.api.registry import model_registry

from lm_eval_icl_select.harness.folders import is_installed
from lm_eval_icl_select.harness.models import is_hugging_face
from lm_eval_icl_select.harness.options import Options
from lm_eval_icl_select.harness.prompts import Prompter
from lm_eval_icl_select.harness.template import TemplateTask
from lm_eval_icl_select.identity import ModelIdentity
from lm_eval_icl_select.last_flags import last_encoder
from lm_eval_icl_select.scores import ScoreFile
from lm_eval_icl_select.shell import ModelSpec, command, format_flags
from lm_eval_icl_select.store import Store

_NOT_MODEL_ARGUMENTS = ("icl_", "version", "config_source")


def score_command(
    prompter: Prompter,
    model: ModelIdentity,
    options: Options,
    k: int | None,
    like: ScoreFile | None,
    changes: Mapping[str, object],
) -> str:
    task, lm = prompter.task, prompter.lm
    metadata = task.config.metadata or {}
    source = Path(metadata.get("config_source", "inline"))
    flags: dict[str, object] = {
        "tasks": task.requested_as,
        "include_path": source.parent if source.is_file() and not is_installed(source) else None,
        "num_fewshot": k,
        **(_flags_of(like, task, k, Store(options.icl_dir)) if like else {}),
        "set_aside": options.icl_set_aside or None,
        "confirm_run_unsafe_code": bool(getattr(task, "UNSAFE_CODE", False)),
        "dir": options.icl_dir,
        **format_flags(prompter.format),
        **changes,
    }
    line = command("icl-select score", _model_spec(lm, model, metadata), flags)
    if is_hugging_face(lm) and not isinstance(lm.pretrained, str):
        line += "\n  For a model held in memory, pass the LM to lm_eval_icl_select.score."
    return line


def _flags_of(
    scores: ScoreFile, task: TemplateTask, k: int | None, store: Store
) -> dict[str, object]:
    """Without those that are the task's defaults."""
    made = scores.made
    default_k = scores.num_fewshot == task.template.num_fewshot or made.reduced_from
    flags_path = store.flags_path(scores.identity, task.template.name)
    return scores.flags | {
        "num_fewshot": k or (None if default_k else scores.num_fewshot),
        "pool": made.pool_flag if made.pool_flag != task.splits.sizes.pool else None,
        "dev": made.dev_flag if made.dev_flag != task.splits.sizes.dev else None,
        "encoder": made.encoder and (last_encoder(flags_path) or made.encoder),
        **({} if made.complete else {"subsets": None}),
    }


def _model_spec(lm: Any, model: ModelIdentity, metadata: Mapping[str, Any]) -> ModelSpec:
    """lm-eval merges `model_args` into the metadata, unless it was given a loaded model."""
    arguments = {
        key: value
        for key, value in metadata.items()
        if not str(key).startswith(_NOT_MODEL_ARGUMENTS)
    }
    if not arguments.keys() & {"pretrained", "model", "base_url"}:
        source = getattr(lm, "pretrained", None)
        arguments = {"pretrained": source if isinstance(source, str) else model.name, **arguments}
    names = [name for name, backend in model_registry.items() if backend is type(lm)]
    return ModelSpec(
        "hf" if lm is None or is_hugging_face(lm) else next(iter(names), "BACKEND"), arguments
    )
