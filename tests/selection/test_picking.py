import pytest

from lm_eval_icl_select.core.balance import take_balanced
from lm_eval_icl_select.core.example import Example
from lm_eval_icl_select.errors import UsageError
from lm_eval_icl_select.selection.order_probing import orders_to_probe
from lm_eval_icl_select.selection.picking import (
    random_ranking,
    ranked,
    take_pattern,
)
from lm_eval_icl_select.storage.score_file import ScoredExample

SCORES = {"d": 0.1, "b": 0.1, "a": None, "c": -0.2, "e": 0.3}
EXAMPLES = [
    ScoredExample(id=id, text="", answer="", score=score, stderr=None, count=1, row="0" * 16)
    for id, score in SCORES.items()
]


def test_ties_break_by_id_and_unscored_examples_are_last_either_way():
    assert "".join(example.id for example in ranked(EXAMPLES, highest_first=True)) == "ebdca"
    assert "".join(example.id for example in ranked(EXAMPLES, highest_first=False)) == "cbdea"


def test_an_ordered_set_comes_before_any_score():
    assert "".join(example.id for example in ranked(EXAMPLES, True, ordered_set="cd")) == "cdeba"


def test_a_random_selection_depends_on_the_seed_and_not_on_the_order_of_the_pool():
    pool = [Example(str(index), ("x", "y"), index % 2) for index in range(20)]
    assert random_ranking(pool, 4, seed=1) == random_ranking(pool[::-1], 4, seed=1)
    assert set(random_ranking(pool, 4, seed=1)[:4]) != set(random_ranking(pool, 4, seed=2)[:4])


RANKING = [
    Example(str(index), tuple("xyz"), "xyz".index(label)) for index, label in enumerate("xxxyxyzx")
]


@pytest.mark.parametrize(("k", "positions"), [(2, "03"), (3, "036"), (5, "01356"), (7, "0123456")])
def test_balance_takes_the_best_of_each_label_in_turn(k, positions):
    assert "".join(example.text for example in take_balanced(RANKING, k)) == positions


def test_each_position_of_a_pattern_takes_the_best_example_left():
    assert "".join(example.text for example in take_pattern(RANKING, "YxyX")) == "3051"
    with pytest.raises(UsageError, match="more examples of z"):
        take_pattern(RANKING, "zz")
    with pytest.raises(UsageError, match=r"'w', which is not a label.*x, y, z"):
        take_pattern(RANKING, "w")


@pytest.mark.parametrize(("k", "count"), [(1, 1), (3, 6), (4, 24), (5, 24), (52, 24)])
def test_all_orders_are_probed_up_to_four_examples_and_a_sample_beyond(k, count):
    orders = orders_to_probe(range(k), seed=0)
    assert len(set(map(tuple, orders))) == len(orders) == count
    assert all(sorted(order) == orders[0] for order in orders)
