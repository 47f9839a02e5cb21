"""Smoothed accuracy on a task with one list of labels."""

import numpy as np
import pytest

from lm_eval_icl_select.analysis.metrics import CalibratedAccuracy, Metric
from lm_eval_icl_select.core.example import Example
from lm_eval_icl_select.search.objective import Objective
from lm_eval_icl_select.search.problem import SearchProblem
from tests.support.models import BiasedLM


@pytest.mark.parametrize("metric", [Metric, CalibratedAccuracy])
@pytest.mark.parametrize("labels", [2, 5])
def test_a_prompt_gains_from_accuracy_and_not_from_confidence(metric, labels):
    random, correct = np.random.default_rng(labels), np.arange(200) % labels
    choices = tuple("abcde"[:labels])
    rows = [Example(str(index), choices, int(label)) for index, label in enumerate(correct)]
    noise, signal = random.standard_normal((200, labels)), np.eye(labels)[correct]
    prompts = np.array([noise + signal, 10 * (noise + signal), 0.1 * (noise + 2 * signal)])
    prompts -= prompts.mean(axis=2, keepdims=True)
    objective = Objective(SearchProblem(rows, metric(rows)))
    usual, confident, accurate = objective.scores(prompts, range(200), variance=1.0)
    assert confident == pytest.approx(usual)
    assert accurate > usual + 0.1


def test_a_log_of_version_1_goes_on_under_that_version(toy, monkeypatch):
    def search(subsets, **flags):
        return toy.score(BiasedLM(), "toy_search", subsets=subsets, **flags).scores

    with monkeypatch.context() as patch:
        patch.setattr("lm_eval_icl_select.scoring.planner.POLICY_VERSION", 1)
        search(40)
        expected = search(80, dir="version_1")
    resumed, new = search(80), search(80, dir="version_2")
    assert (resumed.made.runs, resumed.examples) == (expected.made.runs, expected.examples)
    assert new.made.runs != expected.made.runs
    assert new.examples != expected.examples
