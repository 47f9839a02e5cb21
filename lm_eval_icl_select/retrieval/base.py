"""The interface of a retriever, and the ranking that all of them share."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Sequence
from itertools import repeat

import numpy as np
from numpy.typing import NDArray

Scores = NDArray[np.float32]
Indices = NDArray[np.intp]

_SCORES_IN_MEMORY = 2**25
_GROUP_SIZE = 64


class Retriever(ABC):
    """Finds the documents to show for each query."""

    @abstractmethod
    def retrieve(
        self, queries: Sequence[str], k: int, excluded: Sequence[Collection[int]] | None = None
    ) -> list[list[int]]:
        """Return the indices of k documents for each query, the most similar first.

        Ties go to the lower index, so a query that matches nothing still gets k documents. It gets
        fewer only if too few remain. Its result does not depend on the other queries.

        Args:
            queries: The texts to find documents for.
            k: The number of documents for each query.
            excluded: For each query, the indices of the documents that it must not get.
        """


def exclusions(
    queries: Sequence[str], excluded: Sequence[Collection[int]] | None
) -> Iterator[Collection[int]]:
    """Return each query's excluded documents, which are none by default."""
    return repeat((), len(queries)) if excluded is None else iter(excluded)


def matrix_product_rows(queries: Scores, documents: Scores) -> Iterator[Scores]:
    """Yield the rows of `queries @ documents.T`, in bounded memory.

    A row is valid only until the next one is taken, and the caller may change it.
    """
    size = max(1, _SCORES_IN_MEMORY // max(1, len(documents)))
    buffer = np.empty((min(size, len(queries)), len(documents)), np.float32)
    for start in range(0, len(queries), size):
        batch = queries[start : start + size]
        yield from np.matmul(batch, documents.T, out=buffer[: len(batch)])


def round_to_grid(values: Scores, bits: int) -> Scores:
    """Round `values` in place to multiples of 2^-bits, and return them."""
    values *= 2**bits
    np.rint(values, out=values)
    values /= 2**bits
    return values


def top_k(scores: Scores, k: int, excluded: Collection[int] = ()) -> Indices:
    """Return the indices of the k highest scores, highest first, with ties to the lower index.

    The scores of the `excluded` indices are overwritten with minus infinity.
    """
    scores[list(excluded)] = -np.inf
    groups = len(scores) // _GROUP_SIZE
    floor = np.finfo(np.float32).min
    if 0 < k <= groups:
        # At least k scores reach the k-th highest of the groups' maxima, and few others do.
        maxima = scores[: groups * _GROUP_SIZE].reshape(_GROUP_SIZE, groups).max(axis=0)
        floor = max(floor, np.partition(maxima, -k)[-k])
    candidates = np.flatnonzero(scores >= floor)
    return candidates[np.argsort(-scores[candidates], kind="stable")[:k]]
