"""The search policy: which prompts to measure next, and on which rows.

Initial design. The first rounds each measure one random prompt, until 16 have been tried. The first
6 are label-balanced and also run on the held-out rows, as the baseline for the gain. From then on,
new examples come from `search.sampling`, which prefers easy ones if the task has labels.

Each later round has two parts:

1. Acquisition. One of the 3 best prompts is the parent. A beam search over its mutations
   maximises the acquisition function, which is the objective at the posterior mean:

       a(p) = score(E[y(p, r) | measurements])

   Every second round discounts label bias (see `Posterior.predict`). There is no exploration
   bonus: the random parent and mutations explore. Four new prompts are found this way, and all
   are probed on the same eighth of the search set, or on 8 rows if that is more.
2. Racing. Of the 2 best prompts, the better one that has unmeasured rows gets more of them: up
   to half of the search set, and the rest in a later round if it is still among the best.

Stopping rule. If the incumbent reached half of the search set in round t, the search stops in round
max(t, 16) + clip(t / 2, 15, 60). It also stops when smoothed accuracy reaches 0.995.

The policy depends on the seed and the measurements, and never on the budget. So a shorter search is
a prefix of a longer one, and a resumed search takes the same steps.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Sequence, Set
from dataclasses import dataclass
from functools import partial
from heapq import nlargest
from itertools import chain, islice
from random import Random
from typing import ClassVar

from lm_eval_icl_select.core.balance import BalancedSampler
from lm_eval_icl_select.search.kernel import Floats
from lm_eval_icl_select.search.posterior import BASELINE_ROUNDS, History, Posterior
from lm_eval_icl_select.search.problem import SearchProblem, Shots
from lm_eval_icl_select.search.sampling import EasyExampleSampler, ExampleSampler, UniformSampler

Proposal = tuple[Shots, list[int]]
"""A prompt, and the rows to measure it on."""

_INITIAL_PROMPTS, _MAX_DRAWS = 16, 99
_PROBE_FRACTION, _MIN_PROBE_ROWS = 1 / 8, 8
_NUM_PARENTS, _NUM_CHILDREN = 3, 4
_BEAM_WIDTH, _MUTATIONS, _SWAP_PROBABILITY = 6, 96, 0.2
# By round, the fraction of the parent that stays fixed. Its children share that prompt prefix.
_FROZEN_FRACTIONS = (0, 1 / 2, 0, 3 / 4)
_NUM_CONTENDERS = 2
_MIN_PATIENCE, _MAX_PATIENCE = 15, 60
_PERFECT_ACCURACY = 0.995


@dataclass(frozen=True)
class SearchPolicy:
    """The rule that proposes each round of a search for a k-shot prompt."""

    problem: SearchProblem
    k: int
    seed: int
    min_rounds: ClassVar[int] = 2
    """The rounds that every search measures. An interval for the gain needs two random prompts."""

    def new_history(self) -> History:
        return History(self.problem)

    def next_round(self, history: History) -> list[Proposal]:
        """Return what to measure in the next round, or an empty list if the search is over."""
        random = Random(f"search {self.seed} {history.rounds}")
        if history.rounds < BASELINE_ROUNDS:
            # Drawn as the `random` selector draws, because these prompts are the gain's baseline.
            shots = BalancedSampler(self.problem.pool, self.k)(random)
            return [(shots, self._probe_rows(history, shots, random) + self.problem.held_out)]
        sampler = self._sampler(history)
        if len(history.tried) < _INITIAL_PROMPTS:
            # Unbalanced, so that the Gaussian process sees the effect of the label counts.
            for _ in range(_MAX_DRAWS):
                shots = sampler.prompt(self.k, random)
                if shots not in history.tried:
                    return [(shots, self._probe_rows(history, shots, random))]
        posterior = history.posterior
        if self._should_stop(history, posterior):
            return []
        children = self._children(history, sampler, random)
        rows = self._probe_rows(history, tuple(chain(*children)), random)
        return [*self._race(history, posterior, random), *((shots, rows) for shots in children)]

    def _sampler(self, history: History) -> ExampleSampler:
        problem = self.problem
        if problem.version == 1 or not (problem.metric.has_choices and problem.has_labels):
            return UniformSampler(len(problem.pool))
        labels = [problem.label(example) for example in problem.pool]
        return EasyExampleSampler(labels, history.posterior.pool_margins)

    def _should_stop(self, history: History, posterior: Posterior) -> bool:
        """Whether the incumbent has stood for too long, or is already near perfect."""
        since = history.results[posterior.incumbent].half_measured_in
        if since is None:
            return False
        patience = min(max(_MIN_PATIENCE, since // 2), _MAX_PATIENCE)
        waited = history.rounds - max(since, _INITIAL_PROMPTS)
        is_accuracy = self.problem.metric.has_choices and self.problem.metric.is_smoothable
        is_perfect = is_accuracy and posterior.estimates[posterior.incumbent] >= _PERFECT_ACCURACY
        return waited >= patience or is_perfect

    def _race(self, history: History, posterior: Posterior, random: Random) -> list[Proposal]:
        """Propose more rows for the best contender that has any left to measure."""
        for shots in islice(posterior.estimates, _NUM_CONTENDERS):
            result, search_set = history.results[shots], self.problem.search_set_for(shots)
            if unmeasured := [query for query in search_set if query not in result.answers]:
                rows = _least_measured_first(history, unmeasured, random)
                rows_to_half = math.ceil(len(search_set) / 2) - len(result.answers)
                return [(shots, rows[:rows_to_half] if rows_to_half > 0 else rows)]
        return []

    def _children(self, history: History, sampler: ExampleSampler, random: Random) -> list[Shots]:
        """Return untried mutations of one of the best prompts, with high acquisition values."""
        posterior = history.posterior
        parent = random.choice(list(islice(posterior.estimates, _NUM_PARENTS)))
        frozen = int(self.k * _FROZEN_FRACTIONS[history.rounds % len(_FROZEN_FRACTIONS)])
        # A better example often adds label bias, which the next round can remove again.
        acquisition = partial(posterior.predict, discount_bias=history.rounds % 2 == 0)
        mutate = partial(self._mutate, frozen=frozen, sampler=sampler, random=random)
        children: list[Shots] = []
        for _ in range(_NUM_CHILDREN):
            excluded = history.tried.union(children)
            children += self._beam_search(parent, mutate, acquisition, excluded, random)
        return children

    def _beam_search(
        self,
        start: Shots,
        mutate: Callable[[Shots], Shots],
        acquisition: Callable[[Sequence[Shots]], Floats],
        excluded: Set[Shots],
        random: Random,
    ) -> list[Shots]:
        """Return the best prompt found outside `excluded`, as a list of at most one."""
        beam = [start]
        scores: dict[Shots, float] = {}
        for _ in range(min(self.k, 4 + self.k // 8)):
            mutants = (mutate(random.choice(beam)) for _ in range(_MUTATIONS))
            if new := [shots for shots in dict.fromkeys(mutants) if shots not in excluded]:
                scores.update(zip(new, acquisition(new).tolist(), strict=True))
                beam = nlargest(_BEAM_WIDTH, new, key=scores.__getitem__)
        return nlargest(1, scores, key=scores.__getitem__)

    def _mutate(self, shots: Shots, frozen: int, sampler: ExampleSampler, random: Random) -> Shots:
        """Put a random example at a random position after the first `frozen` ones.

        If that example is in the prompt already, the two swap positions. A frozen one never moves.
        """
        position, mutated = random.randrange(frozen, self.k), list(shots)
        reorders = self.k > 1 and random.random() < _SWAP_PROBABILITY
        new = random.choice(shots[frozen:]) if reorders else sampler.example(random)
        if new in shots[:frozen]:
            return shots
        if new in shots:
            mutated[shots.index(new)] = shots[position]
        mutated[position] = new
        return tuple(mutated)

    def _probe_rows(self, history: History, shown: Shots, random: Random) -> list[int]:
        """Return a small sample of the search set that avoids the examples in `shown`."""
        size = max(_MIN_PROBE_ROWS, round(_PROBE_FRACTION * len(self.problem.search_set)))
        return _least_measured_first(history, self.problem.search_set_for(shown), random)[:size]


def _least_measured_first(history: History, queries: Sequence[int], random: Random) -> list[int]:
    """Sort rows by how many prompts have been measured on them, with ties in random order."""
    counts = Counter(query for result in history.results.values() for query in result.answers)
    return sorted(random.sample(queries, len(queries)), key=counts.__getitem__)
