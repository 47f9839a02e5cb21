"""No test row reaches a prompt or dev, and no example is shown with a wrong answer."""

import re

import pytest

from lm_eval_icl_select import ExportSpec, export
from lm_eval_icl_select.errors import ScoresError, UsageError
from tests.support.models import BiasedLM, in_memory, tiny_model
from tests.support.plain import GENERATING, WritingLM, requests_of
from tests.support.toy import toy_rows


def notes(contexts):
    return {note for context in contexts for note in re.findall(r"Note: (\w+)", context)}


def everything(plain, task="mine+influence"):
    drawn = plain.load(task).splits.draw(500, 0, 42, True)
    return drawn.pool, drawn.repeats_of_test


def test_a_few_shot_split_that_is_evaluated_is_not_used(plain):
    plain.rows["validation"] = toy_rows("validation", 10)
    plain.save(test_split=None, validation_split="validation", fewshot_split="validation")
    lm = BiasedLM()
    plain.score(lm, "mine+search")
    assert all(note.startswith("train") for note in notes(lm.contexts))
    contexts = plain.evaluate(lm, "mine+search").contexts
    assert [context.count("Note: validation") for context in contexts] == [1] * 10


@pytest.mark.parametrize(
    "changes",
    [
        {"doc_to_choice": "options"},
        {
            "doc_to_text": "{{text}}\nA. {{options[0]}}\nB. {{options[1]}}\nAnswer:",
            "doc_to_choice": ["A", "B"],
        },
        GENERATING,
    ],
)
def test_duplicates_of_test_rows_are_left_out_and_counted_even_with_choices_shuffled(
    plain, changes, caplog
):
    for rows in plain.rows.values():
        for row in rows:
            row["options"] = [f"high {row['text'][:7]}", "low"]
    plain.rows["train"] += [
        {**row, "options": row["options"][::-1], "label": 1 - row["label"]}
        for row in plain.rows["test"][:7]
    ]
    plain.save(**changes)
    pool, duplicates = everything(plain)
    assert (len(pool), duplicates) == (60, 7)
    assert not any("test" in row["text"] for row in pool)

    assert plain.score(WritingLM(), "mine+influence").scores.made.repeats_of_test == 7
    assert "left out 7 copies or near copies of test rows" in caplog.text
    output = plain.run(WritingLM(), ["mine+influence"], limit=1)
    assert output["configs"]["mine+influence"]["icl_select"]["repeats_of_test_left_out"] == 7


def test_an_example_that_has_since_joined_the_test_set_is_refused(plain):
    best = plain.score(BiasedLM(), "mine+influence").scores.examples[0]
    plain.rows["test"].append({"text": best.text[6:-6].upper(), "label": 0})
    plain.save()
    with pytest.raises(ScoresError, match="is a test row, or a near copy"):
        plain.evaluate(BiasedLM(), "mine+influence")


def test_with_one_split_rows_are_set_aside_only_on_request_and_the_results_say_so(plain, tmp_path):
    (tmp_path / "data" / "train.jsonl").unlink()
    plain.rows = {"test": toy_rows("test", 50)}
    plain.save(training_split=None)
    lm = BiasedLM()
    with pytest.raises(UsageError, match=r"only split, test.*--set_aside N"):
        plain.score(lm, "mine+search")

    plain.score(lm, "mine+search", set_aside=20)
    seen = notes(lm.contexts)
    with pytest.raises(UsageError, match="icl_set_aside=N"):
        plain.evaluate(lm, "mine+search")
    with pytest.raises(ScoresError, match="--set_aside 5"):
        plain.evaluate(lm, "mine+search", {"icl_set_aside": 5})
    evaluation = plain.evaluate(lm, "mine+search", {"icl_set_aside": 20})
    asked = notes(context.rpartition("###")[2] for context in evaluation.contexts)
    assert (len(seen), len(asked), seen & asked) == (20, 30, set())
    assert evaluation.record["set_aside"] == 20
    assert "20 test rows set aside" in evaluation.output["results"]["mine+search"]["alias"]

    done = plain.compare(lm, "mine+search", {"set_aside": 20})
    assert {(row.variant, row.test_rows) for row in done.leaderboard.rows} == {
        ("20 test rows set aside", 30)
    }
    names = export(ExportSpec(plain.spec("mine+search", set_aside=20))).tasks
    stock = plain.run(lm, names, folder="icl_export")
    assert requests_of(stock, names[0]) == requests_of(evaluation.output, "mine+search")


