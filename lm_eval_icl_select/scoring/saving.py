"""Saving a job's score file, and warning when that changes the prompt that `lm_eval` uses."""

from __future__ import annotations

from contextlib import suppress

from lm_eval_icl_select._util.log import logger
from lm_eval_icl_select.core.example import DEFAULT_SCORE_SEED
from lm_eval_icl_select.errors import ScoresError, StorageError
from lm_eval_icl_select.scoring.plan import ScoringJob
from lm_eval_icl_select.selection.lookup import supports_k
from lm_eval_icl_select.selection.pooling import applicable_lookup
from lm_eval_icl_select.selection.score_command import score_command
from lm_eval_icl_select.storage.score_file import ScoreFile, StoredScores


def save_and_use(job: ScoringJob, scores: ScoreFile) -> StoredScores:
    """Save the result of `score`, and make it the file that `lm_eval` uses.

    One exception: if the file in use is a longer run of the same experiment, it stays in use,
    unless `--subsets` or `--budget` was given.
    """
    before = _in_use(job)
    at_k = before.get(job.k)
    if at_k and not job.spec.has_explicit_length and _is_longer_run(job, at_k, scores):
        logger.info("%s: keeping the longer run in use (%s).", scores.task, at_k.scores.summary)
        scores = at_k.scores.model_copy(update={"is_chosen": True, "created": scores.created})
    stored = job.planner.store.save(scores)
    _warn_if_file_changed(job, before)
    return stored


def save_compared(job: ScoringJob, scores: ScoreFile, varies_score_seed: bool) -> StoredScores:
    """Save scores that `compare` made. `lm_eval` uses them only if it has no up-to-date file."""
    before = _in_use(job)
    at_k = before.get(job.k)
    is_own = at_k is not None and at_k.scores.task == scores.task
    is_outdated = bool(at_k and is_own and not _is_up_to_date(job, at_k))
    changes = {"is_chosen": is_outdated}
    if at_k and at_k.scores.experiment == scores.experiment:
        changes["balanced"] = at_k.scores.balanced  # Test the rule that lm_eval applies.
    stored = job.planner.store.save(scores.model_copy(update=changes))
    _warn_if_file_changed(job, before)
    in_use, defaults = _in_use(job).get(job.k), (job.task.splits.sizes.pool, DEFAULT_SCORE_SEED)
    is_default = (scores.made.pool_flag, scores.made.score_seed) == defaults
    if job.retrieval_pool:
        is_default = job.is_whole_pool and not (job.spec.encoder and scores.made.encoder)
    has_default_k = job.spec.num_fewshot in (None, job.task.template.num_fewshot)
    is_default = is_default and has_default_k and not job.task.members
    if not (before or job.task.selector.score or is_default):
        logger.warning(
            f"{scores.task} now has the settings compared here ({scores.summary}). To go back "
            f"to its default, delete {stored.path}"
        )
    if in_use and not _select_alike(in_use, stored) and not varies_score_seed:
        logger.warning(
            f"{scores.task}: at k={job.k} lm_eval still uses {describe(in_use)}, and not the "
            f"scores compared here ({scores.summary}). {_switch_advice(job, stored, 'switch')}"
        )
    return stored


def describe(stored: StoredScores) -> str:
    """Return a score file's path and summary, for a message."""
    return f"{stored.path} ({stored.scores.summary})"


def _in_use(job: ScoringJob) -> dict[int | None, StoredScores]:
    """Return the files that `lm_eval` uses, by k: with no --num_fewshot, and with the job's."""
    # Scoring again is the way to repair a damaged file, or to replace that of a lost group.
    with suppress(StorageError, ScoresError):
        task = job.task.members[0] if job.task.members else job.task
        files = {k: applicable_lookup(job.loaded.lookup(task, k)).in_use() for k in (None, job.k)}
        return {k: file for k, file in files.items() if file and supports_k(file.scores, k)}
    return {}


def _is_up_to_date(job: ScoringJob, stored: StoredScores) -> bool:
    return stored.scores.is_usable and job.lookup.is_current(stored)


def _select_alike(first: StoredScores, second: StoredScores) -> bool:
    """Whether two files of one task and k are known to give the same prompts."""
    if first.scores.only_retrieves and first.scores.task == second.scores.task:
        return first.scores.picking_rule == second.scores.picking_rule
    return first.path == second.path


def _is_longer_run(job: ScoringJob, stored: StoredScores, scores: ScoreFile) -> bool:
    """Whether `stored` is an up-to-date, longer run of the same experiment as `scores`."""
    is_same_experiment = stored.scores.experiment == scores.experiment
    is_longer = stored.scores.length > scores.length
    return is_same_experiment and is_longer and job.lookup.is_current(stored)


def _warn_if_file_changed(job: ScoringJob, before: dict[int | None, StoredScores]) -> None:
    """Warn for each file in `before` that `lm_eval` no longer uses."""
    after, reported = _in_use(job), set()
    for k, old in before.items():
        new = after.get(k, old)
        # A file of `compare` only stood in at other k's, so a file for that k displaces nothing.
        is_stand_in = not old.scores.is_chosen and k not in (None, old.scores.num_fewshot)
        if old.path != new.path and old.path not in reported and not is_stand_in:
            reported.add(old.path)
            # One line serves all the members of a group that leaves its pooled selection.
            name, replacement = job.task.name, describe(new)
            if old.scores.made.members and job.task.group and not new.scores.made.members:
                name, replacement = job.task.group, "a selection for each task"
            task = f"{name} at k={k}" if k else name
            logger.warning(
                f"{task} now uses {replacement} in place of {describe(old)}, which is kept. "
                f"{_switch_advice(job, old, 'go back')}"
            )


def _switch_advice(job: ScoringJob, stored: StoredScores, action: str) -> str:
    """Return a sentence that says how to make `lm_eval` use `stored`."""
    scores, provenance = stored.scores, stored.scores.made
    if scores.task != job.task.name:
        return f"To {action}, give lm_eval --metadata icl_pooled={bool(provenance.members)}"
    by_name = f"give lm_eval --metadata icl_scores={stored.path}"
    if provenance.search_seed is None:
        can_repeat = provenance.complete or bool(provenance.subsets)
    else:
        can_repeat = bool(provenance.budget or (provenance.complete and provenance.asked_subsets))
    if not can_repeat:
        return f"To {action}, {by_name}"
    changes = {name: scores.flags[name] for name in ("subsets", "warm_start")}
    if not (provenance.complete and provenance.asked_subsets):
        changes["budget"] = provenance.budget  # With no length, a longer run would stay in use.
    lookup, k, model = job.lookup, scores.num_fewshot, job.loaded.spec
    line = score_command(lookup.builder, lookup.model, lookup.options, k, scores, changes, model)
    return f"To {action}, {by_name}, or run:\n{line}"
