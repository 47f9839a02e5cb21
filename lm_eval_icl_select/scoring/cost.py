"""Estimates of a run's remaining cost in tokens, time and requests, for a dry run."""

from __future__ import annotations

import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import NamedTuple

from lm_eval_icl_select.backends.info import estimate_tokens
from lm_eval_icl_select.scoring.step_runner import Step, StepRunner

STEPS_SAMPLED = 5
_SECONDS_TIMED = 1.0  # The last timed call may take four times as long.


class Usage(NamedTuple):
    """The tokens, time and requests that some steps need. See the same fields of `Cost`."""

    tokens: int = 0
    seconds: float | None = 0.0
    requests: int = 0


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
    """The tokens to compute. For a backend with no tokenizer, estimated from the text's length."""
    seconds: float | None
    """The estimated time. None for a server, which a dry run does not call."""
    requests: int
    """The number of requests to the model."""
    is_approximate: bool = False
    """Whether `steps` and `logged` are estimates, as they are for a search."""

    def __add__(self, other: Cost) -> Cost:
        counts = ("steps", "logged", "tokens", "requests")
        sums = {name: getattr(self, name) + getattr(other, name) for name in counts}
        seconds = None if self.seconds is None else self.seconds + (other.seconds or 0)
        return replace(self, **sums, seconds=seconds)


def estimate_usage(runner: StepRunner, sample: Sequence[Step], steps: float) -> Usage:
    """Estimate the cost of `steps` steps that are like those in `sample`."""
    if not steps:
        return Usage()
    counts, requests = zip(
        *((runner.tokens(step), runner.requests(step)) for step in sample), strict=True
    )
    tokens = fmean(counts)
    seconds = _seconds_for(runner, sample[0], tokens) * steps if runner.is_free else None
    tokens = tokens or fmean(map(estimate_tokens, requests))
    count = fmean(sum(request.repeats for request in step_requests) for step_requests in requests)
    return Usage(round(tokens * steps), seconds, round(count * steps))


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
