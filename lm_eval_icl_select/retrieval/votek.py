"""Fast vote-k: an order of rows in which each prefix is representative and diverse.

Each row votes for its nearest neighbours. The row with the most votes is chosen next, and a vote
counts for less once its voter has a chosen neighbour:

    score(u) = sum over the unchosen v that vote for u of 10^-(chosen rows that v votes for)

Su et al. 2022, "Selective Annotation Makes Language Models Better Few-Shot Learners". They use 150
neighbours among 3,000 rows, and smaller pools keep that share here.
"""

from __future__ import annotations

import heapq
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array

from lm_eval_icl_select.retrieval.cosines import nearest, on_grid

DISCOUNT = 10.0
_MAX_NEIGHBOURS = 150
_MIN_NEIGHBOURS = 2
_ROWS_PER_NEIGHBOUR = 20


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
    voters = _voters(embeddings)
    times_served = np.zeros(count, np.intp)
    weights = np.ones(count)
    scores = [0.0] * count
    previous = np.inf
    # Votes only fall, so a row whose fresh total still heads the queue is the best one.
    queue = [(-float(len(own)), row) for row, own in enumerate(voters)]
    heapq.heapify(queue)
    while queue:
        stale, row = queue[0]
        # Summing in sorted order gives equal totals to equal sets of votes.
        votes = float(np.sort(weights[voters[row]]).sum())
        if votes < -stale:
            heapq.heapreplace(queue, (-votes, row))
            continue
        heapq.heappop(queue)
        scores[row] = previous = min(votes, previous - 1e-9)
        weights[row] = 0
        unchosen = voters[row][weights[voters[row]] > 0]
        times_served[unchosen] += 1
        weights[unchosen] = DISCOUNT ** -times_served[unchosen]
    return scores


def _voters(embeddings: NDArray[np.floating[Any]]) -> list[NDArray[np.intp]]:
    """Return for each row the rows that have it among their nearest neighbours."""
    count, neighbours = len(embeddings), neighbour_count(len(embeddings))
    norms = np.linalg.norm(embeddings, axis=1, keepdims=True)
    unit = on_grid((embeddings / np.where(norms, norms, 1)).astype(np.float32))
    votes = np.concatenate([*nearest(unit, unit, neighbours, ([row] for row in range(count)))])
    starts = np.arange(count + 1) * neighbours
    graph = csr_array((np.ones(len(votes), bool), votes, starts), shape=(count, count)).tocsc()
    return list(np.split(graph.indices.astype(np.intp), graph.indptr[1:-1]))
