"""Choosing the score files that a comparison tests, and the flags for any that it must make."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from lm_eval_icl_select._util.log import logger
from lm_eval_icl_select.core.example import DEFAULT_SCORE_SEED
from lm_eval_icl_select.core.options import Options
from lm_eval_icl_select.core.specs import ScoreSpec
from lm_eval_icl_select.errors import ScoresError
from lm_eval_icl_select.prompting.task import FewShotTask
from lm_eval_icl_select.scoring.loaded_model import LoadedModel
from lm_eval_icl_select.scoring.plan import requested_sizes
from lm_eval_icl_select.scoring.stored_flags import fill_flags, lookup_by_flags
from lm_eval_icl_select.selection.lookup import ScoreLookup, is_for_k, supports_k
from lm_eval_icl_select.selection.mismatch import mismatch
from lm_eval_icl_select.selectors import SELECTORS
from lm_eval_icl_select.storage.score_file import ScoreFile, StoredScores
from lm_eval_icl_select.storage.store import Store


class ComparedSelector(NamedTuple):
    """One selector of a template, with its scoring flags."""

    selector: str
    scoring: ScoreSpec
    stored: StoredScores | None = None
    """The score file to test. With None, the selector is scored first."""
    keeps_whole_pool: bool = False
    """Whether retrieval uses all spare rows, although `scoring` has another file's pool size."""


def compared_selectors(
    tasks: Sequence[FewShotTask], loaded: LoadedModel, spec: ScoreSpec, options: Options
) -> list[ComparedSelector]:
    """Return the selectors to compare on one template, with a `random` baseline for their rows.

    A selector with no score file takes the sizes of one that has, so that they share a table.
    """
    selecting = [task for task in tasks if task.template.selector != "random"]
    has_baseline = 0 < len(selecting) < len(tasks)
    selecting = selecting or list(tasks)
    files: dict[str, StoredScores | None] = dict.fromkeys(task.name for task in selecting)
    if options.icl_scores:
        files = {task.name: _pinned_file(task, loaded, spec, options) for task in selecting}
    elif not spec.has_explicit_length:
        files = {task.name: _stored_file(task, loaded, spec) for task in selecting}
    elif loaded.caps_whole_command and not spec.subsets:
        # Such a budget is a cap on the bill, and no reason to replace what `score` selected.
        for task in selecting:
            file = _stored_file(task, loaded, spec)
            files[task.name] = file if file and file.scores.is_chosen else None
    # The sizes in a file of retrieval over all rows are only defaults, so others take precedence.
    stored_scores = [file.scores for file in files.values() if file]
    stored_scores.sort(key=lambda scores: scores.only_retrieves)
    compared = []
    for task in selecting:
        file, scoring = files[task.name], spec
        keeps_whole_pool = spec.pool is None and (file is None or file.scores.made.whole_pool)
        if file and file.scores.only_retrieves:
            encoder = fill_flags(spec, file.scores, task).encoder
            scoring, file = fill_flags(replace(spec, encoder=encoder), stored_scores[0], task), None
        elif reference := file.scores if file else _closest(task, stored_scores):
            scoring = fill_flags(spec, reference, task)
        elif not options.icl_scores:
            scoring = _with_stored_sizes(selecting[0], loaded, spec)
        if not (scoring.metric or task.selector.has_metric):
            metrics = (scores.made.metric for scores in stored_scores if scores.made.metric)
            scoring = replace(scoring, metric=next(metrics, None))
        if spec.num_fewshot:  # The file may be a pinned ranking, which serves any k.
            scoring = replace(scoring, num_fewshot=spec.num_fewshot)
        is_testable = file and (options.icl_scores or _can_be_tested(task, loaded, file))
        testable = file if is_testable else None
        compared.append(
            ComparedSelector(task.template.selector, scoring, testable, keeps_whole_pool)
        )
    if not has_baseline:
        return compared
    # Once for each set of rows, since planning it again would repeat its warnings.
    by_rows = {_rows_and_metric(other.scoring): other.scoring for other in compared}
    if options.icl_scores:
        (random,) = (task for task in tasks if task not in selecting)
        for scoring in by_rows.values():
            _warn_of_other_pinned_pool(random, loaded, scoring, options)
    return [*(ComparedSelector("random", scoring) for scoring in by_rows.values()), *compared]


