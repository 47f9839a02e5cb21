"""kNN: the documents whose sentence embeddings have the highest cosine with the query's.

Liu et al. 2022, "What Makes Good In-Context Examples for GPT-3?".
"""

from __future__ import annotations

from collections.abc import Collection, Sequence

from lm_eval_icl_select.retrieval.base import Retriever, exclusions
from lm_eval_icl_select.retrieval.cosines import nearest, on_grid
from lm_eval_icl_select.retrieval.encoder import Encoder


class KnnRetriever(Retriever):
    """Retrieves the nearest documents by exact search."""

    def __init__(self, documents: Sequence[str], encoder: Encoder) -> None:
        self._encoder = encoder
        self._documents = on_grid(encoder.embed(documents))

    def retrieve(
        self, queries: Sequence[str], k: int, excluded: Sequence[Collection[int]] | None = None
    ) -> list[list[int]]:
        embeddings = on_grid(self._encoder.embed(queries))
        rows = nearest(embeddings, self._documents, k, exclusions(queries, excluded))
        return [row.tolist() for row in rows]
