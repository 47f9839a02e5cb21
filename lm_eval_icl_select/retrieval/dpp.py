"""DPP: a set of documents that are like the query and unlike each other.

Among the nearest candidates, it greedily maximises the log-probability of a determinantal point
process:

    sum over i in S of s(q, i) / lambda  +  log det [s(i, j)] for i, j in S
    s(a, b) = (1 + cos(a, b)) / 2

Ye et al. 2023, "Compositional Exemplars for In-context Learning", with an untrained encoder. The
greedy step updates a Cholesky factor, as in Chen, Zhang and Zhou 2018, "Fast Greedy MAP Inference
for Determinantal Point Process to Improve Recommendation Diversity".
"""

from __future__ import annotations

from collections.abc import Collection, Sequence

import numpy as np
from numpy.typing import NDArray

from lm_eval_icl_select.retrieval.base import Retriever, Scores, exclusions
from lm_eval_icl_select.retrieval.cosines import nearest, on_grid
from lm_eval_icl_select.retrieval.encoder import Encoder

CANDIDATES = 100
TRADE_OFF = 0.1
"""The lambda of the formula. A smaller one favours similarity to the query over diversity."""
# With less variance than this left, a candidate is a combination of the chosen ones.
_MIN_VARIANCE = 1e-9


class DppRetriever(Retriever):
    """Retrieves a relevant and diverse set from the nearest documents."""

    def __init__(self, documents: Sequence[str], encoder: Encoder) -> None:
        self._encoder = encoder
        self._documents = on_grid(encoder.embed(documents))

    def retrieve(
        self, queries: Sequence[str], k: int, excluded: Sequence[Collection[int]] | None = None
    ) -> list[list[int]]:
        embeddings = on_grid(self._encoder.embed(queries))
        count = max(CANDIDATES, 2 * k)
        rows = nearest(embeddings, self._documents, count, exclusions(queries, excluded))
        return [
            row[sorted(_greedy_map(query, self._documents[row], k))].tolist() if len(row) else []
            for query, row in zip(embeddings, rows, strict=True)
        ]


def _greedy_map(query: Scores, candidates: Scores, k: int) -> list[int]:
    """Return the positions of k candidates, which are given nearest first.

    Once the kernel's rank runs out, every larger set has probability zero. The nearest of the
    remaining candidates then fill the set.
    """
    k = min(k, len(candidates))
    quality = np.exp(_similarity(candidates @ query) / TRADE_OFF)
    # What the chosen candidates leave unexplained. Choosing one multiplies the determinant by it.
    variance = _similarity(np.einsum("ij,ij->i", candidates, candidates))
    cholesky = np.zeros((k, len(candidates)))
    chosen: list[int] = []
    for step in range(k):
        best = int(np.argmax(np.where(variance > _MIN_VARIANCE, quality * variance, 0)))
        if variance[best] <= _MIN_VARIANCE:
            break
        explained = (cholesky[:step] * cholesky[:step, best, None]).sum(axis=0)
        covariance = _similarity(candidates @ candidates[best]) - explained
        cholesky[step] = covariance / np.sqrt(variance[best])
        variance -= cholesky[step] ** 2
        chosen.append(best)
    others = [position for position in range(k) if position not in chosen]
    return [*chosen, *others][:k]


def _similarity(cosines: Scores) -> NDArray[np.float64]:
    return (1 + cosines.astype(np.float64)) / 2
