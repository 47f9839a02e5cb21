"""A run whose steps are known before it starts."""

from __future__ import annotations

import math
import time
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from itertools import islice

from tqdm import tqdm

from lm_eval_icl_select._util.log import logger
from lm_eval_icl_select._util.workers import WorkerPool
from lm_eval_icl_select.errors import IclSelectError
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

    def collect(self, log: RunLog, deadline: float, workers: WorkerPool) -> int:
        self._repair(log)
        progress = Progress.of(log.first(self.length))
        done, steps = progress.steps, islice(self.steps, progress.steps, self.length)
        bar = tqdm(desc=self.name, total=self.length, initial=done, unit=self.unit, smoothing=0)
        with bar:
            while batch := self._affordable_steps(deadline, progress, islice(steps, workers.size)):
                for measurement in workers.map([(self.header.id, (step,)) for step in batch]):
                    if isinstance(measurement, IclSelectError):
                        raise measurement
                    log.write(progress.steps, measurement)
                    if self.metric and progress.steps == done:
                        self.metric.overall(measurement)  # A broken metric fails on the first step.
                    progress.add(measurement)
                    bar.update()
                if len(batch) < workers.size:
                    break
        if progress.tokens > self.token_budget:
            progress = self.read(log).progress
        if progress.steps < min(self.min_steps, self.length):
            needed = sum(map(self.runner.tokens, islice(self.steps, self.min_steps)))
            raise self._budget_too_small(needed)
        return progress.tokens

    def _repair(self, log: RunLog) -> None:
        """Repeat each step whose log entry is damaged."""
        damaged = set(log.damaged())
        for number, step in enumerate(islice(self.steps, min(len(log), self.length))):
            if number in damaged:
                logger.warning("%s: measurement %d is damaged. Repeating it.", log.path, number)
                log.write(number, self.runner.measure(step))

    def _affordable_steps(
        self, deadline: float, progress: Progress, steps: Iterable[Step]
    ) -> list[Step]:
        """Return the leading `steps` that the token budget and the deadline allow."""
        can_stop = progress.steps >= self.min_steps
        if can_stop and time.monotonic() + progress.seconds / progress.steps > deadline:
            return []
        allowed: list[Step] = []
        remaining = self.token_budget - progress.tokens
        for step in steps:
            cost = 0 if math.isinf(remaining) else self.runner.tokens(step)
            if cost and cost > remaining:
                break
            allowed.append(step)
            remaining -= cost
        return allowed

    def read(self, log: RunLog) -> RunSnapshot:
        progress = Progress()
        for measurement in log.first(self.length):
            if measurement.tokens and progress.tokens + measurement.tokens > self.token_budget:
                break
            progress.add(measurement)
        is_complete = progress.steps == self.length
        return RunSnapshot(partial(log.first, progress.steps), progress, is_complete)

    def remaining_cost(self, log: RunLog | None) -> Cost:
        logged = 0 if log is None else self.read(log).progress.steps
        remaining = self.length - logged
        sample = list(islice(self.steps, logged, logged + min(remaining, STEPS_SAMPLED)))
        usage = estimate_usage(self.runner, sample, remaining)
        return Cost(self.name, self.unit, self.length, logged, *usage)
