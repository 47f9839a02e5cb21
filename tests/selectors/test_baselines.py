import math

import numpy as np
import pytest
import torch

from lm_eval_icl_select.errors import ScoresError
from lm_eval_icl_select.selectors import SELECTORS
from tests.support.evidence import evidence_of
from tests.support.models import ScriptedLM, in_memory, tiny_model


def linear_runs(effects, count=300):
    random = np.random.default_rng(0)
    subsets = [random.permutation(len(effects))[:4] for _ in range(count)]
    return [(subset, random.random(200) < 0.5 + effects[subset].sum()) for subset in subsets]


def test_the_datamodel_recovers_planted_weights_and_predicts_held_out_runs():
    effects = np.linspace(-0.08, 0.08, 21)
    scoring = SELECTORS["datamodel"].score(evidence_of(22, linear_runs(effects)))
    *shown, never = scoring.estimates
    assert [estimate.score for estimate in shown] == pytest.approx(effects, abs=0.02)
    assert never.score is None
    assert scoring.diagnostics["held_out_correlation"] > 0.85
    assert scoring.diagnostics["held_out_subsets"] == 60


def test_the_datamodel_keeps_the_weights_of_a_pool_ten_times_the_papers():
    effects = np.tile([-0.06, 0.06], 2000)
    scoring = SELECTORS["datamodel"].score(evidence_of(4000, linear_runs(effects, 8000)))
    weights = np.array([estimate.score or 0 for estimate in scoring.estimates])
    assert np.mean(np.sign(weights) == np.sign(effects)) > 0.9


def test_the_datamodels_check_is_not_fooled_by_a_fit_to_noise():
    # With about as many weights as runs, the fit to the runs that it has seen is nearly perfect.
    scoring = SELECTORS["datamodel"].score(evidence_of(280, linear_runs(np.zeros(280))))
    assert abs(scoring.diagnostics["held_out_correlation"]) < 0.3


def test_the_datamodel_gives_equal_weights_to_examples_with_equal_evidence():
    runs = [([index], [row < index % 5 for row in range(7)]) for index in range(40)]
    estimates = SELECTORS["datamodel"].score(evidence_of(40, runs)).estimates
    assert len({estimate.score for estimate in estimates}) == 5


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("correct", [[1, 0], [1, 0, 0]])
def test_the_datamodel_of_a_model_that_ignores_its_examples_is_flat(correct):
    runs = [(shots, correct) for shots, _ in linear_runs(np.zeros(20))]
    scoring = SELECTORS["datamodel"].score(evidence_of(20, runs))
    assert {estimate.score for estimate in scoring.estimates} == {0}
    assert scoring.diagnostics["held_out_correlation"] is None


RUNS = [([0, 1], [1, 0, 0, 0]), ([2, 1], [1, 1, 1, 0]), ([3, 0], [1, 1, 0, 0])]


@pytest.mark.parametrize(
    ("name", "subset", "accuracy"), [("best_set", [2, 1], 0.75), ("best_set_neg", [0, 1], 0.25)]
)
def test_best_set_is_the_subset_with_the_extreme_accuracy(name, subset, accuracy):
    scoring = SELECTORS[name].score(evidence_of(5, RUNS))
    assert (scoring.ordered_set, scoring.diagnostics) == (subset, {"dev_accuracy": accuracy})


def test_best_set_passes_over_a_subset_that_never_fitted():
    cut = ([4, 3], [1, 1, 1, 1], [1, 1, 1, 1])
    assert SELECTORS["best_set"].score(evidence_of(5, [*RUNS, cut])).ordered_set == [2, 1]


def test_best_set_keeps_its_order_on_request_and_exists_at_its_own_k_only(toy):
    chosen = toy.score(ScriptedLM(), "toy_best_set").scores.ordered_set
    kept = toy.evaluate(ScriptedLM(), "toy_best_set", {"icl_order": "ranked"})
    assert kept.record["example_ids"] == chosen
    with pytest.raises(ScoresError, match=r"one whole prompt of 4(?s:.*)--num_fewshot 3"):
        toy.evaluate(ScriptedLM(), "toy_best_set", num_fewshot=3)


def test_one_shot_counts_only_the_prompts_that_held_the_example():
    runs = [([1], [1, 1, 0, 0]), ([0], [1, 0, 0, 0], [1, 1, 0, 0])]
    first, second, never = SELECTORS["one_shot"].score(evidence_of(3, runs, "one_shot")).estimates
    assert (first.score, second.score, second.stderr, never.score) == (0.5, 0.5, 0.25, None)


def test_one_shot_scores_every_example_whatever_the_number_of_subsets(toy):
    lm = ScriptedLM()
    assert toy.score(lm, "toy_one_shot", subsets=2).scores.made.scored == 12
    assert {context.count("###") for context in lm.contexts} == {1}


def test_perplexity_is_that_of_the_models_own_loss(toy):
    lm = in_memory(tiny_model())
    examples = toy.score(lm, "toy_perplexity").scores.examples
    for example in examples:
        ids = torch.tensor(
            [[lm.prefix_token_id, *lm.tok_encode(f"{example.text} {example.answer}")]]
        )
        loss = lm.model(ids, labels=ids).loss.item()
        assert example.score == pytest.approx(math.exp(loss), rel=1e-4)
    assert examples[0].score < examples[-1].score


@pytest.mark.parametrize("prefix", ["", "cbs_"])
def test_max_entropy_reverses_maxig(toy, prefix):
    lowest, highest = (
        toy.score(ScriptedLM(), f"toy_{prefix}{name}").scores.examples
        for name in ("maxig", "max_entropy")
    )
    assert lowest == highest[::-1] == sorted(lowest, key=lambda example: example.score)
