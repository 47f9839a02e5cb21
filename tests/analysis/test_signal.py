import numpy as np
import pytest
from scipy.sparse import csr_matrix

from lm_eval_icl_select.analysis.overlap import top_overlap
from lm_eval_icl_select.analysis.position import PositionDesign
from lm_eval_icl_select.analysis.signal import detect_signal
from lm_eval_icl_select.analysis.subsets import SubsetTable, correlation


def run_of(effects, subsets, seed, k=4, noise=0.1):
    random = np.random.default_rng(seed)
    shown = random.random((subsets, len(effects))).argsort(axis=1) < k
    return SubsetTable(
        csr_matrix(shown * 1.0), shown @ effects + random.normal(0.5, noise, subsets)
    )


def test_pure_noise_is_called_noise_about_19_times_in_20():
    signals = [detect_signal(run_of(np.zeros(30), 120, seed)) for seed in range(60)]
    assert sum(signal.is_signal for signal in signals) <= 7
    assert np.mean([signal.ratio for signal in signals]) == pytest.approx(1, abs=0.1)
    assert abs(np.mean([correlation(*signal.halves) for signal in signals])) < 0.08


def test_the_noise_is_the_spread_of_influences_that_mean_nothing():
    table = run_of(np.zeros(400), 3000, seed=0)
    assert detect_signal(table).noise == pytest.approx(table.influences().std(), rel=0.1)


def test_planted_effects_are_found_and_the_stated_subsets_reach_the_stated_reliability():
    effects = np.random.default_rng(9).normal(0, 0.02, 200)

    def agreement(subsets):
        return correlation(*(run_of(effects, subsets, seed).influences() for seed in (1, 2)))

    signal = detect_signal(run_of(effects, 1000, seed=0))
    assert signal.is_signal
    assert signal.reliability == pytest.approx(agreement(1000), abs=0.12)
    needed = signal.subsets_needed(signal.ratio)
    assert needed > 3000
    assert agreement(needed) == pytest.approx(0.8, abs=0.07)


def test_a_run_that_cannot_check_itself_gives_no_verdict_and_equal_scores_give_noise():
    assert detect_signal(SubsetTable(csr_matrix(np.eye(30)), np.arange(30.0))) is None
    assert detect_signal(run_of(np.zeros(30), 3, seed=0)) is None
    flat = detect_signal(run_of(np.zeros(10), 50, seed=0, noise=0))
    assert (flat.is_signal, flat.reliability) == (False, 0)


@pytest.mark.parametrize("k", [2, 3, 4, 7])
def test_a_layout_shows_every_example_equally_often_at_every_position(k):
    prompts = np.array(PositionDesign.draw(5 * k + 1, k, seed=0).prompts())
    counts = [np.bincount(column) for column in prompts.T]
    assert np.shape(counts) == (k, 5 * k)
    assert np.ptp(counts) == 0
    assert all(len({index // 5 for index in prompt}) == k for prompt in prompts)


def test_an_influence_at_a_position_is_the_mean_with_the_example_there_less_the_mean_without():
    layout = PositionDesign.draw(12, 4, seed=1)
    prompts, metric = np.array(layout.prompts()), np.random.default_rng(0).random(72)
    there = prompts[:, 2] == 7
    expected = metric[there].mean() - metric[~there].mean()
    assert layout.influence(metric).by_example[7, 2] == pytest.approx(expected)


def position_trend(weights, seed):
    random, layout = np.random.default_rng(seed), PositionDesign.draw(40, 4, seed)
    effects = random.normal(0, 0.05, 40)[np.array(layout.prompts())] @ weights
    return layout.influence(effects + random.normal(0, 0.05, len(effects)))


def test_a_planted_recency_bias_is_found_and_so_is_its_opposite():
    late, early = (position_trend(np.array([0.5, 1, 1.5, 2])[::way], 0) for way in (1, -1))
    assert late.difference > late.half_width > 0 > -early.half_width > early.difference
    assert max(late.p_value, early.p_value) < 0.01
    assert list(late.means) == sorted(late.means)


def test_examples_that_matter_equally_everywhere_show_no_recency_bias():
    assert sum(position_trend(np.ones(4), seed).p_value < 0.05 for seed in range(30)) <= 4


def test_overlap_is_whole_for_equal_scores_and_at_chance_for_unrelated_or_tied_ones():
    def scores(seed):
        return dict(enumerate(np.random.default_rng(seed).random(500)))

    same = top_overlap(scores(0), scores(0))
    assert (same.shared, same.size, same.chance) == (100, 100, 20)
    assert same.p_value < 1e-9
    tied = dict.fromkeys(range(500), 0.0)
    for signals in (top_overlap(scores(0), scores(1)), top_overlap(tied, tied)):
        assert signals.chance_interval[0] <= signals.shared <= signals.chance_interval[1] < 30
    assert top_overlap(scores(0), {1: 0.0, 600: 1.0}) is None
