import numpy as np
import pytest
from scipy.stats import entropy

from lm_eval_icl_select.core.example import Example
from lm_eval_icl_select.selectors.base import Evidence, Recorded
from lm_eval_icl_select.selectors.maxig import calibrated_entropies, entropies, template_calibrators
from lm_eval_icl_select.storage.run_log import Measurement

CHOICES = ("x", "y")


def recorded(logs, choices=None):
    choices = choices or [CHOICES] * len(logs)
    queries = [Example(str(index), options, None) for index, options in enumerate(choices)]
    indices = list(range(len(logs)))
    measurement = Measurement(
        shots=[], queries=indices, shown=[0] * len(logs), values=logs, tokens=0, seconds=0
    )
    return Recorded(queries, lambda: [measurement])


def scores(function, zero_shot, content_free):
    evidence = Evidence(zero_shot.queries, {"zero_shot": zero_shot, "content_free": content_free})
    return [estimate.score for estimate in function(evidence).estimates]


@pytest.mark.parametrize("offset", [0, -5000])
def test_calibration_swaps_the_selection_however_small_the_probabilities(offset):
    zero_shot = recorded((np.log([[0.09, 0.01], [0.2, 0.2]]) + offset).tolist())
    content_free = recorded((np.log([[0.45, 0.05]] * 3) + offset).tolist())
    skewed, even = entropy([0.9, 0.1]), entropy([0.5, 0.5])
    assert scores(entropies, zero_shot, content_free) == pytest.approx([skewed, even])
    assert scores(calibrated_entropies, zero_shot, content_free) == pytest.approx([even, skewed])


def test_raw_probabilities_are_averaged_before_they_are_normalised():
    bias = template_calibrators(recorded(np.log([[0.6, 0.2], [0.01, 0.09], [0.01, 0.09]]).tolist()))
    assert np.exp(bias[CHOICES].log_bias) == pytest.approx([0.62, 0.38])


def test_each_list_of_choices_has_its_own_bias():
    choices = [CHOICES, ("u", "v", "w")]
    logs = [np.log([0.8, 0.2]).tolist(), np.log([0.1, 0.2, 0.7]).tolist()]
    run = recorded(logs, choices)
    assert scores(calibrated_entropies, run, run) == pytest.approx(np.log([2, 3]))
