"""The `datamodel` selector: a linear model of a subset's metric from the examples in it.

    metric(S) ~ intercept + sum of weight(i) over the examples i in S

An example's score is its weight, fitted by Lasso on all the measured subsets. The weights are
fitted jointly, so an example gets no credit for the others that it happened to appear with. As a
check, a second fit holds out every fifth subset, and Pearson's r between its predictions and the
held-out metrics is stored.

Nguyen and Wong 2023, "In-context Example Selection with Influences", section 3.1.
"""

from __future__ import annotations

from lm_eval_icl_select.analysis.subsets import SubsetTable, correlation
from lm_eval_icl_select.selectors.base import Estimate, Evidence, Scoring, Selector


def datamodel_weights(evidence: Evidence) -> Scoring:
    """Score each example by its weight. An example in no subset, or in all, has no score."""
    run = evidence.runs["subsets"]
    table = SubsetTable.of(run.measurements(), run.metric.overall, len(evidence.pool))
    # Rounded so that equal weights tie, and the tie is not broken by the solver's error.
    fitted = table.datamodel().coef_.round(7).tolist()
    estimates = [
        Estimate(weight + 0.0 if 0 < count < len(table) else None, None, count)
        for weight, count in zip(fitted, table.counts.tolist(), strict=True)
    ]
    diagnostics = {
        "held_out_correlation": correlation(*table.held_out_predictions()),
        "held_out_subsets": len(table) // 5,
    }
    return Scoring(estimates, diagnostics=diagnostics)


DATAMODEL = Selector(
    datamodel_weights,
    "weight",
    needs=("subsets",),
    balances=True,
    description="Largest weights in a linear model of the dev metric of random subsets",
)
DATAMODEL_NEG = DATAMODEL.negative()
