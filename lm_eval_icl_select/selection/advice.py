"""Advice for error messages about a task with too few rows. Each fix is first tried on the data."""

from __future__ import annotations

from lm_eval_icl_select.core.example import DEFAULT_SCORE_SEED
from lm_eval_icl_select.prompting.task import FewShotTask


def smallest_pool(task: FewShotTask, k: int) -> int:
    """Return the smallest pool that the task's selector can score at `k`."""
    # A subset that holds the whole pool has nothing to be compared with.
    return k + 1 if "subsets" in task.selector.needs else k


def largest_pool(task: FewShotTask, wanted: int) -> int:
    """Return the largest pool up to `wanted` that the task can fill, leaving any needed dev row."""
    rows = task.splits.draw(wanted, 1, DEFAULT_SCORE_SEED, task.draws_by_label)
    if rows.dev or not task.selector.uses_dev:
        return len(rows.pool)
    return len(rows.pool) - 1


def how_to_fill_prompts(task: FewShotTask, k: int) -> str:
    """Return advice for a pool that is too small for prompts of `k` examples."""
    min_pool = smallest_pool(task, k)
    if (max_pool := largest_pool(task, min_pool)) >= min_pool:
        return f"Pass a --pool of {min_pool} or more, or a smaller --num_fewshot."
    source = "fewshot_config.samples" if task.has_fixed_samples else "data"
    limit = f"Its {source} has only {max_pool} rows that can be examples."
    if (largest_k := max_pool - (min_pool - k)) < 1:
        return f"{limit} Add rows there."
    return f"{limit} Add rows there, or pass --num_fewshot {largest_k} or less."


def how_to_get_dev_rows(task: FewShotTask) -> str:
    """Return advice for a task that has no rows left for a dev set."""
    fixes = []
    if task.splits.draw(1, 1, DEFAULT_SCORE_SEED, task.draws_by_label).dev:
        fixes.append("pass a smaller --pool")
    if task.is_plus:
        fixes.append("take rows from the test set with --set_aside N")
    return f"To get some, {', or '.join(fixes) or 'add labelled rows to its data'}."
