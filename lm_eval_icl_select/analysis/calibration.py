"""Calibration: correcting a prompt's bias towards some labels before predicting.

SciPy is imported only to fit, so that an application that applies a calibration starts quickly.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

CALIBRATED_ACCURACY = "acc_calibrated"


@dataclass(frozen=True)
class Calibrator:
    """The rule that turns label log-likelihoods into a prediction, under one prompt.

        calibrated = weights @ loglikelihoods - log_bias

    Its fields are plain lists, so `Calibrator(**dataclasses.asdict(calibrator))` survives JSON.
    """

    log_bias: Sequence[float]
    """One value for each label. Adding a constant to all of them changes no prediction."""
    weights: Sequence[Sequence[float]] | None = None
    """A matrix with shape [labels, labels]. None stands for the identity."""

    @classmethod
    def contextual(cls, content_free: Sequence[Sequence[float]]) -> Calibrator:
        """Contextual calibration (Zhao et al. 2021).

        The bias is each label's mean probability on content-free inputs such as "N/A", normalised
        over the labels. `content_free` holds log-likelihoods, with shape [inputs, labels].
        """
        from scipy.special import logsumexp

        return cls((logsumexp(content_free, axis=0) - logsumexp(content_free)).tolist())

    @classmethod
    def batch(cls, loglikelihoods: ArrayLike) -> Calibrator:
        """Batch calibration (Zhou et al. 2023), from unlabelled rows with shape [rows, labels].

        The bias is each label's mean log-probability over the rows.
        """
        from scipy.special import log_softmax

        return cls(log_softmax(np.asarray(loglikelihoods, float), axis=1).mean(axis=0).tolist())

    @classmethod
    def fitted(cls, loglikelihoods: ArrayLike, labels: ArrayLike) -> Calibrator:
        """Fitted calibration: a logistic regression that is shrunk towards `batch`.

        `loglikelihoods` has shape [rows, labels], and `labels` holds each row's correct index.
        """
        from lm_eval_icl_select.analysis import label_regression

        values = np.asarray(loglikelihoods, float)
        weights, log_bias = label_regression.fit(values, np.asarray(labels, np.intp))
        return cls(log_bias.tolist(), weights.tolist())

    def calibrate(self, loglikelihoods: Sequence[float]) -> list[float]:
        """Return the labels' calibrated log-likelihoods, up to a constant."""
        if self.weights is not None:
            loglikelihoods = np.dot(self.weights, loglikelihoods).tolist()
        return [value - bias for value, bias in zip(loglikelihoods, self.log_bias, strict=True)]

    def predict(self, loglikelihoods: Sequence[float]) -> int:
        """Return the index of the most likely label after calibration."""
        return int(np.argmax(self.calibrate(loglikelihoods)))
