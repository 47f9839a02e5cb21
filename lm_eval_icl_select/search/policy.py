"""What to measure next. It depends on the seed and the measurements, and never on the budget.

So a shorter search is the start of a longer one, and a resumed search takes the same steps.

The opening rounds each try one random prompt. Each later round then does two things. It changes
a leading prompt in the ways that the surrogate rates highest, and probes each result on a few
rows. And it races: the most promising prompt that is not yet fully measured gets more rows.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Sequence, Set
from dataclasses import dataclass
from functools import partial
from heapq import nlargest
from itertools import islice
from random import Random

from lm_eval_icl_select.core.balance import BalancedDraw
from lm_eval_icl_select.search.kernel import Floats
from lm_eval_icl_select.search.posterior import History, Posterior
from lm_eval_icl_select.search.problem import Problem, Shots

Request = tuple[Shots, list[int]]
"""A prompt, and the queries to measure it on."""

VERSION = 1
"""Part of a run's identity. Raise it with any change to the steps that a search takes."""
BASELINE_ROUNDS = 6
_OPENING_PROMPTS = 16
_PROBE_SHARE, _FEWEST_PROBE_ROWS = 1 / 8, 8
_PARENTS, _CHILDREN = 3, 4
_BEAM, _MOVES_RATED = 6, 96
# A round keeps this share of the parent's first examples, which its children then compute once.
_KEPT_SHARES = (0, 1 / 2, 0, 3 / 4)
_CONTENDERS = 2
_LEAST_PATIENCE, _MOST_PATIENCE = 15, 60
_PERFECT = 0.995


@dataclass(frozen=True)
class Policy:
    problem: Problem
    k: int
    seed: int

    def next_round(self, history: History) -> list[Request]:
        """Empty when more is unlikely to help."""
        random = Random(f"search {self.seed} {history.rounds}")
        if history.rounds < BASELINE_ROUNDS:
            # Drawn as `random` draws them, because the gain is measured against these.
            shots = BalancedDraw(self.problem.pool, self.k)(random)
            return [(shots, self._probe(history, shots, random) + self.problem.held_out)]
        if len(history.tried) < _OPENING_PROMPTS:
            # Not balanced, so that the surrogate sees what the number of each label does.
            draws = (tuple(random.sample(range(len(self.problem.pool)), self.k)) for _ in range(99))
            if shots := next((one for one in draws if one not in history.tried), ()):
                return [(shots, self._probe(history, shots, random))]
        posterior = Posterior(history)
        if self._has_stalled(history, posterior):
            return []
        children = self._children(history, posterior, random)
        rows = self._probe(history, tuple(one for shots in children for one in shots), random)
        return [*self._race(history, posterior, random), *((shots, rows) for shots in children)]

    def _has_stalled(self, history: History, posterior: Posterior) -> bool:
        since = history.trials[posterior.leader].proven_in
        if since is None:
            return False
        patience = min(max(_LEAST_PATIENCE, since // 2), _MOST_PATIENCE)
        waited = history.rounds - max(since, _OPENING_PROMPTS)
        is_accuracy = self.problem.metric.has_choices and self.problem.metric.is_smoothable
        return waited >= patience or (
            is_accuracy and posterior.estimates[posterior.leader] >= _PERFECT
        )

    def _race(self, history: History, posterior: Posterior, random: Random) -> list[Request]:
        """Half of the guide rows first, and the rest only if the prompt is still in contention."""
        for shots in islice(posterior.estimates, _CONTENDERS):
            trial, guides = history.trials[shots], self.problem.guides_for(shots)
            if left := [query for query in guides if query not in trial.answers]:
                half = math.ceil(len(guides) / 2) - len(trial.answers)
                return [(shots, self._spread(history, left, random)[: half if half > 0 else None])]
        return []

    def _children(self, history: History, posterior: Posterior, random: Random) -> list[Shots]:
        parent = random.choice(list(islice(posterior.estimates, _PARENTS)))
        kept = int(self.k * _KEPT_SHARES[history.rounds % len(_KEPT_SHARES)])
        # A better example usually upsets the balance of labels, which the next round can restore.
        rate = partial(posterior.predict, forgives_bias=history.rounds % 2 == 0)
        children: list[Shots] = []
        for _ in range(_CHILDREN):
            children += self._climb(parent, kept, rate, history.tried.union(children), random)
        return children

    def _climb(
        self,
        start: Shots,
        kept: int,
        rate: Callable[[Sequence[Shots]], Floats],
        taken: Set[Shots],
        random: Random,
    ) -> list[Shots]:
        """The best new prompt that a beam search finds, if it finds any."""
        beam = [start]
        rated: dict[Shots, float] = {}
        for _ in range(min(self.k, 4 + self.k // 8)):
            moves = (self._moved(random.choice(beam), kept, random) for _ in range(_MOVES_RATED))
            if new := [one for one in dict.fromkeys(moves) if one not in taken]:
                rated.update(zip(new, rate(new).tolist(), strict=True))
                beam = nlargest(_BEAM, new, key=rated.__getitem__)
        return nlargest(1, rated, key=rated.__getitem__)

    def _moved(self, shots: Shots, kept: int, random: Random) -> Shots:
        """Put another example in one place. One that is in the prompt already swaps places."""
        place, moved = random.randrange(kept, self.k), list(shots)
        reorders = self.k > 1 and random.random() < 0.2
        new = random.choice(shots[kept:] if reorders else range(len(self.problem.pool)))
        if new in shots[:kept]:
            return shots
        if new in shots:
            moved[shots.index(new)] = shots[place]
        moved[place] = new
        return tuple(moved)

    def _probe(self, history: History, shown: Shots, random: Random) -> list[int]:
        size = max(_FEWEST_PROBE_ROWS, round(_PROBE_SHARE * len(self.problem.guides)))
        return self._spread(history, self.problem.guides_for(shown), random)[:size]

    def _spread(self, history: History, queries: Sequence[int], random: Random) -> list[int]:
        """The least measured rows first."""
        counts = Counter(query for trial in history.trials.values() for query in trial.answers)
        return sorted(random.sample(queries, len(queries)), key=counts.__getitem__)
