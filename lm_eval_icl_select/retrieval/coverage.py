"""Coverage: the set of documents that together cover the query's n-grams best.

    coverage(q, S) = sum over the distinct n-grams g of q of the maximum over d in S of bm25(g, d)

The set is built greedily. When no document adds anything, a new cover is started, until there are
k documents. The n-grams have one to four words. Gupta, Gardner and Singh 2023, "Coverage-based
Example Selection for In-Context Learning", Algorithm 1.

So that a large pool stays quick, the greedy search looks only at candidates: the documents that
cover most by themselves and, for each rare n-gram, the best document that holds it.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from itertools import chain

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array

from lm_eval_icl_select.retrieval.base import Indices, Retriever, Scores, exclusions, top_k
from lm_eval_icl_select.retrieval.bm25 import K1, B
from lm_eval_icl_select.retrieval.term_index import TermIndex
from lm_eval_icl_select.retrieval.words import number_terms, words

LONGEST_NGRAM = 4
CANDIDATES = 200

Keys = NDArray[np.uint64]
_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
_KEYS_AT_ONCE = 2**20


class CoverageRetriever(Retriever):
    """Retrieves a set of documents that covers the query's n-grams, weighted as in BM25.

    A large pool has tens of millions of n-grams, which is too many for the dictionaries of bm25s.
    So each occurrence is one 64-bit key, with the n-gram's hash in the high bits and the document
    in the low bits, and sorting the keys gives the inverted index.
    """

    def __init__(self, documents: Sequence[str]) -> None:
        self._document_mask = np.uint64(2 ** len(documents).bit_length() - 1)
        keys, lengths = self._occurrences(documents)
        self._hashes, weights = _index_keys(keys, lengths, self._document_mask)
        del keys
        self._index = TermIndex(weights)

    def retrieve(
        self, queries: Sequence[str], k: int, excluded: Sequence[Collection[int]] | None = None
    ) -> list[list[int]]:
        ngrams = [self._known_ngrams(query) for query in queries]
        rows = zip(ngrams, self._index.scores(ngrams), exclusions(queries, excluded), strict=True)
        return [self._select(terms, scores, k, barred) for terms, scores, barred in rows]

    def _select(
        self, ngrams: Indices, scores: Scores, k: int, excluded: Collection[int]
    ) -> list[int]:
        nearest = top_k(scores, max(CANDIDATES, 2 * k), excluded)
        candidates = np.union1d(nearest, self._index.best_documents(ngrams, scores))
        candidates = candidates[np.isfinite(scores[candidates])]
        chosen = candidates[sorted(_greedy_cover(self._index.weights(ngrams, candidates), k))]
        return list(chosen[top_k(scores[chosen], k)].tolist())

    def _occurrences(self, documents: Sequence[str]) -> tuple[Keys, Indices]:
        """Number the words, and return the sorted keys and each document's length in words."""
        texts, self._vocabulary = number_terms(documents, words)
        lengths = np.array([len(text) for text in texts], np.intp)
        keys = np.empty(sum(np.maximum(lengths - n, 0).sum() for n in range(LONGEST_NGRAM)), "u8")
        filled, step = 0, 1_000
        for start in range(0, len(texts), step):
            ids = np.fromiter(chain.from_iterable(texts[start : start + step]), np.uint64)
            sizes = lengths[start : start + step]
            owners = np.repeat(np.arange(start, start + len(sizes), dtype=np.uint64), sizes)
            for n, hashes in enumerate(self._hash_ngrams(ids)):
                first, last = owners[: len(hashes)], owners[n:]
                inside = (hashes | first)[first == last]
                keys[filled : filled + len(inside)] = inside
                filled += len(inside)
        keys.sort()
        return keys, lengths

    def _hash_ngrams(self, ids: Keys) -> list[Keys]:
        """Return the hashes of the n-grams in a run of word ids, for each n."""
        by_length = []
        hashes = np.zeros_like(ids)
        for n in range(LONGEST_NGRAM):
            hashes = (hashes[: len(ids[n:])] + ids[n:] + np.uint64(1)) * _MULTIPLIER
            hashes = (hashes ^ (hashes >> np.uint64(32))) * _MULTIPLIER
            by_length.append(hashes & ~self._document_mask)
        return by_length

    def _known_ngrams(self, query: str) -> Indices:
        unknown = len(self._vocabulary)
        ids = np.array([self._vocabulary.get(word, unknown) for word in words(query)], np.uint64)
        hashes = np.unique(np.concatenate(self._hash_ngrams(ids)))
        rows = np.searchsorted(self._hashes, hashes)
        rows = rows[rows < len(self._hashes)]
        known: Indices = rows[self._hashes[rows] == hashes[: len(rows)]]
        return known


def _index_keys(keys: Keys, lengths: Indices, document_mask: np.uint64) -> tuple[Keys, csr_array]:
    """Return the distinct n-grams' hashes and BM25 weights. The hashes overwrite `keys`."""
    saturation = K1 * (1 - B + B * lengths * len(lengths) / max(1, lengths.sum()))
    # Pages that are never written take no memory.
    weights, documents = np.empty(len(keys), np.float32), np.empty(len(keys), np.int32)
    starts = np.zeros(len(keys) + 1, np.int32)
    done = ngram_count = posting_count = 0
    while done < len(keys):
        last = keys[min(done + _KEYS_AT_ONCE, len(keys)) - 1] | document_mask
        end = done + int(np.searchsorted(keys[done:], last, side="right"))
        postings, tf = np.unique(keys[done:end], return_counts=True)
        hashes, df = np.unique(postings & ~document_mask, return_counts=True)
        owners = postings & document_mask
        idf = np.log1p((len(lengths) - df + 0.5) / (df + 0.5))
        span = slice(posting_count, posting_count + len(postings))
        weights[span] = np.repeat(idf, df) * tf / (tf + saturation[owners])
        documents[span] = owners
        keys[ngram_count : ngram_count + len(df)] = hashes
        starts[ngram_count + 1 : ngram_count + 1 + len(df)] = posting_count + np.cumsum(df)
        done, ngram_count, posting_count = end, ngram_count + len(df), span.stop
    matrix = (weights[:posting_count], documents[:posting_count], starts[: ngram_count + 1])
    return keys[:ngram_count], csr_array(matrix, shape=(ngram_count, len(lengths)))


def _greedy_cover(weights: Scores, k: int) -> list[int]:
    """Return k columns of an n-gram by document matrix, in the order of their selection."""
    chosen: list[int] = []
    gains = weights.copy()
    while len(chosen) < min(k, weights.shape[1]):
        totals = gains.sum(axis=0)
        totals[chosen] = -1
        if totals.max() == 0:  # The cover is complete, so start another.
            gains = weights.copy()
            totals = gains.sum(axis=0)
            totals[chosen] = -1
        best = int(totals.argmax())
        chosen.append(best)
        improved = np.flatnonzero(gains[:, best])
        gains[improved] = np.maximum(gains[improved] - gains[improved, best, None], 0)
    return chosen
