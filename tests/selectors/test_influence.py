import numpy as np
import pytest
from scipy import stats

from lm_eval_icl_select.selectors.influence import influences
from tests.support.evidence import evidence_of


def estimates(pool_size, runs):
    return influences(evidence_of(pool_size, runs)).estimates


def noise(random, pool_size, count):
    return [(random.permutation(pool_size)[:4], random.random(20) < 0.6) for _ in range(count)]


def test_score_error_and_count_are_those_of_a_two_sample_comparison():
    runs = noise(np.random.default_rng(0), 10, 40)
    for index, estimate in enumerate(estimates(10, runs)):
        inside = [correct.mean() for shots, correct in runs if index in shots]
        outside = [correct.mean() for shots, correct in runs if index not in shots]
        assert estimate.score == pytest.approx(np.mean(inside) - np.mean(outside))
        assert estimate.score / estimate.stderr == pytest.approx(
            stats.ttest_ind(inside, outside).statistic
        )
        assert estimate.subsets == len(inside)


def test_on_pure_noise_about_one_score_in_twenty_is_two_errors_from_zero():
    null_estimates = estimates(300, noise(np.random.default_rng(1), 300, 1500))
    assert (
        0.02
        < np.mean([abs(estimate.score) > 1.96 * estimate.stderr for estimate in null_estimates])
        < 0.08
    )


def test_an_example_never_shown_or_always_shown_has_no_score():
    always, once, _, never = estimates(4, [([0, 1], [True]), ([0, 2], [False])])
    assert (always.score, always.subsets) == (None, 2)
    assert (once.score, once.stderr) == (1.0, None)
    assert (never.score, never.subsets) == (None, 0)


def test_an_example_gets_no_credit_for_a_prompt_it_was_dropped_from():
    # The second item is right only in the first run, whose last example did not fit beside it.
    runs = [([0, 1], [False, True], [2, 1]), ([2, 3], [False, False], [2, 1])]
    kept, dropped, *_ = estimates(4, runs)
    assert kept.score == 0.5
    assert dropped.score == 0


def test_an_example_dropped_from_every_prompt_was_not_shown():
    _, dropped, _ = estimates(3, [([0, 1], [True], [1]), ([2, 0], [False], [1])])
    assert (dropped.score, dropped.subsets) == (None, 0)
