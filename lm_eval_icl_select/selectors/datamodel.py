"""In-context datamodels (Nguyen and Wong 2023, section 3.1).

    metric(subset) ~ intercept + the sum of weight(i) over the examples i in the subset

The weights are the scores, fitted by Lasso on every subset. As a check, a second fit leaves out
each fifth subset, and Pearson's r between its predictions and their metric is stored.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from lm_eval_icl_select.selectors.base import Estimate, Evidence, Scoring, Selector

_ALPHA = 1e-4


def weights(evidence: Evidence) -> Scoring:
    from scipy.sparse import csr_matrix

    run = evidence.runs["subsets"]
    rows, columns, shares, values = [], [], [], []
    for number, measurement in enumerate(run.measurements()):
        values.append(run.metric.overall(measurement))
        for place, index in enumerate(measurement.shown_shots):
            rows.append(number)
            columns.append(index)
            # Below 1 if the example was dropped from some prompts.
            shares.append(np.mean(np.array(measurement.shown) > place))
    metric = np.array(values)
    membership = csr_matrix((shares, (rows, columns)), shape=(len(metric), len(evidence.pool)))
    counts = np.bincount(columns, minlength=len(evidence.pool)).tolist()
    # Rounded so that equal weights tie, and the tie is not broken by the solver's error.
    fitted = _fit(membership, metric).coef_.round(7).tolist()
    estimates = [
        Estimate(weight + 0.0 if 0 < count < len(metric) else None, None, count)
        for weight, count in zip(fitted, counts, strict=True)
    ]
    return Scoring(estimates, diagnostics=_held_out(membership, metric))


def _held_out(membership: Any, metric: Any) -> dict[str, float | None]:
    held = np.arange(len(metric)) % 5 == 4
    correlation = None
    if held.sum() >= 3:
        predicted = _fit(membership[~held], metric[~held]).predict(membership[held])
        if np.ptp(predicted) > 0 and np.ptp(metric[held]) > 0:
            correlation = float(np.corrcoef(predicted, metric[held])[0, 1])
    return {"held_out_correlation": correlation, "held_out_subsets": int(held.sum())}


def _fit(membership: Any, metric: Any) -> Any:
    # Here, so that evaluating with these scores does not load scikit-learn.
    from sklearn.linear_model import Lasso

    return Lasso(alpha=_ALPHA, tol=1e-10, max_iter=100_000).fit(membership, metric)


DATAMODEL = Selector(weights, "weight", needs=("subsets",))
DATAMODEL_NEG = DATAMODEL.negative()
