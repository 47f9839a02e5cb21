"""The contract of an entry in the table of selectors."""

import re
from pathlib import Path
from types import SimpleNamespace

import pytest

from lm_eval_icl_select.errors import ScoresError, UsageError
from lm_eval_icl_select.selectors import SELECTORS
from lm_eval_icl_select.selectors.base import Estimate, Scoring, Selector
from tests.support.models import ScriptedLM

FIXED = [name for name, selector in SELECTORS.items() if not selector.is_per_query]


@pytest.mark.parametrize("name", FIXED)
def test_the_file_lists_the_pool_in_the_order_that_evaluation_selects_it(toy, name):
    scores = toy.score(ScriptedLM(), f"toy_{name}").scores
    evaluation = toy.evaluate(ScriptedLM(), f"toy_{name}")
    selected, listed = evaluation.record["example_ids"], [example.id for example in scores.examples]

    assert (scores.selector, evaluation.record["selector"]) == (name, name)
    assert len(listed) == 12
    assert len(set(selected)) == 4
    if SELECTORS[name].score:
        assert set(selected) == {example.id for example in scores.selected}
    if SELECTORS[name].balances:
        for label in ("calm", "rough"):
            best = [example.id for example in scores.examples if example.answer == label]
            assert set(best[:2]) < set(selected)
    else:
        assert set(selected) <= set(listed[:4] if SELECTORS[name].score else listed)
    by_id = {example.id: example for example in scores.examples}
    prefix = "".join(f"{by_id[id].text} {by_id[id].answer}\n###\n" for id in selected)
    assert all(context.startswith(prefix) for context in evaluation.contexts)


@pytest.mark.parametrize("name", [name for name in SELECTORS if name.endswith("_neg")])
def test_a_negative_selects_from_the_other_end(toy, name):
    best, worst = (
        toy.score(ScriptedLM(), f"toy_{selector}").scores for selector in (name[:-4], name)
    )
    sign = 1 if SELECTORS[name].higher_is_better else -1
    assert sign * best.examples[0].score > sign * worst.examples[0].score
    assert best.made.runs == worst.made.runs


@pytest.mark.parametrize("name", FIXED)
@pytest.mark.parametrize(
    "options",
    [
        {"icl_balance": True, "icl_order": "probe", "icl_calibrate": True},
        {"icl_labels": "rough/calm"},
    ],
)
def test_the_options_work_on_top_of_it(toy, name, options):
    toy.score(ScriptedLM(), f"toy_{name}", num_fewshot=2)
    record = toy.evaluate(ScriptedLM(), f"toy_{name}", options, limit=2).record
    assert sorted(record["example_answers"]) == ["calm", "rough"]


def test_the_selector_in_the_manual_works_from_a_package_of_its_own(toy, tmp_path, monkeypatch):
    manual = (Path(__file__).parents[2] / "docs" / "writing-a-selector.md").read_text()
    (tmp_path / "my_selectors.py").write_text(re.search(r"```python\n(.*?)```", manual, re.S)[1])
    group, line = re.search(r'entry-points."(.*)"]\n(.*)', manual).groups()
    info = tmp_path / "my_selectors-1.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Name: my_selectors\nVersion: 1\n")
    line = line.replace('"', "")
    (info / "entry_points.txt").write_text(f"[{group}]\n{line}\nbroken = no_such_module:X\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(SELECTORS, "_entries", type(SELECTORS)()._entries)

    done = toy.compare(ScriptedLM(), "toy_hardest,toy_broken")
    assert {row.selector for row in done.leaderboard.rows} == {"hardest", "random"}
    (failure,) = done.failures
    assert "no_such_module" in failure.message
    with pytest.raises(ScoresError, match="There is no score file"):
        toy.evaluate(ScriptedLM(), "toy_influence")


@pytest.mark.parametrize(
    "name", [name for name, selector in SELECTORS.items() if not selector.reads_labels]
)
def test_changing_the_labels_changes_nothing_for_a_selector_that_reads_none(toy, name):
    lm = ScriptedLM()
    before = toy.score(lm, f"toy_{name}").scores
    for index, row in enumerate(toy.rows["train"]):
        row["label"] = int(index < 5)
    toy.save()
    lm.calls.clear()

    assert toy.evaluate(ScriptedLM(), f"toy_{name}").n_shot == 4
    after = toy.score(lm, f"toy_{name}").scores
    assert lm.calls == []
    assert [(example.id, example.score) for example in after.examples] == [
        (example.id, example.score) for example in before.examples
    ]


@pytest.mark.parametrize(
    ("score", "message"),
    [
        (lambda evidence: Scoring([Estimate(1.0)]), "one Estimate for each of the"),
        (lambda evidence: evidence.runs["zero_shot"].metric, "no labels, so it has no metric"),
    ],
)
def test_a_mistake_in_a_selector_is_named(toy, monkeypatch, score, message):
    selector = Selector(score, "score", needs=("zero_shot",))
    monkeypatch.setitem(SELECTORS._entries, "mine", SimpleNamespace(load=lambda: selector))
    with pytest.raises(UsageError, match=f"The selector mine failed.*{message}"):
        toy.score(ScriptedLM(), "toy_mine")
