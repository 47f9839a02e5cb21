"""The search policy for chat APIs, on answers that are only right or wrong."""

import random
from statistics import fmean

import pytest

from lm_eval_icl_select.analysis.metrics import Metric
from lm_eval_icl_select.core.example import Example
from lm_eval_icl_select.search.bandit import BanditPolicy
from lm_eval_icl_select.search.problem import SearchProblem, search_queries
from lm_eval_icl_select.storage.run_log import Measurement


class RightOrWrong(Metric):
    has_choices = False


def searched(is_correct, seed, pool=24, k=3, rounds=15):
    rows = [Example(str(index), (f"answer {index}",), 0) for index in range(pool + 40)]
    problem = SearchProblem(rows[:pool], RightOrWrong(search_queries(rows[:pool], rows[pool:])))
    policy, asked = BanditPolicy(problem, k, seed), []
    history = policy.new_history()
    for number in range(1, rounds + 1):
        for shots, queries in policy.next_round(history):
            asked += [(shots, row) for row in queries if row not in problem.held_out]
            assert not {problem.queries[row].text for row in queries} & set(map(str, shots))
            values = [[float(is_correct(shots, row))] for row in queries]
            fields = {"shown": [k] * len(queries), "tokens": 0, "seconds": 0, "round": number}
            history.add(Measurement(shots=shots, queries=queries, values=values, **fields))
    assert len(set(asked)) == len(asked)
    return history


def test_it_finds_the_examples_that_help():
    def is_correct(shots, row):
        noise = random.Random(f"{shots} {row}").gauss(0, 0.1)
        return random.Random(row).random() + noise < 0.3 + 0.2 * sum(shot < 4 for shot in shots)

    found = [searched(is_correct, seed).posterior.incumbent for seed in range(4)]
    assert fmean(sum(shot < 4 for shot in shots) for shots in found) >= 2  # Chance gives 0.5.


def test_each_held_out_row_has_a_random_prompt_that_plays_no_part_in_the_search():
    history = searched(lambda shots, row: (sum(shots) + row) % 2, 0, rounds=1)
    assert [entry.queries for entry in history.baselines] == [[r] for r in history.problem.held_out]
    assert len(history.results) == 4


@pytest.mark.parametrize(("pool", "k"), [(24, 3), (2, 2), (1, 1)])
def test_it_stops_when_no_prompt_changes_an_answer(pool, k):
    assert searched(lambda _, row: row % 2, 0, pool, k, rounds=30).rounds < 12
