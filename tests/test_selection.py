from lm_eval_icl_select.pool import Example
from lm_eval_icl_select.scores import ScoredExample
from lm_eval_icl_select.selection import pick_random, pick_ranked, ranked

SCORES = {"d": 0.1, "b": 0.1, "a": None, "c": -0.2, "e": 0.3}
EXAMPLES = [
    ScoredExample(id=id, text="", answer="", score=score, stderr=None, count=1, row="0" * 16)
    for id, score in SCORES.items()
]


def test_ties_break_by_id_and_unscored_examples_are_last_either_way():
    assert "".join(one.id for one in ranked(EXAMPLES, highest_first=True)) == "ebdca"
    assert "".join(one.id for one in ranked(EXAMPLES, highest_first=False)) == "cbdea"


def test_the_seed_orders_the_picks_and_does_not_change_them():
    orders = {tuple(pick_ranked(EXAMPLES, 3, True, seed)) for seed in range(20)}
    assert len(orders) > 1
    assert {frozenset(order) for order in orders} == {frozenset("ebd")}


def test_random_picks_depend_on_the_seed_and_not_on_the_order_of_the_pool():
    pool = [Example(str(index), ("x", "y"), index % 2) for index in range(20)]
    assert pick_random(pool, 4, seed=1) == pick_random(pool[::-1], 4, seed=1)
    assert set(pick_random(pool, 4, seed=1)) != set(pick_random(pool, 4, seed=2))
