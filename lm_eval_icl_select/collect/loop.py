"""Measure a run step by step. Each step is on disk before the next one starts."""

from __future__ import annotations

import time
from dataclasses import dataclass
from itertools import islice

from tqdm import tqdm

from lm_eval_icl_select.collect.budget import Budget
from lm_eval_icl_select.collect.instruments import Step
from lm_eval_icl_select.collect.runs import Run
from lm_eval_icl_select.errors import UsageError
from lm_eval_icl_select.runlog import Measurement, RunLog


@dataclass
class Progress:
    steps: int = 0
    tokens: int = 0
    seconds: float = 0.0
    shortened_prompts: int = 0

    def add(self, measurement: Measurement) -> None:
        self.steps += 1
        self.tokens += measurement.tokens
        self.seconds += measurement.seconds
        self.shortened_prompts += sum(shown < len(measurement.shots) for shown in measurement.shown)


def logged_progress(run: Run, log: RunLog | None) -> Progress:
    progress = Progress()
    for measurement in log.first(run.length) if log is not None else ():
        progress.add(measurement)
    return progress


def collect(run: Run, log: RunLog, budget: Budget) -> Progress:
    """Add to `log` what it lacks of `run`, until the next step would pass the budget."""
    progress = logged_progress(run, log)
    bar = tqdm(desc=run.name, total=run.length, initial=progress.steps, unit=run.unit, smoothing=0)
    with bar:
        for step in islice(run.steps, progress.steps, run.length):
            can_stop = progress.steps >= run.fewest_steps
            if can_stop and time.monotonic() + progress.seconds / progress.steps > budget.deadline:
                break
            measurement = run.instrument.measure(step, budget.tokens - progress.tokens)
            if measurement is None and can_stop:
                break
            if measurement is None:
                raise _too_small(run, step)
            log.append(progress.steps, measurement)
            progress.add(measurement)
            bar.update()
    return progress


def _too_small(run: Run, step: Step) -> UsageError:
    return UsageError(
        f"--budget is too small to score any example: the {run.name} run needs about "
        f"{run.fewest_steps * run.instrument.tokens(step):,} tokens for that, and a command's runs "
        "share the budget equally. Raise it."
    )