def test_few_rows_are_shared_between_pool_and_dev(plain):
    plain.rows |= {"train": toy_rows("train", 5), "validation": toy_rows("validation", 11)}
    plain.save(training_split=None, fewshot_split="train")
    made = plain.score(BiasedLM(), "mine+search", pool=None, dev=None).scores.made
    assert (made.pool, made.dev) == (8, 8)


def test_hidden_labels_and_empty_targets_are_never_examples(plain):
    for row in plain.rows["train"][:20]:
        row["label"] = -1
    plain.save()
    assert len(everything(plain)[0]) == 40
    plain.save(**{**GENERATING, "doc_to_target": "{{['calm', 'rough', ''][label]}}"})
    assert len(everything(plain)[0]) == 40


def test_boolean_labels_and_choices_by_key_show_the_correct_answer(plain):
    for rows in plain.rows.values():
        for row in rows:
            row["label"] = bool(row["label"])
    plain.save(doc_to_choice={0: "calm", 1: "rough"})
    context = plain.evaluate(BiasedLM(), "mine+random").contexts[0]
    shown = re.findall(r"train(\d+).*\nKind: (\w+)", context)
    assert len(shown) == 5
    assert all(word == ["calm", "rough"][int(number) % 2] for number, word in shown)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (
            {"doc_to_choice": ["1", "2"], "doc_to_target": "{{label + 1}}"},
            "labels of .* are digits",
        ),
        ({"doc_to_choice": {1: "rough", 0: "calm", 5: "odd"}}, "ignores the keys"),
        ({"doc_to_target": "{{label == 1}}"}, "no labelled row"),
        (
            {"doc_to_choice": "['{{text}}', '{{\"it\\'s\" if text[:6] == 'test3 ' else 'no'}}']"},
            "fails on a row",
        ),
    ],
)
def test_a_template_that_would_show_wrong_answers_is_refused(plain, changes, message):
    plain.save(**changes)
    with pytest.raises(UsageError, match=message):
        plain.score(BiasedLM(), "mine+influence")


def test_a_rows_prompt_does_not_depend_on_which_others_are_evaluated(plain):
    whole = plain.evaluate(BiasedLM(), "mine+random").contexts
    some = plain.evaluate(BiasedLM(), "mine+random", samples={"mine+random": [3, 9]}).contexts
    assert some == [whole[3], whole[9]]


def test_calibration_and_probing_read_only_the_choices_of_a_task_with_further_requests(plain):
    lm, options = in_memory(tiny_model()), {"icl_calibrate": True, "icl_order": "probe"}

    def calibrated(*metrics):
        plain.save(metric_list=[{"metric": metric} for metric in metrics])
        output = plain.run(lm, ["mine+random"], options, num_fewshot=2)
        return [sample["acc_calibrated"] for sample in output["samples"]["mine+random"]]

    assert calibrated("acc", "acc_mutual_info") == calibrated("acc")


@pytest.mark.parametrize("written", [False, True])
def test_examples_that_are_rendered_apart_hold_no_test_or_dev_question(plain, written):
    plain.rows["train"] += plain.rows["test"][:3]
    samples = [{"q": row["text"], "a": row["label"] or "nil"} for row in plain.rows["train"][-23:]]
    shots = {"samples": samples, "doc_to_text": "Q {{q}}?", "doc_to_target": "a"}
    functions = "def more(rows): return rows.map(lambda row: {'text': row['text'] + ' (solved)'})"
    shots = shots if written else {"split": "train", "process_docs": "!utils.more"}
    plain.save(functions, **GENERATING, fewshot_config=shots)
    drawn = plain.load("mine+search").splits.draw(20, 60, 42, True)
    pool, dev = (
        {re.search(r"t\w+\d", row.example.text)[0] for row in rows}
        for rows in (drawn.pool, drawn.dev)
    )
    assert (len(pool), len(dev), drawn.repeats_of_test) == (20, 40, 3)
    assert not pool & dev
    assert not any("test" in name for name in pool | dev)


def test_a_spare_split_of_five_rows_serves_random_and_can_be_topped_up(plain):
    plain.rows["train"] = toy_rows("train", 5)
    plain.save()
    assert plain.evaluate(BiasedLM(), "mine+random").n_shot == 5
    with pytest.raises(UsageError, match="--set_aside N"):
        plain.score(BiasedLM(), "mine+search", pool=None)
    made = plain.score(BiasedLM(), "mine+search", pool=None, dev=None, set_aside=11).scores.made
    assert (made.pool, made.dev) == (8, 8)


