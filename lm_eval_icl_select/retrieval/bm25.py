"""BM25: the documents that share the most, and the rarest, words with the query.

    score(q, d) = sum over the words w of q of idf(w) * tf / (tf + k1 * (1 - b + b * |d| / mean|d|))
    idf(w) = log(1 + (N - df + 0.5) / (df + 0.5))

tf is the count of w in d, and df the number of the N documents that hold w. This is Lucene's form
of Robertson and Zaragoza 2009, "The Probabilistic Relevance Framework: BM25 and Beyond". The
weights come from bm25s.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence

import bm25s
import numpy as np
from scipy.sparse import csr_array

from lm_eval_icl_select.retrieval.base import Indices, Retriever, exclusions, top_k
from lm_eval_icl_select.retrieval.term_index import TermIndex
from lm_eval_icl_select.retrieval.words import number_terms, words_and_pairs

K1 = 1.5
B = 0.75


class BM25Retriever(Retriever):
    """Retrieves the documents with the highest BM25 scores."""

    def __init__(self, documents: Sequence[str]) -> None:
        terms, self._vocabulary = number_terms(documents, words_and_pairs)
        self._index = TermIndex(_weights(terms, len(self._vocabulary)))

    def retrieve(
        self, queries: Sequence[str], k: int, excluded: Sequence[Collection[int]] | None = None
    ) -> list[list[int]]:
        rows = self._index.scores([self._known_terms(query) for query in queries])
        return [
            top_k(scores, k, barred).tolist()
            for scores, barred in zip(rows, exclusions(queries, excluded), strict=True)
        ]

    def _known_terms(self, query: str) -> Indices:
        terms = map(self._vocabulary.get, words_and_pairs(query))
        return np.array([term for term in terms if term is not None], np.intp)


def _weights(documents: list[list[int]], vocabulary_size: int) -> csr_array:
    shape = (vocabulary_size, len(documents))
    if not vocabulary_size:  # bm25s would divide by the mean length, which is zero.
        return csr_array(shape, dtype=np.float32)
    # `index` would do the same, but it logs, and bm25s sets its own logger to DEBUG.
    index = bm25s.BM25(k1=K1, b=B, method="lucene", csc_backend="scipy").build_index_from_ids(
        list(range(vocabulary_size)), documents, show_progress=False
    )
    return csr_array((index["data"], index["indices"], index["indptr"]), shape=shape)
