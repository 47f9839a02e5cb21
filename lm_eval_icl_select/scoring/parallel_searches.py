"""Running independent searches, such as those of a group, on different processes.

A search stays on one process, which proposes and measures its rounds. The main process writes each
round to the log. A shorter search is a prefix of a longer one, so this only fills the logs ahead of
the usual pass over the runs, and the results do not depend on the number of processes.
"""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Generator, Hashable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from tqdm import tqdm

from lm_eval_icl_select._util.workers import WorkerPool, WorkItem
from lm_eval_icl_select.errors import IclSelectError, StorageError, WorkerError
from lm_eval_icl_select.scoring.budget import Budget
from lm_eval_icl_select.scoring.runs import Run
from lm_eval_icl_select.scoring.searching import SearchRun
from lm_eval_icl_select.storage.run_log import Measurement, extend_log

_IDLE: WorkItem = ("idle", ())
_NO_LIMIT = Budget()


class _Stepper:
    """A search on the process that runs it. Each call returns its next round, or [] at the end."""

    def __init__(self, run: SearchRun) -> None:
        self._run = run
        self._rounds: Iterator[list[Measurement]] = iter(())

    def __call__(
        self, logged: list[Measurement] | None = None, share: Budget = _NO_LIMIT, seconds: float = 0
    ) -> list[Measurement]:
        """The first call gives the logged measurements, and the budget and time to spend."""
        if logged is not None:
            budget = replace(share, deadline=time.monotonic() + seconds)
            self._rounds = replace(self._run, budget=budget).rounds_after(logged)
        return next(self._rounds, [])


def searching_functions(runs: Sequence[Run]) -> dict[Hashable, Callable[..., Any]]:
    """Return the function that advances each search by a round, for `WorkerPool`."""
    searches = (run for run in runs if isinstance(run, SearchRun))
    return {_IDLE[0]: list, **{_key(run): _Stepper(run) for run in searches}}


def search_in_parallel(runs: Mapping[Path, Run], budget: Budget, workers: WorkerPool) -> None:
    """Advance the searches among `runs` side by side, each within an equal share of the budget.

    A search that fails is left for the usual pass, which reports the error.
    """
    searches = [
        (path, run)
        for path, run in runs.items()
        if isinstance(run, SearchRun) and not run.needs_other_run
    ]
    processes = min(workers.size, len(searches))
    if processes < 2:
        return
    share = budget.share(len(runs))
    # The searches' shares of the time are pooled, and each process runs its searches in turn.
    turns = math.ceil(len(searches) / processes)
    seconds = (share.deadline - time.monotonic()) * len(searches) / turns
    waiting = iter(searches)

    def serve_process() -> Generator[WorkItem, Any, None]:
        """Yield one process's work items, and log the round that is sent back for each."""
        for path, run in waiting:
            with suppress(StorageError), extend_log(path, run.header) as log:
                measured = yield _key(run), (list(log.first(len(log))), share, seconds)
                while measured and not isinstance(measured, IclSelectError):
                    log.write(len(log), *measured)
                    measured = yield _key(run), ()
            bar.update()
        while True:
            yield _IDLE

    with tqdm(desc="Searching", total=len(searches), unit="search") as bar, ExitStack() as stack:
        queues = [stack.enter_context(closing(serve_process())) for _ in range(processes)]
        items = [next(queue) for queue in queues]
        while any(item is not _IDLE for item in items):
            results = workers.map(items)
            items = [queue.send(result) for queue, result in zip(queues, results, strict=True)]
            if lost := [result for result in results if isinstance(result, WorkerError)]:
                raise lost[0]


def _key(run: SearchRun) -> Hashable:
    return run.header.id, run.passes
