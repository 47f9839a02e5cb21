"""The influence paper's rule: take the best examples of each label, in equal numbers."""

import json
from collections import Counter

import pytest

from lm_eval_icl_select.selectors import SELECTORS
from tests.support.models import ScriptedLM


def favouring_calm(toy):
    return ScriptedLM({row["text"]: 0.2 - 0.4 * row["label"] for row in toy.rows["train"]})


def answers(toy, lm, options=None):
    return Counter(toy.evaluate(lm, "toy_influence", options).record["example_answers"])


def test_only_the_influence_papers_rankings_are_balanced():
    names = {name.removesuffix("_neg") for name in SELECTORS if SELECTORS[name].balances}
    assert names == {"influence", "datamodel", "one_shot", "similarity", "perplexity"}


@pytest.fixture
def skewed(toy):
    """A score file in which the four best examples have the same label."""
    lm = favouring_calm(toy)
    stored = toy.score(lm)
    content = json.loads(stored.path.read_text())
    for example in content["examples"]:
        example["score"] += example["answer"] == "calm"
    stored.path.write_text(json.dumps(content))
    return lm, stored.path


def test_it_is_the_default_and_can_be_turned_off(toy, skewed):
    lm, _ = skewed
    assert answers(toy, lm) == {"calm": 2, "rough": 2}
    assert answers(toy, lm, {"icl_balance": False}) == {"calm": 4}


def test_a_file_that_records_no_rule_keeps_its_prompt_and_is_not_overwritten(toy, skewed):
    lm, path = skewed
    content = json.loads(path.read_text())
    del content["balanced"]
    path.unlink()
    old = path.with_name("k4-00000000.json")
    old.write_text(json.dumps(content))
    assert answers(toy, lm) == {"calm": 4}
    assert answers(toy, lm, {"icl_balance": True}) == {"calm": 2, "rough": 2}

    assert toy.score(lm).path != old
    assert answers(toy, lm) == {"calm": 2, "rough": 2}
    assert answers(toy, lm, {"icl_scores": str(old)}) == {"calm": 4}


def test_a_task_whose_choices_differ_by_row_is_not_balanced(plain):
    plain.save(doc_to_choice="{{[text, 'none']}}")
    assert not plain.score(ScriptedLM()).scores.balanced
