"""The rows and choices of a task that `init` wrote, as lm-eval loads them."""

import csv
import math
from collections import Counter
from pathlib import Path

import datasets
import pandas as pd
import pytest
import yaml
from lm_eval.tasks._yaml_loader import load_yaml

from lm_eval_icl_select import InitSpec, ScoreSpec, init
from lm_eval_icl_select.cli import main
from lm_eval_icl_select.errors import UsageError
from lm_eval_icl_select.harness.loading import load_tasks, task_manager
from lm_eval_icl_select.harness.task import SelectionTask
from lm_eval_icl_select.own_data import load, with_prefix_free_choices
from lm_eval_icl_select.own_data.choices import prefix_free
from tests.support.models import ScriptedLM

YAML = Path("notes.yaml")
ACCENTED = ["café", "Müller", "mañana", "crème"]


class KnowingLM(ScriptedLM):
    """Continues a prompt with its row's choice, and pays a little for every character."""

    def __init__(self, choices):
        super().__init__()
        self.choices = choices

    def answer(self, context, choice, doc):
        intended = f" {self.choices[doc['label']]}\n\n".ljust(len(choice))
        pairs = zip(choice, intended, strict=False)
        return sum(math.log(0.99 if actual == meant else 0.001) for actual, meant in pairs)


def notes(count, labels=("calm", "rough")):
    return [[f"note {n} {ACCENTED[n % 4]}", labels[n % len(labels)]] for n in range(count)]


def save(rows, encoding="utf-8"):
    with Path("notes.csv").open("w", newline="", encoding=encoding) as file:
        csv.writer(file).writerows([("text", "kind"), *rows])


def make(file="notes.csv", **flags):
    return init(InitSpec(file, "text", "kind", **flags))


def edit(old, new):
    text = YAML.read_text(encoding="utf-8")
    assert old in text
    YAML.write_text(text.replace(old, new, 1), encoding="utf-8")


def splits():
    """Each split's texts with their labels."""
    table = load_yaml(YAML)["dataset_kwargs"]["table"]
    return {
        name: [(row["text"], table["labels"][row["label"]]) for row in rows]
        for name, rows in load(table, str(YAML)).items()
    }


def write_earlier_yaml(path, labels, test_below):
    """As release 0.3.0 wrote it."""
    table = {"path": path, "inputs": {"text": "text"}, "label": "kind", "labels": list(labels)}
    config = {
        "task": "notes",
        "output_type": "multiple_choice",
        "doc_to_text": "Text: {{text}}\nKind:",
        "doc_to_choice": list(labels),
        "doc_to_target": "label",
        "metric_list": [{"metric": "acc", "aggregation": "mean", "higher_is_better": True}],
        "training_split": "train",
        "fewshot_split": "train",
        "test_split": "test",
        "dataset_kwargs": {"table": {**table, "seed": 42, "test_below": test_below}},
    }
    loader = "custom_dataset: !function lm_eval_icl_select.own_data.load\n"
    YAML.write_text(yaml.safe_dump(config) + loader)


@pytest.mark.parametrize(
    "labels", [("swap", "swap request"), ("F", "F#", "Go"), ("2", "2.5", "25")], ids=str
)
def test_a_label_that_begins_with_another_can_win(plain, labels):
    save(notes(36, labels))
    lm = KnowingLM(make().choices)
    results = plain.run(lm, ["notes", "notes+random"], folder=".", num_fewshot=2)["results"]
    assert [result["acc,none"] for result in results.values()] == [1, 1]


def test_choices_get_an_ending_only_if_they_need_one():
    assert prefix_free(["no", "yes", "so-so"]) == ["no", "yes", "so-so"]
    assert prefix_free(["not sure", "yes", "no"]) == ["not sure.", "yes.", "no."]
    assert prefix_free(["a", "a.", "a;"]) == ["a.!", "a..!", "a;.!"]


