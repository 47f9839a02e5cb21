"""A mistake is found before the model works, and what the message suggests can be done."""

import re
import shlex

import pytest

from lm_eval_icl_select import ExportSpec, ModelSpec, ScoreSpec, export
from lm_eval_icl_select.analysis.score_notes import describe_gain, score_warnings
from lm_eval_icl_select.cli import main
from lm_eval_icl_select.errors import IclSelectError, ScoresError, UsageError, WindowError
from tests.support.models import ScriptedLM, save_tiny_encoder
from tests.support.toy import toy_rows


def printed_command(text):
    return shlex.split(re.search("^    icl-select (.*)", str(text), re.M)[1])


def test_a_test_row_that_is_too_long_is_named_before_any_scoring(plain):
    plain.rows["test"][7]["text"] = "fog " * 200
    plain.save()
    lm = ScriptedLM(max_length=100)
    with pytest.raises(WindowError, match=r"test row with doc_id 7.*fog fog"):
        plain.score(lm)
    assert "doc_id 7" in plain.compare(lm, "mine+influence").failures[0].message
    assert (lm.calls, lm.reference_calls) == ([], 0)
    assert plain.score(lm, limit=7).scores.made.complete
    assert not plain.compare(lm, "mine+influence", limit=7).failures


def test_a_comparison_counts_the_test_prompts_that_lost_examples(plain, caplog):
    for row in plain.rows["test"][::2]:
        row["text"] += " fog" * 20
    plain.save()
    done = plain.compare(ScriptedLM(max_length=50), "mine+influence")
    assert [row.shortened_prompts for row in done.leaderboard.rows] == [10, 10]
    assert "mine+influence: 20 of 40 test prompts lost whole examples" in caplog.text


@pytest.mark.parametrize(("selector", "most"), [("random", 5), ("search", 5), ("influence", 4)])
def test_more_examples_than_the_task_has_samples(plain, selector, most):
    samples = {"sampler": "first_n", "samples": toy_rows("own", 5)}
    plain.save(fewshot_config=samples)
    task, advice = f"mine+{selector}", f"samples has only 5 rows.*--num_fewshot {most} or less"
    with pytest.raises(UsageError, match=advice):
        plain.score(ScriptedLM(), task, num_fewshot=6)
    plain.score(ScriptedLM(), task, num_fewshot=most)
    with pytest.raises(ScoresError, match=advice) as refused:
        plain.run(ScriptedLM(), [task], num_fewshot=6)
    assert "--pool" not in str(refused.value)


@pytest.mark.parametrize("task", ["mine+search", "mine+influence"])
def test_the_pool_in_a_printed_command_leaves_rows_for_dev(plain, task):
    plain.rows["train"] = plain.rows["train"][:14]
    plain.save()
    plain.score(ModelSpec("dummy"), task, pool=6, subsets=20)
    with pytest.raises(ScoresError) as refused:
        plain.run("dummy", [task], num_fewshot=8)
    assert main(printed_command(refused.value)) == 0
    assert plain.run("dummy", [task], num_fewshot=8)["n-shot"][task] == 8


def test_a_larger_dev_is_suggested_only_if_there_are_rows_and_the_run_has_ended(toy):
    class Constant(ScriptedLM):
        def answer(self, context, choice, doc):
            return -1.0 - len(choice)

    def notes(**flags):
        equal = score_warnings(toy.score(Constant(), **flags).scores)
        return " ".join(equal), describe_gain(toy.score(Constant(), "toy_search", **flags).scores)

    assert all("larger --dev" in note for note in notes(dev=8))
    assert all("No more rows are left" in note and "--dev" not in note for note in notes(dev=48))
    assert all("--budget" in note and "--dev" not in note for note in notes(budget=2500))


def test_a_command_printed_with_no_model_has_the_paths_of_model_and_encoder(
    toy, tiny_path, tmp_path
):
    encoders = [save_tiny_encoder(tmp_path / "my encoders" / name) for name in "ab"]
    toy.score(ModelSpec.named(tiny_path), "toy_similarity", encoder=encoders[0])
    toy.score(ModelSpec.named(tiny_path), "toy_similarity_neg", encoder=encoders[1])
    toy.config["description"] = "Sort them.\n"
    toy.save()
    spec = ExportSpec(ScoreSpec("toy_similarity", include_path=toy.tasks), format="text")
    with pytest.raises(IclSelectError) as refused:
        export(spec)
    words = printed_command(refused.value)
    assert encoders[0] in words
    assert main(words) == 0
    assert export(spec).text.startswith("Sort them.")


def test_an_export_with_no_model_is_refused_if_only_test_prompts_are_too_long(plain):
    plain.rows["test"][3]["text"] += " fog" * 20
    plain.save()
    assert plain.score(ScriptedLM(max_length=50)).scores.made.shortened_prompts == 0
    with pytest.raises(UsageError, match="would cut them"):
        export(ExportSpec(ScoreSpec("mine+influence", include_path=plain.tasks)))
