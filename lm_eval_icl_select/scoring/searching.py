"""A run that chooses each round from the answers so far. `search/policy.py` does the choosing."""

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
from lm_eval_icl_select.scoring.cost import Cost, cost_of
from lm_eval_icl_select.scoring.runs import Progress, Run, RunSnapshot
from lm_eval_icl_select.scoring.step_runner import PromptScorer, Step
from lm_eval_icl_select.search.policy import Policy
from lm_eval_icl_select.search.posterior import History, Posterior
from lm_eval_icl_select.search.problem import Shots
from lm_eval_icl_select.storage.run_log import Measurement, RunLog, read_log

# An interval for the gain needs two random prompts.
_MIN_ROUNDS = 2


@dataclass
class _SearchState:
    history: History
    entries: int = 0
    """How many of the log's first entries this covers."""
    spent: int = 0
    """On its own rounds. Checks are left out, so that an interruption changes no later step."""
    held_out_runs: dict[Shots, Measurement] = field(default_factory=dict)

    def add(self, measurements: Sequence[Measurement]) -> None:
        for measurement in measurements:
            self.history.add(measurement)
        self.spent += _cost_of_round(measurements)


@dataclass(frozen=True)
class SearchRun(Run):
    scorer: PromptScorer
    policy: Policy
    full_passes: Sequence[Step]
    """A sample of random subsets on all of dev, whose cost is the unit of `passes`."""
    passes: float
    subsets_log: Path
    warm_start: int = 0
    """How many measurements it copies from the start of `subsets_log`."""

    @property
    def prompts(self) -> float:
        return self.passes * len(self.full_passes[0].queries)

    @property
    def needs_other_run(self) -> bool:
        return bool(self.warm_start)

    def collect(self, log: RunLog, deadline: float, workers: WorkerPool) -> int:
        """In the first process alone, since each round waits for the one before."""
        if log.damaged():
            self._repair(log)
        if not len(log):
            log.write(0, *self._copied_subsets())
        try:
            self._search(log, deadline)
        except KeyboardInterrupt:
            logger.info("Checking the best prompt so far. Press Ctrl-C again to skip that.")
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
        budget = state.spent + self._held_out_cost if self.scorer.builder.counts_tokens else None
        return RunSnapshot(measurements, Progress.of(measurements()), is_complete, budget)

    def remaining_cost(self, log: RunLog | None) -> Cost:
        """An upper bound, since the search may stop early."""
        state = self._new_state() if log is None else self._replay(log)
        done = state.spent / self._pass_cost
        remaining = max(self.passes - done, 0) if self._next_round(state)[0] else 0
        usage = cost_of(self.scorer, self.full_passes, remaining)
        return Cost(self.name, "dev pass", round(done) + math.ceil(remaining), round(done), *usage)

    def _search(self, log: RunLog, deadline: float) -> None:
        state, round_seconds = self._replay(log), 0.0
        if state.spent and state.spent + self._held_out_cost > self.token_budget:
            raise self._budget_too_small(state.spent + self._held_out_cost)
        total = round(min(self._cost_limit, self.token_budget))
        with tqdm(desc=self.name, total=total, initial=state.spent, unit="token") as bar:
            while True:
                started, can_stop = time.monotonic(), state.history.rounds >= _MIN_ROUNDS
                # A round and the check must both end in time.
                if can_stop and started + 2 * round_seconds > deadline:
                    return
                steps, cost = self._next_round(state)
                if not steps:
                    if not cost:
                        logger.info("%s: stopped early, as more is unlikely to help.", self.name)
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
        """No steps if the search is over: with the cost that did not fit, if that is why."""
        steps = [Step(*proposal) for proposal in self.policy.next_round(state.history)]
        cost = self._cost(*steps) if steps else 0
        return (steps if self._fits(state, cost, self._cost_limit) else []), cost

    def _fits(self, state: _SearchState, cost: int, limit: float) -> bool:
        is_required = state.history.rounds < _MIN_ROUNDS
        return is_required or state.spent + cost + self._held_out_cost <= limit

    def _measure_held_out(self, log: RunLog) -> int:
        """Measure the leader on the held-aside rows. Gives the tokens of all that was needed."""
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
        """Replay the policy over the intact measurements, and repeat only the others."""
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
        """Copied, so that the search resumes without the other log."""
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
        return fmean(map(self._cost, self.full_passes))

    @property
    def _cost_limit(self) -> float:
        return self.passes * self._pass_cost

    @cached_property
    def _held_out_cost(self) -> int:
        """What the check costs if the leader holds the longest examples."""
        pool, held_out = self.header.pool, self.policy.problem.held_out
        lengths = [len(example.text) + len(example.answer or "") for example in pool]
        longest = sorted(range(len(pool)), key=lengths.__getitem__)[-self.policy.k :]
        return self._cost(Step(longest, held_out)) if held_out else 0


def _cost_of_round(measurements: Sequence[Measurement]) -> int:
    """Tokens, or prompts if the backend cannot count tokens. A warm start is free."""
    charged = [entry for entry in measurements if entry.round]
    return sum(entry.tokens for entry in charged) or sum(len(entry.queries) for entry in charged)


def _in_round(number: int, measurements: Sequence[Measurement]) -> list[Measurement]:
    return [measurement.model_copy(update={"round": number}) for measurement in measurements]
