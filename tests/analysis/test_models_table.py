"""Several models in one leaderboard, and the names that tell them apart."""

from pathlib import Path

import pytest

from lm_eval_icl_select.analysis.leaderboard import build_leaderboard
from lm_eval_icl_select.analysis.leaderboard_tables import board_notes, text_tables
from lm_eval_icl_select.core.identity import ModelIdentity, Weights, model_names
from tests.support.results import result_of, with_accuracy


def names_of(*models):
    """Each model is an identity's fields and the model's arguments."""
    names, longer = {}, {}
    for index, (name, weights, arguments) in enumerate(models):
        identity = ModelIdentity(name=name, weights=Weights(files=f"key{index}", **weights))
        names[identity.key], longer[identity.key] = str(identity), identity.longer_names(arguments)
    return list(model_names(names, longer).values())


def local(path):
    return Path(path).name, {}, {"pretrained": path}


def adapted(path):
    return "org/m", {"adapter": Path(path).name}, {"pretrained": "org/m", "peft": path}


@pytest.mark.parametrize(
    ("models", "expected"),
    [
        ([local("a/c-1"), local("a/c-2")], ["c-1", "c-2"]),
        ([local("x/a/c-1"), local("x/b/c-1"), local("x/b/c-2")], ["a/c-1", "b/c-1", "b/c-2"]),
        ([local("/data/a/c-1/hf"), local("/data/b/c-1/hf")], ["a/c-1/hf", "b/c-1/hf"]),
        ([adapted("a/c-1"), adapted("b/c-1")], ["org/m with a/c-1", "org/m with b/c-1"]),
        ([("m", {"revision": step}, {"pretrained": "m"}) for step in "12"], ["m at 1", "m at 2"]),
        ([local("a/last"), local("a/last")], ["last (key0)", "last (key1)"]),
    ],
)
def test_checkpoints_get_the_shortest_names_that_differ(models, expected):
    assert names_of(*models) == expected


@pytest.mark.parametrize("root", ["/data", "~", Path.cwd])
def test_no_longer_name_reveals_an_absolute_path_or_the_user(root):
    path = f"{root() if callable(root) else root}/run/c-1"
    assert ModelIdentity(name="c-1").longer_names({"pretrained": path}) == ["run/c-1"]


def test_models_share_one_table_in_natural_order_and_the_terminal_details_only_the_latest():
    board = build_leaderboard(
        [
            result_of(selector, with_accuracy(tenths), f"step{step}", minute=minute)
            for minute, step in enumerate((2000, 500, 1000))
            for selector, tenths in (("random", 1), ("search", step // 500))
        ]
    )
    models, latest, _ = text_tables(board, brief=True)
    assert models.headers == ("Model", "random", "search", "diff")
    assert models.rows == [
        ("step500", "10.0", "10.0", "+0.0"),
        ("step1000", "10.0", "20.0", "+10.0"),
        ("step2000", "10.0", "40.0", "+30.0"),
    ]
    assert latest.title.startswith("step1000")
    assert "other models" in board_notes(board, brief=True)[-1]
    assert len(text_tables(board)) == 5


def test_models_that_were_tested_on_other_rows_are_marked():
    results = [result_of("random", with_accuracy(5), "a"), result_of("random", [[1, 0]] * 2, "b")]
    models = text_tables(build_leaderboard(results))[0]
    assert [row[1] for row in models.rows] == ["10", "2"]
    assert "not all tested on the same rows" in models.notes[0]
