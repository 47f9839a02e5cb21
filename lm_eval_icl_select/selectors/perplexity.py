"""The perplexity of each rendered example, answer included (Nguyen and Wong 2023, section 3.2).

perplexity = exp(-log-likelihood / tokens)
"""

from __future__ import annotations

import math

from lm_eval_icl_select.selectors.base import Estimate, Evidence, Scoring, Selector


def perplexities(evidence: Evidence) -> Scoring:
    by_id = {
        query.id: math.exp(-loglikelihood / tokens)
        for query, (loglikelihood, tokens) in evidence.runs["perplexity"].by_query()
    }
    return Scoring([Estimate(by_id.get(example.id)) for example in evidence.pool])


PERPLEXITY = Selector(
    perplexities,
    "perplexity",
    needs=("perplexity",),
    higher_is_better=False,
    description="Examples with the lowest perplexity under the model",
)
PERPLEXITY_NEG = PERPLEXITY.negative()
