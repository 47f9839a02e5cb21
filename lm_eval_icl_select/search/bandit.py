"""The search policy for a paid API that only writes text: Thompson sampling over examples.

A request there gives one value, usually right or wrong, and a search has about a thousand of them.
That is too few to rank whole prompts, so each answer informs every example in its prompt:

    y(p, r) = m_r + f(p) + noise
    f(p)    = sum of w_i over p's examples + sum of u_l over p's labels + e_p

m_r is the row's mean, w_i and u_l are the effects of an example and of showing a label at all, and
e_p is whatever else sets the prompt apart. The effects have Gaussian priors, so their posterior is
that of a Bayesian linear regression. As m_r has a flat prior, only the differences between
prompts on one row are evidence.

Each round measures four prompts on the same eight rows. One is the best prompt under the posterior
mean, and two are the best under effects that are drawn from the posterior. The fourth is the best
measured prompt under another draw. The rows are those on which prompts disagree most, since a row
that every prompt gets right says nothing. Like `policy`, it never depends on the budget.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from random import Random

import numpy as np

from lm_eval_icl_select.core.balance import BalancedSampler
from lm_eval_icl_select.search.kernel import Floats
from lm_eval_icl_select.search.policy import Proposal, SearchPolicy
from lm_eval_icl_select.search.posterior import History
from lm_eval_icl_select.search.problem import SearchProblem, Shots
from lm_eval_icl_select.storage.run_log import Measurement

BANDIT_VERSION = "bandit 1"
"""The policy's version, which is hashed into run ids. Change it if any decision changes."""
_ROWS_PER_ROUND, _SAMPLED_PROMPTS = 8, 2
# Prior variances of a prompt's summed effects, relative to the variance of the noise.
_EXAMPLE_VARIANCE, _LABEL_VARIANCE, _NUGGET = 0.06, 0.02, 0.02
# The prior mean of u_l, in its standard deviations: a label that is never shown is seldom written.
_LABEL_MEAN = 1.0
# Draws are narrower than the posterior, because there is no time to explore every example.
_EXPLORATION = 0.5
# A row's priority halves after this many answers, so that no row decides the search.
_ROW_FATIGUE = 16
_MAX_LABELS_PER_EXAMPLE = 1 / 2
_DECIMALS = 7


class BanditHistory(History):
    """A history whose baseline gives each held-out row a random prompt of its own."""

    @cached_property
    def posterior(self) -> EffectsPosterior:  # type: ignore[override]
        return EffectsPosterior(self)

    def _is_baseline(self, measurement: Measurement) -> bool:
        return measurement.round == 1 and measurement.queries[0] in self.problem.held_out


class EffectsPosterior:
    """The posterior of the effects w, u and e, in units of the noise's standard deviation.

    Attributes:
        answers: For each measured row, its values by the index of the prompt.
    """

    def __init__(self, history: History) -> None:
        self._prompts = list(history.results)
        self._labels = _labels(history.problem)
        self._k = len(self._prompts[0])
        self.answers: dict[int, dict[int, float]] = defaultdict(dict)
        for index, result in enumerate(history.results.values()):
            for row, answer in result.answers.items():
                self.answers[row][index] = float(answer[0])

        # Centring each row's values integrates m_r out.
        count = len(self._prompts)
        precision, information, squares = np.zeros((count, count)), np.zeros(count), 0.0
        for answers in self.answers.values():
            prompts, values = list(answers), np.array(list(answers.values()))
            precision[np.ix_(prompts, prompts)] += np.eye(len(prompts)) - 1 / len(prompts)
            information[prompts] += values - values.mean()
            squares += values.var() * len(values)
        self.noise = float(np.sqrt(squares / max(np.trace(precision), 1)))

        # Each effect is its prior standard deviation times a weight of unit variance.
        pool, labels = self._labels.shape
        variances = [_EXAMPLE_VARIANCE / self._k, _LABEL_VARIANCE / self._k, _NUGGET]
        self._scales = np.sqrt(np.repeat(variances, [pool, labels, count]))
        self._prior = np.repeat([0, _LABEL_MEAN, 0], [pool, labels, count])
        shown = np.zeros((count, pool))
        np.put_along_axis(shown, np.array(self._prompts), 1, axis=1)
        self._features = np.hstack([shown, shown @ self._labels > 0, np.eye(count)]) * self._scales
        self._precision, self._information = precision, information / (self.noise or 1)
        gram = self._features @ self._features.T
        self._gain = self._features.T @ np.linalg.inv(np.eye(count) + precision @ gram)
        self.mean = self._updated(self._prior, self._information)

    def sample(self, random: np.random.Generator) -> Floats:
        """Draw weights near the posterior mean, by updating a prior draw on perturbed answers."""
        noise = np.zeros(len(self._prompts))
        for answers in self.answers.values():
            draws = random.standard_normal(len(answers))
            noise[list(answers)] += draws - draws.mean()
        deviation = self._updated(random.standard_normal(len(self._prior)), noise)
        return self.mean + _EXPLORATION * deviation

    def best_examples(self, weights: Floats) -> list[int]:
        """Return the k examples with the highest sum of effects under `weights`."""
        pool, labels = self._labels.shape
        effects = np.round(weights * self._scales, _DECIMALS)
        examples, unshown = effects[:pool], effects[pool : pool + labels]
        picked = []
        for _ in range(self._k):
            picked.append(best := int((examples + self._labels @ unshown).argmax()))
            examples[best] = -np.inf
            unshown[self._labels[best]] = 0
        return picked

    def ranked(self, weights: Floats) -> dict[Shots, float]:
        """Return f(p) under `weights` for each measured prompt, best first."""
        values = np.round(self._features @ weights, _DECIMALS)
        return {self._prompts[i]: float(values[i]) for i in np.argsort(-values, kind="stable")}

    @cached_property
    def estimates(self) -> dict[Shots, float]:
        """Each measured prompt's estimated mean value on the measured rows, best first."""
        effects = self._features @ self.mean
        mean = np.mean([np.mean(list(answers.values())) for answers in self.answers.values()])
        ranked = self.ranked(self.mean).items()
        return {shots: float(mean + self.noise * (f - effects.mean())) for shots, f in ranked}

    @cached_property
    def incumbent(self) -> Shots:
        """The measured prompt with the highest posterior mean."""
        return next(iter(self.estimates))

    def _updated(self, weights: Floats, information: Floats) -> Floats:
        residual = information - self._precision @ (self._features @ weights)
        return np.asarray(weights + self._gain @ residual)


