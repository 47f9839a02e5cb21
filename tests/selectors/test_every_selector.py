"""The contract of an entry in the table of selectors."""

import pytest

from lm_eval_icl_select.selectors import SELECTORS
from tests.support.models import ScriptedLM


@pytest.mark.parametrize("name", SELECTORS)
def test_the_file_lists_the_pool_in_the_order_that_evaluation_picks_it(toy, name):
    scores = toy.score(ScriptedLM(), f"toy_{name}").scores
    evaluation = toy.evaluate(ScriptedLM(), f"toy_{name}")
    picked, listed = evaluation.record["example_ids"], [one.id for one in scores.examples]

    assert (scores.selector, evaluation.record["selector"]) == (name, name)
    assert len(listed) == 12
    assert len(set(picked)) == 4
    assert set(picked) <= set(listed[:4] if SELECTORS[name].score else listed)
    by_id = {one.id: one for one in scores.examples}
    prefix = "".join(f"{by_id[id].text} {by_id[id].answer}\n###\n" for id in picked)
    assert all(context.startswith(prefix) for context in evaluation.contexts)


@pytest.mark.parametrize("name", [name for name, one in SELECTORS.items() if not one.reads_labels])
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
    assert [(one.id, one.score) for one in after.examples] == [
        (one.id, one.score) for one in before.examples
    ]
