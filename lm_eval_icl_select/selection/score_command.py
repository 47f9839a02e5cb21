"""Builds the `icl-select score` command to suggest when an evaluation has no usable scores."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lm_eval.api.registry import model_registry

from lm_eval_icl_select._util.folders import is_installed
from lm_eval_icl_select.backends.info import backend_info
from lm_eval_icl_select.core.identity import ModelIdentity
from lm_eval_icl_select.core.options import Options
from lm_eval_icl_select.core.shell import ModelSpec, task_command
from lm_eval_icl_select.prompting.builder import PromptBuilder
from lm_eval_icl_select.prompting.task import FewShotTask
from lm_eval_icl_select.retrieval.stored_encoder import stored_encoder
from lm_eval_icl_select.selection.mismatch import has_metric
from lm_eval_icl_select.storage.flags_file import last_model
from lm_eval_icl_select.storage.score_file import ScoreFile
from lm_eval_icl_select.storage.store import Store


def score_command(
    builder: PromptBuilder,
    model: ModelIdentity,
    options: Options,
    k: int | None,
    based_on: ScoreFile | None,
    changes: Mapping[str, object],
    spec: ModelSpec | None = None,
) -> str:
    """Return the `icl-select score` command that makes scores for the evaluation of `builder`.

    Args:
        builder: The evaluation's prompt builder, which has its task, model and prompt format.
        model: The model's identity.
        options: The evaluation's `icl_` options.
        k: The number of examples, if the user gave one.
        based_on: A score file whose sizes and seeds the command repeats.
        changes: Flags that override those of `based_on`.
        spec: The flags that load the model, if they are known.
    """
    task, lm, store = builder.task, builder.lm, Store(options.icl_dir)
    source = Path((task.config.metadata or {}).get("config_source", "inline"))
    copied_flags = _flags_to_repeat(based_on, task, k, store) if based_on else {}
    if lm is None:
        spec = last_model(store.flags_path(model, task.template.name))
    line = task_command(
        "icl-select score",
        spec or model_spec_of(lm, model, builder.model_args),
        task.requested_as,
        {"num_fewshot": k, "pooled": bool(task.members), **copied_flags, **changes},
        include_path=source.parent if source.is_file() and not is_installed(source) else None,
        dir=options.icl_dir,
        set_aside=options.icl_set_aside,
        gen_kwargs=task.gen_kwargs,
        chat=builder.format,
        unsafe_code=task.is_unsafe,
    )
    if builder.backend.in_memory_name:
        line += "\n  For a model held in memory, pass the LM to lm_eval_icl_select.score."
    return line


def model_spec_of(lm: Any, model: ModelIdentity, arguments: Mapping[str, Any] | None) -> ModelSpec:
    """Return the spec that loads `lm` again. If `arguments` is None, they are read from `lm`."""
    if arguments is None:
        arguments = _arguments_of(lm, model)
    names = [name for name, backend in model_registry.items() if backend is type(lm)]
    is_hugging_face = lm is None or backend_info(lm).is_hugging_face
    stock_name = getattr(lm, "stock_name", None) or next(iter(names), "BACKEND")
    backend = "hf" if is_hugging_face else stock_name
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


def _flags_to_repeat(
    scores: ScoreFile, task: FewShotTask, k: int | None, store: Store
) -> dict[str, object]:
    """Return the flags that made `scores`, leaving out those that equal the task's defaults."""
    provenance = scores.made
    is_default_k = scores.num_fewshot == task.template.num_fewshot or provenance.reduced_from
    is_default_pool = provenance.pool_flag == task.splits.sizes.pool and not task.selector.retrieves
    return scores.flags | {
        "num_fewshot": k or (None if is_default_k else scores.flags["num_fewshot"]),
        "pool": None if is_default_pool else scores.flags["pool"],
        "dev": provenance.dev_flag if provenance.dev_flag != task.splits.sizes.dev else None,
        "encoder": stored_encoder(store, scores) if provenance.encoder else None,
        "metric": provenance.metric if has_metric(task, provenance.metric) else None,
        # The subsets that the warm start copied were measured for another evaluation.
        "warm_start": None,
        "budget": None,
        **({} if provenance.complete else {"subsets": provenance.asked_subsets}),
    }
