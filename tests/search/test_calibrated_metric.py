import pytest

from lm_eval_icl_select import ReportSpec, report
from lm_eval_icl_select.analysis.score_notes import describe_gain
from lm_eval_icl_select.errors import UsageError
from lm_eval_icl_select.reporting.noise_check import check_noise
from lm_eval_icl_select.storage.run_log import read_log
from tests.support.models import BiasedLM
from tests.support.page import Page
from tests.support.plain import GENERATING
from tests.support.toy import LABELS, toy_rows

SIZES = {"pool": 16, "dev": 32}
METRIC = "acc_calibrated"


def sharp_examples_of_one_label(toy):
    """A prompt of these is the sharpest and the most biased, so plain accuracy avoids them."""
    toy.rows["train"] = toy_rows("train", 70)
    toy.save()
    pool = toy.load().splits.draw(SIZES["pool"], 0, 42, True).pool
    return [row["text"] for row in pool if row["label"] == 0][:4]


def sharp_among_best(scores, sharp):
    best = scores.ordered_set or sorted(scores.by_id, key=scores.by_id.get)[-4:]
    texts = [example.text for example in scores.examples if example.id in best]
    return sum(f"Note: {text}\nKind:" in texts for text in sharp)


class VeryBiasedLM(BiasedLM):
    """It leans so far to the first label that only examples of the other one offset that."""

    def answer(self, context, choice, doc):
        bias = 9 * (choice.strip() == LABELS[0]) + context.count(f"Kind:{choice}")
        return super().answer(context, choice, doc) + bias


@pytest.mark.parametrize(("selector", "subsets"), [("search", 16), ("influence", 60)])
def test_it_picks_sharpening_examples_where_accuracy_picks_ones_that_cancel_bias(
    toy, selector, subsets
):
    sharp = sharp_examples_of_one_label(toy)
    flags = {"subsets": subsets, "search_seed": 0, **SIZES}
    plain, calibrated = (
        toy.score(VeryBiasedLM(sharp), f"toy_{selector}", metric=metric, **flags).scores
        for metric in ("acc", METRIC)
    )
    assert sharp_among_best(plain, sharp) <= 2 < sharp_among_best(calibrated, sharp)


def test_the_gain_is_over_calibrated_random_prompts(toy):
    lm = VeryBiasedLM(row["text"] for row in toy.rows["train"])
    plain, calibrated = (
        toy.score(lm, "toy_search", metric=metric, subsets=6, num_fewshot=3, **SIZES).scores
        for metric in ("acc", METRIC)
    )
    assert plain.diagnostics["held_aside_random"] < 0.8
    assert calibrated.diagnostics["held_aside_random"] > 0.95
    assert "both calibrated" in describe_gain(calibrated)


def test_a_plus_task_and_the_report_use_the_calibrated_figures(plain):
    plain.save()
    lm = VeryBiasedLM(row["text"] for row in plain.rows["train"])
    uncalibrated = plain.score(lm, "mine+best_set", subsets=12, dev=20).scores
    calls = len(lm.calls)
    scores = plain.score(lm, "mine+best_set", subsets=12, dev=20, metric=METRIC).scores
    assert len(lm.calls) == calls
    assert min(uncalibrated.subset_metrics) < 0.7 < 0.9 < min(scores.subset_metrics)
    assert scores.score_name == "best calibrated accuracy"
    written = report(ReportSpec())
    assert not written.problems
    assert "(k=4, acc_calibrated, 12 subsets)" in Page(written.path).text


def test_the_noise_check_of_a_papers_template_recomputes_the_calibrated_metric(toy, tmp_path):
    lm = VeryBiasedLM(row["text"] for row in toy.rows["train"])
    scores = toy.score(lm, metric=METRIC, subsets=12, dev=20).scores
    with read_log(next(tmp_path.glob("icl_runs/logs/*/*-subsets-*.sqlite"))) as log:
        assert min(check_noise(scores, log).table.metric) > 0.9


@pytest.mark.parametrize("changes", [GENERATING, {"doc_to_choice": "{{['calm', text]}}"}])
def test_a_task_without_one_list_of_labels_is_refused(plain, changes):
    plain.save(**changes)
    with pytest.raises(UsageError, match="one correct label from the same list"):
        plain.score(BiasedLM(), metric=METRIC)
