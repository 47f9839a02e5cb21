"""A group's aggregate: its value, its uncertainty, and when it exists."""

import csv
import io

import numpy as np
import pytest
from lm_eval.api.metrics import (
    aggregate_subtask_metrics,
    mean_stderr,
    pooled_sample_stderr,
    unweighted_mean_stderr,
)

from benchmarks.aggregates import Group
from lm_eval_icl_select.analysis.leaderboard import Leaderboard, build_leaderboard
from lm_eval_icl_select.analysis.leaderboard_tables import as_csv, as_markdown, text_tables
from tests.support.results import group_of, result_of, with_accuracy

SIZES = {"a": 300, "b": 300, "c": 900}


def drawn(accuracy, seed=0, sizes=SIZES, seeds=3):
    random = np.random.default_rng(seed)
    return {
        name: random.random((seeds, size)) < accuracy + 0.1 * index
        for index, (name, size) in enumerate(sizes.items())
    }


def both(**fields):
    return group_of("search", drawn(0.6), **fields) + group_of("random", drawn(0.4, 1), **fields)


def aggregates(results, baseline=None):
    return {row.task: row for row in build_leaderboard(results, baseline).rows if row.group_tasks}


@pytest.mark.parametrize("by_size", [True, False])
def test_the_value_and_standard_error_are_lm_evals(by_size):
    correct, sizes = drawn(0.5, seeds=1), list(SIZES.values())
    (row,) = aggregates(group_of("search", correct, weight_by_size=by_size)).values()
    means = [table.mean() for table in correct.values()]
    errors = [mean_stderr(table[0].tolist()) for table in correct.values()]
    error = pooled_sample_stderr(errors, sizes) if by_size else unweighted_mean_stderr(errors)
    assert (row.task, row.test_rows) == ("g+search", 1500)
    assert row.mean == pytest.approx(aggregate_subtask_metrics(means, sizes, by_size))
    assert row.interval[1] - row.mean == pytest.approx(1.96 * error, rel=0.003)


@pytest.mark.parametrize(
    "group", [Group((10, 40, 200), weight_by_size=False), Group((50, 100, 200), pooled=True)]
)
def test_intervals_cover_the_truth_and_a_useless_method_is_rarely_called_different(group):
    random = np.random.default_rng(0)
    *coverage, false_claims = np.mean([group.trial(random) for _ in range(100)], axis=0)
    assert min(coverage) >= 0.9
    assert false_claims <= 0.08


def test_the_aggregate_leads_and_the_members_are_one_table_that_counts_once_in_ranks():
    other = [result_of("search", with_accuracy(1)), result_of("random", with_accuracy(9))]
    board = build_leaderboard(both() + other)
    first, _, members, ranks = text_tables(board)
    search, random = board.rows[:2]
    assert first.title == "m, g (3 tasks), 4-shot: 1,500 test rows, 3 seeds"
    assert search.difference == pytest.approx(search.mean - random.mean)
    assert search.prompt_significant
    assert (members.headers, len(members.rows)) == (("Task", "Rows", "random", "search"), 3)
    assert members.rows[0][3] == f"{100 * drawn(0.6)['a'].mean():.1f}"
    assert dict(ranks.rows) == {"search": "1.50", "random": "1.50"}
    assert len(list(csv.DictReader(io.StringIO(as_csv(board))))) == 2 + 2 + 6
    assert as_markdown(Leaderboard.model_validate_json(board.model_dump_json())) == as_markdown(
        board
    )


def test_a_missing_member_is_named_and_no_aggregate_is_made_of_the_rest():
    board = build_leaderboard(both()[1:])
    assert [row.task for row in board.rows if row.group_tasks] == ["g+random"]
    assert "No aggregate for g+search (m, 4-shot)" in as_markdown(board)
    assert "1 of its 3 tasks: a." in as_markdown(board)


@pytest.mark.parametrize(
    ("rows", "seeds", "setting", "is_used"),
    [
        (300, 3, {}, True),
        (10, 3, {}, False),
        (300, 2, {}, False),
        (300, 3, {"details": {"dtype": "bfloat16"}}, False),
        (300, 3, {"metric": "f1"}, False),
    ],
)
def test_a_member_that_was_run_again_alone_counts_only_with_the_same_settings(
    rows, seeds, setting, is_used
):
    alone = result_of("search", drawn(0.6)["a"][:seeds, :rows], template="a+", minute=1)
    alone = alone.model_copy(update={"setting": alone.setting.model_copy(update=setting)})
    board = build_leaderboard([*group_of("search", drawn(0.6))[1:], alone])
    assert any(row.group_tasks for row in board.rows) == is_used
    assert [missing.missing for missing in board.missing_aggregates] == [["a"]] * (not is_used)


def test_members_that_differ_in_k_give_an_aggregate_that_says_so():
    board = build_leaderboard(both(ks={"a": 5, "b": 3, "c": 5}))
    first, members = text_tables(board)
    assert (board.rows[0].min_num_fewshot, board.rows[0].num_fewshot) == (3, 5)
    assert board.rows[0].mean == aggregates(both())["g+search"].mean
    assert "3- to 5-shot" in first.title
    assert [row[1] for row in members.rows] == ["5", "3", "5"]


def test_a_member_that_failed_at_one_k_is_not_filled_in_from_another():
    board = build_leaderboard(group_of("search", drawn(0.6), k=8)[1:] + both(k=4))
    assert {row.num_fewshot for row in board.rows if row.group_tasks} == {4}
    assert [(one.num_fewshot, one.missing) for one in board.missing_aggregates] == [(8, ["a"])]


def test_pooled_scoring_costs_once():
    assert aggregates(both())["g+search"].scoring_tokens == 3 * 1234
    assert aggregates(both(variant="pooled"))["g+search"].scoring_tokens == 1234


@pytest.mark.parametrize("baseline", ["g", "plain"])
def test_a_plain_group_is_a_row_and_a_baseline_for_the_aggregate_and_the_members(baseline):
    results = both() + group_of("plain", drawn(0.5, 2), own_num_fewshot=5)
    rows, board = aggregates(results, baseline), build_leaderboard(results, baseline)
    assert rows["g+search"].difference == pytest.approx(rows["g+search"].mean - rows["g"].mean)
    assert {row.baseline for row in board.rows} == {"g", "a", "b", "c"}
    first, members = text_tables(board)
    assert "g (plain, 5-shot)" in [row[0] for row in first.rows]
    assert members.headers == ("Task", "Rows", "g", "search", "random")


def test_a_group_and_its_subgroup_both_have_an_aggregate():
    part = {name: drawn(0.6)[name] for name in "ab"}
    results = group_of("search", drawn(0.6))[2:] + group_of("search", part, "part", minute=1)
    assert {name: row.test_rows for name, row in aggregates(results).items()} == {
        "g+search": 1500,
        "part+search": 600,
    }


def test_zero_shot_is_the_baseline_of_an_aggregate():
    zero = {name: table[[0, 0, 0]] for name, table in drawn(0.2, 3).items()}
    results = both() + group_of("search", zero, k=0) + group_of("random", zero, k=0)
    first, members = text_tables(board := build_leaderboard(results, "zero_shot"))
    row = next(row for row in board.rows if row.num_fewshot)
    assert row.mean - row.difference == pytest.approx(np.hstack([*zero.values()]).mean())
    assert [cells[0] for cells in first.rows] == ["search", "random", "zero-shot"]
    assert (members.headers[2], len(members.rows)) == ("zero-shot", 3)
