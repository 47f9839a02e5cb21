"""The rule for whether a task uses its own selection or that of a pooled group."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from lm_eval_icl_select._util.log import logger
from lm_eval_icl_select.core.identity import ModelIdentity
from lm_eval_icl_select.core.options import Options
from lm_eval_icl_select.prompting.pooled_task import why_not_poolable
from lm_eval_icl_select.prompting.task import FewShotTask
from lm_eval_icl_select.selection.lookup import ScoreLookup, is_for_k
from lm_eval_icl_select.storage.pinned import pinned_files
from lm_eval_icl_select.storage.store import Store


def applicable_lookup(
    lookup: ScoreLookup, identified: Callable[[ScoreLookup], ScoreLookup] = lambda lookup: lookup
) -> ScoreLookup:
    """Return `lookup`, or the same lookup for the pooled group whose selection the task uses.

    Of the task's own file and a pooled one, the later applies, unless `icl_pooled` decides.

    Args:
        lookup: The lookup of the task as it was named.
        identified: A function that settles a lookup's model identity, for a server.
    """
    task, is_pooled = lookup.builder.task, lookup.options.icl_pooled
    if is_pooled is False or not task.is_plus or task.members:
        return identified(lookup)
    if is_pooled and task.group:
        return identified(_for_group(lookup, task.group))
    names = scored_groups(task, lookup.options, lookup.model)
    groups = [_for_group(lookup, name) for name in names]
    # A group may override the template that its member has when it is run alone.
    candidates = [group for group in groups if not why_not_poolable([task, group.builder.task])]
    if is_pooled and not candidates:
        logger.warning("%s is not pooled, because it was not named through a group.", task.name)
    if not (is_pooled and candidates):
        candidates.insert(0, lookup)
    candidates = [identified(candidate) for candidate in candidates]
    return max(candidates, key=_preference) if len(candidates) > 1 else candidates[0]


def scored_groups(task: FewShotTask, options: Options, model: ModelIdentity | None) -> list[str]:
    """Return the names of the task's pooled groups that have a file for this model, or for any."""
    if options.icl_scores:
        files = pinned_files(options.icl_scores, task.name)
    else:
        files = Store(options.icl_dir).pooled_files(task.name, model, skip_damaged=model is None)
        files = [file for file in files if not model or file.scores.identity.may_be_same_as(model)]
    pooled = (file.scores for file in files if task.name in file.scores.made.members)
    return list(dict.fromkeys(scores.task for scores in pooled))


def _for_group(lookup: ScoreLookup, name: str) -> ScoreLookup:
    pooled = lookup.builder.task.pooled_with(name)
    return replace(lookup, builder=replace(lookup.builder, task=pooled))


def _preference(lookup: ScoreLookup) -> tuple[bool, bool, tuple[bool, float]]:
    """A sort key. With no suitable file, a lookup that can say why its file is unsuitable wins."""
    if file := lookup.in_use():
        return True, is_for_k(file.scores, lookup.explicit_k), file.scores.precedence
    return False, not lookup.options.icl_scores and bool(lookup.model_files()), (False, 0)
