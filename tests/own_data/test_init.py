"""From a user's file to an exported prompt."""

import csv
import hashlib
import json
import re
import shlex
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

from lm_eval_icl_select import ExportSpec, InitSpec, ScoreSpec, export, init, score
from lm_eval_icl_select.cli import main
from lm_eval_icl_select.errors import ScoresError, UsageError
from lm_eval_icl_select.harness.loading import load_tasks
from lm_eval_icl_select.own_data.columns import Columns
from lm_eval_icl_select.own_data.data_file import read_rows
from lm_eval_icl_select.own_data.reading import ReadOptions
from tests.support.models import in_memory, tiny_model
from tests.support.plain import requests_of

LABELS = ["1", "0", "None", "yes"]


def tickets(count, labels=LABELS):
    return [
        [f'n{index} "it\'s" {{{{x}}}}\n{{% y', labels[index % 7 % len(labels)]]
        for index in range(count)
    ]


def save(rows, header=("text", "category")):
    with Path("tickets.csv").open("w", newline="") as file:
        csv.writer(file).writerows([header, *rows])


def splits(task="tickets+random"):
    loaded = load_tasks(ScoreSpec([task], include_path="."))[0]
    return {name: list(rows) for name, rows in loaded.lm_eval_task.dataset.items()}


def test_splits_are_stratified_and_stay_put_when_rows_are_added_or_reordered():
    rows = [*tickets(84), ["rare a", "Odd"], ["rare b", "\uff4fdd\u200b "], ["rare c", "Odd"]]
    save(rows)
    made = init(InitSpec("tickets.csv", "text", "category"))
    before = splits()
    assert made.labels == {"0": 24, "1": 24, "None": 24, "Odd": 3, "yes": 12}
    assert Counter(row["label"] for row in before["test"]) == {0: 6, 1: 6, 2: 6, 3: 1, 4: 3}

    save([*tickets(200)[84:], *rows[::-1]])
    after = splits()
    for name in before:
        assert {row["text"] for row in before[name]} < {row["text"] for row in after[name]}


def test_every_example_is_shown_as_typed_with_its_own_label(plain):
    rows = tickets(40)
    save([[text, "x", label] for text, label in rows], ("{{ The } text", "if", "category"))
    init(InitSpec("tickets.csv", ["{{ The } text", "if"], "category", output_path="a folder"))
    lm = in_memory(tiny_model())
    output = plain.run(lm, ["tickets", "tickets+random"], folder="a folder", num_fewshot=4)
    shown = {f"The text: {text}\nIf: x\nCategory: {label}" for text, label in rows}
    for task in ("tickets", "tickets+random"):
        for sample in output["samples"][task]:
            context, answer = sample["arguments"][int(sample["target"])]
            assert context.endswith("Category:")
            assert set((context + answer).split("\n\n")) <= shown


def test_the_printed_commands_lead_from_a_file_to_a_task_that_needs_nothing_of_ours(
    plain, tiny_path, capsys, monkeypatch
):
    def last_command():
        line = capsys.readouterr().out.splitlines()[-1]
        return shlex.split(re.sub("pretrained=[^, ]+", f"pretrained={tiny_path}", line))

    save(tickets(40))
    assert main(["init", "tickets.csv", "--input", "text", "--label", "category"]) == 0
    command = last_command()
    assert command[-4:] == ["--include_path", ".", "--tasks", "tickets+search"]
    assert main([*command[1:], "--subsets", "4"]) == 0
    assert main(["export", "--include_path", ".", "--tasks", "tickets+search"]) == 0
    program, *arguments = last_command()
    ours = plain.run(
        "hf", ["tickets+search"], folder=".", model_args={"pretrained": tiny_path}, device="cpu"
    )

    Path("tickets.csv").unlink()
    monkeypatch.setenv("ICL_SELECT_DISABLE", "1")
    without_us = f"import sys, runpy; sys.modules['lm_eval_icl_select'] = None; runpy.run_module('{program}', run_name='__main__')"  # fmt: skip  # noqa: E501
    flags = ["--device", "cpu", "--log_samples", "-o", "out"]
    subprocess.run(
        [sys.executable, "-c", without_us, *arguments, *flags], check=True, capture_output=True
    )
    samples = [json.loads(line) for line in next(Path("out").glob("*/samples*")).open()]
    assert [sample["arguments"]["gen_args_0"]["arg_0"] for sample in samples] == [
        requests[0][0] for requests in requests_of(ours, "tickets+search")
    ]
    assert [sample["acc"] for sample in samples] == [
        sample["acc"] for sample in ours["samples"]["tickets+search"]
    ]


