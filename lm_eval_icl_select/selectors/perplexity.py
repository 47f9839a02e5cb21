"""The `perplexity` selector: the examples that the model finds most predictable.

    perplexity(i) = exp(-log-likelihood of example i / its number of tokens)

The example is rendered by the template, with its answer. The idea is that a model makes better use
of text that resembles its training data. It needs no dev set.

Nguyen and Wong 2023, "In-context Example Selection with Influences", section 3.2.
"""

from __future__ import annotations

import math

from lm_eval_icl_select.selectors.base import Estimate, Evidence, Scoring, Selector


def perplexities(evidence: Evidence) -> Scoring:
    """Score each example by its perplexity."""
    by_id = {
        query.id: math.exp(-loglikelihood / tokens)
        for query, (loglikelihood, tokens) in evidence.runs["perplexity"].by_query()
    }
    return Scoring([Estimate(by_id.get(example.id)) for example in evidence.pool])


PERPLEXITY = Selector(
    perplexities,
    "perplexity",
    needs=("perplexity",),
    balances=True,
    higher_is_better=False,
    description="Examples with the lowest perplexity under the model",
)
PERPLEXITY_NEG = PERPLEXITY.negative()
