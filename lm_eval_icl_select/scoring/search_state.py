"""The state of a search: its measurements so far, and what they have cost.

A search has two limits. Its length, which this file calls a cost, is in the tokenizer's tokens, or
in prompts if there is none. Its budget is in what the backend bills, which is a `Usage`.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from lm_eval_icl_select.core.usage import Usage
from lm_eval_icl_select.scoring.runs import Progress
from lm_eval_icl_select.scoring.step_runner import PromptScorer
from lm_eval_icl_select.search.posterior import History
from lm_eval_icl_select.storage.run_log import Measurement


@dataclass
class SearchState:
    """The state of a search, which replaying its run log rebuilds."""

    history: History
    scorer: PromptScorer
    entries: int = 0
    """The number of leading log entries that this state covers."""
    spent: int = 0
    """The cost of the search's own rounds.

    Held-out measurements are not counted, so that an interruption changes no later step.
    """
    used: Usage = field(default_factory=Usage)
    """What counts against the budget so far, apart from the incumbent's held-out measurement."""
    earlier_checks: Usage = field(default_factory=Usage)
    """On a metered backend, the usage of the held-out measurements since the last round."""
    progress: Progress = field(default_factory=Progress)
    """The totals of the rounds, including a warm start."""
    is_cut: bool = False
    """Whether the log goes on past this run's length or budget."""
    is_over: bool = False
    """Whether the policy or the run's length is known to allow no further round."""

    @property
    def held_out_run(self) -> Measurement | None:
        """The incumbent's measurement on the held-out rows, if it has been made."""
        history = self.history
        return history.held_out_runs.get(history.posterior.incumbent) if history.results else None

    @property
    def final_checks(self) -> Usage:
        """The usage of the held-out measurements that `used` lacks."""
        own = self.scorer.usage_of(self.held_out_run) if self.held_out_run else Usage()
        return self.earlier_checks if self.earlier_checks.requests else own

    def add_round(self, measurements: Sequence[Measurement]) -> None:
        self.used += self.earlier_checks + self.usage_of_round(measurements)
        self.progress.usage += self.earlier_checks
        self.earlier_checks = Usage()
        for measurement in measurements:
            self.history.add(measurement)
            self.progress.add(measurement, self.scorer.usage_of(measurement))
        self.spent += self.cost_of_round(measurements)
        self.entries += len(measurements)

    def add_check(self, measurement: Measurement) -> None:
        """Record a held-out measurement. One that an earlier stop made was paid for too."""
        self.history.add(measurement)
        if self.scorer.is_metered and not self.is_cut:
            self.earlier_checks += self.scorer.usage_of(measurement)

    def cost_of_round(self, measurements: Sequence[Measurement]) -> int:
        """Return the cost of a logged round. A warm start is free."""
        charged = [entry for entry in measurements if entry.round]
        if self.scorer.counts_tokens:
            return sum(entry.tokens for entry in charged)
        return sum(len(entry.queries) for entry in charged)

    def usage_of_round(self, measurements: Sequence[Measurement]) -> Usage:
        return Usage.total(self.scorer.usage_of(entry) for entry in measurements if entry.round)
