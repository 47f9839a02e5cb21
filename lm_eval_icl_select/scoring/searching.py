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
_FEWEST_ROUNDS = 2


@dataclass
class _State:
    history: History
    entries: int = 0
    """How many of the log's first entries this covers."""
    spent: int = 0
    """On its own rounds. Checks are left out, so that an interruption changes no later step."""
    checks: dict[Shots, Measurement] = field(default_factory=dict)

    def add(self, measurements: Sequence[Measurement]) -> None:
        for measurement in measurements:
            self.history.add(measurement)
        self.spent += _charge(measurements)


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
            self._check(log)
            raise
        return self._check(log)

    def read(self, log: RunLog) -> RunSnapshot:
        state = self._replay(log)
        check = state.checks.get(Posterior(state.history).leader) if state.history.trials else None

        def measurements() -> Iterator[Measurement]:
            yield from (one for one in log.first(state.entries) if one.round is not None)
            yield from [check] if check else []

        is_complete = not self._next_round(state)[0]
        budget = state.spent + self._reserve if self.scorer.builder.backend.has_tokenizer else None
        return RunSnapshot(measurements, Progress.of(measurements()), is_complete, budget)

    def remaining_cost(self, log: RunLog | None) -> Cost:
        """An upper bound, since the search may stop early."""
        state = _State(History(self.policy.problem)) if log is None else self._replay(log)
        done = state.spent / self._pass_cost
        left = max(self.passes - done, 0) if self._next_round(state)[0] else 0
        usage = cost_of(self.scorer, self.full_passes, left)
        return Cost(self.name, "dev pass", round(done) + math.ceil(left), round(done), *usage)

    def _search(self, log: RunLog, deadline: float) -> None:
        state, pace = self._replay(log), 0.0
        if state.spent and state.spent + self._reserve > self.token_budget:
            raise self._too_small(state.spent + self._reserve)
        total = round(min(self._limit, self.token_budget))
        with tqdm(desc=self.name, total=total, initial=state.spent, unit="token") as bar:
            while True:
                started, can_stop = time.monotonic(), state.history.rounds >= _FEWEST_ROUNDS
                # A round and the check must both end in time.
                if can_stop and started + 2 * pace > deadline:
                    return
                steps, cost = self._next_round(state)
                if not steps:
                    if not cost:
                        logger.info("%s: stopped early, as more is unlikely to help.", self.name)
                    return
                if state.spent + cost + self._reserve > self.token_budget:
                    if can_stop:
                        return
                    raise self._too_small(_FEWEST_ROUNDS * cost + self._reserve)
                number = {"round": state.history.rounds + 1}
                measured = [one.model_copy(update=number) for one in self.scorer.measure_all(steps)]
                log.write(len(log), *measured)
                state.add(measured)
                bar.update(cost)
                pace = time.monotonic() - started

    def _next_round(self, state: _State) -> tuple[list[Step], int]:
        """No steps if the search is over: with the cost that did not fit, if that is why."""
        steps = [Step(*request) for request in self.policy.next_round(state.history)]
        cost = self._cost(*steps) if steps else 0
        return (steps if self._fits(state, cost, self._limit) else []), cost

    def _fits(self, state: _State, cost: int, limit: float) -> bool:
        must = state.history.rounds < _FEWEST_ROUNDS
        return must or state.spent + cost + self._reserve <= limit

    def _check(self, log: RunLog) -> int:
        """Measure the leader on the held-aside rows. Gives the tokens of all that was needed."""
        state, held_out = self._replay(log), self.policy.problem.held_out
        if not (state.history.trials and held_out):
            return state.spent
        leader = Posterior(state.history).leader
        if leader not in state.checks:
            state.checks[leader] = self.scorer.measure(Step(leader, held_out))
            log.write(len(log), state.checks[leader])
        return state.spent + state.checks[leader].tokens

    def _replay(self, log: RunLog) -> _State:
        state, is_within = _State(History(self.policy.problem)), True
        limit = min(self._limit, self.token_budget)
        for number, group in groupby(log.first(len(log)), key=lambda one: one.round):
            measurements = list(group)
            if number is None:
                state.checks |= {tuple(one.shots): one for one in measurements}
            elif is_within and self._fits(state, _charge(measurements), limit):
                state.add(measurements)
            else:
                is_within = False
            state.entries += is_within * len(measurements)
        return state

    def _repair(self, log: RunLog) -> None:
        """Replay the policy over the intact measurements, and repeat only the others."""
        logger.warning("%s has damaged measurements. Repeating them.", log.path)
        intact = [measurement for _, measurement in log.intact()]
        known = {(found.round, tuple(found.shots), tuple(found.queries)): found for found in intact}
        repaired, state = self._copied_subsets(), _State(History(self.policy.problem))
        state.add(repaired)
        for number in range(1, max((found.round or 0 for found in intact), default=0) + 1):
            steps = [Step(*request) for request in self.policy.next_round(state.history)]
            measured: list[Measurement] = []
            for step in steps:
                found = known.get((number, tuple(step.shots), tuple(step.queries)))
                tokens = 0 if measured else self.scorer.tokens(*steps)
                changes = {"round": number, "tokens": tokens}
                measured.append((found or self.scorer.measure(step)).model_copy(update=changes))
            state.add(measured)
            repaired += measured
        log.rewrite([*repaired, *(found for found in intact if found.round is None)])

    def _copied_subsets(self) -> list[Measurement]:
        """Copied, so that the search resumes without the other log."""
        if not self.warm_start:
            return []
        with read_log(self.subsets_log) as subsets:
            found = [] if subsets is None else list(subsets.first(self.warm_start))
        if len(found) < self.warm_start:
            raise UsageError(
                f"--warm_start {self.warm_start} needs that many subsets on the same rows and k, "
                f"and {len(found)} are logged. First run the same command with --selectors "
                f"influence --subsets {self.warm_start}, or leave out --warm_start."
            )
        return [measurement.model_copy(update={"round": 0}) for measurement in found]

    def _cost(self, *steps: Step) -> int:
        return self.scorer.tokens(*steps) or sum(len(step.queries) for step in steps)

    @cached_property
    def _pass_cost(self) -> float:
        return fmean(map(self._cost, self.full_passes))

    @property
    def _limit(self) -> float:
        return self.passes * self._pass_cost

    @cached_property
    def _reserve(self) -> int:
        """What the check costs if the leader holds the longest examples."""
        pool, held_out = self.header.pool, self.policy.problem.held_out
        lengths = [len(example.text) + len(example.answer or "") for example in pool]
        longest = sorted(range(len(pool)), key=lengths.__getitem__)[-self.policy.k :]
        return self._cost(Step(longest, held_out)) if held_out else 0


def _charge(measurements: Sequence[Measurement]) -> int:
    """Tokens, or prompts if the backend cannot count tokens. A warm start is free."""
    own = [one for one in measurements if one.round]
    return sum(one.tokens for one in own) or sum(len(one.queries) for one in own)
