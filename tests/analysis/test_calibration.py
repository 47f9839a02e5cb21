import json
from dataclasses import asdict

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lm_eval_icl_select.analysis.calibration import Calibrator
from lm_eval_icl_select.analysis.label_regression import leave_one_out
from lm_eval_icl_select.analysis.metrics import CalibratedAccuracy
from lm_eval_icl_select.core.example import Example
from lm_eval_icl_select.storage.run_log import Measurement


def answers(width, signal, rows=1000, seed=0, bias=2.0, shares=None):
    """Log-likelihoods with a label bias, a level for each row, and noise of variance 1."""
    random = np.random.default_rng(seed)
    labels = random.choice(width, rows, p=shares)
    noise = random.normal(size=(rows, width)) + 3 * random.normal(size=(rows, 1))
    return signal * np.eye(width)[labels] + bias * random.normal(size=width) + noise - 20, labels


def accuracy(calibrator, values, labels):
    weights = np.eye(values.shape[1]) if calibrator.weights is None else calibrator.weights
    return np.mean((np.dot(weights, values.T).T - calibrator.log_bias).argmax(axis=1) == labels)


def gain_over_batch(values, labels, rows):
    fitted, batch = Calibrator.fitted(values[rows], labels[rows]), Calibrator.batch(values[rows])
    rest = np.delete(values, rows, 0), np.delete(labels, rows)
    return accuracy(fitted, *rest) - accuracy(batch, *rest)


def measured(values, labels):
    choices, rows = tuple(map(str, range(values.shape[1]))), list(range(len(labels)))
    metric = CalibratedAccuracy([Example(str(row), choices, int(labels[row])) for row in rows])
    fields = {"shots": [], "shown": [0] * len(rows), "tokens": 0, "seconds": 0}
    return metric, Measurement(queries=rows, values=values.tolist(), **fields)


def test_batch_subtracts_the_mean_log_probability():
    calibrator = Calibrator.batch(np.log([[0.09, 0.01], [0.6, 0.4]]))
    assert calibrator.log_bias == pytest.approx(np.log([0.9 * 0.6, 0.1 * 0.4]) / 2)
    assert [calibrator.predict(np.log(row)) for row in ([0.9, 0.1], [0.7, 0.3])] == [0, 1]


def test_fitted_is_deterministic_and_survives_json():
    values, labels = answers(3, 2, 40)
    calibrator = Calibrator.fitted(values.tolist(), labels.tolist())
    restored = Calibrator(**json.loads(json.dumps(asdict(calibrator))))
    assert restored == calibrator == Calibrator.fitted(values, labels)
    assert np.mean([restored.predict(row) for row in values] == labels) > 0.75
    assert restored.calibrate(values[0] + 5) == pytest.approx(restored.calibrate(values[0]))


def test_fitted_learns_that_one_label_is_evidence_for_another():
    values, labels = answers(4, 3)
    assert gain_over_batch(values[:, [1, 0, 2, 3]], labels, range(112)) > 0.35


def test_fitted_keeps_the_right_answers_that_batch_spoils_on_unequal_labels():
    values, labels = answers(3, 5, bias=0, shares=[0.85, 0.1, 0.05])
    assert accuracy(Calibrator.batch(values[:60]), values, labels) < 0.9
    assert accuracy(Calibrator.fitted(values[:60], labels[:60]), values, labels) > 0.98


@pytest.mark.parametrize(("width", "rows"), [(2, 4), (6, 4), (6, 16), (77, 112)])
def test_with_few_rows_fitted_is_as_good_as_batch_where_batch_is_the_true_model(width, rows):
    seeds = range(8 if width < 77 else 1)
    gains = [gain_over_batch(*answers(width, 2, seed=seed), range(rows)) for seed in seeds]
    assert np.mean(gains) > -0.01


@pytest.mark.parametrize("present", [1, 3])
def test_labels_without_rows_are_still_predicted(present):
    values, labels = answers(6, 2)
    assert gain_over_batch(values, labels, np.flatnonzero(labels < present)[:60]) > -0.01


@pytest.mark.parametrize("rows", [1, 7])
def test_rounding_error_in_constant_inputs_is_not_taken_for_signal(rows):
    values, labels = np.tile([-0.1, -2.3, -0.7], (rows, 1)), np.arange(rows) % 3
    assert np.abs(Calibrator.fitted(values, labels).weights).max() < 2
    assert np.abs(leave_one_out(values, labels)).max() < 10


@given(st.integers(2, 5), st.integers(2, 12), st.integers(0, 99))
def test_a_rows_own_label_does_not_change_its_leave_one_out_prediction(width, rows, seed):
    values, labels = answers(width, 1, rows, seed)
    relabelled = np.append((labels[0] + 1) % width, labels[1:])
    first, second = (leave_one_out(values, given)[0] for given in (labels, relabelled))
    assert first / np.linalg.norm(first) == pytest.approx(second / np.linalg.norm(second), abs=1e-6)


def test_leave_one_out_treats_prompts_separately_and_ignores_their_bias():
    values, labels = answers(3, 1, 20)
    other = values[::-1]
    together = leave_one_out(np.array([values + np.array([4, 0, -1]), other]), labels)
    assert np.allclose(together, [leave_one_out(values, labels), leave_one_out(other, labels)])


@pytest.mark.parametrize("signal", [0, 1, 2.5])
@pytest.mark.parametrize("columns", [[0, 1, 2, 3], [1, 0, 2, 3]])
def test_the_metric_tracks_the_accuracy_of_the_fit_on_new_rows(signal, columns):
    values, labels = answers(4, signal, 2000)
    values = values[:, columns]
    metric, measurement = measured(values[:300], labels[:300])
    expected = accuracy(Calibrator.fitted(values[:300], labels[:300]), values[300:], labels[300:])
    assert metric.overall(measurement) == pytest.approx(expected, abs=0.07)


def test_held_out_items_depend_on_no_other_row_and_are_not_fitted_to_themselves():
    values, labels = answers(2, 0, 30)
    metric, measurement = measured(values, labels)
    alone = measured(values[:8], labels[:8])[1]
    assert metric.held_out_items(measurement, range(8)) == metric.held_out_items(alone, range(8))

    # Each row is its own label's only evidence, so only a fit that saw the row could be right.
    metric, measurement = measured(9 * np.eye(4), np.array([1, 2, 3, 0]))
    assert metric.held_out_items(measurement, range(4)) == [0, 0, 0, 0]
