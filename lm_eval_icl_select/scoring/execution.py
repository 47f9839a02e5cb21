"""Carrying out the runs of scoring jobs within one budget."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

from lm_eval_icl_select._util.workers import WorkerPool
from lm_eval_icl_select.backends.meter import Meter
from lm_eval_icl_select.errors import IclSelectError, WorkerError
from lm_eval_icl_select.scoring.allocation import budget_for_runs
from lm_eval_icl_select.scoring.budget import Budget
from lm_eval_icl_select.scoring.loaded_model import LoadedModel
from lm_eval_icl_select.scoring.parallel_searches import search_in_parallel
from lm_eval_icl_select.scoring.plan import ScoringJob, distinct_runs
from lm_eval_icl_select.scoring.results import scores_from_logs
from lm_eval_icl_select.storage.flags_file import Flags, last_flags, write_flags
from lm_eval_icl_select.storage.run_log import extend_log, read_log
from lm_eval_icl_select.storage.score_file import ScoreFile

Saved = TypeVar("Saved")


class Interrupted(KeyboardInterrupt):
    """Ctrl-C during scoring.

    If a search was under way, `written` holds the score files saved for its best prompt so far.
    """

    def __init__(self, written: list[Any]) -> None:
        super().__init__()
        self.written = written


def score_jobs(
    jobs: Sequence[ScoringJob],
    save: Callable[[ScoringJob, ScoreFile], Saved],
    budget: Budget,
    workers: WorkerPool,
    is_comparison: bool = False,
) -> Iterator[tuple[ScoringJob, Saved | IclSelectError]]:
    """Carry out the jobs' runs, and yield each job as soon as its runs are done or one fails.

    Each job is paired with its error, or with the result of calling `save` on its scores. A run
    that several jobs need is made once. Each run gets an equal share of the remaining budget.

    `compare` sets `is_comparison`, which has two effects. A log that another command is writing is
    waited for. And Ctrl-C saves no score file, because the next `compare` would evaluate that
    unfinished file instead of resuming the run.
    """
    runs, whole = distinct_runs(jobs), budget
    if runs:
        budget = budget_for_runs(budget, jobs[0].loaded, runs.values())
    record_model(jobs)
    waiting = {job: set(job.logs) for job in jobs}
    budgets: dict[Path, Budget] = {}

    def finished() -> Iterator[tuple[ScoringJob, Saved | IclSelectError]]:
        for job in [job for job, paths in waiting.items() if not paths]:
            del waiting[job]
            try:
                yield job, save(job, scores_from_logs(job, budgets))
            except IclSelectError as error:
                yield job, error

    yield from finished()
    search_in_parallel(runs, budget, workers)
    for index, (path, run) in enumerate(runs.items()):
        budgets[path] = budget.share(len(runs) - index)
        if not any(path in paths for paths in waiting.values()):
            continue  # An earlier run of each job that needs this one has failed.
        try:
            with (
                extend_log(path, run.header, is_comparison) as log,
                jobs[0].loaded.errors(),
                _scoring_meter(jobs[0].loaded, whole).active(),
            ):
                spent = run.limited(path, budgets).collect(log, workers)
            budget = budget.after(spent)
        except KeyboardInterrupt:
            with read_log(path) as partial:
                has_prompt = bool(partial) and run.header.kind == "search" and not is_comparison
            searches = [job for job, paths in waiting.items() if paths == {path} and has_prompt]
            saved = [save(job, scores_from_logs(job, budgets)) for job in searches]
            raise Interrupted(saved) from None
        except WorkerError:
            raise
        except IclSelectError as error:
            for job in [job for job, paths in waiting.items() if path in paths]:
                del waiting[job]
                yield job, error
        for paths in waiting.values():
            paths.discard(path)
        yield from finished()


def _scoring_meter(loaded: LoadedModel, budget: Budget) -> Meter:
    """Return a meter that keeps repairs and extra checks out of the room kept for evaluation."""
    left = budget.after(loaded.meter.used) if loaded.caps_whole_command else Budget()
    return Meter(left.requests, left.tokens)


def record_model(jobs: Sequence[ScoringJob]) -> None:
    """For each template, store the model's flags and the answers that identify the model."""
    for template, job in {job.task.template.name: job for job in jobs}.items():
        job.loaded.store_reference(template)
        path = job.planner.store.flags_path(job.loaded.identity, template)
        write_flags(path, Flags.of(job.loaded.spec, job.spec, last_flags(path)))
