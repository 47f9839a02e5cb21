"""`icl_scores=FOLDER`: one folder fixes the prompts of several tasks, for any model."""

import shutil

import pytest

from lm_eval_icl_select.errors import ScoresError, StorageError, UsageError
from lm_eval_icl_select.storage.store import Store
from tests.support.models import ScriptedLM


@pytest.fixture
def pinned(plain):
    """A flat folder of renamed files, beside JSON of another kind."""
    folder = plain.root / "pinned"
    folder.mkdir()
    (folder / "notes.json").write_text('{"examples": []}')
    for index, task in enumerate(["mine+search", "mine+influence"]):
        shutil.copy(plain.score(ScriptedLM(), task).path, folder / f"{index}.json")
    shutil.rmtree(Store().root)
    return folder


def test_each_task_gets_its_file_and_compare_scores_nothing(plain, pinned, caplog):
    lm, metadata = ScriptedLM(pretrained="step-500"), {"icl_scores": str(pinned)}
    tasks = ["mine+search", "mine+influence", "mine+random"]
    output = plain.run(lm, tasks, metadata, num_fewshot=4, fewshot_random_seed=42)
    files = [output["configs"][task]["icl_select"]["score_file"] for task in tasks]
    assert files == [str(pinned / "0.json"), str(pinned / "1.json"), None]

    unset = dict.fromkeys(["pool", "dev", "subsets"])
    done = plain.compare(lm, tasks[:2], unset, seeds=1, metadata=metadata)
    assert all("Note: test" in context for context in lm.contexts)
    assert "mine+random draws on the pinned prompt's pool here" in caplog.text
    means = {row.task: row.mean for row in done.leaderboard.rows}
    for task in tasks[:2]:
        assert means[task] == pytest.approx(output["results"][task]["acc,none"])
    with pytest.raises(UsageError, match="Leave out --pool"):
        plain.compare(lm, tasks[0], metadata=metadata)


def test_no_other_prompt_takes_the_place_of_a_pinned_one(plain, pinned):
    lm, metadata = ScriptedLM(pretrained="third"), {"icl_scores": str(pinned)}
    plain.score(lm, "mine+best_set")
    with pytest.raises(ScoresError, match=r"no scores for mine\+best_set"):
        plain.run(lm, ["mine+best_set"], metadata)

    second = ScriptedLM(pretrained="second")
    shutil.copy(plain.score(second, "mine+search").path, pinned / "2.json")
    with pytest.raises(ScoresError, match="for 2 models"):
        plain.run(lm, ["mine+search"], metadata)
    own = plain.evaluate(second, "mine+search", metadata)
    assert own.record["score_file"] == str(pinned / "2.json")

    (pinned / "2.json").write_text("<<<<<<< HEAD")
    with pytest.raises(StorageError, match=r"2\.json is damaged"):
        plain.run(lm, ["mine+search"], metadata)
