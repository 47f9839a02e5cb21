import numpy as np
import pytest
from scipy import stats
from scipy.special import expit

from benchmarks.false_claims import USEFUL, USELESS, World, claim_rates
from lm_eval_icl_select.analysis.uncertainty import MeanEstimate, between_seeds, holm, paired


@pytest.mark.parametrize("case", USELESS)
def test_a_useless_selector_is_rarely_called_better_or_worse(case):
    uncorrected, corrected, _ = claim_rates(USELESS[case], boards=100)
    assert uncorrected <= 0.075
    assert corrected <= 0.02


def test_a_real_gain_is_found():
    assert claim_rates(USEFUL["The same, with 20 seeds too"], boards=10)[1] > 0.95


def test_one_good_selection_is_a_finding_about_the_prompt_and_not_about_the_selector():
    world, random = World(), np.random.default_rng(0)
    results = []
    for _ in range(400):
        rows = random.normal(size=world.rows)
        tables = [world.outcomes(random, rows, is_random) for is_random in (False, True)]
        results.append(paired(*tables, between_seeds(tables[1]), True)[1:])
    selector, prompt = np.mean(np.less(results, 0.05), axis=0)
    assert selector < 0.07
    assert prompt > 0.2


@pytest.mark.parametrize(("seed_sd", "row_sd"), [(0.6, 0), (0, 3), (0.3, 2), (0, 0)])
def test_the_interval_covers_the_truth_wherever_the_noise_comes_from(seed_sd, row_sd):
    random, covered = np.random.default_rng(0), []
    for _ in range(500):
        logits = seed_sd * random.normal(size=(7, 1)) + row_sd * random.normal(size=200)
        low, high = MeanEstimate.of(
            (random.random((7, 200)) < expit(logits)).astype(float)
        ).interval(0)
        covered.append(low <= 0.5 <= high)
    assert 0.925 <= np.mean(covered) <= 0.995


def test_with_identical_seeds_the_test_is_the_paired_t_test_over_rows():
    differences = np.random.default_rng(0).choice([-1.0, 0, 1], 100, p=[0.1, 0.6, 0.3])
    expected = stats.ttest_1samp(differences, 0).pvalue
    assert MeanEstimate.of(np.tile(differences, (3, 1))).p_value() == pytest.approx(expected)


def test_one_seed_supports_no_claim_and_a_few_agreeing_rows_no_certainty():
    assert MeanEstimate.of(np.ones((1, 500))).p_value() is None
    assert MeanEstimate.of(np.ones((7, 5))).interval(0)[0] < 0.5


def test_holm_by_hand():
    assert holm([0.04, 0.01, 0.03, 0.6]) == pytest.approx([0.09, 0.04, 0.09, 0.6])


@pytest.mark.parametrize("binary", [False, True])
def test_prompts_that_each_answer_with_one_label_show_no_certain_difference(binary):
    one_label = np.tile(np.eye(4), 20)
    mixed = np.tile(one_label.mean(axis=0), (3, 1))
    mixed[:, 0] += 0.1
    difference = paired(mixed, one_label[:3], selection_variance=0, binary=binary)
    assert difference.mean.value > 0
    assert difference.prompt_p_value > 0.5


@pytest.mark.parametrize("binary", [False, True])
def test_outcomes_that_all_agree_are_certain_only_on_many_rows(binary):
    """As with F1, which is 0 at every seed and for every group of rows if no answer is positive."""
    few, many = (MeanEstimate.of(np.zeros((3, rows)), binary).interval(0)[1] for rows in (4, 50))
    assert few > 0.5
    assert 0 < many < 0.1
    assert paired(np.ones((3, 3)), np.zeros((3, 3)), 0, binary).p_value > 0.05
