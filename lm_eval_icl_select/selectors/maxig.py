"""The MaxIG selectors: maximum information gain, with or without calibration before sampling.

    p    = the zero-shot probabilities of an input's choices, divided by their sum
    p_cf = the mean probabilities for the content-free inputs, divided by their sum
    q    = p / p_cf, divided by its sum
    H(p) = -sum of p log p

`maxig` picks the inputs with the lowest H(p). Information gain is the label's entropy before an
input is seen minus its entropy after. The first term is the same for all inputs, so the lowest
entropy means the highest gain. A template that favours one label also lowers H(p), so `cbs_maxig`
divides that bias out and picks the lowest H(q). Their baselines, `max_entropy` and
`cbs_max_entropy`, pick the highest. None of the four reads a pool label.

Liu and Wang 2023, "Towards Informative Few-Shot Prompt with Maximum Information Gain for In-Context
Learning".
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import logsumexp

from lm_eval_icl_select.analysis.calibration import Calibrator
from lm_eval_icl_select.selectors.base import Estimate, Evidence, Recorded, Scoring, Selector


def entropies(evidence: Evidence) -> Scoring:
    """Score each example by H(p), the entropy of its zero-shot prediction."""
    entropy_by_id = {
        query.id: _entropy(log_probs) for query, log_probs in evidence.runs["zero_shot"].by_query()
    }
    return Scoring([Estimate(entropy_by_id.get(example.id)) for example in evidence.pool])


def calibrated_entropies(evidence: Evidence) -> Scoring:
    """Score each example by H(q), the entropy of its calibrated zero-shot prediction."""
    calibrators = template_calibrators(evidence.runs["content_free"])
    entropy_by_id = {
        query.id: _entropy(calibrators[query.choices].calibrate(log_probs))
        for query, log_probs in evidence.runs["zero_shot"].by_query()
        if query.choices in calibrators
    }
    return Scoring([Estimate(entropy_by_id.get(example.id)) for example in evidence.pool])


def template_calibrators(content_free: Recorded) -> dict[tuple[str, ...], Calibrator]:
    """Return the zero-shot calibrator for each list of choices. Its log bias is log p_cf."""
    by_choices = defaultdict(list)
    for query, log_probs in content_free.by_query():
        by_choices[query.choices].append(log_probs)
    return {choices: Calibrator.contextual(log_probs) for choices, log_probs in by_choices.items()}


def _entropy(log_weights: ArrayLike) -> float:
    """Return the entropy, in nats, of the distribution proportional to exp(log_weights)."""
    log_probs = np.subtract(log_weights, logsumexp(log_weights))
    return float(-(np.exp(log_probs) * log_probs).sum())


MAXIG = Selector(
    entropies,
    "entropy",
    needs=("zero_shot",),
    reads_labels=False,
    higher_is_better=False,
    description="Inputs with the lowest zero-shot label entropy; needs no labels",
)
CBS_MAXIG = replace(
    MAXIG,
    score=calibrated_entropies,
    score_name="calibrated entropy",
    needs=("zero_shot", "content_free"),
    description="Like maxig, after calibrating away the template's label bias",
)
MAX_ENTROPY = replace(
    MAXIG,
    higher_is_better=True,
    description="Inputs with the highest zero-shot label entropy (baseline for maxig)",
)
CBS_MAX_ENTROPY = replace(
    CBS_MAXIG,
    higher_is_better=True,
    description="Inputs with the highest calibrated entropy (baseline for cbs_maxig)",
)
