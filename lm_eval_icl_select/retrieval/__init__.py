"""Retrieval: which documents are most like a query. It works on plain strings.

- `base`: the interface, and the ranking that every method shares.
- `bm25` and `coverage` match words, through `words` and `term_index`.
- `knn`, `dpp` and `votek` compare embeddings, through `cosines`.
- `inputs` gives the text that is compared, and `ordering` arranges the examples in a prompt.
- `encoder` makes the embeddings, through `encoder_model` and `embedding_cache`.

Queries are scored in batches, by matrix products. A product's order of summation depends on its
shape, so weights and embeddings are rounded to a grid on which float32 sums are exact. A query's
result is then the same in any batch.
"""
