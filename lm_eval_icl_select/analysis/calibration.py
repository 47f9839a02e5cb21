"""Calibration: correcting a prompt's bias towards some labels before predicting."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import logsumexp

CALIBRATED_ACCURACY = "acc_calibrated"


@dataclass(frozen=True)
class Calibrator:
    """The rule that turns label log-likelihoods into a prediction, under one prompt.

    The calibrated log-likelihood of a label is its log-likelihood minus its log bias.
    """

    log_bias: Sequence[float]
    """One value for each label. Adding a constant to all of them changes no prediction."""

    @classmethod
    def contextual(cls, content_free: Sequence[Sequence[float]]) -> Calibrator:
        """Contextual calibration (Zhao et al. 2021).

        The bias is each label's mean probability on content-free inputs such as "N/A", normalised
        over the labels. `content_free` holds log-likelihoods, with shape [inputs, labels].
        """
        return cls((logsumexp(content_free, axis=0) - logsumexp(content_free)).tolist())

    def calibrate(self, loglikelihoods: Sequence[float]) -> list[float]:
        """Return each label's log-likelihood minus its log bias."""
        return [value - bias for value, bias in zip(loglikelihoods, self.log_bias, strict=True)]

    def predict(self, loglikelihoods: Sequence[float]) -> int:
        """Return the index of the most likely label after calibration."""
        return int(np.argmax(self.calibrate(loglikelihoods)))
