"""The base class of runs. A run is the sequence of measurements that one run log holds.

Each step is written to disk before the next one starts, so an interrupted run can resume.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from lm_eval_icl_select._util.workers import WorkerPool
from lm_eval_icl_select.analysis.metrics import Metric
from lm_eval_icl_select.errors import UsageError
from lm_eval_icl_select.scoring.cost import Cost
from lm_eval_icl_select.search.posterior import History
from lm_eval_icl_select.storage.run_log import Measurement, RunHeader, RunLog


@dataclass
class Progress:
    """Running totals over a run's measurements."""

    steps: int = 0
    tokens: int = 0
    seconds: float = 0.0
    shortened_prompts: int = 0
    """The number of prompts that lost examples to fit the context window."""

    def add(self, measurement: Measurement) -> None:
        self.steps += 1
        self.tokens += measurement.tokens
        self.seconds += measurement.seconds
        self.shortened_prompts += sum(shown < len(measurement.shots) for shown in measurement.shown)

    @classmethod
    def of(cls, measurements: Iterable[Measurement]) -> Progress:
        progress = cls()
        for measurement in measurements:
            progress.add(measurement)
        return progress


@dataclass(frozen=True)
class RunSnapshot:
    """The part of a run log that scores are computed from."""

    measurements: Callable[[], Iterable[Measurement]]
    progress: Progress
    complete: bool
    """False if a budget or an interruption stopped the run."""
    budget: int | None = None
    """For a search, the `--budget` that would stop it at the same round."""
    history: History | None = None
    """For a search, its replayed measurements."""


@dataclass(frozen=True)
class Run(ABC):
    """The plan for one run log: what to measure, and how to read the result back."""

    name: str
    header: RunHeader
    metric: Metric | None = field(default=None, kw_only=True)
    """The metric of the run's answers, or None for a run without one, such as embeddings."""
    token_budget: float = field(default=math.inf, kw_only=True)
    """The token limit. Measurements beyond it are neither made nor read from the log."""

    @property
    @abstractmethod
    def prompts(self) -> float:
        """The approximate number of prompts that the whole run sends to the model."""

    @property
    def needs_other_run(self) -> bool:
        """Whether this run reads another run's log, and so must come after that run."""
        return False

    @abstractmethod
    def collect(self, log: RunLog, deadline: float, workers: WorkerPool) -> int:
        """Measure what `log` lacks, within the budget and the deadline.

        Returns the tokens that the run has used, including those that were logged before.
        """

    @abstractmethod
    def read(self, log: RunLog) -> RunSnapshot:
        """Return the part of `log` that is within this run's length and budget."""

    @abstractmethod
    def remaining_cost(self, log: RunLog | None) -> Cost:
        """Estimate the cost of what `log` lacks. None stands for a run that has not started."""

    def _budget_too_small(self, tokens: int) -> UsageError:
        return UsageError(
            f"--budget is too small to score any example: the run ({self.name}) needs about "
            f"{tokens:,} tokens for that, and a command's runs share the budget equally. Raise it."
        )
