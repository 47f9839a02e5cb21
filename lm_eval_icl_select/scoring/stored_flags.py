"""Matching a command's flags with a score file, and filling in unset flags from that file."""

from __future__ import annotations

from dataclasses import replace

from lm_eval_icl_select.backends.fingerprint import public_name
from lm_eval_icl_select.core.specs import ScoreSpec
from lm_eval_icl_select.prompting.task import FewShotTask
from lm_eval_icl_select.retrieval.encoder import local_encoder_hash
from lm_eval_icl_select.retrieval.stored_encoder import stored_encoder
from lm_eval_icl_select.scoring.loaded_model import LoadedModel
from lm_eval_icl_select.selection.lookup import ScoreLookup, supports_k
from lm_eval_icl_select.selection.mismatch import has_metric
from lm_eval_icl_select.selectors import SELECTORS
from lm_eval_icl_select.storage.score_file import ScoreFile
from lm_eval_icl_select.storage.store import Store


def lookup_by_flags(
    loaded: LoadedModel, task: FewShotTask, spec: ScoreSpec, k: int | None
) -> ScoreLookup:
    """Return the lookup that `lm_eval` would do, limited to files that match the set flags."""
    return replace(
        loaded.lookup(task, k),
        accepts=lambda scores: supports_k(scores, k) and matches_flags(spec, scores, task),
    )


def matches_flags(spec: ScoreSpec, scores: ScoreFile, task: FewShotTask) -> bool:
    """Whether `scores` was made with each flag that `spec` sets, apart from k and the length."""
    provenance = scores.made
    metric = task.metric(spec.metric, []).name if spec.metric else None
    encoder = public_name(spec.encoder, True) if spec.encoder else None
    return (
        spec.pool in (None, scores.flags["pool"])
        and spec.dev in (None, provenance.dev_flag)
        and spec.score_seed in (None, provenance.score_seed)
        and task.set_aside == (provenance.set_aside or 0)
        and (not scores.is_search or spec.search_seed in (None, provenance.search_seed))
        and (not scores.is_search or spec.warm_start in (None, provenance.warm_start))
        and (
            not SELECTORS[scores.selector].has_metric
            or metric in (None, provenance.metric or "acc")
        )
        and (provenance.encoder is None or encoder in (None, provenance.encoder))
        and (
            not (encoder and provenance.encoder_hash)
            or local_encoder_hash(spec.encoder) == provenance.encoder_hash
        )
    )


def fill_flags(spec: ScoreSpec, scores: ScoreFile, task: FewShotTask) -> ScoreSpec:
    """Return `spec` with its unset flags taken from `scores`, which may be another selector's."""
    provenance, selector = scores.made, task.selector
    length = provenance.asked_subsets if scores.selector == task.template.selector else None
    if "subsets" in selector.needs:
        length = provenance.subsets
    if spec.budget or (length or 0) < 2 or not scores.is_usable:
        length = None
    encoder = spec.encoder
    # `similarity` and retrieval have different defaults, so neither takes the other's encoder.
    if encoder is None and selector.uses_encoder == SELECTORS[scores.selector].uses_encoder:
        encoder = stored_encoder(Store(spec.dir), scores)
    return replace(
        spec,
        num_fewshot=scores.num_fewshot,
        pool=spec.pool or provenance.pool_flag,
        dev=spec.dev or provenance.dev_flag,
        subsets=spec.subsets or length,
        metric=spec.metric or (provenance.metric if has_metric(task, provenance.metric) else None),
        score_seed=provenance.score_seed,
        search_seed=provenance.search_seed if spec.search_seed is None else spec.search_seed,
        encoder=encoder,
    )
