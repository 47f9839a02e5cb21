"""Simulate leaderboards, to see how often a useless selector is called better or worse.

A prompt's chance of a correct answer moves with the selected examples, their order, and the row.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from scipy.special import expit

from lm_eval_icl_select.analysis.uncertainty import ALPHA, Table, between_seeds, holm, paired

SELECTORS = 16


@dataclass(frozen=True)
class World:
    seeds: int = 7
    rows: int = 200
    selection_sd: float = 0.5
    """In logits. 0.5 moves accuracy by about 10 points."""
    order_sd: float = 0.2
    skewed: bool = False
    """Most selections are alike, and a few are far better."""
    picks_vary: bool = False
    """Each seed has a scoring of its own."""
    gain: float = 0.0

    def outcomes(self, random: np.random.Generator, rows: Table, is_random: bool) -> Table:
        shape = (self.seeds if is_random or self.picks_vary else 1, 1)
        selection_effect = (
            random.exponential(size=shape) - 1 if self.skewed else random.normal(size=shape)
        )
        logits = (
            rows
            + self.selection_sd * selection_effect
            + self.order_sd * random.normal(size=(self.seeds, 1))
            + (0 if is_random else self.gain)
        )
        return np.array(random.random(logits.shape) < expit(logits), dtype=float)


def claim_rates(world: World, boards: int) -> tuple[float, float, float]:
    """Returns how often a difference is claimed: uncorrected, corrected, and per leaderboard."""
    random, uncorrected, corrected = np.random.default_rng(0), [], []
    for _ in range(boards):
        rows = random.normal(size=world.rows)
        baseline = world.outcomes(random, rows, is_random=True)
        tables = [world.outcomes(random, rows, is_random=False) for _ in range(SELECTORS)]
        variance = 0 if world.picks_vary else between_seeds(baseline)
        p_values = [paired(table, baseline, variance, True).p_value or 1.0 for table in tables]
        uncorrected.append(np.less(p_values, ALPHA))
        corrected.append(np.less(holm(p_values), ALPHA))
    any_claim = np.any(corrected, axis=1)
    return float(np.mean(uncorrected)), float(np.mean(corrected)), float(np.mean(any_claim))


USELESS = {
    "7 seeds, 200 rows": World(),
    "3 seeds": World(seeds=3),
    "10 rows": World(rows=10),
    "Examples make no difference": World(selection_sd=0, order_sd=0),
    "A few picks are far better": World(skewed=True),
    "`--vary_score_seed`": World(picks_vary=True),
}
USEFUL = {
    "A true gain of 27 points": World(gain=1.5),
    "The same, `--vary_score_seed`": World(gain=1.5, picks_vary=True),
    "The same, with 20 seeds too": World(gain=1.5, picks_vary=True, seeds=20),
}

if __name__ == "__main__":
    print("| Case | Before correction | After | Leaderboards with any |\n|---|--:|--:|--:|")
    for name, case in {**USELESS, **USEFUL}.items():
        print(f"| {name} | {' | '.join(f'{rate:.1%}' for rate in claim_rates(case, 1000))} |")