def test_unlabelled_rows_are_scored_once_and_evaluated_when_selected_and_test_rows_have_labels(
    plain, capsys
):
    rows = [[text, ""] for text, _ in tickets(60)]
    save([row[:1] for row in rows], ["text"])
    made = init(InitSpec("tickets.csv", "text", choices="calm,rough"))
    assert (made.train, made.test) == (30, 0)
    lm, task = in_memory(tiny_model()), "tickets+cbs_maxig"
    with pytest.raises(UsageError, match="cbs_maxig and votek need no labels"):
        score(lm, ScoreSpec("tickets+search", include_path="."))
    (stored,) = score(lm, ScoreSpec(task, include_path=".", num_fewshot=3))
    selected = [
        int(example.place.removeprefix("row ")) - 2 for example in stored.scores.examples[:3]
    ]
    save(
        [[text, "calm" * (index in selected)] for index, (text, _) in enumerate(rows)],
        ("text", "label"),
    )
    with pytest.raises(UsageError, match="no row to test on"):
        plain.run(lm, [task], folder=".")

    pool = {int(example.place.removeprefix("row ")) - 2 for example in stored.scores.examples}
    for index in [*selected[1:], *sorted(set(range(60)) - pool)[:9]]:
        rows[index][1] = ["Calm", "rough"][index % 2]
    save(rows, ("text", "label"))
    with pytest.raises(
        UsageError, match=rf"no label yet.*\n  row {selected[0] + 2}: .*n{selected[0]} [^\n]*$"
    ):
        plain.run(lm, [task], folder=".")

    rows[selected[0]][1] = ["calm", "rough"][selected[0] % 2]
    save(rows, ("text", "label"))
    output = plain.run(lm, [task], folder=".")
    assert output["configs"][task]["icl_select"]["score_file_sha256"] == stored.sha256
    assert len(output["samples"][task]) == 9
    with pytest.raises(UsageError, match="random picked rows that have no label"):
        plain.run(lm, ["tickets+random"], folder=".", num_fewshot=3)
    shown = re.findall(r"n(\d+) .*\n.*\nLabel: (\w+)", requests_of(output, task)[0][0][0])
    assert sorted(shown) == sorted((str(index), ["calm", "rough"][index % 2]) for index in selected)


def test_rows_that_are_labelled_beforehand_are_the_test_set_of_unlabelled_data():
    save([*tickets(10), *([f"new {index}", ""] for index in range(12))])
    made = init(InitSpec("tickets.csv", "text", "category", choices=LABELS))
    assert (made.train, made.test) == (11, 10)


def test_a_blank_label_among_many_does_not_make_the_data_unlabelled():
    save([*tickets(84), ["new", ""]])
    made = init(InitSpec("tickets.csv", "text", "category", choices=LABELS))
    assert (made.train, made.test, made.is_unlabelled) == (63, 21, False)


@pytest.mark.parametrize(
    ("rows", "flags", "message"),
    [
        ([], {}, "0 labelled rows"),
        (tickets(9, ["a"]), {}, "1 labels"),
        (tickets(2), {}, "too few different rows"),
        ([[index, index] for index in range(300)], {}, "more than 200 different labels by row 202"),
        ([[f"q{n}", f"city {n % 45}"] for n in range(100)], {}, "45 .* 100 rows.*free text"),
        ([[f"q{n}", n % 60 * 7] for n in range(300)], {}, "60 .* 300 rows.*free text"),
        (tickets(20), {"encoding": "base64"}, "Correct --encoding"),
        ([*tickets(20), ["é", "0"]], {"encoding": "ascii"}, "ascii would garble"),
        (tickets(20, ["1", "1.0", "2"]), {}, "both the labels '1' and '1.0'"),
        (tickets(20), {"choices": "0,1"}, "row 4 has the label 'None'"),
        (tickets(20), {"label": "catg", "choices": LABELS}, "Did you mean 'category'"),
        (tickets(20), {"test": 20}, "--test must be below"),
        (tickets(20), {"name": "../up"}, "--name takes"),
    ],
)
def test_a_file_that_makes_no_task_is_refused_and_nothing_is_written(rows, flags, message):
    save(rows)
    with pytest.raises(UsageError, match=message):
        init(InitSpec("tickets.csv", "text", **{"label": "category", **flags}))
    assert not list(Path().glob("*.yaml"))


def test_an_edited_yaml_is_never_overwritten_and_a_new_label_is_named():
    save(tickets(20))
    init(InitSpec("tickets.csv", "text", "category"))
    with pytest.raises(UsageError, match="may hold your edits"):
        init(InitSpec("tickets.csv", "text", "category"))
    save([*tickets(20), ["new", "yess"]])
    with pytest.raises(UsageError, match=r"row 22 has the label 'yess'.*to yes\?"):
        splits()


def test_a_label_changed_in_the_file_makes_the_scores_stale():
    save(rows := tickets(40))
    init(InitSpec("tickets.csv", "text", "category"))
    lm, spec = (
        in_memory(tiny_model()),
        ScoreSpec("tickets+one_shot", include_path=".", pool=6, dev=2),
    )
    (stored,) = score(lm, spec)
    index = int(stored.scores.examples[0].place.removeprefix("row ")) - 2
    rows[index][1] = "yes" if rows[index][1] != "yes" else "0"
    save(rows)
    with pytest.raises(ScoresError, match="other data"):
        export(ExportSpec(spec, "text"))


def test_a_rows_hash_never_changes_because_users_splits_depend_on_it():
    save([["Late  AGAIN", "a"]])
    (entry,) = read_rows(Columns(Path("tickets.csv"), ["text", "category"]), ReadOptions(), 42)
    assert entry.hash == hashlib.sha256(b'"42\\nlate again"').hexdigest()[:16]
