"""Fitted calibration: a multinomial logistic regression that is shrunk towards batch calibration."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import minimize
from scipy.special import log_softmax

Floats = NDArray[np.float64]


def fit(values: Floats, labels: NDArray[np.intp]) -> tuple[Floats, Floats]:
    """Return the weights, with shape [labels, labels], and the log bias."""
    rows, width = values.shape
    mean = values.mean(axis=0)
    centring = np.eye(width) - 1 / width
    centring /= ((values - mean) @ centring).std() or 1
    inputs = np.c_[(values - mean) @ centring, np.ones(rows)]
    prior, targets = np.eye(width + 1, width), np.eye(width)[labels]
    strength = 10 * width / rows

    def loss(flat: Floats) -> tuple[float, Floats]:
        log_probs = log_softmax(inputs @ (prior + flat.reshape(prior.shape)), axis=1)
        gradient = (inputs.T @ (np.exp(log_probs) - targets)).ravel() + strength * flat
        return strength * flat @ flat / 2 - (targets * log_probs).sum(), gradient

    solution = prior + minimize(loss, np.zeros(prior.size), jac=True, method="L-BFGS-B").x.reshape(
        prior.shape
    )
    weights = (centring @ solution[:-1]).T
    return weights, weights @ mean - solution[-1]
