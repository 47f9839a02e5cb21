"""Advice for error messages about a task with too few rows. Each fix is first tried on the data."""

from __future__ import annotations

from lm_eval_icl_select.core.example import DEFAULT_SCORE_SEED
from lm_eval_icl_select.errors import UsageError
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
    return how_to_enlarge_pool(task, smallest_pool(task, k), k)


def how_to_enlarge_pool(task: FewShotTask, min_pool: int, k: int) -> str:
    """Return advice for a pool that needs `min_pool` rows at this k."""
    # A pool of exactly k leaves only the order to select.
    if (max_pool := largest_pool(task, k + 1)) >= min_pool:
        return f"Pass a --pool of {max_pool} or more, or a smaller --num_fewshot."
    source = "fewshot_config.samples" if task.has_fixed_samples else "data"
    fix = f"Its {source} has only {max_pool} rows that can be examples. Add rows there"
    if (largest_k := max_pool - (min_pool - k)) >= 1:
        fix += f", or pass --num_fewshot {largest_k} or less"
        if max_pool > task.splits.sizes.pool:
            fix += f" with --pool {max_pool}"
    return f"{fix}.{how_to_pool(task)}"


def how_to_get_dev_rows(task: FewShotTask, wanted: int = 1, min_pool: int = 1) -> str:
    """Return advice for a task with fewer than `wanted` rows left for a dev set."""
    fixes = []
    drawn = task.splits.draw(min_pool, wanted, DEFAULT_SCORE_SEED, task.draws_by_label)
    if len(drawn.dev) == wanted:
        fixes.append("pass a smaller --pool" + (f" and --dev {wanted}" if wanted > 1 else ""))
    if task.is_plus:
        fixes.append("take rows from the test set with --set_aside N")
    steps = ", or ".join(fixes) or "add labelled rows to its data"
    return f"To get more rows, {steps}.{how_to_pool(task)}"


def how_to_pool(task: FewShotTask) -> str:
    """Return a sentence that suggests `--pooled`, or "" if that would give no more rows."""
    if not (task.is_plus and task.group):
        return ""
    try:
        pooled = task.pooled_with(task.group)
        if len(pooled.members) < 2:
            return ""
        pool, dev = pooled.splits.sizes
    except UsageError:
        return ""
    return (
        f" With --pooled, the tasks of {task.group} share one pool of {pool} rows and one dev set "
        f"of {dev}."
    )