@dataclass(frozen=True)
class BanditPolicy(SearchPolicy):
    """The rule that proposes each round of a search on a paid API."""

    min_rounds = 1

    def new_history(self) -> History:
        return BanditHistory(self.problem)

    def next_round(self, history: History) -> list[Proposal]:
        random = Random(f"bandit {self.seed} {history.rounds}")
        generator = np.random.default_rng(random.getrandbits(64))
        baseline: list[Proposal] = []
        if not history.rounds:
            # Drawn as the `random` selector draws, because they are the gain's baseline.
            draw = BalancedSampler(self.problem.pool, self.k)
            baseline = [(draw(random), [row]) for row in self.problem.held_out]
            prompts = [draw(random) for _ in range(_SAMPLED_PROMPTS + 2)]
            priorities: dict[int, float] = {}
        else:
            assert isinstance(history, BanditHistory)
            posterior = history.posterior
            if not posterior.noise and len(posterior.answers) == len(self.problem.search_set):
                return []  # No prompt has changed the value of any row.
            samples = [posterior.sample(generator) for _ in range(_SAMPLED_PROMPTS + 1)]
            sets = map(posterior.best_examples, [posterior.mean, *samples[1:]])
            prompts = [*map(self._in_order, sets)]
            prompts.append(next((p for p in posterior.ranked(samples[0]) if p not in prompts), ()))
            priorities = _row_priorities(posterior)
        prompts = [shots for shots in dict.fromkeys(prompts) if shots]
        return baseline + self._on_shared_rows(history, prompts, priorities, random)

    def _in_order(self, examples: Sequence[int]) -> Shots:
        """Order the examples by a seeded rank, so that the same set is always the same prompt."""
        return tuple(sorted(examples, key=lambda index: Random(f"{self.seed} {index}").random()))

    def _on_shared_rows(
        self, history: History, prompts: list[Shots], priorities: dict[int, float], random: Random
    ) -> list[Proposal]:
        """Give the prompts the rows with the highest priority. No answer is asked for twice."""
        open_rows = {}
        for shots in prompts:
            known = history.results[shots].answers if shots in history.results else {}
            open_rows[shots] = set(self.problem.search_set_for(shots)).difference(known)
        takers = Counter(row for rows in open_rows.values() for row in rows)
        rows = random.sample(sorted(takers), len(takers))
        rows.sort(key=lambda row: -takers[row] * priorities.get(row, 1))
        proposals = [
            (shots, [row for row in rows[:_ROWS_PER_ROUND] if row in open_rows[shots]])
            for shots in prompts
        ]
        return [proposal for proposal in proposals if proposal[1]]


def _row_priorities(posterior: EffectsPosterior) -> dict[int, float]:
    """Return each measured row's variance across prompts, relative to an unmeasured row's."""
    priorities = {}
    for row, answers in posterior.answers.items():
        values = np.array(list(answers.values())) / (posterior.noise or 1)
        variance = (1 + values.var() * len(values)) / len(values)
        priorities[row] = round(variance / (1 + len(values) / _ROW_FATIGUE), _DECIMALS)
    return priorities


def _labels(problem: SearchProblem) -> np.typing.NDArray[np.bool_]:
    """Return the examples' answers one-hot, [pool, labels]. Free-text answers give no labels."""
    answers = np.array([example.answer or "" for example in problem.pool])
    labels = np.unique(answers)
    is_free_text = len(labels) > _MAX_LABELS_PER_EXAMPLE * len(answers)
    return np.asarray(answers[:, None] == (labels[:0] if is_free_text else labels))
