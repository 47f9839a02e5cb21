"""Fitted calibration: a multinomial logistic regression that is shrunk towards batch calibration.

Let z be a row's log-probabilities for K labels, less their mean over the labels and their mean over
the rows, and divided by one standard deviation for all. Batch calibration predicts argmax z. Here

    logits = s z + b + W z,    log s ~ N(0, 1),    b_c ~ N(0, v_b),    W_cd ~ N(0, v_W / K)

The scale s changes no prediction of batch calibration. The bias b moves the boundaries between
labels, and the matrix W lets one label's probability count as evidence for another.

The model is fitted for each pair (v_b, v_W) of a small grid, which includes 0. The fits are then
averaged, weighted by their marginal likelihood in the Laplace approximation. So b and W stay near 0
unless the rows are evidence for them, and no rows are spent on tuning. A label with no row is left
out of the fit's softmax. It keeps the logit s z, where it would otherwise never be predicted.

`leave_one_out` is a closed form of nearly the same fit, for comparing thousands of prompts.
"""

from __future__ import annotations

from itertools import product

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import minimize
from scipy.special import log_softmax, softmax

Floats = NDArray[np.float64]
Labels = NDArray[np.intp]

_BIAS_VARIANCES = (0, 0.25, 2)  # v_b
_MATRIX_VARIANCES = (0, 1, 4)  # v_W
_LOG_PRIOR_OF_TERM = -1  # For each of b and W that is in use.
_LEAVE_ONE_OUT_VARIANCES = 0.3, 1  # v_b, v_W
_MIN_SCALE = 0.1
# Differences between rows that are smaller than this are rounding error.
_MIN_SPREAD = 1e-6


def fit(values: Floats, labels: Labels) -> tuple[Floats, Floats]:
    """Return the weights and the log bias, such that logits = weights @ row - log bias.

    Args:
        values: Log-likelihoods, with shape [rows, labels].
        labels: The correct label of each row.
    """
    inputs, spread = _standardise(values)
    grid = product(_BIAS_VARIANCES, _MATRIX_VARIANCES)
    fits, log_posteriors = zip(
        *(_fit_with_prior(inputs, labels, *pair) for pair in grid), strict=True
    )
    average = np.average(fits, axis=0, weights=softmax(log_posteriors))
    matrix, bias = average[:-1].T, average[-1]
    weights = (matrix - matrix.mean(axis=1, keepdims=True)) / spread
    return weights, weights @ values.mean(axis=0) - bias


def leave_one_out(values: Floats, labels: Labels) -> Floats:
    """Return each row's calibrated log-likelihoods, from a fit to the other rows' labels.

    The softmax is linearised at the uniform distribution. That makes the fit a ridge regression,
    whose leave-one-out residuals are its residuals divided by 1 - leverage.

    Args:
        values: Log-likelihoods, with shape [..., rows, labels]. Leading axes are for prompts.
        labels: The correct label of each row.

    Returns:
        An array like `values`. A prompt's entries are as large as under batch calibration.
    """
    width = values.shape[-1]
    inputs, spread = _standardise(values)
    targets = width * np.eye(width)[labels] - 1  # Their noise has a variance of about K.
    features = _features(inputs, *_LEAVE_ONE_OUT_VARIANCES)
    transposed = features.swapaxes(-1, -2)
    solved = features @ np.linalg.inv(transposed @ features + width * np.eye(width + 1))
    unexplained = 1 - _row_dot(solved, features)
    input_residuals = inputs - solved @ (transposed @ inputs)
    target_residuals = targets - solved @ (transposed @ targets)

    def without_row(whole: Floats, residuals: Floats) -> Floats:
        """Return a term of the normal equation for s, with its prior and without each row."""
        total = _row_dot(input_residuals, whole).sum(axis=-2, keepdims=True)
        return np.asarray(width + total - _row_dot(input_residuals, residuals) / unexplained)

    scale = without_row(targets, target_residuals) / without_row(inputs, input_residuals)
    residuals = target_residuals - np.maximum(scale, _MIN_SCALE) * input_residuals
    logits = targets - residuals / unexplained
    return np.asarray(logits * (spread / _root_mean_square(logits)))


def _fit_with_prior(
    inputs: Floats, labels: Labels, bias_variance: float, matrix_variance: float
) -> tuple[Floats, float]:
    """Return the most probable coefficients of [z, 1], and the log posterior of this prior."""
    width = inputs.shape[1]
    targets, features = np.eye(width)[labels], _features(inputs, bias_variance, matrix_variance)
    has_rows = targets.any(axis=0)

    # The parameters are log s, then W and b in units of their prior's standard deviation.
    def logits(parameters: Floats, inputs: Floats, features: Floats) -> Floats:
        scale, coefficients = np.exp(parameters[0]), parameters[1:].reshape(-1, width)
        return np.asarray(scale * inputs + features @ coefficients)

    def log_probabilities(parameters: Floats) -> Floats:
        masked = np.where(has_rows, logits(parameters, inputs, features), -np.inf)
        return np.asarray(log_softmax(masked, axis=1))

    def loss(parameters: Floats) -> tuple[float, Floats]:
        log_probs = log_probabilities(parameters)
        errors = np.exp(log_probs) - targets
        gradient = np.append(np.exp(parameters[0]) * np.vdot(errors, inputs), features.T @ errors)
        return parameters @ parameters / 2 - log_probs[targets == 1].sum(), parameters + gradient

    result = minimize(
        loss, np.zeros(1 + (width + 1) * width), jac=True, method="L-BFGS-B", tol=1e-7
    )
    # The Hessian is approximated by one block that all directions of the softmax share.
    probabilities, directions = np.exp(log_probabilities(result.x)), has_rows.sum() - 1
    curvature = (1 - _row_dot(probabilities, probabilities)) / max(directions, 1)
    block = np.eye(width + 1) + features.T @ (curvature * features)
    log_evidence = -result.fun - directions / 2 * np.linalg.slogdet(block)[1]
    log_prior = _LOG_PRIOR_OF_TERM * np.count_nonzero([bias_variance, matrix_variance])
    # The logits are affine in z, so their values at 0 and the unit vectors give the coefficients.
    points = np.eye(width + 1, width)
    coefficients = logits(result.x, points, _features(points, bias_variance, matrix_variance))
    coefficients[:-1] -= coefficients[-1]
    return coefficients, log_evidence + log_prior


def _standardise(values: Floats) -> tuple[Floats, Floats]:
    """Return z, and the standard deviation that it was divided by."""
    centred = values - values.mean(axis=-1, keepdims=True)
    centred -= centred.mean(axis=-2, keepdims=True)
    spread = _root_mean_square(centred)
    return centred / spread, spread


def _features(inputs: Floats, bias_variance: float, matrix_variance: float) -> Floats:
    """Return [z, 1], scaled so that the coefficients W and b have a standard normal prior."""
    constant = np.full((*inputs.shape[:-1], 1), np.sqrt(bias_variance))
    return np.concatenate([inputs * np.sqrt(matrix_variance / inputs.shape[-1]), constant], axis=-1)


def _root_mean_square(values: Floats) -> Floats:
    spread = np.sqrt(np.square(values).mean(axis=(-2, -1), keepdims=True))
    return np.where(spread < _MIN_SPREAD, 1, spread)


def _row_dot(first: Floats, second: Floats) -> Floats:
    return np.asarray(np.einsum("...k,...k->...", first, second)[..., None])
