"""The run of a search, which measures round after round as `search.policy` proposes them.

Costs in this file are in tokens, or in prompts if the backend cannot count tokens.
"""

from __future__ import annotations

import math
import time
from collections.abc import Iterator, Sequence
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
from lm_eval_icl_select.search.posterior import History, Posterior
from lm_eval_icl_select.search.problem import Shots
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
    held_out_runs: dict[Shots, Measurement] = field(default_factory=dict)
    """The measurement on the held-out rows of each incumbent at which the search has stopped."""

    def add(self, measurements: Sequence[Measurement]) -> None:
        for measurement in measurements:
            self.history.add(measurement)
        self.spent += _cost_of_round(measurements)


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

    @property
    def prompts(self) -> float:
        return self.passes * len(self.sample_passes[0].queries)

    @property
    def needs_other_run(self) -> bool:
        return bool(self.warm_start)

    def collect(self, log: RunLog, deadline: float, workers: WorkerPool) -> int:
        """Run the search, in the main process only, since each round depends on the one before."""
        if log.damaged():
            self._repair(log)
        if not len(log):
            log.write(0, *self._copied_subsets())
        try:
            self._search(log, deadline)
        except KeyboardInterrupt:
            logger.info("Measuring the best prompt on the held-out rows. Press Ctrl-C to skip.")
            self._measure_held_out(log)
            raise
        return self._measure_held_out(log)

    def read(self, log: RunLog) -> RunSnapshot:
        state = self._replay(log)
        held_out_run = None
        if state.history.results:
            held_out_run = state.held_out_runs.get(Posterior(state.history).incumbent)

        def measurements() -> Iterator[Measurement]:
            yield from (entry for entry in log.first(state.entries) if entry.round is not None)
            if held_out_run:
                yield held_out_run

        is_complete = not self._next_round(state)[0]
        budget = (
            state.spent + self._held_out_cost if self.scorer.builder.backend.has_tokenizer else None
        )
        return RunSnapshot(measurements, Progress.of(measurements()), is_complete, budget)

    def remaining_cost(self, log: RunLog | None) -> Cost:
        """Return an upper bound on the remaining cost, since the search may stop early."""
        state = self._new_state() if log is None else self._replay(log)
        done = state.spent / self._pass_cost
        remaining = max(self.passes - done, 0) if self._next_round(state)[0] else 0
        usage = estimate_usage(self.scorer, self.sample_passes, remaining)
        dev_size = len(self.sample_passes[0].queries)
        logged = round(done * dev_size)
        total = logged + math.ceil(remaining * dev_size)
        return Cost(self.name, "prompt", total, logged, *usage, is_approximate=True)

    def _search(self, log: RunLog, deadline: float) -> None:
        """Measure and log rounds until the policy stops or a limit is reached."""
        state, round_seconds = self._replay(log), 0.0
        if state.spent and state.spent + self._held_out_cost > self.token_budget:
            raise self._budget_too_small(state.spent + self._held_out_cost)
        total = round(min(self._cost_limit, self.token_budget))
        with tqdm(desc=self.name, total=total, initial=state.spent, unit="token") as bar:
            while True:
                started, can_stop = time.monotonic(), state.history.rounds >= _MIN_ROUNDS
                # Leave time for this round and for the held-out measurement.
                if can_stop and started + 2 * round_seconds > deadline:
                    return
                steps, cost = self._next_round(state)
                if not steps:
                    if not cost:
                        logger.info("%s: stopped early, as further gains are unlikely.", self.name)
                    return
                if state.spent + cost + self._held_out_cost > self.token_budget:
                    if can_stop:
                        return
                    raise self._budget_too_small(_MIN_ROUNDS * cost + self._held_out_cost)
                measured = _in_round(state.history.rounds + 1, self.scorer.measure_all(steps))
                log.write(len(log), *measured)
                state.add(measured)
                bar.update(cost)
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

    def _measure_held_out(self, log: RunLog) -> int:
        """Measure the incumbent on the held-out rows, and return the total cost of the search."""
        state, held_out = self._replay(log), self.policy.problem.held_out
        if not (state.history.results and held_out):
            return state.spent
        incumbent = Posterior(state.history).incumbent
        if incumbent not in state.held_out_runs:
            state.held_out_runs[incumbent] = self.scorer.measure(Step(incumbent, held_out))
            log.write(len(log), state.held_out_runs[incumbent])
        return state.spent + state.held_out_runs[incumbent].tokens

    def _new_state(self) -> _SearchState:
        return _SearchState(History(self.policy.problem))

    def _replay(self, log: RunLog) -> _SearchState:
        """Rebuild the state from the logged rounds that fit this run's length and budget."""
        state, is_within = self._new_state(), True
        limit = min(self._cost_limit, self.token_budget)
        for number, group in groupby(log.first(len(log)), key=lambda entry: entry.round):
            measurements = list(group)
            if number is None:
                state.held_out_runs |= {tuple(entry.shots): entry for entry in measurements}
            elif is_within and self._fits(state, _cost_of_round(measurements), limit):
                state.add(measurements)
            else:
                is_within = False
            if is_within:
                state.entries += len(measurements)
        return state

    def _repair(self, log: RunLog) -> None:
        """Replay the policy over the intact measurements, and repeat only the damaged ones."""
        logger.warning("%s has damaged measurements. Repeating them.", log.path)
        intact = [measurement for _, measurement in log.intact()]
        known = {(entry.round, tuple(entry.shots), tuple(entry.queries)): entry for entry in intact}
        repaired, state = self._copied_subsets(), self._new_state()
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
