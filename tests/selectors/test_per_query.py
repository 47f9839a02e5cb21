"""A third-party selector that gives each query its own examples."""

import re
from dataclasses import replace
from pathlib import Path

import pytest

from lm_eval_icl_select import ExportSpec, StudySpec, export, study
from lm_eval_icl_select.errors import UsageError
from lm_eval_icl_select.selectors import SELECTORS
from lm_eval_icl_select.selectors.base import FixedShots, ShotPolicy
from tests.support.models import BiasedLM
from tests.support.plain import GENERATING, WritingLM


@pytest.fixture
def install(monkeypatch):
    """Installs the manual's selector as `same_length`, perhaps with another policy."""
    manual = (Path(__file__).parents[2] / "docs" / "writing-a-selector.md").read_text()
    namespace = {}
    exec(re.findall(r"```python\n(.*?)```", manual, re.S)[1], namespace)

    def install(**changes):
        selector = replace(namespace["SAME_LENGTH"], **changes)
        entry = type("Installed", (), {"load": lambda self: selector})()
        monkeypatch.setitem(SELECTORS._entries, "same_length", entry)

    install()
    return install


@pytest.mark.parametrize("options", [{}, {"icl_calibrate": True}, {"icl_labels": "random"}])
def test_lm_eval_and_compare_send_the_same_prompts_and_get_the_same_figure(toy, install, options):
    compared, evaluated = BiasedLM(), BiasedLM()
    done = toy.compare(compared, "toy_same_length", metadata=options, report=True)
    run = toy.evaluate(evaluated, "toy_same_length", options, fewshot_random_seed=42)

    assert not done.failures and done.report
    assert len({context.rpartition("Note:")[0] for context in run.contexts}) > 1
    assert set(evaluated.contexts) <= set(compared.contexts)
    (row,) = [row for row in done.leaderboard.rows if row.selector == "same_length"]
    assert row.by_seed[42] == run.output["results"]["toy_same_length"][f"{row.metric},none"]

    compared.calls.clear()
    toy.compare(compared, "toy_same_length", metadata=options)
    assert compared.calls == []


def test_compare_notices_a_changed_policy(toy, install):
    lm = BiasedLM()
    toy.compare(lm, "toy_same_length")
    lm.calls.clear()
    install(policy=lambda ranking, k, seed: FixedShots(ranking[-k:]))
    toy.compare(lm, "toy_same_length")
    assert lm.calls


@pytest.mark.parametrize(("config", "choices"), [({}, ("calm", "rough")), (GENERATING, ())])
def test_a_policy_never_sees_the_answer(plain, install, config, choices):
    seen = set()

    class Spy(ShotPolicy):
        def shots_for(self, query):
            seen.add((query.choices, query.label))
            return []

    install(policy=lambda *_: Spy())
    plain.save(**config)
    plain.run(WritingLM(), ["mine+same_length"])
    assert seen == {(choices, None)}


def test_a_policy_may_use_only_k_examples_of_the_pool(toy, install):
    for shots in (lambda ranking: ranking, lambda ranking: [replace(ranking[0], text="new")]):
        install(policy=lambda ranking, k, seed, shots=shots: FixedShots(shots(ranking)))
        with pytest.raises(UsageError, match="at most 4 examples, all from the pool"):
            toy.evaluate(BiasedLM(), "toy_same_length")


def test_what_needs_one_fixed_prompt_refuses_it(toy, install):
    spec, lm = toy.spec("toy_same_length"), BiasedLM()
    for action in (
        lambda: export(ExportSpec(spec, format="text")),
        lambda: study(lm, StudySpec("shots", spec)),
        lambda: toy.evaluate(lm, "toy_same_length", {"icl_balance": True}),
    ):
        with pytest.raises(UsageError, match="selects examples for each query"):
            action()
    assert lm.calls == []
