"""An inverted index that sums the weights of a query's terms in every document.

A few common terms hold most of the postings. Their weights are also kept as a dense matrix, so
that one matrix product scores them for many queries. Only the rare terms' postings are walked.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np
from scipy.sparse import csr_array

from lm_eval_icl_select.retrieval.base import Indices, Scores, matrix_product_rows, round_to_grid

# Float32 sums of multiples of 2^-12 are exact, in any order, while they stay below 2^12.
_GRID_BITS = 12
_EXACT_BELOW = 2**12
# The dense product is the quicker way for a term that more than this share of documents hold.
_COMMON_SHARE = 1 / 8
_MAX_COMMON_TERMS = 256


class TermIndex:
    """The weight of each term in each document.

    Args:
        weights: Non-negative float32 weights, with a row for each term. They are rounded in place.
    """

    def __init__(self, weights: csr_array) -> None:
        round_to_grid(weights.data, _GRID_BITS)
        self._weights = weights
        frequencies = np.diff(weights.indptr)
        common = np.flatnonzero(frequencies > _COMMON_SHARE * weights.shape[1])
        self._common = np.sort(common[np.argsort(-frequencies[common])[:_MAX_COMMON_TERMS]])
        self._dense: Scores = weights[self._common].toarray()
        self._largest_dense = float(self._dense.max(initial=0))
        self._is_common = np.zeros(weights.shape[0], bool)
        self._is_common[self._common] = True

    def scores(self, queries: Sequence[Indices]) -> Iterator[Scores]:
        """Yield each query's score for every document. A repeated term counts each time."""
        counts = np.zeros((len(queries), len(self._common)), np.float32)
        walked = []
        for row, terms in zip(counts, queries, strict=True):
            is_dense = self._is_common[terms]
            if is_dense.sum() * self._largest_dense >= _EXACT_BELOW:
                is_dense[:] = False
            np.add.at(row, np.searchsorted(self._common, terms[is_dense]), 1)
            walked.append(terms[~is_dense])
        for scores, terms in zip(matrix_product_rows(counts, self._dense.T), walked, strict=True):
            postings = self._weights[terms]
            np.add.at(scores, postings.indices, postings.data)
            yield scores

    def best_documents(self, terms: Indices, scores: Scores) -> Indices:
        """Return for each rare term the document with the highest score of those that hold it."""
        postings = self._weights[terms[~self._is_common[terms]]]
        held = scores[postings.indices]
        starts, sizes = postings.indptr[:-1], np.diff(postings.indptr)
        best = np.flatnonzero(held == np.repeat(np.maximum.reduceat(held, starts), sizes))
        documents: Indices = postings.indices[best[np.searchsorted(best, starts)]]
        return documents

    def weights(self, terms: Indices, documents: Indices) -> Scores:
        """Return the weights of `terms` in `documents`, with a row for each term."""
        is_common = self._is_common[terms]
        weights = np.empty((len(terms), len(documents)), np.float32)
        rows = np.searchsorted(self._common, terms[is_common])
        weights[is_common] = self._dense[np.ix_(rows, documents)]
        weights[~is_common] = self._weights[terms[~is_common]][:, documents].toarray()
        return weights
