"""The baseline, plain tasks, the zero-shot line, and the two verdicts."""

import numpy as np
import pytest

from lm_eval_icl_select.analysis.leaderboard import build_leaderboard, names_baseline
from lm_eval_icl_select.analysis.leaderboard_tables import as_markdown, text_tables
from tests.support.results import result_of


def result(selector, *correct_by_seed, template="t+", **fields):
    correct = [np.arange(400) < count for count in correct_by_seed]
    return result_of(selector, correct, template=template, **fields)


RESULTS = [
    result("search", 320, 320, 320),
    result("random", 190, 200, 210),
    result("plain", 240, 240, 240, task="t"),
    result("plain", 280, 280, 280, task="mine", own_num_fewshot=2),
    result("search", 100, 100, 100, k=0),
    result("random", 100, 100, 100, k=0),
]


@pytest.mark.parametrize(
    ("baseline", "name", "difference"),
    [
        (None, "random", 0.3),
        ("t+random", "random", 0.3),
        ("plain", "t", 0.2),
        ("mine", "mine", 0.1),
        ("zero_shot", "zero-shot", 0.55),
        ("search", "search", None),
    ],
)
def test_differences_are_from_the_named_baseline(baseline, name, difference):
    board = build_leaderboard(RESULTS, baseline)
    row = next(row for row in board.rows if row.num_fewshot)
    assert (row.selector, row.baseline, row.baseline_missing) == ("search", name, False)
    assert row.difference == pytest.approx(difference)
    (table,) = text_tables(board)
    assert f"vs {name}" in table.headers
    assert [cells[0] for cells in table.rows] == [
        "search",
        "mine (plain, 2-shot)",
        "t (plain)",
        "random",
        "zero-shot",
    ]
    assert len(board.rows) == 6


def test_a_name_is_checked_before_there_is_any_result():
    assert all(names_baseline(name, "t+search", "search", 4) for name in ("search", "t+search"))
    assert names_baseline("zero_shot", "t+search", "search", 0)
    assert not any(names_baseline(name, "t+search", "search", 4) for name in ("t", "zero_shot"))


def test_a_table_that_lacks_the_baseline_says_what_it_uses():
    others = [result(name, 200, 210, template="u") for name in ("search", "random")]
    with_it, without, _ = text_tables(build_leaderboard(RESULTS + others, "mine"))
    assert "lacks the baseline" not in " ".join(with_it.notes)
    assert "so its differences are from random" in without.notes[0]
    assert "vs random" in without.headers


def test_plain_tasks_alone_have_differences_only_with_a_baseline():
    assert "name a row with --baseline" in as_markdown(build_leaderboard(RESULTS[2:4]))
    row = build_leaderboard(RESULTS[2:4], "t").rows[0]
    assert (row.task, row.difference, row.prompt_significant) == ("mine", pytest.approx(0.1), True)


def test_zero_shot_on_other_test_rows_is_no_baseline():
    other = RESULTS[0].setting.model_copy(update={"num_fewshot": 0, "details": {"test": "other"}})
    results = [*RESULTS[:2], RESULTS[-1].model_copy(update={"setting": other})]
    few, zero = text_tables(build_leaderboard(results, "zero_shot"))
    assert [cells[0] for cells in zero.rows] == ["zero-shot"]
    assert "vs random" in few.headers


def test_zero_shot_serves_seeds_that_it_was_not_run_with():
    row = build_leaderboard([*RESULTS[:2], result("random", 100, k=0)], "zero_shot").rows[0]
    assert (row.difference, row.prompt_significant) == (pytest.approx(0.55), True)


def test_the_rows_at_k_0_are_one_comparison_and_have_no_mean_rank():
    board = build_leaderboard([*RESULTS[4:], result("plain", 200, 200, 200, task="t", k=0)], "t")
    (table,) = text_tables(board)
    assert [cells[0] for cells in table.rows] == ["t (plain)", "zero-shot"]
    assert (board.comparisons, board.positive.groups) == (1, 0)


def test_a_plain_task_at_k_0_keeps_its_table_only_if_it_differs_from_zero_shot():
    for correct, tables in ((100, 1), (120, 2)):
        plain = result("plain", *[correct] * 3, task="t", k=0)
        assert len(text_tables(build_leaderboard([*RESULTS, plain]))) == tables


def test_the_verdict_on_the_prompt_comes_first_and_a_lucky_pick_does_not_prove_the_method():
    random = result("random", 160, 180, 200, 200, 200, 220, 240)
    (table,) = text_tables(build_leaderboard([random, result("search", *[250] * 7)]))
    assert table.rows[0][5:7] == ("better", "unclear")
    assert table.notes[0].startswith("Is the search prompt better than random? Yes: +12.5 points")
    assert table.notes[1].startswith("Would selecting again with search beat random? Unclear")


def test_the_method_allows_for_a_lucky_pick_whatever_the_baseline():
    results = [
        result("random", 160, 200, 240),
        result("search", 250, 250, 250),
        result("plain", 220, 220, 220, task="t"),
    ]
    row = build_leaderboard(results, "plain").rows[0]
    assert (row.prompt_significant, row.significant) == (True, False)
    assert build_leaderboard(results[1:], "plain").rows[0].p_value is None


def test_one_seed_tests_a_prompt_against_another_prompt_but_not_against_random():
    results = [result("search", 320), result("random", 200), result("plain", 240, task="t")]
    assert build_leaderboard(results).rows[0].prompt_p_value is None
    row = build_leaderboard(results, "t").rows[0]
    assert (row.prompt_significant, row.p_value) == (True, None)


def test_a_lower_value_is_better_if_the_metric_says_so():
    results = [stored.model_copy(update={"higher_is_better": False}) for stored in RESULTS[:2]]
    assert "No, it is worse: +30.0" in as_markdown(build_leaderboard(results))
