from collections import Counter
from fractions import Fraction
from random import Random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lm_eval_icl_select.core.balance import BalancedSampler
from lm_eval_icl_select.core.example import Example


def pool_with(*sizes):
    choices = tuple("abcdefgh")
    return [
        Example(f"{label}-{index}", choices, label)
        for label, size in enumerate(sizes)
        for index in range(size)
    ]


@given(st.lists(st.integers(1, 9), min_size=1, max_size=6), st.data(), st.integers(0, 99))
def test_labels_are_as_equal_as_the_pool_allows(sizes, data, seed):
    pool = pool_with(*sizes)
    k = data.draw(st.integers(1, len(pool)))
    drawn = BalancedSampler(pool, k)(Random(seed))
    counts = Counter(pool[index].label for index in drawn)
    assert len(set(drawn)) == len(drawn) == k
    for label, size in enumerate(sizes):
        assert counts[label] == size or counts[label] >= max(counts.values()) - 1


def test_a_rare_label_is_in_half_of_the_subsets_and_not_in_all():
    pool = pool_with(1, 12, 12, 13, 13, 13)
    draw, random = BalancedSampler(pool, 8, Fraction(1, 2)), Random(0)
    counts = Counter(index for _ in range(2000) for index in draw(random))
    assert counts[0] / 2000 == pytest.approx(0.5, abs=0.04)
    assert len(counts) == len(pool)


def test_examples_with_choices_of_their_own_are_not_balanced():
    pool = [Example(str(index), (f"x{index}", "y"), int(index == 0)) for index in range(20)]
    draw, random = BalancedSampler(pool, 2), Random(0)
    assert sum(0 in draw(random) for _ in range(1000)) == pytest.approx(100, abs=35)


def test_every_label_comes_last_equally_often():
    pool = pool_with(5, 5)
    draw, random = BalancedSampler(pool, 4), Random(0)
    assert sum(pool[draw(random)[-1]].label for _ in range(1000)) == pytest.approx(500, abs=60)
