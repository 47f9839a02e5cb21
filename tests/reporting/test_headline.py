"""The report's headline claims a gain only where the leaderboard does."""

from pathlib import Path

import numpy as np
import pytest

from lm_eval_icl_select import ReportSpec, report
from lm_eval_icl_select.errors import UsageError
from lm_eval_icl_select.storage.result_file import write_result
from tests.support.models import ScriptedLM
from tests.support.page import Page
from tests.support.results import group_of, result_of


def correct(*by_seed):
    return [np.arange(200) < count for count in by_seed]


def result(selector, correct_by_seed, **fields):
    return result_of(selector, correct(*correct_by_seed), **fields)


def page_of(*results, baseline=None):
    for stored in results:
        folder = Path("icl_runs/results", stored.setting.model_key, stored.task)
        write_result(folder / f"k{stored.setting.num_fewshot}.json", stored)
    return " ".join(Page(report(ReportSpec(baseline=baseline)).path).text.split())


@pytest.mark.parametrize(
    ("rivals", "headline"),
    [
        ({"a": [160, 161, 159]}, "Best: a, +30.0 points"),
        ({"a": [190, 60, 125]}, "Nothing beat random by more than chance. Closest: a, +12.5"),
        ({"a": [160]}, "Nothing beat random by more than chance. Closest: a, +30.0"),
        ({"a": [40, 41, 39]}, "Nothing beat random. Closest: a, -30.0"),
        ({"a": [200, 100, 200], "b": [160, 161, 159]}, "Best: b, +30.0 points"),
        ({"a": [90, 91, 92], "a_neg": [160, 161, 159]}, "meant to pick badly beat random"),
    ],
)
def test_only_a_significant_gain_is_called_best(rivals, headline):
    random = result("random", [100, 101, 99][: len(rivals["a"])])
    text = page_of(random, *(result(name, counts) for name, counts in rivals.items()))
    assert headline in text
    assert ("Best:" in text) == headline.startswith("Best:")


def test_prompts_that_lost_examples_are_stated_beside_the_gain():
    stored = result("a", [160, 161])
    stored.evaluations[1] = stored.evaluations[1].model_copy(update={"shortened_prompts": 70})
    text = page_of(stored, result("random", [100, 101]))
    assert "70 of 200 test prompts lost examples" in text
    assert "Shortened: test prompts" in text


def test_a_better_prompt_is_best_even_if_the_method_is_unproven():
    text = page_of(result("a", [130] * 7), result("random", [80, 90, 100, 100, 100, 110, 120]))
    assert "Best: a, +15.0 points vs random" in text
    assert text.index("better than random? Yes") < text.index("again with a beat random? Unclear")


def test_the_baseline_may_be_a_plain_task_or_zero_shot_but_not_an_unknown_name():
    results = [result("a", [160] * 2), result("random", [100, 101])]
    results += [result("plain", [120] * 2, task="mine"), result("random", [40] * 2, k=0)]
    assert "Best: a, +20.0 points vs plain mine" in page_of(*results, baseline="mine")
    assert "Best: a, +60.0 points vs zero-shot" in page_of(baseline="zero_shot")
    with pytest.raises(UsageError, match="Choose from a, mine, random, zero_shot"):
        page_of(baseline="yours")


def test_zero_shot_alone_gives_its_figure():
    text = page_of(*(result(name, [40] * 2, k=0) for name in ("a", "random")))
    assert "zero-shot scores 20.0%" in text


def test_models_on_a_group_get_one_overview_and_one_chapter_each():
    members = [f"task{index}" for index in range(9)]
    results = [
        stored.model_copy(update={"model": "step"})
        for run in ("run1", "run2")
        for selector, counts in (("a", (160, 160)), ("random", (99, 101)))
        for stored in group_of(
            selector,
            dict.fromkeys(members, correct(*counts)),
            model=run,
            longer_names=[f"{run}/step"],
        )
    ]
    text = page_of(*results)
    assert text.index("Accuracy by model: g (9 tasks)") < text.index("Accuracy by task")
    assert "2 combinations of model and task" in text
    assert "run2/step on g Best: a, +30.0 points vs random" in text
    assert text.count("task8") == 2


def test_a_group_with_a_missing_task_opens_with_that():
    results = group_of("a", dict.fromkeys("xy", correct(160, 160)))
    assert "The group has no aggregate" in page_of(results[0])


def test_a_task_of_a_small_group_keeps_its_examples_and_points_to_the_group(plain):
    plain.save()
    scores = plain.score(ScriptedLM(), "mine+perplexity").scores
    (stored,) = group_of("perplexity", {"mine": correct(160, 160)}, model=scores.identity.key)
    text = page_of(stored)
    assert text.index("Accuracy by task") < text.index("This is the prompt of perplexity.")
    assert "Its test results are in the chapter on g." in text
    assert "has selected" not in text
