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

from lm_eval_icl_select.collect.budget import Budget
from lm_eval_icl_select.collect.cost import Cost, cost_of
from lm_eval_icl_select.collect.crew import Crew
from lm_eval_icl_select.collect.instruments import Scorer, Step
from lm_eval_icl_select.collect.runs import Progress, Reading, Run
from lm_eval_icl_select.log import logger
from lm_eval_icl_select.runlog import Measurement, RunLog, read_log
from lm_eval_icl_select.search.belief import Belief, History
from lm_eval_icl_select.search.policy import Policy
from lm_eval_icl_select.search.problem import Shots

# An interval for the gain needs two random prompts.
_FEWEST_ROUNDS = 2
_MOST_BORROWED = 240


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
    scorer: Scorer
    policy: Policy
    full_passes: Sequence[Step]
    """A sample of random subsets on all of dev, whose cost is the unit of `passes`."""
    passes: float
    keeps_longer_log: bool = False
    subsets_log: Path | None = None

    @property
    def prompts(self) -> float:
        return self.passes * len(self.full_passes[0].queries)

    def collect(self, log: RunLog, budget: Budget, crew: Crew) -> int:
        """In the first process alone, since each round waits for the one before."""
        if not len(log) and self.subsets_log:
            _borrow(self.subsets_log, log)
        try:
            self._search(log, budget)
        except KeyboardInterrupt:
            logger.info("Checking the best prompt so far. Press Ctrl-C again to skip that.")
            self._check(log)
            raise
        return self._check(log)

    def read(self, log: RunLog) -> Reading:
        state = self._replay(log)
        check = state.checks.get(Belief(state.history).leader) if state.history.trials else None

        def measurements() -> Iterator[Measurement]:
            yield from (one for one in log.first(state.entries) if one.round is not None)
            yield from [check] if check else []

        return Reading(measurements, Progress.of(measurements()), not self._next_round(state)[0])

    def remaining_cost(self, log: RunLog | None) -> Cost:
        """An upper bound, since the search may stop early."""
        state = _State(History(self.policy.problem)) if log is None else self._replay(log)
        done = state.spent / self._pass_cost
        left = max(self.passes - done, 0) if self._next_round(state)[0] else 0
        tokens, seconds = cost_of(self.scorer, self.full_passes, left)
        return Cost(
            self.name, "dev pass", round(done) + math.ceil(left), round(done), tokens, seconds
        )

    def _search(self, log: RunLog, budget: Budget) -> None:
        state, pace = self._replay(log), 0.0
        most = min(self._limit, budget.tokens)
        total = None if math.isinf(most) else round(most)
        with tqdm(desc=self.name, total=total, initial=state.spent, unit="token") as bar:
            while True:
                started, can_stop = time.monotonic(), state.history.rounds >= _FEWEST_ROUNDS
                # A round and the check must both end in time.
                if can_stop and started + 2 * pace > budget.deadline:
                    return
                steps, cost = self._next_round(state)
                if not steps:
                    if not cost:
                        logger.info("%s: stopped early, as more is unlikely to help.", self.name)
                    return
                if state.spent + cost + self._reserve > budget.tokens:
                    if can_stop:
                        return
                    raise self._too_small(_FEWEST_ROUNDS * cost + self._reserve)
                number = {"round": state.history.rounds + 1}
                measured = [one.model_copy(update=number) for one in self.scorer.measure_all(steps)]
                log.append(len(log), *measured)
                state.add(measured)
                bar.update(cost)
                pace = time.monotonic() - started

    def _next_round(self, state: _State) -> tuple[list[Step], int]:
        """No steps if the search is over: with the cost that did not fit, if that is why."""
        steps = [Step(*request) for request in self.policy.next_round(state.history)]
        cost = self._cost(*steps) if steps else 0
        return (steps if self._fits(state, cost) else []), cost

    def _fits(self, state: _State, cost: int) -> bool:
        must = state.history.rounds < _FEWEST_ROUNDS
        return must or state.spent + cost + self._reserve <= self._limit

    def _check(self, log: RunLog) -> int:
        """Measure the leader on the held-aside rows. Gives the tokens of all that was needed."""
        state, held_aside = self._replay(log), self.policy.problem.held_aside
        if not (state.history.trials and held_aside):
            return state.spent
        leader = Belief(state.history).leader
        if leader not in state.checks:
            state.checks[leader] = self.scorer.measure(Step(leader, held_aside))
            log.append(len(log), state.checks[leader])
        return state.spent + state.checks[leader].tokens

    def _replay(self, log: RunLog) -> _State:
        state, is_within = _State(History(self.policy.problem)), True
        for number, group in groupby(log.first(len(log)), key=lambda one: one.round):
            measurements = list(group)
            if number is None:
                state.checks |= {tuple(one.shots): one for one in measurements}
            elif is_within and (self.keeps_longer_log or self._fits(state, _charge(measurements))):
                state.add(measurements)
            else:
                is_within = False
            state.entries += is_within * len(measurements)
        return state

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
        pool, held_aside = self.header.pool, self.policy.problem.held_aside
        lengths = [len(example.text) + len(example.answer or "") for example in pool]
        longest = sorted(range(len(pool)), key=lengths.__getitem__)[-self.policy.k :]
        return self._cost(Step(longest, held_aside)) if held_aside else 0


def _charge(measurements: Sequence[Measurement]) -> int:
    """Tokens, or prompts if the backend cannot count tokens. What was borrowed is free."""
    own = [one for one in measurements if one.round]
    return sum(one.tokens for one in own) or sum(len(one.queries) for one in own)


def _borrow(path: Path, log: RunLog) -> None:
    """Copy, so that the search resumes from the same start however the other log grows."""
    with read_log(path) as subsets:
        known = [] if subsets is None else list(subsets.first(_MOST_BORROWED))
    log.append(0, *(one.model_copy(update={"round": 0}) for one in known))
