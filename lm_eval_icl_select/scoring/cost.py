"""Estimates of a run's remaining cost in tokens, time and requests, for a dry run."""

from __future__ import annotations

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from lm_eval_icl_select.core.usage import Usage
from lm_eval_icl_select.scoring.budget import Budget
from lm_eval_icl_select.scoring.step_runner import Step, StepRunner

STEPS_SAMPLED = 5
_SECONDS_TIMED = 1.0  # The last timed call may take four times as long.


class UsageEstimate(NamedTuple):
    """The tokens, time and requests that some steps need. See the same fields of `Cost`."""

    tokens: int = 0
    seconds: float | None = 0.0
    requests: int = 0
    usage: Usage = Usage()
    is_metered: bool = False


@dataclass(frozen=True)
class Cost:
    """The size of one run, and the estimated cost of its unmeasured steps."""

    run: str
    """The run's name."""
    unit: str
    """What one step is called, such as "subset"."""
    steps: int
    """The number of steps in the whole run."""
    logged: int
    """The number of steps that are measured already. The fields below cover the other steps."""
    tokens: int
    """The tokens to compute. On an API, the estimated input and the longest possible output."""
    seconds: float | None
    """The estimated time. None for a server, which a dry run does not call."""
    requests: int
    """The number of requests to the model."""
    usage: Usage = field(default_factory=Usage)
    """The requests and tokens in detail, with input and output apart."""
    is_metered: bool = False
    """Whether the backend is remote or has no tokenizer, so that output tokens count too."""
    is_approximate: bool = False
    """Whether `steps` and `logged` are estimates, as they are for a search."""
    spent: Usage = field(default_factory=Usage)
    """The usage of the logged steps of a scoring run."""
    unusable: Usage = field(default_factory=Usage)
    """About how much of a budget the run leaves, as a step needs more room than it uses."""
    within_budget: Cost | None = None
    """The part that the budget allows, if it limits tokens or requests."""

    def __add__(self, other: Cost) -> Cost:
        counts = ("steps", "logged", "tokens", "requests", "usage")
        sums = {name: getattr(self, name) + getattr(other, name) for name in counts}
        seconds = None if self.seconds is None else self.seconds + (other.seconds or 0)
        return replace(
            self, **sums, seconds=seconds, is_metered=self.is_metered or other.is_metered
        )

    def cut_to(self, budget: Budget) -> Cost:
        """Return the cost of as many steps as fit `budget`, which includes the logged ones."""
        remaining = self.steps - self.logged
        if not remaining:
            return self
        fraction = min(budget.after(self.spent + self.unusable).times(self.usage), 1)
        steps = math.floor(round(remaining * fraction, 6))
        usage = self.usage * (steps / remaining)
        return replace(
            self,
            steps=self.logged + steps,
            tokens=usage.tokens,
            seconds=self.seconds and self.seconds * steps / remaining,
            requests=usage.requests,
            usage=usage,
        )


def estimate_usage(runner: StepRunner, sample: Sequence[Step], steps: float) -> UsageEstimate:
    """Estimate the cost of `steps` steps that are like those in `sample`."""
    if not steps:
        return UsageEstimate()
    sampled = Usage.total(map(runner.quote, sample))
    usage, tokens = sampled * (steps / len(sample)), sampled.tokens / len(sample)
    seconds = _seconds_for(runner, sample[0], tokens) * steps if runner.is_free else None
    return UsageEstimate(usage.tokens, seconds, usage.requests, usage, runner.is_metered)


def _seconds_for(runner: StepRunner, step: Step, tokens: float) -> float:
    """Time the step on more and more of its queries, and extrapolate linearly to `tokens`."""

    def timed(queries: int) -> tuple[float, int]:
        started = time.monotonic()
        measurement = runner.measure(Step(step.shots, step.queries[:queries]))
        return time.monotonic() - started, measurement.tokens

    timed(1)  # Warm-up.
    seconds, timed_tokens = first_seconds, first_tokens = timed(1)
    queries = 1
    while queries < len(step.queries) and seconds - first_seconds < _SECONDS_TIMED:
        queries = min(4 * queries, len(step.queries))
        seconds, timed_tokens = timed(queries)
    if not timed_tokens:
        return seconds * len(step.queries) / queries
    if queries == len(step.queries) or timed_tokens <= first_tokens:
        return seconds * tokens / timed_tokens
    seconds_per_token = (seconds - first_seconds) / (timed_tokens - first_tokens)
    return seconds + (tokens - timed_tokens) * seconds_per_token