def test_an_earlier_yaml_with_a_prefix_is_mended_for_selectors_and_else_told_its_edit(caplog):
    save(notes(30, labels := ["swap", "swap request"]))
    write_earlier_yaml("notes.csv", labels, [0.3, 0.3])
    config = load_yaml(YAML) | {"metadata": {"config_source": str(YAML)}}
    task = SelectionTask(with_prefix_free_choices(config), "random", "notes+random").few_shot
    assert task.splits.labels == ("swap.", "swap request.")
    assert "doc_to_choice" not in caplog.text

    task_manager(".").load(["notes"])
    assert 'doc_to_choice: ["swap.", "swap request."]' in caplog.text
    other = {**config, "custom_dataset": datasets.load_dataset}
    assert with_prefix_free_choices(other) == other


@pytest.mark.parametrize("task", ["notes", "notes+random"])
@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("    - rough\n", "    - rough\n    - wild\n", "`labels` has 3 .* `doc_to_choice` has 2"),
        ("\n- rough\n", "\n- rough\n- wild\n", "`labels` has 2 .* `doc_to_choice` has 3"),
        ("\n- rough\n", "\n- calm\n", "'calm' twice"),
        ("\n- calm\n- rough\n", "\n- rough\n- calm\n", "another order"),
    ],
)
def test_choices_that_do_not_match_the_labels_are_refused(task, old, new, message):
    save(notes(20))
    make()
    edit(old, new)
    with pytest.raises(UsageError, match=message):
        task_manager(".").load([task])


def test_the_choices_of_an_included_yaml_are_checked():
    save(notes(20))
    make()
    edit("    - rough\n", "    - rough\n    - wild\n")
    Path("reworded.yaml").write_text("include: notes.yaml\ntask: reworded\n")
    with pytest.raises(UsageError, match="`labels` has 3"):
        task_manager(".").load(["reworded"])


def test_every_prefix_of_the_test_set_of_a_sorted_file_is_a_fair_sample(plain):
    rows = sorted(notes(800, ("a", "b", "b", "c", "c", "c", "c", "c")), key=lambda row: row[1])
    save(rows)
    make()
    test = splits()["test"]
    for size in range(1, len(test) + 1):
        counts = Counter(label for _, label in test[:size])
        for label, share in {"a": 1 / 8, "b": 2 / 8, "c": 5 / 8}.items():
            assert abs(counts[label] - share * size) < 2
    assert max(int(text.split()[1]) for text, _ in test[:20]) > 400

    output = plain.run(KnowingLM("aaa"), ["notes", "notes+random"], folder=".", limit=40)
    assert [result["acc,none"] for result in output["results"].values()] == [1 / 8, 1 / 8]
    save(rows[::-1])
    assert splits()["test"] == test


def test_a_short_prefix_holds_small_classes_in_proportion():
    small = [[f"small {n}", f"class {n % 100:02}"] for n in range(400)]
    save([*notes(400), *small])
    make()
    labels = [label for _, label in splits()["test"][:40]]
    assert 12 <= sum(label.startswith("class") for label in labels) <= 28


def test_doubtful_rows_are_named_with_their_locations(caplog):
    odd = [["x", "#N/A"], ["y", "ruogh"], ["z", ""], ["", "calm"], ["#REF!", "calm"], ["Sum", 45]]
    save([*notes(40), *odd])
    assert list(make().labels) == ["45", "calm", "rough", "ruogh"]
    for expected in (
        "count as unlabelled. Found 1: row 42 (#N/A)",
        "Found 2: '45' in row 47; 'ruogh' in row 43",
        "no label are left out. Found 1: row 44",
        "no input are left out. Found 1: row 45",
        "delete them. Found 1: row 46 (#REF!)",
    ):
        assert expected in caplog.text


def test_a_text_with_two_labels_is_named_and_neither_tested_nor_moved_to_the_examples(caplog):
    save(rows := notes(40))
    make()
    before = splits()
    text, label = before["test"][0]
    other = "calm" if label == "rough" else "rough"
    save([*rows, [text.upper(), other], before["test"][1]])
    after = splits()
    assert after["train"] == before["train"]
    assert Counter(after["test"]) == Counter([*before["test"][1:], before["test"][1]])
    assert "more than one label are not tested. Found 1: " in caplog.text
    assert f"row {rows.index([text, label]) + 2} ({label})" in caplog.text
    assert f"row 42 ({other})" in caplog.text


