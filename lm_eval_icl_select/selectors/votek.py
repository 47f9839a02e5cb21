"""The `votek` selector: one diverse, representative set, chosen without labels or the model.

`retrieval.votek` states the method. Su et al. 2022, "Selective Annotation Makes Language Models
Better Few-Shot Learners", in its fast form.
"""

from __future__ import annotations

import numpy as np

from lm_eval_icl_select.retrieval.votek import discounted_votes
from lm_eval_icl_select.selectors.base import Estimate, Evidence, Scoring, Selector


def votes(evidence: Evidence) -> Scoring:
    """Score each example by the discounted votes that it had when the greedy selection took it."""
    vectors = {query.id: vector for query, vector in evidence.runs["pool_embeddings"].by_query()}
    ids = sorted(vectors)  # So that ties do not depend on the pool's order.
    embeddings = np.array([vectors[id] for id in ids], dtype=np.float32)
    scores = dict(zip(ids, discounted_votes(embeddings), strict=True))
    return Scoring([Estimate(scores.get(example.id)) for example in evidence.pool])


VOTEK = Selector(
    votes,
    "votes",
    needs=("pool_embeddings",),
    reads_labels=False,
    uses_encoder=True,
    description="A diverse set, by votes among nearest neighbours; needs no labels",
)