def test_a_row_longer_than_the_context_window_is_left_out(plain, caplog):
    plain.rows["train"] = plain.rows["train"][:20]
    plain.rows["train"][3]["text"] += " long" * 5000
    plain.save()
    made = plain.score(BiasedLM(), "mine+search").scores.made
    assert (made.pool + made.dev, made.shortened_prompts) == (19, 0)
    assert "left out 1 rows that do not fit" in caplog.text


def test_a_task_whose_rows_have_no_answers_is_refused(plain):
    plain.save(**{**GENERATING, "doc_to_target": 0})
    with pytest.raises(UsageError, match="gives '0' for every row"):
        plain.score(WritingLM(), "mine+search")


def test_a_few_shot_template_that_changes_for_some_rows_makes_scores_and_log_stale(plain):
    def score_with(template):
        plain.save(fewshot_config={"doc_to_text": f"Note: {{{{{template}}}}}\nKind:"})
        return plain.score(BiasedLM(), "mine+influence").scores

    first = score_with("text")
    changed = max(first.examples, key=lambda example: example.row).text.split()[1]
    template = f"text | replace('{changed} ', 'x ')"
    plain.save(fewshot_config={"doc_to_text": f"Note: {{{{{template}}}}}\nKind:"})
    with pytest.raises(ScoresError, match="another template"):
        plain.evaluate(BiasedLM(), "mine+influence")
    assert score_with(template).made.runs != first.made.runs


@pytest.mark.parametrize("samples", [False, True])
def test_near_copies_reach_neither_pool_nor_dev_and_are_counted(plain, samples):
    edits = ["{}.", "Re: {}", "“{}”", "FWD: {}!", "Hello, {}"]
    copies = [
        {**row, "text": edit.format(row["text"])}
        for edit, row in zip(edits, plain.rows["test"], strict=False)
    ]
    plain.rows["train"] += copies
    plain.save(fewshot_config={"samples": plain.rows["train"][40:]} if samples else None)
    drawn = plain.load("mine+search").splits.draw(20, 60, 42, True)
    assert [row["text"][:5] for row in [*drawn.pool, *drawn.dev]] == ["train"] * 60
    assert drawn.repeats_of_test == 5


def test_a_dev_row_that_only_contains_a_test_question_does_not_void_the_scores(plain):
    plain.rows["train"] = plain.rows["train"][:8]
    plain.rows["train"][0]["text"] = plain.rows["test"][0]["text"] + " at dawn"
    plain.save(fewshot_config={"samples": toy_rows("written", 12)})
    assert plain.score(BiasedLM(), "mine+influence").scores.made.dev == 8
    assert plain.evaluate(BiasedLM(), "mine+influence").n_shot == 4


def test_the_same_words_in_another_order_are_different_rows(plain):
    plain.rows["test"][0]["text"] = "gull eats crab"
    plain.rows["train"][0]["text"] = "crab eats gull"
    plain.rows["train"][1]["text"] = "eats gull crab"
    plain.save()
    pool, duplicates = everything(plain)
    assert (len(pool), duplicates) == (60, 0)


def test_with_more_labels_than_rows_the_seed_draws_the_labels(plain):
    for split, rows in plain.rows.items():
        rows[:] = [{"text": f"{split} {index}", "label": index % 30} for index in range(90)]
    plain.save(doc_to_choice=[f"kind{index}" for index in range(30)])
    splits = plain.load("mine+search").splits
    draws = [splits.draw(10, 8, seed, True) for seed in range(20)]
    for part, size in (("pool", 10), ("dev", 8)):
        labels = [{row["label"] for row in getattr(drawn, part)} for drawn in draws]
        assert {len(sample) for sample in labels} == {size}
        assert set().union(*labels) == set(range(30))
    assert [row["label"] for row in splits.draw(30, 0, 1, True).pool] == list(range(30))


def spare_splits(plain, validation):
    """A task whose splits are loaded apart, so that their columns may differ."""
    splits = {**plain.rows, "validation": validation}
    functions = f"""
import datasets
def load(**_): return {{name: datasets.Dataset.from_list(rows) for name, rows in {splits}.items()}}
"""
    plain.save(functions, custom_dataset="!utils.load", validation_split="validation")


def test_a_spare_split_with_a_further_column_is_used(plain):
    spare_splits(plain, [{**row, "source": "log"} for row in toy_rows("validation", 9)])
    assert len(everything(plain)[0]) == 69


def test_a_spare_split_that_the_template_cannot_read_is_named(plain, caplog):
    spare_splits(plain, [{"body": row["text"], "label": 0} for row in toy_rows("validation", 9)])
    assert len(everything(plain)[0]) == 60
    assert "The split validation cannot be used" in caplog.text