def test_many_classes_and_many_typos_are_not_taken_for_free_text():
    save(notes(400, [f"intent {n:02}" for n in range(80)]))
    assert len(make(name="intents").labels) == 80
    save([*notes(300), *([f"odd {n}", f"typo {n:02}"] for n in range(15))])
    assert len(make(name="typos").labels) == 17
    save(notes(90, answers := [str(n) for n in range(10, 55)]))
    assert len(make(name="listed", choices=answers).labels) == 45


def test_class_labels_are_read_as_their_names_unless_the_yaml_has_their_numbers():
    features = {"text": datasets.Value("string"), "kind": datasets.ClassLabel(names=["up", "down"])}
    columns = {"text": [f"note {n}" for n in range(21)], "kind": [0] * 12 + [1] * 8 + [-1]}
    datasets.Dataset.from_dict(columns, datasets.Features(features)).to_parquet("notes.parquet")
    assert make("notes.parquet").labels == {"down": 8, "up": 12}
    assert ("note 0", "up") in [row for rows in splits().values() for row in rows]
    write_earlier_yaml("notes.parquet", ["-1", "0", "1"], [0, 0, 0])
    assert splits()["train"][0] == ("note 0", "0")


def test_the_sheet_is_recorded_and_others_with_the_same_columns_are_named(caplog):
    def save_sheets(**sheets):
        with pd.ExcelWriter("notes.xlsx") as book:
            for name, rows in sheets.items():
                pd.DataFrame(rows, columns=["text", "kind"]).to_excel(book, sheet_name=name)

    save_sheets(March=notes(20), April=notes(8))
    assert make("notes.xlsx").read_options.sheet == "March"
    assert "only the sheet 'March' is read. To use the rows of 'April'" in caplog.text
    before = splits()
    save_sheets(April=notes(8), March=notes(20))
    assert splits() == before
    save_sheets(Spring=notes(20))
    with pytest.raises(UsageError, match=r"no visible sheet 'March'.*'Spring'"):
        splits()


@pytest.mark.parametrize(
    ("encoding", "flags", "name"),
    [
        ("utf-8-sig", [], "utf-8"),
        ("cp1252", [], "cp1252"),
        ("utf-16", [], "utf-16"),
        ("cp850", ["--encoding", "IBM850"], "cp850"),
    ],
)
def test_the_encoding_is_printed_recorded_and_used_again(capsys, encoding, flags, name):
    save(rows := notes(20), encoding)
    assert main(["init", "notes.csv", "--input", "text", "--label", "kind", *flags]) == 0
    assert f"Encoding: {name}\n" in capsys.readouterr().out
    assert f"encoding: {name}\n" in YAML.read_text(encoding="utf-8")
    (task,) = load_tasks(ScoreSpec(["notes+random"], include_path="."))
    texts = {text for split in task.lm_eval_task.dataset.values() for text in split["text"]}
    assert texts == {text for text, _ in rows}


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("cp1252", "utf-8"),
        ("cp1252", "utf-8-sig"),
        ("cp1252", "utf-16"),
        ("utf-8", "cp1252"),
        ("utf-8", "utf-16"),
        ("utf-16", "utf-8"),
    ],
)
def test_a_file_saved_in_another_encoding_is_refused_until_the_yaml_names_it(first, second):
    save(rows := [[text.replace("crème", "thé"), label] for text, label in notes(20)], first)
    make()
    before = splits()
    save(rows, second)
    with pytest.raises(UsageError, match="`encoding` in the task's YAML"):
        splits()
    edit(f"encoding: {first}", f"encoding: {second}")
    assert splits() == before


def test_an_ascii_file_given_as_cp1252_is_refused_once_it_holds_utf8():
    save(rows := [[f"note {n}", "ab"[n % 2]] for n in range(20)])
    make(encoding="cp1252")
    save([*rows, ["café", "a"]])
    with pytest.raises(UsageError, match="cp1252 would garble"):
        splits()
