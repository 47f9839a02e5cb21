"""The base class of runs. A run is the sequence of measurements that one run log holds.

Each step is written to disk before the next one starts, so an interrupted run can resume.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

from lm_eval_icl_select._util.workers import WorkerPool
from lm_eval_icl_select.analysis.metrics import Metric
from lm_eval_icl_select.backends.meter import Meter, has_room
from lm_eval_icl_select.core.usage import Usage
from lm_eval_icl_select.errors import BudgetError
from lm_eval_icl_select.scoring.budget import Budget
from lm_eval_icl_select.scoring.cost import Cost
from lm_eval_icl_select.search.posterior import History
from lm_eval_icl_select.search.race import Race
from lm_eval_icl_select.storage.run_log import Measurement, RunHeader, RunLog


@dataclass
class Progress:
    """Running totals over a run's measurements."""

    usage: Usage = field(default_factory=Usage)
    steps: int = 0
    seconds: float = 0.0
    shortened_prompts: int = 0
    """The number of prompts that lost examples to fit the context window."""

    def add(self, measurement: Measurement, usage: Usage) -> None:
        self.usage += usage
        self.steps += 1
        self.seconds += measurement.seconds
        self.shortened_prompts += sum(shown < len(measurement.shots) for shown in measurement.shown)


@dataclass(frozen=True)
class RunSnapshot:
    """The part of a run log that scores are computed from."""

    measurements: Callable[[], Iterable[Measurement]]
    progress: Progress
    complete: bool
    """False if a budget or an interruption stopped the run."""
    budget: Budget | None = None
    """For a search, the budget that would stop it at the same round."""
    history: History | None = None
    """For a search, its replayed measurements."""
    race: Race | None = None
    """For a race, its state."""


@dataclass(frozen=True)
class Run(ABC):
    """The plan for one run log: what to measure, and how to read the result back."""

    name: str
    header: RunHeader
    metric: Metric | None = field(default=None, kw_only=True)
    """The metric of the run's answers, or None for a run without one, such as embeddings."""
    budget: Budget = field(default_factory=Budget, kw_only=True)
    """The run's limits. Measurements beyond its tokens or requests are neither made nor read."""

    @property
    @abstractmethod
    def prompts(self) -> float:
        """The approximate number of prompts that the whole run sends to the model."""

    @property
    @abstractmethod
    def minimum(self) -> Usage:
        """The expected usage of the shortest run that gives a result."""

    @property
    def needs_other_run(self) -> bool:
        """Whether this run reads another run's log, and so must come after that run."""
        return False

    def limited(self, path: Path, budgets: Mapping[Path, Budget]) -> Run:
        """Return this run within its budget. `budgets` has each run's, by the path of its log."""
        return replace(self, budget=budgets.get(path, Budget()))

    @abstractmethod
    def collect(self, log: RunLog, workers: WorkerPool) -> Usage:
        """Measure what `log` lacks, within the budget.

        Returns what the run has used, including what was logged before.
        """

    @abstractmethod
    def read(self, log: RunLog) -> RunSnapshot:
        """Return the part of `log` that is within this run's length and budget."""

    @abstractmethod
    def remaining_cost(self, log: RunLog | None) -> Cost:
        """Estimate the cost of what `log` lacks. None stands for a run that has not started."""

    def _can_afford(self, used: Usage, more: Usage) -> bool:
        """Whether both this run's budget and the command's have room for `more`."""
        return self.budget.allows(used + more) and has_room(more)

    @contextmanager
    def _metering(self, log: RunLog | None, used: Usage) -> Iterator[None]:
        """Keep one step within the budget. If it does not end, log what it has cost."""
        left = self.budget.after(used)
        with Meter(left.requests, left.tokens).active() as meter:
            try:
                yield
            except BaseException:
                lost = meter.used + meter.in_flight
                if log is not None and lost.reserved_tokens:  # Zero on a local model.
                    log.add_lost_usage(lost)
                raise

    def _budget_too_small(self, needed: Usage) -> BudgetError:
        return BudgetError(
            f"--budget is too small to score any example: the run ({self.name}) needs about "
            f"{self.budget.amount(needed):,} {self.budget.unit} for that, and a command's runs "
            "share the budget equally. Raise it."
        )
