"""The run of a search, which measures round after round as `search.policy` proposes them.

`search_state` explains its two limits: a length, which is a cost, and a budget, which is a usage.
"""

from __future__ import annotations

import math
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import groupby
from pathlib import Path
from statistics import fmean

from tqdm import tqdm

from lm_eval_icl_select._util.log import logger
from lm_eval_icl_select._util.workers import WorkerPool
from lm_eval_icl_select.core.usage import Usage
from lm_eval_icl_select.errors import BudgetError, UsageError
from lm_eval_icl_select.scoring.budget import Budget
from lm_eval_icl_select.scoring.cost import Cost, estimate_usage
from lm_eval_icl_select.scoring.runs import Progress, Run, RunSnapshot
from lm_eval_icl_select.scoring.search_repair import repair
from lm_eval_icl_select.scoring.search_state import SearchState
from lm_eval_icl_select.scoring.step_runner import PromptScorer, Step
from lm_eval_icl_select.search.policy import SearchPolicy
from lm_eval_icl_select.search.problem import Shots
from lm_eval_icl_select.storage.run_log import Measurement, RunLog, read_log

_NOTHING = Usage()


@dataclass(frozen=True)
class SearchRun(Run):
    """A run whose next steps depend on its measurements so far."""

    scorer: PromptScorer
    policy: SearchPolicy
    sample_passes: Sequence[Step]
    """A sample of random subsets, each on all of dev. Their mean cost is the unit of `passes`."""
    passes: float
    """The length of the search, in passes of one prompt over dev."""
    subsets_log: Path
    warm_start: int = 0
    """The number of measurements to copy from the start of `subsets_log`."""
    passes_if_capped: float | None = None
    """The length under a budget of tokens or requests, if that is not `passes`."""
    _collected: dict[Budget, SearchState] = field(default_factory=dict, repr=False)
    """The state that `collect` ended in, by budget, which saves `read` a replay."""

    @property
    def prompts(self) -> float:
        return self.passes * len(self.sample_passes[0].queries)

    @property
    def needs_other_run(self) -> bool:
        return bool(self.warm_start)

    @property
    def minimum(self) -> Usage:
        first = self.policy.next_round(self.policy.new_history())
        if self.policy.min_rounds > 1:  # The second round's examples may be longer.
            first += [(self._longest_prompt, rows) for _, rows in first]
        rounds = self.scorer.quote(*(Step(*proposal) for proposal in first))
        return rounds + self._held_out_quote

    def collect(self, log: RunLog, workers: WorkerPool) -> Usage:
        """Run the search in this process, since each round depends on the one before."""
        if log.damaged():
            repair(log, self.policy, self.scorer, self._copied_subsets())
        if not len(log):
            log.write(0, *self._copied_subsets())
        state = self._replay_log(log)
        total, unit = self._progress_bar_size()
        try:
            with tqdm(desc=self.name, total=total, initial=self._done(state), unit=unit) as bar:
                for measured in self._rounds(state, log):
                    log.write(len(log), *measured)
                    bar.update(self._done(state) - bar.n)
                bar.update(self._done(state) - bar.n)
        except KeyboardInterrupt:
            logger.info("Measuring the best prompt on the held-out rows. Press Ctrl-C to skip.")
            self._measure_held_out(log, self._replay_log(log))
            raise
        except BudgetError:  # A round cost more than the earlier ones had led us to expect.
            state = self._replay_log(log)
            if state.history.rounds < self.policy.min_rounds:
                raise
        self._measure_held_out(log, state)
        self._collected[self.budget] = state
        return state.used + state.final_checks

    def rounds_after(self, logged: Iterable[Measurement]) -> Iterator[list[Measurement]]:
        """Measure and yield the rounds that follow `logged`. This needs no access to the log."""
        return self._rounds(self._replay(logged), None)

    def read(self, log: RunLog) -> RunSnapshot:
        state = self._collected.pop(self.budget, None) or self._replay_log(log)
        if held_out_run := state.held_out_run:
            state.progress.add(held_out_run, Usage())
        state.progress.usage += state.final_checks

        def measurements() -> Iterator[Measurement]:
            yield from (entry for entry in log.first(state.entries) if entry.round is not None)
            if held_out_run:
                yield held_out_run

        steps = [] if state.is_over else self._next_round(state)[0]
        budget: Budget | None = Budget(tokens=state.spent + self._held_out_cost)
        if self.scorer.is_metered or self.budget.requests < math.inf:
            was_interrupted = steps and self._affords_round(state, steps)
            budget = self.budget if self.budget.is_cap and not was_interrupted else None
        return RunSnapshot(measurements, state.progress, not steps, budget, state.history)

    def remaining_cost(self, log: RunLog | None) -> Cost:
        """Return an upper bound on the remaining cost, since the search may stop early."""
        state = self._replay(()) if log is None else self._replay_log(log)
        done = state.spent / self._pass_cost
        steps, dev_size = self._next_round(state)[0], len(self.sample_passes[0].queries)
        remaining = max(self._passes - done, 0) if steps else 0
        held_out_passes = len(self.policy.problem.held_out) / dev_size
        if is_at_budget := bool(steps) and not self._affords_round(state, steps):
            remaining = 0 if state.held_out_run else held_out_passes
        usage = estimate_usage(self.scorer, self.sample_passes, remaining)
        logged = round(done * dev_size)
        total = logged + math.ceil(remaining * dev_size)
        cost = Cost(self.name, "prompt", total, logged, *usage, is_approximate=True)
        cost = replace(cost, spent=state.used + state.earlier_checks)
        if is_at_budget or not (remaining and self.scorer.is_metered):
            return cost
        # A round is about a third of a pass. On average, half of the next one would have fitted.
        one_pass = usage.usage * (1 / remaining)
        room = self._held_out_quote.room() + (one_pass * (1 / 3)).room()
        return replace(cost, unusable=room - one_pass * (held_out_passes + 1 / 6))

    def _rounds(self, state: SearchState, log: RunLog | None) -> Iterator[list[Measurement]]:
        """Measure and yield rounds until the policy stops or a limit is reached."""
        # On a metered backend, a held-out measurement that no longer fits is left out.
        needed = state.used if self.scorer.is_metered else state.used + self._reserve(state)
        if state.spent and not self.budget.allows(needed):
            raise self._budget_too_small(needed)
        round_seconds = 0.0
        while not state.is_cut:
            started, can_stop = time.monotonic(), state.history.rounds >= self.policy.min_rounds
            # Leave time for this round and for the held-out measurement.
            if can_stop and started + 2 * round_seconds > self.budget.deadline:
                return
            with self.scorer.builder.backend.caching_tokens():
                steps, cost = self._next_round(state)
                if not steps:
                    if not cost:
                        logger.info("%s: stopped early, as further gains are unlikely.", self.name)
                    state.is_over = True
                    return
                if not self._affords_round(state, steps):
                    if can_stop:
                        return
                    raise self._budget_too_small(self.minimum.upper_bound())
                with self._metering(log, state.used + state.earlier_checks + self._reserve(state)):
                    measured = _in_round(state.history.rounds + 1, self.scorer.measure_all(steps))
            yield measured
            state.add_round(measured)
            round_seconds = time.monotonic() - started

    def _affords_round(self, state: SearchState, steps: Sequence[Step]) -> bool:
        """Whether the budget has room for these steps and for the held-out measurement."""
        if not self.budget.is_cap:
            return True
        needed = self.scorer.quote(*steps).room(state.used) + self._reserve(state)
        return not state.is_cut and self._can_afford(state.used + state.earlier_checks, needed)

    def _next_round(self, state: SearchState) -> tuple[list[Step], int]:
        """Return the next round's steps and their cost.

        There are no steps if the search is over. The cost is then 0 if the policy stopped it, and
        otherwise that of the round that did not fit.
        """
        steps = [Step(*proposal) for proposal in self.policy.next_round(state.history)]
        cost = self._cost(*steps) if steps else 0
        return (steps if self._is_required(state) or self._fits(state, cost) else []), cost

    def _is_required(self, state: SearchState) -> bool:
        return state.history.rounds < self.policy.min_rounds

    def _fits(self, state: SearchState, cost: int) -> bool:
        """Whether a round of this cost leaves enough of the length for the held-out measurement."""
        return state.spent + cost + self._held_out_cost <= self._passes * self._pass_cost

    def _measure_held_out(self, log: RunLog, state: SearchState) -> None:
        """Measure the incumbent on the held-out rows, unless that is done or over the budget."""
        held_out = self.policy.problem.held_out
        if not (state.history.results and held_out) or state.held_out_run:
            return
        step = Step(state.history.posterior.incumbent, held_out)
        used = state.used + state.earlier_checks
        if self.scorer.is_metered and not self._can_afford(
            used, self.scorer.quote(step).room(state.used)
        ):
            return
        with suppress(BudgetError), self._metering(log, used):
            measurement = self.scorer.measure(step)
            log.write(len(log), measurement)
            state.add_check(measurement)

    def _reserve(self, state: SearchState) -> Usage:
        """Return the room in the budget to keep for the held-out measurement."""
        return self._held_out_quote.room(state.used) if self.budget.is_cap else Usage()

    def _replay_log(self, log: RunLog) -> SearchState:
        return self._replay(log.first(len(log)), log.lost_usage())

    def _replay(self, logged: Iterable[Measurement], lost: Usage = _NOTHING) -> SearchState:
        """Rebuild the state from the logged rounds that fit this run's length and budget."""
        state = SearchState(
            self.policy.new_history(), self.scorer, used=lost, progress=Progress(lost)
        )
        paid = 0
        if self.scorer.is_metered and self.budget.is_cap:
            logged = list(logged)
            paid = self._entries_paid_for(logged, lost)
        for number, group in groupby(logged, key=lambda entry: entry.round):
            measurements = list(group)
            if number is None:
                for measurement in measurements:
                    state.add_check(measurement)
                if not state.is_cut:
                    state.entries += len(measurements)
            elif not state.is_cut and self._keeps(state, measurements, state.entries < paid):
                state.add_round(measurements)
            else:
                state.is_cut = True
        return state

    def _entries_paid_for(self, logged: Sequence[Measurement], lost: Usage) -> int:
        """Return the number of entries up to the last stop that was reached within the budget."""
        used, count = lost, 0
        for index, entry in enumerate(logged, 1):
            used += Usage() if entry.round == 0 else self.scorer.usage_of(entry)
            if entry.round is None and self.budget.allows(used):
                count = index
        return count

    def _keeps(self, state: SearchState, logged: Sequence[Measurement], is_paid: bool) -> bool:
        """Whether a logged round is within the length and the budget."""
        if self._is_required(state):
            return True
        if not self._fits(state, state.cost_of_round(logged)):
            return False
        if is_paid or not self.budget.is_cap:
            return True
        used = state.used + state.earlier_checks + state.usage_of_round(logged)
        return self.budget.allows(used + self._reserve(state))

    def _copied_subsets(self) -> list[Measurement]:
        """Return the warm start as round 0. It is copied, so resuming needs no other log."""
        if not self.warm_start:
            return []
        with read_log(self.subsets_log) as subsets:
            logged = [] if subsets is None else list(subsets.first(self.warm_start))
        if len(logged) < self.warm_start:
            raise UsageError(
                f"--warm_start {self.warm_start} needs that many subsets on the same rows and k, "
                f"and {len(logged)} are logged. First run the same command with --selectors "
                f"influence --subsets {self.warm_start}, or leave out --warm_start."
            )
        return _in_round(0, logged)

    def _cost(self, *steps: Step) -> int:
        return self.scorer.tokens(*steps) or sum(len(step.queries) for step in steps)

    @cached_property
    def _pass_cost(self) -> float:
        return fmean(map(self._cost, self.sample_passes))

    @property
    def _passes(self) -> float:
        return (
            self.passes_if_capped if self.passes_if_capped and self.budget.is_cap else self.passes
        )

    @cached_property
    def _longest_prompt(self) -> Shots:
        """The k longest examples, whose held-out measurement is the one to leave room for."""
        lengths = [len(example.text) + len(example.answer or "") for example in self.header.pool]
        return tuple(sorted(range(len(lengths)), key=lengths.__getitem__)[-self.policy.k :])

    @cached_property
    def _held_out_cost(self) -> int:
        held_out = self.policy.problem.held_out
        return self._cost(Step(self._longest_prompt, held_out)) if held_out else 0

    @cached_property
    def _held_out_quote(self) -> Usage:
        held_out = self.policy.problem.held_out
        return self.scorer.quote(Step(self._longest_prompt, held_out)) if held_out else Usage()

    def _progress_bar_size(self) -> tuple[int, str]:
        """Return the total and the unit of the progress bar, which shows the nearer limit."""
        length = self._passes * self._pass_cost
        if self._is_ended_by_budget:
            return int(min(self.budget.tokens, self.budget.requests)), self.budget.unit[:-1]
        return round(length), "token" if self.scorer.counts_tokens else "prompt"

    def _done(self, state: SearchState) -> int:
        return self.budget.amount(state.used) if self._is_ended_by_budget else state.spent

    @cached_property
    def _is_ended_by_budget(self) -> bool:
        if not self.budget.is_cap:
            return False
        return self.budget.times(self.scorer.quote(self.sample_passes[0])) < self._passes


def _in_round(number: int, measurements: Sequence[Measurement]) -> list[Measurement]:
    """Return copies of the measurements, marked with the round's number."""
    return [measurement.model_copy(update={"round": number}) for measurement in measurements]
