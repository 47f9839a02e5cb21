"""A run whose steps are known before it starts."""

from __future__ import annotations

import time
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice

from tqdm import tqdm

from lm_eval_icl_select._util.log import logger
from lm_eval_icl_select._util.workers import WorkerPool
from lm_eval_icl_select.core.usage import Usage
from lm_eval_icl_select.errors import BudgetError, IclSelectError
from lm_eval_icl_select.scoring.cost import STEPS_SAMPLED, Cost, estimate_usage
from lm_eval_icl_select.scoring.runs import Progress, Run, RunSnapshot
from lm_eval_icl_select.scoring.step_runner import Step, StepRunner
from lm_eval_icl_select.storage.run_log import RunLog


@dataclass(frozen=True)
class FixedRun(Run):
    """A run that measures a fixed sequence of steps in order, on any number of workers."""

    runner: StepRunner
    steps: Iterable[Step]
    """The steps. The run uses only the first `length`, and may iterate over them many times."""
    length: int
    unit: str
    """What one step is called in the progress bar, such as "subset"."""
    min_steps: int = 1
    """The number of steps below which no example gets a score."""

    @property
    def prompts(self) -> float:
        return len(self.header.queries) * (self.length if self.header.pool else 1)

    @property
    def minimum(self) -> Usage:
        steps = islice(self.steps, min(self.min_steps, self.length))
        return Usage.total(map(self.runner.quote, steps))

    def collect(self, log: RunLog, workers: WorkerPool) -> Usage:
        self._repair(log)
        progress = self.read(log).progress
        if progress.steps == len(log):
            try:
                self._extend(log, progress, workers)
            except BudgetError:  # A step cost more than the earlier ones had led us to expect.
                progress = self.read(log).progress
        if progress.steps < min(self.min_steps, self.length):
            raise self._budget_too_small(self.minimum.upper_bound() + log.lost_usage())
        return progress.usage

    def _extend(self, log: RunLog, progress: Progress, workers: WorkerPool) -> None:
        done, steps = progress.steps, islice(self.steps, progress.steps, self.length)
        bar = tqdm(desc=self.name, total=self.length, initial=done, unit=self.unit, smoothing=0)
        with bar:
            while batch := self._affordable_steps(progress, islice(steps, workers.size)):
                with self._metering(log, progress.usage):
                    measurements = workers.map([(self.header.id, (step,)) for step in batch])
                    if isinstance(measurements[0], IclSelectError):  # This process's own step.
                        raise measurements[0]
                for measurement in measurements:
                    if isinstance(measurement, IclSelectError):
                        raise measurement
                    log.write(progress.steps, measurement)
                    if self.metric and progress.steps == done:
                        self.metric.overall(measurement)  # A broken metric fails on the first step.
                    progress.add(measurement, self.runner.usage_of(measurement))
                    bar.update()
                if len(batch) < workers.size:
                    break

    def _repair(self, log: RunLog) -> None:
        """Repeat each step whose log entry is damaged."""
        damaged = set(log.damaged())
        for number, step in enumerate(islice(self.steps, min(len(log), self.length))):
            if number in damaged:
                logger.warning("%s: measurement %d is damaged. Repeating it.", log.path, number)
                log.write(number, self.runner.measure(step))

    def _affordable_steps(self, progress: Progress, steps: Iterable[Step]) -> list[Step]:
        """Return the leading `steps` that the budget allows."""
        can_stop = progress.steps >= self.min_steps
        if can_stop and time.monotonic() + progress.seconds / progress.steps > self.budget.deadline:
            return []
        if not self.budget.is_cap:
            return list(steps)
        allowed, needed = [], Usage()
        for step in steps:
            needed += self.runner.quote(step).room(progress.usage)
            if needed.requests and not self._can_afford(progress.usage, needed):
                break
            allowed.append(step)
        return allowed

    def read(self, log: RunLog) -> RunSnapshot:
        progress = Progress(log.lost_usage())
        for measurement in log.first(self.length):
            usage = self.runner.usage_of(measurement)
            if usage.requests and not self.budget.allows(progress.usage + usage):
                break
            progress.add(measurement, usage)
        is_complete = progress.steps == self.length
        return RunSnapshot(partial(log.first, progress.steps), progress, is_complete)

    def remaining_cost(self, log: RunLog | None) -> Cost:
        progress = Progress() if log is None else self.read(log).progress
        logged, remaining = progress.steps, self.length - progress.steps
        sample = list(islice(self.steps, logged, logged + min(remaining, STEPS_SAMPLED)))
        usage = estimate_usage(self.runner, sample, remaining)
        step = usage.usage * (1 / max(remaining, 1))
        cost = Cost(self.name, self.unit, self.length, logged, *usage, spent=progress.usage)
        return replace(cost, unusable=step.room() - step)
