import csv
import io

import numpy as np
import pytest

from lm_eval_icl_select.analysis.leaderboard import build_leaderboard
from lm_eval_icl_select.analysis.leaderboard_tables import as_csv, as_markdown, text_tables
from tests.support.results import result_of, with_accuracy


def board_of(accuracies):
    return build_leaderboard(
        [
            result_of(selector, with_accuracy(tenths), model, template)
            for (model, template), group in accuracies.items()
            for selector, tenths in group.items()
        ]
    )


def with_shortened(result, counts):
    evaluations = {
        seed: evaluation.model_copy(update={"shortened_prompts": counts[seed]})
        for seed, evaluation in result.evaluations.items()
    }
    return result.model_copy(update={"evaluations": evaluations})


def test_mean_ranks_worked_by_hand():
    board = board_of(
        {
            # Highest first, a b random: 1 2 3. Lowest first, a_neg b_neg random: 1 2 3.
            ("m1", "t1"): {"a": 9, "b": 7, "random": 5, "a_neg": 1, "b_neg": 3},
            # 2.5 2.5 1, and 2 1 3.
            ("m1", "t2"): {"a": 4, "b": 4, "random": 6, "a_neg": 5, "b_neg": 2},
            # 1 3 2, and 1.5 3 1.5.
            ("m2", "t1"): {"a": 8, "b": 2, "random": 3, "a_neg": 3, "b_neg": 9},
        }
    )
    assert board.positive.mean_rank == pytest.approx({"a": 4.5 / 3, "random": 2, "b": 7.5 / 3})
    assert board.negative.mean_rank == pytest.approx({"a_neg": 1.5, "b_neg": 2, "random": 2.5})
    assert {row.mean_rank for row in board.rows if row.selector == "b_neg"} == {2}


def test_a_group_with_fewer_rivals_does_not_flatter_those_in_it():
    whole = {"a": 9, "b": 7, "c": 6, "random": 5}
    board = board_of({("m", "t1"): whole, ("m", "t2"): whole, ("m", "t3"): {"c": 9, "random": 1}})
    assert (board.positive.groups, board.positive.mean_rank["c"]) == (2, 3)


def test_the_difference_is_paired_and_corrected_for_its_own_table():
    random = np.random.default_rng(0)
    baseline = np.tile(random.random(200) < 0.5, (3, 1))
    better = baseline.copy()
    better[:, np.flatnonzero(~baseline[0])[:9]] = True
    results = [result_of("random", baseline), result_of("a", better)]

    row, unchanged = build_leaderboard(results).rows
    assert row.difference == pytest.approx(9 / 200)
    assert row.significant
    assert row.interval[0] < unchanged.mean, "unpaired, so small a gain would not show"

    others = [result_of(f"same{index}", baseline) for index in range(30)]
    crowded = build_leaderboard([*results, *others])
    assert crowded.comparisons == 31
    assert crowded.rows[0].p_value == pytest.approx(31 * row.p_value)
    assert not crowded.rows[0].significant

    elsewhere = [result_of(name, baseline, template="u") for name in ("random", *"bcdefghijk")]
    beside = build_leaderboard([*results, *elsewhere])
    assert (beside.rows[0].p_value, beside.rows[0].significant) == (row.p_value, True)
    assert beside.rows[0].prompt_p_value == row.prompt_p_value
    assert (beside.rows[0].comparisons, beside.rows[-1].comparisons) == (1, 10)


def test_each_table_has_its_own_ranks_and_the_mean_rank_a_table_of_its_own():
    board = board_of(
        {
            ("m", "t1"): {"a": 9, "b": 2, "random": 5, "a_neg": 1},
            ("m", "t2"): {"a": 1, "b": 4, "random": 4, "a_neg": 0},
        }
    )
    first, second, mean, _ = text_tables(board)
    column = first.headers.index("Rank")
    assert {row[0]: row[column] for row in first.rows} == {
        "a": "1",
        "random": "2",
        "b": "3",
        "a_neg": "4",
    }
    assert [row[column] for row in second.rows] == ["1.5", "1.5", "3", "4"]
    assert dict(mean.rows) == {"random": "1.75", "a": "2.00", "b": "2.25"}


def test_prompts_that_lost_examples_are_counted_in_every_format():
    results = [
        with_shortened(result_of("a", with_accuracy(9)), [3, 5]),
        with_shortened(result_of("b", with_accuracy(7)), [0, 0]),
        result_of("random", with_accuracy(5)),
    ]
    board = build_leaderboard(results)
    assert [row["shortened_prompts"] for row in board.model_dump()["rows"]] == [5, 0, None]
    in_csv = [row["shortened_prompts"] for row in csv.DictReader(io.StringIO(as_csv(board)))]
    assert in_csv == ["5", "0", ""]
    assert [row[-1] for row in text_tables(board)[0].rows] == ["5", "0", "?"]
    assert "lost examples" in as_markdown(board)
    assert "Short" not in as_markdown(build_leaderboard(results[1:]))


def test_one_label_is_marked_even_if_the_label_differs_by_seed():
    tipped = result_of("a", with_accuracy(5), predictions=[[0] * 9 + [1], [1] * 10])
    rows = build_leaderboard([tipped, result_of("b", with_accuracy(5))]).rows
    assert [(row.one_label, row.one_label_seeds) for row in rows] == [(True, 2), (False, 0)]


def test_results_on_other_test_rows_are_not_mixed_in():
    older = result_of("a", [[1, 1]] * 2)
    board = build_leaderboard([older, result_of("random", with_accuracy(5), minute=1)])
    assert ([row.selector for row in board.rows], board.left_out) == (["random"], 1)
    assert "Not shown: 1 stored result," in as_markdown(board)


def test_a_models_name_stays_text():
    name = '=SUM(A1),"x" | <b>*[y](z)'
    board = board_of({(name, "t"): {"a": 3, "random": 5}})
    _, row = csv.DictReader(io.StringIO(as_csv(board)))
    assert (row["model"], float(row["difference"])) == (f"'{name}", pytest.approx(-0.2))
    assert r'=SUM(A1),"x" \| \<b\>\*\[y\](z), t' in as_markdown(board)


def test_a_column_or_footnote_appears_only_if_a_row_needs_it():
    random = result_of("random", with_accuracy(5))
    assert "Prompt:" not in as_markdown(build_leaderboard([random]))
    plain = as_markdown(build_leaderboard([random, result_of("a", with_accuracy(5))]))
    assert "Prompt:" in plain
    assert not any(word in plain for word in ("Collapsed", "Shortened", "untested"))
    collapsed = result_of("a", with_accuracy(5), predictions=[[1] * 10] * 2)
    assert as_markdown(build_leaderboard([random, collapsed])).count("Collapsed") == 2
