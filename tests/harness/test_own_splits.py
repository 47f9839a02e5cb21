"""No test row reaches a prompt or dev, and no example is shown with a wrong answer."""

import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lm_eval_icl_select import ExportSpec, export
from lm_eval_icl_select.errors import ScoresError, UsageError
from lm_eval_icl_select.harness.repeats import wording
from tests.support.models import BiasedLM, in_memory, tiny_model
from tests.support.plain import GENERATING, WritingLM, requests_of
from tests.support.toy import toy_rows


def notes(contexts):
    return {note for context in contexts for note in re.findall(r"Note: (\w+)", context)}


def everything(plain, task="mine+influence"):
    drawn = plain.load(task).splits.draw(500, 0, 42, True)
    return drawn.pool, drawn.repeats_of_test


@given(st.lists(st.text("abc d", min_size=1), min_size=1, max_size=5), st.randoms())
def test_lettered_options_have_one_wording_in_any_order(options, random):
    def question(options):
        return "".join(f"\n{letter}. {one}" for letter, one in zip("ABCDE", options, strict=False))

    shuffled = random.sample(options, len(options))
    assert wording([question(shuffled)]) == wording([question(options)])
    assert wording([question([*options[1:], "other"])]) != wording([question(options)])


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
def test_repeats_of_test_rows_are_left_out_and_counted_even_with_choices_shuffled(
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
    pool, repeats = everything(plain)
    assert (len(pool), repeats) == (60, 7)
    assert not any("test" in row["text"] for row in pool)

    assert plain.score(WritingLM(), "mine+influence").scores.made.repeats_of_test == 7
    assert "left out 7 rows that repeat a test row" in caplog.text
    output = plain.run(WritingLM(), ["mine+influence"], limit=1)
    assert output["configs"]["mine+influence"]["icl_select"]["repeats_of_test_left_out"] == 7


def test_an_example_that_has_since_joined_the_test_set_is_refused(plain):
    best = plain.score(BiasedLM(), "mine+influence").scores.examples[0]
    plain.rows["test"].append({"text": best.text[6:-6].upper(), "label": 0})
    plain.save()
    with pytest.raises(ScoresError, match="now in the test set"):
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


def test_boolean_labels_and_choices_by_key_show_the_right_answer(plain):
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
        return [one["acc_calibrated"] for one in output["samples"]["mine+random"]]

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


def test_the_same_numbers_in_another_order_are_another_question():
    assert wording(["What is 7 minus 2?"]) != wording(["What is 2 minus 7?"])
    assert wording(["7 - 2? (a) 5 or 6 (b) 9"]) == wording(["7 - 2? (a) 9 (b) 5 or 6"])


def test_a_spare_split_of_five_rows_serves_random_and_can_be_topped_up(plain):
    plain.rows["train"] = toy_rows("train", 5)
    plain.save()
    assert plain.evaluate(BiasedLM(), "mine+random").n_shot == 5
    with pytest.raises(UsageError, match="--set_aside N"):
        plain.score(BiasedLM(), "mine+search", pool=None)
    made = plain.score(BiasedLM(), "mine+search", pool=None, dev=None, set_aside=11).scores.made
    assert (made.pool, made.dev) == (8, 8)


def test_a_row_longer_than_the_window_is_left_out(plain, caplog):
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
    changed = max(first.examples, key=lambda one: one.row).text.split()[1]
    template = f"text | replace('{changed} ', 'x ')"
    plain.save(fewshot_config={"doc_to_text": f"Note: {{{{{template}}}}}\nKind:"})
    with pytest.raises(ScoresError, match="another template"):
        plain.evaluate(BiasedLM(), "mine+influence")
    assert score_with(template).made.runs != first.made.runs
