"""A run: the measurements that one log holds. Each step is on disk before the next one starts."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from lm_eval_icl_select._util.workers import WorkerPool
from lm_eval_icl_select.analysis.metrics import Metric
from lm_eval_icl_select.errors import UsageError
from lm_eval_icl_select.scoring.cost import Cost
from lm_eval_icl_select.storage.run_log import Measurement, RunHeader, RunLog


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

    @classmethod
    def of(cls, measurements: Iterable[Measurement]) -> Progress:
        progress = cls()
        for measurement in measurements:
            progress.add(measurement)
        return progress


@dataclass(frozen=True)
class RunSnapshot:
    """The part of a log that a run's scores rest on."""

    measurements: Callable[[], Iterable[Measurement]]
    progress: Progress
    complete: bool
    budget: int | None = None
    """For a search, the `--budget` that stops it at the same place."""


@dataclass(frozen=True)
class Run(ABC):
    name: str
    header: RunHeader
    metric: Metric | None = field(default=None, kw_only=True)
    """What its answers are judged by, if they are."""
    token_budget: float = field(default=math.inf, kw_only=True)
    """Measurements past this are neither made nor read, even if the log holds them."""

    @property
    @abstractmethod
    def prompts(self) -> float:
        """About how many the whole run sends to the model."""

    @property
    def needs_other_run(self) -> bool:
        """Whether it reads another run's log, and so must come after that run."""
        return False

    @abstractmethod
    def collect(self, log: RunLog, deadline: float, workers: WorkerPool) -> int:
        """Add what `log` lacks, until the budget or the deadline. Gives the tokens to charge."""

    @abstractmethod
    def read(self, log: RunLog) -> RunSnapshot: ...

    @abstractmethod
    def remaining_cost(self, log: RunLog | None) -> Cost: ...

    def _budget_too_small(self, tokens: int) -> UsageError:
        return UsageError(
            f"--budget is too small to score any example: the {self.name} run needs about "
            f"{tokens:,} tokens for that, and a command's runs share the budget equally. Raise it."
        )
