"""The warning, given before any scoring, that a task has too few rows to select examples with."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable

from lm_eval_icl_select._util.log import logger
from lm_eval_icl_select.scoring.plan import ScoringJob
from lm_eval_icl_select.selection import advice

# With fewer dev rows, the 95% interval of an accuracy is wider than 20 points each way.
MIN_DEV_ROWS = 24


def warn_of_few_rows(jobs: Iterable[ScoringJob]) -> None:
    """Log one warning for each task or group whose pool or dev set is too small."""
    by_name = defaultdict(list)
    for job in jobs:
        by_name[job.task.requested_as, job.k].append(job)
    for (name, _), group in by_name.items():
        if not (small := [job for job in group if _has_small_pool(job) or _has_small_dev(job)]):
            continue
        worst = min(small, key=lambda job: (not _has_small_pool(job), len(job.planner.rows.dev)))
        subject = name
        if (total := len({job.task for job in group})) > 1:
            count = len({job.task for job in small})
            subject = f"{name}: {count} of its {total} tasks have too few rows to select with. "
            subject += worst.task.template.title
        logger.warning("%s has %s %s", subject, _shortage(worst), _fix(worst))


def _has_small_pool(job: ScoringJob) -> bool:
    selector = job.task.selector
    selects = bool(selector.score or selector.retrieves)
    return selects and len(job.retrieval_pool or job.planner.rows.pool) <= job.k


def _has_small_dev(job: ScoringJob) -> bool:
    """Whether the data, and not `--dev`, has made the dev set too small."""
    size = len(job.planner.rows.dev)
    return job.task.selector.has_metric and size < MIN_DEV_ROWS and size != job.spec.dev


def _shortage(job: ScoringJob) -> str:
    pool, dev = len(job.retrieval_pool or job.planner.rows.pool), len(job.planner.rows.dev)
    if _has_small_pool(job):
        return f"a pool of {pool} for prompts of {job.k} examples, so only their order is selected."
    return f"a pool of {pool} and {dev} dev rows, so the selection will be mostly noise."


def _fix(job: ScoringJob) -> str:
    task = job.task
    if pooling := advice.how_to_pool(task):
        return pooling.strip()
    if _has_small_pool(job):
        return advice.how_to_enlarge_pool(task, job.k + 1, job.k)
    return advice.how_to_get_dev_rows(task, MIN_DEV_ROWS, advice.smallest_pool(task, job.k) + 1)
