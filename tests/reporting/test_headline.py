"""The report's headline claims a gain only where the leaderboard does."""

from pathlib import Path

import numpy as np
import pytest

from lm_eval_icl_select import ReportSpec, report
from lm_eval_icl_select.storage.result_file import write_result
from tests.support.page import Page
from tests.support.results import result_of


def result(selector, correct_by_seed):
    return result_of(selector, [np.arange(200) < correct for correct in correct_by_seed])


def page_of(*results):
    for stored in results:
        write_result(Path("icl_runs/results/m", stored.task, "k4.json"), stored)
    return " ".join(Page(report(ReportSpec()).path).text.split())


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
    text = page_of(random, *(result(name, correct) for name, correct in rivals.items()))
    assert headline in text
    assert ("Best:" in text) == headline.startswith("Best:")


def test_prompts_that_lost_examples_are_stated_beside_the_gain():
    stored = result("a", [160, 161])
    stored.evaluations[1] = stored.evaluations[1].model_copy(update={"shortened_prompts": 70})
    text = page_of(stored, result("random", [100, 101]))
    assert "70 of 200 test prompts lost examples" in text
    assert "Shortened: test prompts" in text
