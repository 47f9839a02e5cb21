"""Fill the run logs that jobs need, within one budget."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

from lm_eval_icl_select.collect.budget import Budget
from lm_eval_icl_select.collect.crew import Crew
from lm_eval_icl_select.errors import CrewError, IclSelectError, UsageError
from lm_eval_icl_select.harness.tokens import tokeniser
from lm_eval_icl_select.jobs.plan import Job, distinct_runs
from lm_eval_icl_select.jobs.score_file import scores_from_logs
from lm_eval_icl_select.last_flags import Flags, last_encoder, write_flags
from lm_eval_icl_select.runlog import extend_log, read_log
from lm_eval_icl_select.scores import ScoreFile
from lm_eval_icl_select.specs import DEFAULT_ENCODER

Kept = TypeVar("Kept")


class Interrupted(KeyboardInterrupt):
    """Ctrl-C. A search that was under way has left its best prompt so far in `written`."""

    def __init__(self, written: list[Any]) -> None:
        super().__init__()
        self.written = written


def score_jobs(
    jobs: Sequence[Job], keep: Callable[[ScoreFile], Kept], budget: Budget, crew: Crew
) -> Iterator[tuple[Job, Kept | IclSelectError]]:
    """Each job as soon as its runs are done, or one of them has failed."""
    if jobs and budget.tokens < math.inf and tokeniser(jobs[0].subject.lm) is None:
        raise UsageError("This backend cannot count tokens. Give --budget as a time, like 10min.")
    _note_flags(jobs)
    runs = distinct_runs(jobs)
    waiting = {job: set(job.logs) for job in jobs}

    def finished() -> Iterator[tuple[Job, Kept | IclSelectError]]:
        for job in [job for job, paths in waiting.items() if not paths]:
            del waiting[job]
            try:
                yield job, keep(scores_from_logs(job))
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
            raise Interrupted(_best_so_far(searches, path, keep)) from None
        except CrewError:
            raise
        except IclSelectError as error:
            for job in [job for job, paths in waiting.items() if path in paths]:
                del waiting[job]
                yield job, error
        for paths in waiting.values():
            paths.discard(path)
        yield from finished()


def _note_flags(jobs: Sequence[Job]) -> None:
    for job in {job.task.template.name: job for job in jobs}.values():
        path = job.planner.store.flags_path(job.subject.identity, job.task.template.name)
        named = (x for x in jobs if "embeddings" in x.runs or x.spec.encoder != DEFAULT_ENCODER)
        encoder = next((one.spec.encoder for one in named), None) or last_encoder(path)
        write_flags(path, Flags.of(job.subject.spec, job.spec, encoder))


def _best_so_far(jobs: Sequence[Job], path: Path, keep: Callable[[ScoreFile], Kept]) -> list[Kept]:
    with read_log(path) as log:
        is_started = bool(log)
    return [keep(scores_from_logs(job)) for job in jobs if is_started]
