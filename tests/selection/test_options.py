import re

import lm_eval
import pytest

from lm_eval_icl_select.errors import UsageError
from lm_eval_icl_select.harness.loading import task_manager
from tests.support.models import ScriptedLM
from tests.support.toy import LABELS


def shown_answers(context):
    return re.findall(r"Kind: (\w+)", context)


class RecencyLM(ScriptedLM):
    """Knows the answer of a real query, but leans harder to the last label if it came twice."""

    def answer(self, context, choice, doc):
        *_, before, last = ["", "", *shown_answers(context)]
        is_real = context.rpartition("Note: ")[2].startswith(("train", "test"))
        knows = is_real and choice.strip() == LABELS[doc["label"]]
        return -5.0 + knows + 2 * (before == last == choice.strip())


def test_calibration_removes_the_bias_of_the_prompt_in_use(toy):
    options = {"icl_calibrate": True, "icl_labels": "rough/calm/calm"}
    output = toy.evaluate(RecencyLM(), "toy_random", options).output
    results = output["results"]["toy_random"]
    assert (results["acc,none"], results["acc_calibrated,none"]) == (0.5, 1.0)
    assert output["higher_is_better"]["toy_random"]["acc_calibrated"] is True
    assert (
        "acc_calibrated,none"
        not in toy.evaluate(RecencyLM(), "toy_random").output["results"]["toy_random"]
    )


def test_a_shortened_prompt_is_calibrated_under_the_examples_that_it_kept(toy):
    for row in toy.rows["test"][:6]:
        row["text"] += " fog"
    toy.save()
    options = {"icl_calibrate": True, "icl_labels": "rough/calm/calm"}
    evaluation = toy.evaluate(RecencyLM(max_length=3 * 8 + 8), "toy_random", options)
    assert evaluation.record["shortened_prompts"] == 6
    assert evaluation.output["results"]["toy_random"]["acc_calibrated,none"] == 1.0


def test_calibration_uses_each_questions_own_choices(hub):
    class LongestLM(ScriptedLM):
        def answer(self, context, choice, doc):
            gold = doc["choices"]["text"][doc["choices"]["label"].index(doc["answerKey"])]
            return -50.0 + 2 * len(choice) + (context.endswith("?\nAnswer:") and choice[1:] == gold)

    manager = task_manager(metadata={"icl_calibrate": True})
    output = lm_eval.simple_evaluate(
        model=LongestLM(), tasks=["arc_easy_random"], task_manager=manager, num_fewshot=2, limit=30
    )
    results = output["results"]["arc_easy_random"]
    assert results["acc,none"] < 0.6
    assert results["acc_calibrated,none"] == 1.0


def test_probing_avoids_the_orders_that_tip_the_model_and_never_sees_a_test_row(toy):
    def accuracies(options):
        return [
            toy.evaluate(lm, "toy_random", options, fewshot_random_seed=seed).accuracy
            for seed in range(6)
        ]

    lm = RecencyLM()
    assert 0.5 in accuracies({})
    lm.calls.clear()
    assert accuracies({"icl_order": "probe"}) == [1.0] * 6
    assert len(lm.calls) == 6 * (24 + 1)
    assert not [context for call in lm.calls[:24] for context, _ in call if "Note: test" in context]


def test_by_default_the_seed_orders_the_examples_and_does_not_change_them(toy):
    toy.score(ScriptedLM())
    orders = {
        tuple(toy.evaluate(ScriptedLM(), fewshot_random_seed=seed, limit=1).record["example_ids"])
        for seed in range(4)
    }
    assert len(orders) > 1
    assert len(set(map(frozenset, orders))) == 1


@pytest.mark.parametrize(
    "pattern", ["rough/Rough/calm", "[rough, rough, calm]", ["rough", "rough", "calm"]]
)
def test_a_pattern_sets_k_and_takes_the_best_examples_of_each_label(toy, pattern):
    examples = toy.score(ScriptedLM()).scores.examples
    rough, calm = (
        [example.id for example in examples if example.answer == label] for label in LABELS[::-1]
    )
    evaluation = toy.evaluate(ScriptedLM(), metadata={"icl_labels": pattern})
    assert evaluation.record["example_ids"] == [rough[0], rough[1], calm[0]]
    assert shown_answers(evaluation.contexts[0]) == ["rough", "rough", "calm"]
    assert evaluation.n_shot == 3


def test_random_labels_change_only_the_answers_shown(toy):
    settings = {"num_fewshot": 10, "fewshot_random_seed": 3}
    gold = toy.evaluate(ScriptedLM(), "toy_random", **settings)
    wrong = toy.evaluate(ScriptedLM(), "toy_random", {"icl_labels": "random"}, **settings)
    assert wrong.record["example_ids"] == gold.record["example_ids"]
    assert shown_answers(wrong.contexts[0]) == wrong.record["example_answers"]
    assert wrong.record["example_answers"] != gold.record["example_answers"]
    assert wrong.record["options"] == {"icl_labels": "random"}


@pytest.mark.parametrize(
    ("options", "settings", "message"),
    [
        ({"icl_order": "best"}, {}, "icl_order='best'.*'shuffle', 'probe' or 'ranked'"),
        ({"icl_calibrate": "maybe"}, {}, "icl_calibrate='maybe'"),
        ({"icl_labels": "calm//"}, {}, "gold, random, or labels"),
        ({"icl_labels": "randon"}, {}, "'randon', which is not a label"),
        ({"icl_labels": "calm/rough", "icl_balance": True}, {}, "Leave out icl_balance"),
        ({"icl_labels": "calm/rough"}, {"num_fewshot": 3}, "has 2 labels, but --num_fewshot is 3"),
    ],
)
def test_options_that_cannot_work_are_refused(toy, options, settings, message):
    with pytest.raises(UsageError, match=message):
        toy.evaluate(ScriptedLM(), "toy_random", options, **settings)


def test_a_task_without_labels_cannot_be_balanced(hub):
    manager = task_manager(metadata={"icl_balance": True})
    with pytest.raises(UsageError, match="share no list of choices"):
        lm_eval.simple_evaluate(model=ScriptedLM(), tasks=["piqa_random"], task_manager=manager)
