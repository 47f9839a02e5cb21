"""Retrieval from the pool in a prompt file."""

from __future__ import annotations

from collections import defaultdict
from pathlib import Path
from typing import TYPE_CHECKING

from lm_eval_icl_select.application.prompt_file import Retrieval, Shot, Template
from lm_eval_icl_select.application.rows import Query
from lm_eval_icl_select.retrieval.base import Retriever
from lm_eval_icl_select.retrieval.inputs import question_key

if TYPE_CHECKING:
    from lm_eval_icl_select.retrieval.encoder import Encoder


class Pool:
    """The indexed pool. `encoder` is what `PoolEncoder` is given."""

    def __init__(
        self, retrieval: Retrieval, template: Template, encoder: Encoder | str | Path | None
    ) -> None:
        self._shots, self._retriever = retrieval.pool, _retriever(retrieval, encoder)
        shared = template.doc_to_choice if isinstance(template.doc_to_choice, list) else []
        self._by_question = defaultdict(list)
        for index, shot in enumerate(self._shots):
            self._by_question[question_key(shot.input, shot.choices or shared)].append(index)

    def nearest(self, query: Query, count: int) -> list[Shot]:
        """Return the query's `count` examples, most similar first, without the query itself."""
        text = query.input
        excluded = self._by_question.get(question_key(text, query.choices), ())
        (indices,) = self._retriever.retrieve([text], count, [excluded])
        return [self._shots[index] for index in indices]


def _retriever(retrieval: Retrieval, given: Encoder | str | Path | None) -> Retriever:
    """Index the pool. Only the method in use is imported, since each has slow imports."""
    documents = [shot.input for shot in retrieval.pool]
    if retrieval.encoder is None:
        from lm_eval_icl_select.retrieval.bm25 import BM25Retriever
        from lm_eval_icl_select.retrieval.coverage import CoverageRetriever

        return (BM25Retriever if retrieval.method == "bm25" else CoverageRetriever)(documents)
    from lm_eval_icl_select.application.pool_encoder import PoolEncoder
    from lm_eval_icl_select.retrieval.dpp import DppRetriever
    from lm_eval_icl_select.retrieval.knn import KnnRetriever

    encoder = PoolEncoder(retrieval.encoder, documents, given)
    return (KnnRetriever if retrieval.method == "knn" else DppRetriever)(documents, encoder)
