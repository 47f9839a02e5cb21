from itertools import islice

import pytest

from lm_eval_icl_select.core.example import Example
from lm_eval_icl_select.scoring.subsets import SubsetSampler


def pool_of(size):
    return [Example(str(index), ("x", "y"), index % 2) for index in range(size)]


@pytest.mark.parametrize(
    ("size", "k", "wanted", "expected"),
    [
        (400, 12, None, 1000),
        (64, 8, None, 240),
        (100, 1, None, 100),  # each example once
        (6, 2, None, 18),  # 3 x 3 pairs of different labels, in 2 orders
        (6, 2, 7, 7),
        (6, 3, 999, 108),  # 2 labels to double x 3 pairs x 3 others, in 6 orders
        (24, 4, 10**6, 66 * 66 * 24),
        (400, 12, 10**9, 10**9),
    ],
)
def test_the_count_gives_coverage_30_unless_there_are_fewer_prompts(size, k, wanted, expected):
    assert SubsetSampler(pool_of(size), k, seed=42).count(wanted) == expected


def test_subsets_differ_and_depend_on_the_seed_alone():
    first = list(islice(SubsetSampler(pool_of(10), 2, seed=1), 40))
    assert len(set(first)) == 40
    assert list(islice(SubsetSampler(pool_of(10), 2, seed=1), 20)) == first[:20]
    assert list(islice(SubsetSampler(pool_of(10), 2, seed=2), 40)) != first
