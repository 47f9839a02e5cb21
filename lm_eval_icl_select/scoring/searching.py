"""The run of a search, which measures round after round as `search.policy` proposes them.

Costs in this file are in tokens, or in prompts if the backend cannot count tokens.
"""

from __future__ import annotations

import math
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import groupby
from pathlib import Path
from statistics import fmean

from tqdm import tqdm

from lm_eval_icl_select._util.log import logger
from lm_eval_icl_select._util.workers import WorkerPool
from lm_eval_icl_select.errors import UsageError
from lm_eval_icl_select.scoring.cost import Cost, estimate_usage
from lm_eval_icl_select.scoring.runs import Progress, Run, RunSnapshot
from lm_eval_icl_select.scoring.step_runner import PromptScorer, Step
from lm_eval_icl_select.search.policy import SearchPolicy
from lm_eval_icl_select.search.posterior import History
from lm_eval_icl_select.storage.run_log import Measurement, RunLog, read_log

# A confidence interval for the gain needs two random prompts.
_MIN_ROUNDS = 2


@dataclass
class _SearchState:
    """The state of a search, which replaying its run log rebuilds."""

    history: History
    entries: int = 0
    """The number of leading log entries that this state covers."""
    spent: int = 0
    """The cost of the search's own rounds.

    Held-out measurements are not counted, so that an interruption changes no later step.
    """
    progress: Progress = field(default_factory=Progress)
    """The totals of the rounds, including a warm start."""
    is_cut: bool = False
    """Whether the log goes on past this run's length or budget."""
    is_over: bool = False
    """Whether the policy or the run's length is known to allow no further round."""

    def add(self, measurements: Sequence[Measurement]) -> None:
        for measurement in measurements:
            self.history.add(measurement)
            self.progress.add(measurement)
        self.spent += _cost_of_round(measurements)
        self.entries += len(measurements)

    @property
    def held_out_run(self) -> Measurement | None:
        """The incumbent's measurement on the held-out rows, if it has been made."""
        history = self.history
        return history.held_out_runs.get(history.posterior.incumbent) if history.results else None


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
    _collected: dict[float, _SearchState] = field(default_factory=dict, repr=False)
    """The state that `collect` ended in, by token budget, which saves `read` a replay."""

    @property
    def prompts(self) -> float:
        return self.passes * len(self.sample_passes[0].queries)

    @property
    def needs_other_run(self) -> bool:
        return bool(self.warm_start)

    def collect(self, log: RunLog, deadline: float, workers: WorkerPool) -> int:
        """Run the search in this process, since each round depends on the one before."""
        if log.damaged():
            self._repair(log)
        if not len(log):
            log.write(0, *self._copied_subsets())
        state = self._replay(log.first(len(log)))
        total = round(min(self._cost_limit, self.token_budget))
        try:
            with tqdm(desc=self.name, total=total, initial=state.spent, unit="token") as bar:
                for measured in self._rounds(state, deadline):
                    log.write(len(log), *measured)
                    bar.update(_cost_of_round(measured))
        except KeyboardInterrupt:
            logger.info("Measuring the best prompt on the held-out rows. Press Ctrl-C to skip.")
            self._measure_held_out(log, self._replay(log.first(len(log))))
            raise
        self._measure_held_out(log, state)
        self._collected[self.token_budget] = state
        return state.spent + (state.held_out_run.tokens if state.held_out_run else 0)

    def rounds_after(
        self, logged: Iterable[Measurement], deadline: float
    ) -> Iterator[list[Measurement]]:
        """Measure and yield the rounds that follow `logged`. This needs no access to the log."""
        return self._rounds(self._replay(logged), deadline)

    def read(self, log: RunLog) -> RunSnapshot:
        state = self._collected.pop(self.token_budget, None) or self._replay(log.first(len(log)))
        if held_out_run := state.held_out_run:
            state.progress.add(held_out_run)

        def measurements() -> Iterator[Measurement]:
            yield from (entry for entry in log.first(state.entries) if entry.round is not None)
            if held_out_run:
                yield held_out_run

        is_complete = state.is_over or not self._next_round(state)[0]
        has_tokens = self.scorer.builder.backend.has_tokenizer
        budget = state.spent + self._held_out_cost if has_tokens else None
        return RunSnapshot(measurements, state.progress, is_complete, budget, state.history)

    def remaining_cost(self, log: RunLog | None) -> Cost:
        """Return an upper bound on the remaining cost, since the search may stop early."""
        state = self._replay(() if log is None else log.first(len(log)))
        done = state.spent / self._pass_cost
        remaining = max(self.passes - done, 0) if self._next_round(state)[0] else 0
        usage = estimate_usage(self.scorer, self.sample_passes, remaining)
        dev_size = len(self.sample_passes[0].queries)
        logged = round(done * dev_size)
        total = logged + math.ceil(remaining * dev_size)
        return Cost(self.name, "prompt", total, logged, *usage, is_approximate=True)

    def _rounds(self, state: _SearchState, deadline: float) -> Iterator[list[Measurement]]:
        """Measure and yield rounds until the policy stops or a limit is reached."""
        if state.spent and state.spent + self._held_out_cost > self.token_budget:
            raise self._budget_too_small(state.spent + self._held_out_cost)
        round_seconds = 0.0
        while not state.is_cut:
            started, can_stop = time.monotonic(), state.history.rounds >= _MIN_ROUNDS
            # Leave time for this round and for the held-out measurement.
            if can_stop and started + 2 * round_seconds > deadline:
                return
            with self.scorer.builder.backend.caching_tokens():
                steps, cost = self._next_round(state)
                if not steps:
                    if not cost:
                        logger.info("%s: stopped early, as further gains are unlikely.", self.name)
                    state.is_over = True
                    return
                if state.spent + cost + self._held_out_cost > self.token_budget:
                    if can_stop:
                        return
                    raise self._budget_too_small(_MIN_ROUNDS * cost + self._held_out_cost)
                measured = _in_round(state.history.rounds + 1, self.scorer.measure_all(steps))
            yield measured
            state.add(measured)
            round_seconds = time.monotonic() - started

    def _next_round(self, state: _SearchState) -> tuple[list[Step], int]:
        """Return the next round's steps and their cost.

        There are no steps if the search is over. The cost is then 0 if the policy stopped it, and
        otherwise that of the round that did not fit.
        """
        steps = [Step(*proposal) for proposal in self.policy.next_round(state.history)]
        cost = self._cost(*steps) if steps else 0
        return (steps if self._fits(state, cost, self._cost_limit) else []), cost

    def _fits(self, state: _SearchState, cost: int, limit: float) -> bool:
        """Whether a round of this cost leaves enough of `limit` for the held-out measurement."""
        is_required = state.history.rounds < _MIN_ROUNDS
        return is_required or state.spent + cost + self._held_out_cost <= limit

    def _measure_held_out(self, log: RunLog, state: _SearchState) -> None:
        """Measure the incumbent on the held-out rows, unless that has been done."""
        held_out = self.policy.problem.held_out
        if state.history.results and held_out and not state.held_out_run:
            measurement = self.scorer.measure(Step(state.history.posterior.incumbent, held_out))
            log.write(len(log), measurement)
            state.history.add(measurement)

    def _replay(self, logged: Iterable[Measurement]) -> _SearchState:
        """Rebuild the state from the logged rounds that fit this run's length and budget."""
        state = _SearchState(History(self.policy.problem))
        limit = min(self._cost_limit, self.token_budget)
        for number, group in groupby(logged, key=lambda entry: entry.round):
            measurements = list(group)
            if number is None:
                for measurement in measurements:
                    state.history.add(measurement)
                if not state.is_cut:
                    state.entries += len(measurements)
            elif not state.is_cut and self._fits(state, _cost_of_round(measurements), limit):
                state.add(measurements)
            else:
                state.is_cut = True
        return state

    def _repair(self, log: RunLog) -> None:
        """Replay the policy over the intact measurements, and repeat only the damaged ones."""
        logger.warning("%s has damaged measurements. Repeating them.", log.path)
        intact = [measurement for _, measurement in log.intact()]
        known = {(entry.round, tuple(entry.shots), tuple(entry.queries)): entry for entry in intact}
        repaired, state = self._copied_subsets(), self._replay(())
        state.add(repaired)
        for number in range(1, max((entry.round or 0 for entry in intact), default=0) + 1):
            steps = [Step(*proposal) for proposal in self.policy.next_round(state.history)]
            measured: list[Measurement] = []
            for step in steps:
                logged = known.get((number, tuple(step.shots), tuple(step.queries)))
                tokens = 0 if measured else self.scorer.tokens(*steps)
                changes = {"round": number, "tokens": tokens}
                measured.append((logged or self.scorer.measure(step)).model_copy(update=changes))
            state.add(measured)
            repaired += measured
        log.rewrite([*repaired, *(entry for entry in intact if entry.round is None)])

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
    def _cost_limit(self) -> float:
        return self.passes * self._pass_cost

    @cached_property
    def _held_out_cost(self) -> int:
        """The cost to reserve for the held-out measurement: that of the k longest examples."""
        pool, held_out = self.header.pool, self.policy.problem.held_out
        lengths = [len(example.text) + len(example.answer or "") for example in pool]
        longest = sorted(range(len(pool)), key=lengths.__getitem__)[-self.policy.k :]
        return self._cost(Step(longest, held_out)) if held_out else 0


def _cost_of_round(measurements: Sequence[Measurement]) -> int:
    """Return the cost of a logged round. A warm start is free."""
    charged = [entry for entry in measurements if entry.round]
    return sum(entry.tokens for entry in charged) or sum(len(entry.queries) for entry in charged)


def _in_round(number: int, measurements: Sequence[Measurement]) -> list[Measurement]:
    """Return copies of the measurements, marked with the round's number."""
    return [measurement.model_copy(update={"round": number}) for measurement in measurements]
