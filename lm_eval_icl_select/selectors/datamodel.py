"""In-context datamodels (Nguyen and Wong 2023, section 3.1).

    metric(subset) ~ intercept + the sum of weight(i) over the examples i in the subset

The weights are the scores, fitted by Lasso on every subset. As a check, a second fit leaves out
each fifth subset, and Pearson's r between its predictions and their metric is stored.
"""

from __future__ import annotations

from lm_eval_icl_select.analysis.subsets import SubsetTable, correlation
from lm_eval_icl_select.selectors.base import Estimate, Evidence, Scoring, Selector


def datamodel_weights(evidence: Evidence) -> Scoring:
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
    description="Largest weights in a linear model of the dev metric of random subsets",
)
DATAMODEL_NEG = DATAMODEL.negative()
