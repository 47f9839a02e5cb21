"""The run of `auto`'s race, which measures round after round as `search.race` asks."""

from __future__ import annotations

import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from tqdm import tqdm

from lm_eval_icl_select._util.hashing import digest
from lm_eval_icl_select._util.workers import WorkerPool
from lm_eval_icl_select.core.usage import Usage
from lm_eval_icl_select.errors import BudgetError
from lm_eval_icl_select.scoring.budget import Budget
from lm_eval_icl_select.scoring.cost import Cost, estimate_usage
from lm_eval_icl_select.scoring.runs import Progress, Run, RunSnapshot
from lm_eval_icl_select.scoring.searching import SearchRun
from lm_eval_icl_select.scoring.step_runner import PromptScorer, Step
from lm_eval_icl_select.search.race import BASELINE_ROWS, Candidate, Race
from lm_eval_icl_select.storage.run_log import Measurement, RunLog, read_log


class Entrant(NamedTuple):
    """A candidate, with the step runner that builds its prompts."""

    candidate: Candidate
    scorer: PromptScorer
    search: tuple[Path, SearchRun] | None = None
    """The log and the run of the search whose best prompt is the candidate's block."""


@dataclass(frozen=True)
class RaceRun(Run):
    """A run that measures the rounds of a `Race`.

    Its log is keyed by candidate and rows, and not by position, because a longer search may bring
    another prompt. What the other candidates have answered is then still used.
    """

    entrants: Sequence[Entrant]
    baselines: Sequence[Entrant]

    @property
    def prompts(self) -> float:
        return len(self.header.queries) * len(self.entrants)

    @property
    def needs_other_run(self) -> bool:
        return True

    @property
    def minimum(self) -> Usage:
        return self._quote(*self._new_race().next_round())

    def limited(self, path: Path, budgets: Mapping[Path, Budget]) -> Run:
        def with_budget(log: Path, run: SearchRun) -> tuple[Path, SearchRun]:
            return log, replace(run, budget=budgets.get(log, Budget()))

        entrants = [
            entrant._replace(search=entrant.search and with_budget(*entrant.search))
            for entrant in self.entrants
        ]
        return replace(self, budget=budgets.get(path, Budget()), entrants=entrants)

    def collect(self, log: RunLog, workers: WorkerPool) -> Usage:
        """Run the race in this process, since each round depends on the one before."""
        if log.damaged():
            log.rewrite([measurement for _, measurement in log.intact()])
        race, progress = self._replay(log)
        logged, seconds_per_row = _by_key(log), 0.0
        total = len(self.header.queries)
        with tqdm(desc=self.name, total=total, initial=race.rows, unit="row") as bar:
            while (planned := race.next_round())[0]:
                (candidates, rows), started = planned, time.monotonic()
                is_late = race.rows and started + seconds_per_row * len(rows) > self.budget.deadline
                if is_late:
                    break
                logged |= self._measure_round(log, logged, candidates, rows, progress.usage)
                if not self._advance(race, progress, logged):
                    break
                seconds_per_row = (time.monotonic() - started) / len(rows)
                bar.update(len(rows))
        if not race.rows:
            raise self._budget_too_small(self.minimum.upper_bound())
        return progress.usage

    def read(self, log: RunLog) -> RunSnapshot:
        race, progress = self._replay(log)
        candidates, _ = race.next_round()
        return RunSnapshot(race.answers.values, progress, complete=not candidates, race=race)

    def remaining_cost(self, log: RunLog | None) -> Cost:
        """Return an upper bound on the remaining cost, as if no more candidates were dropped."""
        race, progress = self._replay(log)
        total, sample = len(self.header.queries), range(min(32, len(self.header.queries)))
        candidates, _ = race.next_round()
        done = race.rows if candidates else total
        cost = Cost(self.name, "row", total, done, 0, 0.0, 0, is_approximate=True)
        for candidate in candidates:
            rows = (total if candidate in race.remaining else min(total, BASELINE_ROWS)) - done
            scorer, step = self._scorers[candidate], Step(candidate.block, sample)
            usage = estimate_usage(scorer, [step], rows / len(sample))
            cost = Cost(self.name, "row", 0, 0, *usage, is_approximate=True) + cost
        return replace(cost, spent=progress.usage)

    def _measure_round(
        self,
        log: RunLog,
        logged: Mapping[str, Measurement],
        candidates: Sequence[Candidate],
        rows: range,
        used: Usage,
    ) -> dict[str, Measurement]:
        """Measure, log and return what a round lacks, unless that would exceed the budget."""
        missing = [other for other in candidates if _key(other, rows) not in logged]
        paid = [logged[key] for other in candidates if (key := _key(other, rows)) in logged]
        used += Usage.total(map(_usage, paid))
        needed = self._quote(missing, rows).room(used) if self.budget.is_cap else Usage()
        if not self._can_afford(used, needed):
            return {}
        measured = {}
        with suppress(BudgetError):  # A step cost more than its quote.
            for candidate in missing:
                with self._metering(log, used):
                    measured[_key(candidate, rows)] = new = self._measure(candidate, rows)
                log.write(len(log), new)
                used += _usage(new)
        return measured

    def _replay(self, log: RunLog | None) -> tuple[Race, Progress]:
        """Rebuild the race from the logged rounds that fit the budget."""
        race, progress = self._new_race(), Progress(log.lost_usage() if log else Usage())
        logged = _by_key(log) if log else {}
        while self._advance(race, progress, logged):
            pass
        return race, progress

    def _advance(self, race: Race, progress: Progress, logged: Mapping[str, Measurement]) -> bool:
        """Add the next round to the race, if all of it is logged and within the budget."""
        candidates, rows = race.next_round()
        found = {other: logged[key] for other in candidates if (key := _key(other, rows)) in logged}
        used = progress.usage + Usage.total(map(_usage, found.values()))
        if not candidates or len(found) < len(candidates) or not self.budget.allows(used):
            return False
        race.add(found)
        for measurement in found.values():
            progress.add(measurement, _usage(measurement))
        return True

    def _new_race(self) -> Race:
        assert self.metric
        candidates = list(self._scorers)
        count = len(self.entrants)
        return Race(self.metric, candidates[:count], candidates[count:])

    @cached_property
    def _scorers(self) -> dict[Candidate, PromptScorer]:
        return {_searched(entrant): entrant.scorer for entrant in (*self.entrants, *self.baselines)}

    def _quote(self, candidates: Sequence[Candidate], rows: range) -> Usage:
        return Usage.total(
            self._scorers[other].quote(Step(other.block, rows)) for other in candidates
        )

    def _measure(self, candidate: Candidate, rows: range) -> Measurement:
        measurement = self._scorers[candidate].measure(Step(candidate.block, rows))
        return measurement.model_copy(update={"prompt": _key(candidate, rows)})


def _searched(entrant: Entrant) -> Candidate:
    """Return the candidate with its search's best prompt. Before any search, any block will do."""
    if entrant.search is None:
        return entrant.candidate
    path, run = entrant.search
    with read_log(path) as log:
        history = run.read(log).history if log else None
    block = history.posterior.incumbent if history and history.results else range(run.policy.k)
    return entrant.candidate._replace(block=tuple(block))


def _key(candidate: Candidate, rows: range) -> str:
    return digest([*candidate, rows.start, rows.stop])


def _by_key(log: RunLog) -> dict[str, Measurement]:
    return {str(measurement.prompt): measurement for _, measurement in log.intact()}


def _usage(measurement: Measurement) -> Usage:
    return measurement.usage or Usage()
