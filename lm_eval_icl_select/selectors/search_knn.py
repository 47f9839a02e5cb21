"""The `search_knn` selector: a searched, fixed block of examples, and then a retrieved tail.

    prompt(query) = block + the query's nearest neighbours that are not in the block

The tail holds a quarter of the k examples, and at least one if k > 1. All prompts start with the
block, so a backend that shares prefixes computes it once, and a query pays only for its tail. The
block is found as `search` finds a prompt, with each dev row's tail in place.
The method is this package's own.
"""

from __future__ import annotations

from dataclasses import replace

from lm_eval_icl_select.retrieval.knn import KnnRetriever
from lm_eval_icl_select.selectors.search import SEARCH

SEARCH_KNN = replace(
    SEARCH,
    retriever=KnnRetriever,
    uses_encoder=True,
    description="A fixed block found by search, then each query's nearest neighbours",
)
