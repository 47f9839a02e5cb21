"""Exact search among embeddings by cosine."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator

from lm_eval_icl_select.retrieval.base import (
    Indices,
    Scores,
    matrix_product_rows,
    round_to_grid,
    top_k,
)

# Products of multiples of 2^-11 are multiples of 2^-22, whose float32 sums are exact below 4.
# No partial sum of a dot product of unit vectors is much above 1.
_GRID_BITS = 11


def on_grid(embeddings: Scores) -> Scores:
    """Round unit vectors in place so that their dot products are exact, and return them.

    This moves a cosine by about 0.0002.
    """
    return round_to_grid(embeddings, _GRID_BITS)


def nearest(
    queries: Scores, documents: Scores, k: int, excluded: Iterable[Collection[int]]
) -> Iterator[Indices]:
    """Yield each query's k nearest documents, nearest first. Both arrays come from `on_grid`."""
    if not len(documents):  # With no text to embed, the number of dimensions is unknown.
        queries = queries[:, : documents.shape[1]]
    for scores, barred in zip(matrix_product_rows(queries, documents), excluded, strict=True):
        yield top_k(scores, k, barred)