def _warn_of_other_pinned_pool(
    random: FewShotTask, loaded: LoadedModel, scoring: ScoreSpec, options: Options
) -> None:
    """Warn if `lm_eval`, given the same folder, would draw `random` from another pool."""
    if not Path(str(options.icl_scores)).expanduser().is_dir():
        return
    pinned = ScoreLookup(
        loaded.builder(random), loaded.named, options, scoring.num_fewshot
    ).in_use()
    theirs = random.splits.sizes.pool, DEFAULT_SCORE_SEED
    if pinned:
        theirs = pinned.scores.made.pool_flag, pinned.scores.made.score_seed
    if theirs != (requested_sizes(random, scoring).pool, scoring.seed_of_scoring):
        logger.warning(
            f"{random.requested_as} draws on the pinned prompt's pool here, and on another in "
            f"lm_eval with {options.icl_scores}. To make them agree, give that folder the score "
            "files that this command writes for random, in place of any that it has."
        )


def _rows_and_metric(scoring: ScoreSpec) -> object:
    return scoring.num_fewshot, scoring.pool, scoring.dev, scoring.score_seed, scoring.metric


def _pinned_file(
    task: FewShotTask, loaded: LoadedModel, spec: ScoreSpec, options: Options
) -> StoredScores | None:
    """Return the file that `icl_scores` gives the task, after checking that it can be tested."""
    lookup = ScoreLookup(loaded.builder(task), loaded.named, options, spec.num_fewshot)
    file = lookup.find()
    if file and task.selector.score:
        lookup.rows(file)
        if not supports_k(file.scores, spec.num_fewshot):
            raise ScoresError(
                f"{file.path} is one whole prompt of {file.scores.num_fewshot} examples. Leave out "
                f"--num_fewshot {spec.num_fewshot}, or pin a file that was scored at that k."
            )
    return file


def _stored_file(task: FewShotTask, loaded: LoadedModel, spec: ScoreSpec) -> StoredScores | None:
    """Return the file in use that matches the flags, or else one for other model settings."""
    if not Store(spec.dir).score_files(task.name, loaded.named, True):
        return None  # Without recognising the model, which may cost requests.
    lookup, k = lookup_by_flags(loaded, task, spec, spec.num_fewshot), spec.num_fewshot
    files = [lookup.in_use(), *lookup.model_files()]
    return next((file for file in files if file and (k is None or is_for_k(file.scores, k))), None)


def _with_stored_sizes(task: FewShotTask, loaded: LoadedModel, spec: ScoreSpec) -> ScoreSpec:
    """Return `spec` with the k, pool and dev of the file in use, even one of another metric."""
    any_run = replace(spec, metric=None, search_seed=None, warm_start=None)
    file = _stored_file(task, loaded, any_run)
    if file is None:
        return spec
    sizes = fill_flags(spec, file.scores, task)
    return replace(spec, num_fewshot=sizes.num_fewshot, pool=sizes.pool, dev=sizes.dev)


def _can_be_tested(task: FewShotTask, loaded: LoadedModel, file: StoredScores) -> bool:
    """Whether the file is usable, and matches the model's settings and the task's current data."""
    if not file.scores.is_usable or mismatch(loaded.builder(task), file.scores):
        return False
    return loaded.lookup(task).is_current(file)


def _closest(task: FewShotTask, stored_scores: Sequence[ScoreFile]) -> ScoreFile | None:
    """Return the scores to take flags from, preferring a selector that shares the task's runs."""
    needs = set(task.selector.needs)
    sharing = (scores for scores in stored_scores if needs & set(SELECTORS[scores.selector].needs))
    return next(sharing, next(iter(stored_scores), None))
