"""A `process_docs` that shuffles gives the same rows everywhere, and spares the plain task."""

import random

import datasets
import numpy as np
import pytest

from lm_eval_icl_select import ExportSpec, export
from tests.support.models import ScriptedLM
from tests.support.plain import requests_of

FUNCTIONS = """
import random
import numpy
{setup}

def deal(rows):
    def row_dealt(row):
        cards = ["ace", "king", "queen", "jack"]
        {shuffle}(cards)
        return {{"cards": cards, "label": cards.index("ace")}}
    return rows.map(row_dealt)
"""
NUM_PERMUTATIONS = {
    "random": ("", "random.shuffle"),
    "numpy": ("", "numpy.random.shuffle"),
    "seeded in its module": ("dealer = random.Random(7)", "dealer.shuffle"),
    "unseeded in its module": ("dealer = numpy.random.default_rng()", "dealer.shuffle"),
}


class FirstChoiceLM(ScriptedLM):
    def answer(self, context, choice, doc):
        return -1.0 if choice.strip() == "A" else -2.0


@pytest.fixture
def use_cache(tmp_path, monkeypatch):
    return lambda name: monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / name)


def save(plain, kind, **changes):
    setup, shuffle = NUM_PERMUTATIONS[kind]
    plain.save(
        FUNCTIONS.format(setup=setup, shuffle=shuffle),
        process_docs="!utils.deal",
        doc_to_text="{{text}}{% for c in cards %}\n{{'ABCD'[loop.index0]}}. {{c}}{% endfor %}",
        doc_to_choice=list("ABCD"),
        **changes,
    )


def questions(plain, *tasks):
    output = plain.run(FirstChoiceLM(), list(tasks), num_fewshot=0)
    return [requests_of(output, task) for task in tasks]


@pytest.mark.parametrize("kind", NUM_PERMUTATIONS)
def test_scores_and_export_work_with_any_cache_and_random_state(plain, use_cache, kind):
    save(plain, kind)
    use_cache("first")
    random.seed(5)
    np.random.seed(5)
    plain.score(FirstChoiceLM(), "mine+influence")
    assert (random.random(), np.random.random()) == (
        random.Random(5).random(),
        np.random.RandomState(5).random(),
    )
    ours = plain.evaluate(FirstChoiceLM(), "mine+influence")
    use_cache("second")
    other = plain.evaluate(FirstChoiceLM(), "mine+influence", random_seed=9, numpy_random_seed=9)
    assert other.contexts == ours.contexts
    (name,) = export(ExportSpec(plain.spec())).tasks
    stock = plain.run(FirstChoiceLM(), [name], folder="icl_export")
    assert requests_of(stock, name) == requests_of(ours.output, "mine+influence")


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("random", {}),
        ("numpy", {"fewshot_split": "train"}),
        ("random", {"fewshot_split": "test"}),
        ("random", {"fewshot_config": {"samples": [{"text": "x", "cards": ["ace"], "label": 0}]}}),
    ],
)
def test_it_tests_the_plain_tasks_rows_and_leaves_them_as_they_were(
    plain, use_cache, kind, changes
):
    save(plain, kind, **changes)
    use_cache("untouched")
    (expected,) = questions(plain, "mine")
    use_cache("ours first")
    assert plain.load("mine+random").splits.draw(1, 1, 42, True).pool
    assert questions(plain, "mine+random", "mine") == [expected, expected]
    use_cache("other seed first")
    plain.run(FirstChoiceLM(), ["mine"], random_seed=3, numpy_random_seed=3, limit=1)
    assert questions(plain, "mine+random") == [expected]


def test_a_generator_in_the_tasks_module_starts_from_its_own_seed_and_is_not_advanced(plain):
    save(plain, "seeded in its module")
    task, cards = plain.load("mine+random"), ["ace", "king", "queen", "jack"]
    random.Random(7).shuffle(cards)
    assert task.splits.test[0]["cards"] == cards
    assert task.config.process_docs.__globals__["dealer"].getstate() == random.Random(7).getstate()
