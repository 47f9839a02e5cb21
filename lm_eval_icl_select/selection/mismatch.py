"""The reasons why a score file of the right model may not apply to an evaluation.

Each reason completes the sentence "FILE was made ...". None means that there is no difference.
"""

from __future__ import annotations

from lm_eval_icl_select.errors import UsageError
from lm_eval_icl_select.prompting.builder import PromptBuilder
from lm_eval_icl_select.prompting.objective import metric_code_hash, objective_hash
from lm_eval_icl_select.prompting.task import FewShotTask
from lm_eval_icl_select.storage.score_file import Provenance, ScoreFile


def mismatch(builder: PromptBuilder, scores: ScoreFile) -> str | None:
    """Return the first reason why `scores` does not apply, or None if it does."""
    return (
        format_mismatch(builder, scores)
        or objective_mismatch(builder.task, scores.made)
        or _other_generation(builder.task, scores.made)
        or _other_model_settings(builder, scores.made)
        or _other_tokenisation(builder, scores)
    )


def format_mismatch(builder: PromptBuilder, scores: ScoreFile) -> str | None:
    """Return a reason if the chat template or the system instruction differs."""
    # The file of `random` or of a retrieval selector is only a pool, which suits any format.
    if not scores.made.runs or scores.prompt_format == builder.format:
        return None
    return f"with {scores.prompt_format}, and this evaluation has {builder.format}"


def objective_mismatch(task: FewShotTask, provenance: Provenance) -> str | None:
    """Return a reason if the task's metric or YAML generation settings have changed.

    `--gen_kwargs` is ignored here, and is compared in `_other_generation`.
    """
    if provenance.objective is None or _is_predict_only(task):
        return None
    if not has_metric(task, provenance.metric):
        return f"for the metric {provenance.metric or 'acc'}, which {task.name} does not have here"
    generations = (task.config.generation_kwargs, task.generation_with(provenance.gen_kwargs))
    hashes = (objective_hash(task, provenance.metric, settings) for settings in generations)
    if provenance.objective not in hashes:
        return f"for another objective: the metric, filter or generation of {task.name} changed"
    if provenance.helpers and provenance.helpers != metric_code_hash(task):
        return f"for another objective: code that computes the metric of {task.name} changed"
    return None


def has_metric(task: FewShotTask, name: str | None) -> bool:
    """Return whether the task has the named metric. None stands for `acc`."""
    try:
        task.metric(name or "acc", [])
    except UsageError:
        return False
    return True


def _is_predict_only(task: FewShotTask) -> bool:
    return "bypass" in task.lm_eval_task.aggregation()


def _other_generation(task: FewShotTask, provenance: Provenance) -> str | None:
    objective, new = provenance.objective, task.config.generation_kwargs or {}
    if objective is None:
        return None
    if not _is_predict_only(task) and objective == objective_hash(task, provenance.metric, new):
        return None
    old = task.generation_with(provenance.gen_kwargs)
    names = [name for name in {**new, **old} if new.get(name) != old.get(name)]
    changes = (f"{name} was {old.get(name)!r} and is now {new.get(name)!r}" for name in names)
    return f"with other --gen_kwargs: {', '.join(changes)}" if names else None


def _other_model_settings(builder: PromptBuilder, provenance: Provenance) -> str | None:
    if builder.lm is None or provenance.model_settings is None:
        return None
    names = provenance.model_settings.differences(builder.model_settings)
    if names == ["generation_config"]:
        return "with another generation_config of the model"
    return f"with another {', '.join(names)} in --model_args" if names else None


def _other_tokenisation(builder: PromptBuilder, scores: ScoreFile) -> str | None:
    stored, texts = scores.made.tokenisation, (example.text for example in scores.examples)
    if stored is None or (current := builder.tokenisation(texts)) is None:
        return None
    if current.texts != stored.texts:
        return "with another tokenisation: check tokenizer and add_bos_token in --model_args"
    if current.bos_tokens is None or stored.bos_tokens in (None, current.bos_tokens):
        return None
    needs_more = (stored.bos_tokens or 0) > current.bos_tokens
    return (
        f"with {stored.bos_tokens} BOS tokens before each prompt, and this evaluation has "
        f"{current.bos_tokens}. To match it, set add_bos_token={needs_more} in --model_args"
    )
