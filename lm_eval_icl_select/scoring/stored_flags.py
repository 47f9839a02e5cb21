"""Match a command's scoring flags with a score file, and take from it those that are left out."""

from __future__ import annotations

from dataclasses import replace

from lm_eval_icl_select.backends.fingerprint import public_name
from lm_eval_icl_select.core.specs import DEFAULT_ENCODER, ScoreSpec
from lm_eval_icl_select.prompting.task import FewShotTask
from lm_eval_icl_select.scoring.loaded_model import LoadedModel
from lm_eval_icl_select.selection.lookup import ScoreLookup, serves
from lm_eval_icl_select.selection.mismatch import has_metric
from lm_eval_icl_select.selectors import SELECTORS
from lm_eval_icl_select.storage.flags_file import encoder_path
from lm_eval_icl_select.storage.score_file import ScoreFile
from lm_eval_icl_select.storage.store import Store


def lookup_by_flags(
    loaded: LoadedModel, task: FewShotTask, given: ScoreSpec, k: int | None
) -> ScoreLookup:
    """The lookup that `lm_eval` would do, limited to files that agree with the flags given."""
    return replace(
        loaded.lookup(task, k),
        accepts=lambda scores: serves(scores, k) and agrees(given, scores, task),
    )


def agrees(given: ScoreSpec, scores: ScoreFile, task: FewShotTask) -> bool:
    """Whether the file was made with each flag that is given, apart from k and the length."""
    made = scores.made
    metric = given.metric and task.metric(given.metric, []).name
    return (
        given.pool in (None, made.pool_flag)
        and given.dev in (None, made.dev_flag)
        and given.score_seed in (None, made.score_seed)
        and task.set_aside == (made.set_aside or 0)
        and (not scores.is_search or given.search_seed in (None, made.search_seed))
        and (not scores.is_search or given.warm_start in (None, made.warm_start))
        and (not SELECTORS[scores.selector].has_metric or metric in (None, made.metric or "acc"))
        and (
            made.encoder is None
            or public_name(given.encoder, True) in (DEFAULT_ENCODER, made.encoder)
        )
    )


def filled_from(given: ScoreSpec, scores: ScoreFile, task: FewShotTask) -> ScoreSpec:
    """`given`, with the flags that it leaves out as they are in `scores`, of any selector."""
    made, selector = scores.made, task.selector
    length = made.asked_subsets if scores.selector == task.template.selector else None
    if "subsets" in selector.needs:
        length = made.subsets
    if given.budget or (length or 0) < 2 or not scores.is_usable:
        length = None
    encoder = given.encoder
    if encoder == DEFAULT_ENCODER:
        flags_path = Store(given.dir).flags_path(scores.identity, task.template.name)
        encoder = encoder_path(flags_path, made.encoder) or DEFAULT_ENCODER
    return replace(
        given,
        num_fewshot=scores.num_fewshot,
        pool=given.pool or made.pool_flag,
        dev=given.dev or made.dev_flag,
        subsets=given.subsets or length,
        metric=given.metric or (made.metric if has_metric(task, made.metric) else None),
        score_seed=made.score_seed,
        search_seed=made.search_seed if given.search_seed is None else given.search_seed,
        encoder=encoder,
    )
