"""`icl_calibrate=batch` and `fitted`, on top of a selector."""

import re

import numpy as np
import pytest

from lm_eval_icl_select.analysis.calibration import Calibrator
from lm_eval_icl_select.errors import UsageError
from lm_eval_icl_select.storage.result_file import read_result
from lm_eval_icl_select.storage.store import Store
from tests.support.models import BiasedLM
from tests.support.toy import LABELS


class StubbornLM(BiasedLM):
    """It knows every answer, but favours the first label so much that it never gives the other."""

    def answer(self, context, choice, doc):
        is_correct = choice.strip() == LABELS[doc["label"]]
        return super().answer(context, choice, doc) + 4 * is_correct + 15 * (choice == " calm")


def calibrated(run, task):
    return run.output["results"][task]["acc_calibrated,none"]


def queries(lm):
    return {re.findall(r"Note: (.*)\n", context)[-1] for context in lm.contexts}


@pytest.mark.parametrize("task", ["toy_random", "toy_bm25", "toy_search_knn"])
@pytest.mark.parametrize("method", ["batch", "fitted"])
def test_it_removes_a_bias_and_compare_gives_the_same_fit_and_figure(toy, task, method):
    lm, options = StubbornLM(), {"icl_calibrate": method}
    done = toy.compare(lm, task, metadata=options)
    run = toy.evaluate(StubbornLM(), task, options, fewshot_random_seed=42)
    assert run.accuracy == 0.5 and calibrated(run, task) >= 0.75

    (row,) = [row for row in done.leaderboard.rows if row.task == task]
    assert row.by_seed[42] == calibrated(run, task)
    (result,) = [r for r in map(read_result, Store().paths_of("results")) if r.task == task]
    assert {"method": method, **result.evaluations[42].calibrator} == run.record["calibration"]
    lm.calls.clear()
    toy.compare(lm, task, metadata=options)
    assert lm.calls == []


def test_the_fit_uses_no_test_row_and_no_example_of_the_prompt(toy):
    options, lm = {"icl_calibrate": "fitted"}, StubbornLM()
    run = toy.evaluate(lm, "toy_random", options)
    fitted_on = {query for query in queries(lm) if query.startswith("train")}
    assert len(fitted_on) == 12 + 8 - 4
    assert fitted_on.isdisjoint(re.findall(r"Note: (.*)\n", run.contexts[0]))

    for row in toy.rows["test"]:
        row.update(text=f"other {row['text']}", label=1)
    toy.save()
    other = toy.evaluate(StubbornLM(), "toy_random", options, limit=3)
    assert other.record["calibration"] == run.record["calibration"]


def test_batch_subtracts_the_mean_over_the_dev_inputs(toy):
    lm = StubbornLM()
    run = toy.evaluate(lm, "toy_random", {"icl_calibrate": "batch"})
    docs = {row["text"]: row for row in toy.rows["train"]}
    answers = [
        lm.answer(context, choice, docs[query])
        for call in lm.calls
        for context, choice in call
        if (query := re.findall(r"Note: (.*)\n", context)[-1]) in docs
    ]
    mean = np.reshape(answers, (8, 2)).mean(axis=0)
    calibrator = Calibrator(run.record["calibration"]["log_bias"])
    assert np.ptp(calibrator.calibrate(mean.tolist())) < 1e-9


def test_examples_selected_by_calibrated_accuracy_are_evaluated_with_calibration(toy):
    toy.score(StubbornLM(), "toy_search", metric="acc_calibrated")
    run = toy.evaluate(StubbornLM(), "toy_search")
    rows = toy.compare(StubbornLM(), "toy_search", {"subsets": None}).leaderboard.rows
    assert run.record["calibration"]["method"] == "fitted"
    assert (
        "calibration"
        not in toy.evaluate(StubbornLM(), "toy_search", {"icl_calibrate": False}).record
    )
    assert [row.metric for row in rows] == ["acc_calibrated"] * 2
    assert calibrated(run, "toy_search") in [row.mean for row in rows if row.selector == "search"]


def test_it_works_with_no_examples_and_true_means_contextual(toy):
    run = toy.evaluate(StubbornLM(), "toy_random", {"icl_calibrate": "fitted"}, num_fewshot=0)
    assert calibrated(run, "toy_random") > run.accuracy
    for value in (True, "contextual"):
        record = toy.evaluate(StubbornLM(), "toy_random", {"icl_calibrate": value}).record
        assert record["calibration"] == {"method": "contextual"}


def test_a_task_without_one_list_of_labels_is_refused(plain):
    plain.save(doc_to_choice="{{[text, 'none']}}")
    with pytest.raises(UsageError, match="Use icl_calibrate=contextual"):
        plain.run(BiasedLM(), ["mine+random"], {"icl_calibrate": "fitted"})


def test_lm_eval_warns_when_a_prompt_gives_one_label_for_nearly_every_row(toy, caplog):
    class Unbiased(BiasedLM):
        def answer(self, context, choice, doc):
            return -1.0 if choice.strip() == LABELS[doc["label"]] else -2.0

    toy.evaluate(Unbiased(), "toy_random")
    assert "makes the model answer" not in caplog.text
    toy.evaluate(StubbornLM(), "toy_random")
    assert "answer 'calm' for 20 of 20 rows, of which 10" in caplog.text
