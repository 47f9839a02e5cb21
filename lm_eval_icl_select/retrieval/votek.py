"""Fast vote-k: an order of rows in which each prefix is representative and diverse.

Each row votes for its nearest neighbours. The row with the most votes is chosen next, and a vote
counts for less once its voter has a chosen neighbour:

    score(u) = sum over the unchosen v that vote for u of 10^-(chosen rows that v votes for)

Su et al. 2022, "Selective Annotation Makes Language Models Better Few-Shot Learners". They use 150
neighbours among 3,000 rows, and smaller pools keep that share here.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array

from lm_eval_icl_select.retrieval.base import Indices
from lm_eval_icl_select.retrieval.cosines import nearest, on_grid

DISCOUNT = 10.0
_MAX_NEIGHBOURS = 150
_MIN_NEIGHBOURS = 2
_ROWS_PER_NEIGHBOUR = 20
_RECOUNT_BELOW = 0.01
_TIE = 1e-9


def neighbour_count(rows: int) -> int:
    """Return how many rows each row votes for, in a pool of this size."""
    return min(max(rows // _ROWS_PER_NEIGHBOUR, _MIN_NEIGHBOURS), _MAX_NEIGHBOURS, rows - 1)


def discounted_votes(embeddings: NDArray[np.floating[Any]]) -> list[float]:
    """Return a score for each row, such that the k highest are vote-k's choice for any k.

    A row's score is its discounted votes at the time that it was chosen. Ties go to the lower
    index, and a tied score is lowered by a billionth, so that no two scores are equal.
    """
    count = len(embeddings)
    if count < 2:
        return [0.0] * count
    neighbours = _neighbours(embeddings)
    starts = np.arange(count + 1) * neighbours.shape[1]
    ballots = (np.ones(neighbours.size), neighbours.ravel(), starts)
    voters = csr_array(ballots, shape=(count, count)).T.tocsr()
    weights, is_chosen = np.ones(count), np.zeros(count, bool)
    votes = voters @ weights
    counted_best, previous = votes.max(), np.inf
    scores = [0.0] * count
    for _ in range(count):
        # Subtraction leaves rounding errors, which matter once the totals have become small.
        if votes.max() < counted_best * _RECOUNT_BELOW:
            votes = np.where(is_chosen, -np.inf, voters @ weights)
            counted_best = votes.max()
        row = int(np.argmax(votes >= votes.max() * (1 - _TIE)))
        scores[row] = previous = min(float(votes[row]), previous - _TIE)
        votes[row], is_chosen[row] = -np.inf, True
        changed = np.append(voters.indices[voters.indptr[row] : voters.indptr[row + 1]], row)
        before = weights[changed]
        weights[changed] = np.where(is_chosen[changed], 0, before / DISCOUNT)
        losses = np.repeat(before - weights[changed], neighbours.shape[1])
        np.subtract.at(votes, neighbours[changed].ravel(), losses)
    return scores


def _neighbours(embeddings: NDArray[np.floating[Any]]) -> Indices:
    """Return the rows that each row votes for."""
    norms = np.linalg.norm(embeddings, axis=1, keepdims=True)
    unit = on_grid((embeddings / np.where(norms, norms, 1)).astype(np.float32))
    themselves = ([row] for row in range(len(unit)))
    return np.array([*nearest(unit, unit, neighbour_count(len(unit)), themselves)])
