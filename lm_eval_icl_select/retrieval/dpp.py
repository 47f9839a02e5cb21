"""DPP: a set of documents that are like the query and unlike each other.

Among the nearest candidates, it greedily maximises the log-probability of a determinantal point
process:

    sum over i in S of s(q, i) / lambda  +  log det [s(i, j)] for i, j in S
    s(a, b) = (1 + cos(a, b)) / 2

Ye et al. 2023, "Compositional Exemplars for In-context Learning", with an untrained encoder. The
greedy step updates a Cholesky factor, as in Chen, Zhang and Zhou 2018, "Fast Greedy MAP Inference
for Determinantal Point Process to Improve Recommendation Diversity".

Some encoders put all texts in a narrow cone, where a fixed lambda would all but ignore the query.
So lambda is `TRADE_OFF` times the mean of 1 - cos over the pairs of documents.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence

import numpy as np
from numpy.typing import NDArray

from lm_eval_icl_select.retrieval.base import Indices, Retriever, Scores, exclusions
from lm_eval_icl_select.retrieval.cosines import nearest, on_grid
from lm_eval_icl_select.retrieval.encoder import Encoder

CANDIDATES = 100
TRADE_OFF = 0.1
"""A smaller value favours similarity to the query over diversity."""
# With less variance than this left, a candidate is a combination of the chosen ones.
_MIN_VARIANCE = 1e-9
_MIN_SPREAD = 0.01


class DppRetriever(Retriever):
    """Retrieves a relevant and diverse set from the nearest documents."""

    def __init__(self, documents: Sequence[str], encoder: Encoder) -> None:
        self._encoder = encoder
        self._documents = on_grid(encoder.embed(documents))
        centre = self._documents.sum(axis=0, dtype=np.float64) / max(1, len(documents))
        self._trade_off = TRADE_OFF * max(1 - float((centre**2).sum()), _MIN_SPREAD)

    def retrieve(
        self, queries: Sequence[str], k: int, excluded: Sequence[Collection[int]] | None = None
    ) -> list[list[int]]:
        embeddings = on_grid(self._encoder.embed(queries))
        count = max(CANDIDATES, 2 * k)
        rows = nearest(embeddings, self._documents, count, exclusions(queries, excluded))
        return [self._select(query, row, k) for query, row in zip(embeddings, rows, strict=True)]

    def _select(self, query: Scores, candidates: Indices, k: int) -> list[int]:
        if not len(candidates):
            return []
        vectors = self._documents[candidates]
        relevance = _similarity(vectors @ query) / self._trade_off
        return [int(candidates[i]) for i in sorted(_greedy_map(relevance, vectors, k))]


def _greedy_map(relevance: NDArray[np.float64], candidates: Scores, k: int) -> list[int]:
    """Return the positions of k candidates, which are given nearest first.

    Once the kernel's rank runs out, every larger set has probability zero. The nearest of the
    remaining candidates then fill the set.
    """
    k = min(k, len(candidates))
    # What the chosen candidates leave unexplained. Choosing one multiplies the determinant by it.
    variance = _similarity(np.einsum("ij,ij->i", candidates, candidates))
    cholesky = np.zeros((k, len(candidates)))
    chosen: list[int] = []
    for step in range(k):
        usable = np.flatnonzero(variance > _MIN_VARIANCE)
        if not len(usable):
            break
        best = int(usable[np.argmax(relevance[usable] + np.log(variance[usable]))])
        explained = (cholesky[:step] * cholesky[:step, best, None]).sum(axis=0)
        covariance = _similarity(candidates @ candidates[best]) - explained
        cholesky[step] = covariance / np.sqrt(variance[best])
        variance -= cholesky[step] ** 2
        chosen.append(best)
    others = [position for position in range(k) if position not in chosen]
    return [*chosen, *others][:k]


def _similarity(cosines: Scores) -> NDArray[np.float64]:
    return (1 + cosines.astype(np.float64)) / 2
