"""The retrieval selectors, which give each query its own examples and need no scoring.

`lm_eval_icl_select.retrieval` states each method, and `selection.retrieval` applies it to a task.
"""

from __future__ import annotations

from dataclasses import replace

from lm_eval_icl_select.retrieval.bm25 import BM25Retriever
from lm_eval_icl_select.retrieval.coverage import CoverageRetriever
from lm_eval_icl_select.retrieval.dpp import DppRetriever
from lm_eval_icl_select.retrieval.knn import KnnRetriever
from lm_eval_icl_select.selectors.base import Selector

BM25 = Selector(
    score=None,
    score_name=None,
    needs=(),
    retriever=lambda documents, encoder: BM25Retriever(documents),
    description="For each query, the examples with the highest BM25 scores",
)
COVERAGE = replace(
    BM25,
    retriever=lambda documents, encoder: CoverageRetriever(documents),
    description="For each query, the examples that together cover its n-grams best",
)
KNN = replace(
    BM25,
    retriever=KnnRetriever,
    uses_encoder=True,
    description="For each query, its nearest neighbours by sentence embedding",
)
DPP = replace(
    KNN,
    retriever=DppRetriever,
    description="For each query, examples that are close to it and unlike each other",
)
