"""A run that sets a plain task beside ours says if their numbers of examples differ."""

import pytest

from tests.support.models import ScriptedLM


@pytest.mark.parametrize("tasks", [["mine", "mine+random"], ["mine+random", "mine"]])
def test_a_zero_shot_task_beside_ours_is_named_once(plain, caplog, tasks):
    plain.save()
    plain.run(ScriptedLM(), tasks, limit=2)
    assert caplog.text.count("mine is 0-shot, mine+random is 5-shot") == 1


def test_nothing_is_said_at_one_k_or_of_an_unrelated_task(plain, caplog):
    plain.save()
    plain.write("other", {**plain.config, "task": "other"})
    plain.run(ScriptedLM(), ["mine", "mine+random"], limit=2, num_fewshot=3)
    plain.run(ScriptedLM(), ["other", "mine+random"], limit=2)
    assert "differ in k" not in caplog.text
