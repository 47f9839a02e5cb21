"""`icl-select score`."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from lm_eval_icl_select.collect.budget import Budget
from lm_eval_icl_select.collect.crew import Crew, is_leader
from lm_eval_icl_select.commands.jobs import Job, distinct_runs, measuring_functions, plan_jobs
from lm_eval_icl_select.commands.score_file import scores_from_logs
from lm_eval_icl_select.commands.spec import ScoreSpec
from lm_eval_icl_select.errors import CrewError, IclSelectError, UsageError
from lm_eval_icl_select.harness.tokens import tokeniser
from lm_eval_icl_select.runlog import check_free, extend_log, read_log
from lm_eval_icl_select.scores import StoredScores
from lm_eval_icl_select.shell import ModelSpec
from lm_eval_icl_select.store import Store

if TYPE_CHECKING:
    from lm_eval.api.model import LM


class Interrupted(KeyboardInterrupt):
    """Ctrl-C. A search that was under way has left its best prompt so far in `written`."""

    def __init__(self, written: list[StoredScores]) -> None:
        super().__init__()
        self.written = written


def score(model: LM | ModelSpec, spec: ScoreSpec) -> list[StoredScores]:
    """Measure what the tasks' selectors need and the logs lack, and write a score file for each.

    Of several processes, only the first gives them.
    """
    budget, store = Budget.starting_now(spec.budget), Store(spec.dir)
    if is_leader():
        store.check_writable()
    jobs = plan_jobs(model, spec)
    crew = Crew(measuring_functions(jobs), jobs[0].subject.errors)
    if not is_leader():
        crew.serve()
        return []
    written = {}
    with crew.leading():
        for path in distinct_runs(jobs):
            check_free(path)  # A clash should not appear hours into the command.
        for job, outcome in score_jobs(jobs, store, budget, crew):
            if isinstance(outcome, IclSelectError):
                raise outcome
            written[job] = outcome
    return [written[job] for job in jobs]


def score_jobs(
    jobs: Sequence[Job], store: Store, budget: Budget, crew: Crew
) -> Iterator[tuple[Job, StoredScores | IclSelectError]]:
    """Each job as soon as its runs are done, or one of them has failed."""
    if jobs and budget.tokens < math.inf and tokeniser(jobs[0].subject.lm) is None:
        raise UsageError("This backend cannot count tokens. Give --budget as a time, like 10min.")
    runs = distinct_runs(jobs)
    waiting = {job: set(job.logs) for job in jobs}

    def finished() -> Iterator[tuple[Job, StoredScores | IclSelectError]]:
        for job in [job for job, paths in waiting.items() if not paths]:
            del waiting[job]
            try:
                yield job, store.save(scores_from_logs(job))
            except IclSelectError as error:
                yield job, error

    yield from finished()
    for place, (path, run) in enumerate(runs.items()):
        try:
            with extend_log(path, run.header) as log, jobs[0].subject.errors():
                budget = budget.after(run.collect(log, budget.share(len(runs) - place), crew))
        except KeyboardInterrupt:
            searches = [
                job for job, paths in waiting.items() if paths == {path} and "search" in job.runs
            ]
            raise Interrupted(_best_so_far(searches, path, store)) from None
        except CrewError:
            raise
        except IclSelectError as error:
            for job in [job for job, paths in waiting.items() if path in paths]:
                del waiting[job]
                yield job, error
        for paths in waiting.values():
            paths.discard(path)
        yield from finished()


def _best_so_far(jobs: Sequence[Job], path: Path, store: Store) -> list[StoredScores]:
    with read_log(path) as log:
        is_started = bool(log)
    return [store.save(scores_from_logs(job)) for job in jobs if is_started]
