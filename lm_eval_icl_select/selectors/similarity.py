"""The `similarity` selector: the examples whose inputs are closest to the dev inputs.

    score(i) = mean over dev rows d of cosine(embedding(i), embedding(d))

The embeddings come from a sentence encoder. The idea is that examples help most when they resemble
the questions, and dev stands in for the test questions. The standard error is that of the mean over
dev rows.

Nguyen and Wong 2023, "In-context Example Selection with Influences", section 3.2.
"""

from __future__ import annotations

import numpy as np

from lm_eval_icl_select.selectors.base import Estimate, Evidence, Scoring, Selector


def mean_cosines(evidence: Evidence) -> Scoring:
    """Score each example by its mean cosine similarity to the dev inputs."""
    unit_vectors = {
        query.id: np.divide(vector, np.linalg.norm(vector))
        for query, vector in evidence.runs["embeddings"].by_query()
    }
    pool_ids = {example.id for example in evidence.pool}
    dev = np.array([vector for key, vector in unit_vectors.items() if key not in pool_ids])

    def estimate(example_id: str) -> Estimate:
        if example_id not in unit_vectors:
            return Estimate()
        cosines = dev @ unit_vectors[example_id]
        error = float(cosines.std(ddof=1) / np.sqrt(len(dev))) if len(dev) > 1 else None
        return Estimate(float(cosines.mean()), error)

    return Scoring([estimate(example.id) for example in evidence.pool])


SIMILARITY = Selector(
    mean_cosines,
    "mean cosine",
    needs=("embeddings",),
    balances=True,
    description="Examples whose sentence embeddings are closest to the dev inputs",
)
SIMILARITY_NEG = SIMILARITY.negative()
