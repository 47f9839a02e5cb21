from pathlib import Path

import pytest

from lm_eval_icl_select import ExportSpec, ModelSpec, export
from lm_eval_icl_select.errors import UsageError
from tests.support.models import BiasedLM

FITTED = {"icl_calibrate": "fitted"}
OWN_METRIC = "def judge(doc, results): return {'acc': results[0][0]}"


def exported(toy, task, model=None, format="yaml", **flags):
    return export(ExportSpec(toy.spec(task), format, **flags), model)


def items(output, task):
    samples = output["samples"][task]
    return {metric: [sample[metric] for sample in samples] for metric in samples[0]["metrics"]}


@pytest.mark.parametrize(
    ("method", "changes"),
    [
        ("contextual", {"metric_list": [{"metric": "acc"}, {"metric": "acc_mutual_info"}]}),
        ("batch", {"doc_to_target": "{{['calm', 'rough'][label]}}"}),
        ("fitted", {"functions": OWN_METRIC, "process_results": "!utils.judge"}),
    ],
)
def test_the_standalone_task_reports_its_own_metrics_and_the_plugins_calibrated_accuracy(
    plain, method, changes
):
    # BiasedLM reads the label even of a content-free input, whichever test row that was made from.
    plain.rows["test"][-1]["label"] = plain.rows["test"][0]["label"]
    plain.save(**changes)
    options = {"icl_calibrate": method}
    done = exported(plain, "mine+random", BiasedLM(), metadata=options)
    ours = plain.run(BiasedLM(), ["mine+random"], options, num_fewshot=4)
    stock = plain.run(BiasedLM(), done.tasks, folder="icl_export")

    assert items(stock, done.tasks[0]) == (expected := items(ours, "mine+random"))
    assert expected["acc_calibrated"] != expected["acc"]
    key = "acc_calibrated,none"
    assert stock["results"][done.tasks[0]][key] == ours["results"]["mine+random"][key]
    assert not any("lm_eval_icl_select" in path.read_text() for path in done.files)


def test_examples_scored_for_calibration_are_exported_with_it_or_with_a_warning(toy, plain, caplog):
    toy.save()
    toy.score(BiasedLM(), metric="acc_calibrated")
    with pytest.raises(UsageError, match=r"fitted calibration .* --model_args"):
        exported(toy, "toy_influence")
    assert not Path("icl_export").exists()
    assert exported(toy, "toy_influence", format="text").text
    assert "--format text cannot hold" in caplog.text

    done = exported(toy, "toy_influence", BiasedLM())
    stock = items(plain.run(BiasedLM(), done.tasks, folder="icl_export"), done.tasks[0])
    assert stock == items(toy.evaluate(BiasedLM()).output, "toy_influence")
    assert stock.keys() == {"acc", "acc_calibrated"}


@pytest.mark.parametrize(
    ("task", "flags", "message"),
    [
        ("mine+knn", {}, "selects examples for each query"),
        ("mine+random", {"format": "text", "metadata": FITTED}, "cannot hold a calibration"),
        ("mine+random", {"metadata": {"icl_calibrate": "contextual"}}, "from the same list"),
    ],
)
def test_what_cannot_be_exported_is_refused_before_the_model_is_loaded(plain, task, flags, message):
    plain.save(doc_to_choice="{{['calm', text]}}")
    with pytest.raises(UsageError, match=message):
        exported(plain, task, ModelSpec("no-such-backend", {}), **flags)
