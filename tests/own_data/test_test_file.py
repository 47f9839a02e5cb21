"""`init --test_file`: a test set that the user keeps in a file of its own."""

import csv
import json
import shutil
from collections import Counter
from pathlib import Path

import pytest
from lm_eval.tasks._yaml_loader import load_yaml

from lm_eval_icl_select import ExportSpec, InitSpec, ScoreSpec, export, init, score
from lm_eval_icl_select.cli import main
from lm_eval_icl_select.errors import UsageError
from lm_eval_icl_select.own_data import load
from tests.support.models import in_memory, tiny_model
from tests.support.plain import requests_of

LABELS = ["Billing", "Shipping", "Tech"]


def rows(word, count):
    """Return rows that are sorted by label."""
    return [[f"{word} {n}", LABELS[3 * n // count]] for n in range(count)]


def save(name, rows, encoding="utf-8", header=("text", "category")):
    with Path(name).open("w", newline="", encoding=encoding) as file:
        csv.writer(file).writerows([header, *rows])


def make(test_file="test.csv", **flags):
    return init(InitSpec("train.csv", "text", "category", test_file=test_file, **flags))


def splits(path="train.yaml"):
    loaded = load(**load_yaml(Path(path))["dataset_kwargs"], config_source=path)
    return {
        name: [[row["text"], [*LABELS, ""][row["label"]]] for row in rows]
        for name, rows in loaded.items()
    }


@pytest.fixture(autouse=True)
def files(plain):
    save("train.csv", rows("old", 30))
    save("test.csv", rows("new", 60))


def test_every_row_is_tested_and_any_first_rows_are_a_fair_sample():
    make()
    assert splits()["train"] == rows("old", 30)
    test = splits()["test"]
    assert sorted(test) == sorted(rows("new", 60))
    for limit in (3, 12, 30):
        assert Counter(label for _, label in test[:limit]) == dict.fromkeys(LABELS, limit // 3)

    assert make(name="part", test=7).test == 7
    assert splits("part.yaml")["test"] == test[:7]


def test_the_file_has_its_own_format_and_is_followed_when_it_changes_or_the_folder_moves():
    def write(count):
        lines = (json.dumps({"Category": b.upper(), "TEXT": a}) for a, b in rows("né", count))
        Path("test.jsonl").write_text("\n".join(lines), encoding="utf-16")

    write(6)
    make("test.jsonl", output_path="tasks")
    Path("moved").mkdir()
    assert len(splits("tasks/train.yaml")["test"]) == 6
    write(9)
    assert len(splits("tasks/train.yaml")["test"]) == 9
    for name in ("tasks", "train.csv", "test.jsonl"):
        shutil.move(name, "moved")
    assert sorted(splits("moved/tasks/train.yaml")["test"]) == rows("né", 9)


@pytest.mark.parametrize(
    ("train", "test", "flags"),
    [
        ("cp1250", "cp1250", {"encoding": "cp1250"}),
        ("cp1250", "utf-8", {"encoding": "cp1250"}),
        ("utf-8", "cp1250", {"test_encoding": "cp1250"}),
        ("utf-8", "utf-16", {"encoding": "utf-8"}),
    ],
)
def test_each_file_is_read_in_its_own_encoding(train, test, flags):
    save("train.csv", rows("żółć", 9), train)
    save("test.csv", rows("łąka", 9), test)
    make(**flags)
    assert (splits()["train"], sorted(splits()["test"])) == (rows("żółć", 9), rows("łąka", 9))


def test_doubtful_rows_are_named_with_their_file_and_copies_leave_the_pool(caplog):
    doubtful = [["blank", ""], ["", "Tech"], ["two", "Tech"], ["Two", "Billing"], ["bad", "#N/A"]]
    copies = [["OLD  0", "Billing"], ["old 1", "Tech"]]
    save("test.csv", [*doubtful, *copies, *rows("new", 6)])
    make()
    assert splits()["train"] == rows("old", 30)[2:]
    assert sorted(splits()["test"]) == sorted([*copies, *rows("new", 6)])
    for warning in (
        "test.csv: Rows with no label are left out. Found 1: row 2.",
        "test.csv: Rows with a label but no input are left out. Found 1: row 3.",
        "not tested. Found 1: row 4 (Tech) and row 5 (Billing).",
        "count as unlabelled. Found 1: row 6 (#N/A).",
        "not used as examples. Found 2: row 2; row 3 (Billing, but Tech there).",
    ):
        assert warning in caplog.text
    assert "only one or two rows" not in caplog.text


@pytest.mark.parametrize(
    ("content", "flags", "message"),
    [
        ([["a", "Teck"]], {}, r"test.csv, row 2 .*'Teck'.*to Tech\?.*add a row .* to train.csv"),
        ([["a", "Other"]], {"choices": LABELS}, "'Other'.* or add it to --choices"),
        ([["a", "Other"]], {"generate": True}, "--answers text"),
        ([["a", ""]], {}, "test.csv has no row with an input and a label"),
        ([], {}, "test.csv has no row"),
        (rows("old", 30)[::-1], {}, "Every row of train.csv is also in test.csv"),
        (rows("new", 6), {"test": 7}, "test.csv has 6 usable rows"),
        ([], {"test_file": "./train.csv"}, "the data file itself"),
        ([], {"test_file": "none.csv"}, "Cannot read none.csv"),
        ([], {"test_encoding": "base64"}, "Correct --test_encoding"),
        ([], {"test_file": None, "test_encoding": "gbk"}, "needs --test_file"),
    ],
)
def test_an_unusable_test_file_is_refused_and_nothing_is_written(content, flags, message):
    save("test.csv", content)
    with pytest.raises(UsageError, match=message):
        make(**flags)
    assert not Path("train.yaml").exists()


def test_the_test_file_needs_the_label_column_even_if_the_data_file_does_not():
    save("test.csv", [["a"]], header=["text"])
    with pytest.raises(UsageError, match=r"test\.csv has no column 'category'"):
        make(choices=LABELS)


def test_all_unlabelled_rows_can_be_candidates_except_those_that_are_tested(caplog):
    texts = [text for text, _ in rows("old", 30)]
    save("train.csv", [[text] for text in (*texts, "new 0")], header=["text"])
    made = make(choices=LABELS)
    assert (made.is_unlabelled, made.train, made.test) == (True, 30, 60)
    spec = ScoreSpec(["train+cbs_maxig"], include_path=".", num_fewshot=2)
    assert len(score(in_memory(tiny_model()), spec)[0].scores.examples) == 30

    save("train.csv", [*rows("old", 30), ["later", "Tech"]])
    assert splits()["train"] == rows("old", 30)
    assert len(splits()["test"]) == 60
    assert "not candidates are left out" in caplog.text


def test_an_export_holds_the_test_rows(plain):
    flags = ["--input", "text", "--label", "category", "--test_file", "test.csv", "--test", "6"]
    assert main(["init", "train.csv", *flags]) == 0
    lm = in_memory(tiny_model())
    ours = plain.run(lm, ["train+random"], folder=".")
    export(ExportSpec(ScoreSpec(["train+random"], include_path="."), output_path="out"))
    Path("test.csv").unlink()
    theirs = plain.run(lm, ["train_random_export"], folder="out")
    assert len(requests_of(ours, "train+random")) == 6
    assert requests_of(theirs, "train_random_export") == requests_of(ours, "train+random")
