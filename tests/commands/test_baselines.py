"""`compare` with the baselines that users have: plain tasks and zero-shot."""

from statistics import fmean

import pytest

from lm_eval_icl_select import ExportSpec, estimate, export
from lm_eval_icl_select.errors import UsageError
from lm_eval_icl_select.storage.result_file import read_result
from lm_eval_icl_select.storage.store import Store
from tests.support.models import BiasedLM
from tests.support.plain import GENERATING, WritingLM
from tests.support.toy import toy_rows, write_rows


def results():
    found = map(read_result, Store().paths_of("results"))
    return {(result.task, result.setting.num_fewshot): result for result in found}


def lm_eval_rows(output, task, metric="acc"):
    return [row[metric] for row in output["samples"][task]]


def test_a_plain_task_and_zero_shot_give_lm_evals_figures(plain):
    lm, tasks = BiasedLM(), "mine,mine+influence"
    spec = plain.compare_spec(tasks, seeds=[3, 4], num_fewshot=[0, 4], limit=15)
    plain_costs = [cost for cost in estimate(lm, spec).costs if "no selector" in cost.run]
    assert [cost.requests for cost in plain_costs] == [30, 60]
    done = plain.compare(lm, tasks, seeds=[3, 4], num_fewshot=[0, 4], limit=15)
    assert not done.failures
    stored = results()
    for k in (0, 4):
        assert stored["mine", k].selector == "plain"
        assert stored["mine", k].setting == stored["mine+influence", k].setting
        for seed in (3, 4):
            output = plain.run(
                lm, tasks.split(","), num_fewshot=k, limit=15, fewshot_random_seed=seed
            )
            for task in tasks.split(","):
                assert stored[task, k].evaluations[seed].outcomes == lm_eval_rows(output, task)
    lm.calls.clear()
    plain.compare(lm, tasks, seeds=[3, 4], num_fewshot=[0, 4], limit=15)
    assert not lm.calls
    assert not any(cost.requests for cost in estimate(lm, spec).costs)


def test_a_hand_written_prompt_keeps_its_examples_and_follows_its_edits(plain):
    lm = BiasedLM()
    for label in (0, 1):
        shots = {"sampler": "first_n", "samples": [{"text": "my own", "label": label}] * 2}
        own = {"task": "ours", "fewshot_config": shots, "num_fewshot": 2}
        plain.write("ours", {**plain.config, **own})
        assert not plain.compare(lm, "ours,mine+random").failures
        result = results()["ours", 4]
        assert result.own_num_fewshot == 2
        assert result.evaluations[42].outcomes == lm_eval_rows(plain.run(lm, ["ours"]), "ours")


def test_a_request_budget_tests_the_prompt_that_score_selected(plain):
    lm = BiasedLM()
    stored = plain.score(lm, "mine+search")
    lm.calls.clear()
    done = plain.compare(lm, "mine+search", {"subsets": None, "budget": "150req"})
    assert stored.path in [file.path for file in done.scores]
    assert len(lm.contexts) == 3 * 20 * 2  # Two random prompts and the searched one.


def test_an_exported_prompt_ties_with_its_source(plain):
    lm = BiasedLM()
    plain.score(lm, "mine+search")
    (name,) = export(ExportSpec(plain.spec("mine+search"), output_path=plain.tasks), lm).tasks
    assert not plain.compare(lm, f"mine+search,{name}").failures
    ours, exported = (results()[task, 4].evaluations[42] for task in ("mine+search", name))
    assert ours.outcomes == exported.outcomes
    plain.compare(lm, f"mine+random,{name}", num_fewshot=[1])
    assert results()[name, 1].evaluations[42].outcomes == ours.outcomes


def test_rows_are_matched_by_content_and_other_rows_are_refused(plain):
    lm, folder = BiasedLM(), plain.root / "other"
    write_rows(folder / "train.jsonl", plain.rows["train"])
    write_rows(folder / "test.jsonl", [*toy_rows("extra", 3), *plain.rows["test"][::-1]])
    plain.write("other", {**plain.config, "task": "other", "dataset_path": str(folder)})
    assert not plain.compare(lm, "other,mine+random", num_fewshot=[0], limit=9).failures
    ours, other = (results()[task, 0].evaluations[42] for task in ("mine+random", "other"))
    assert ours.outcomes == other.outcomes
    assert 0 < fmean(ours.outcomes) < 1

    write_rows(folder / "test.jsonl", plain.rows["test"][1:])
    (failure,) = plain.compare(lm, "other,mine+random").failures
    assert "does not have all the test rows" in failure.message


def test_plain_tasks_alone_share_a_table_whatever_their_kind(plain):
    lm = WritingLM()
    plain.write("written", {**plain.config, **GENERATING, "task": "written"})
    assert not plain.compare(lm, "mine,written", seeds=[1234]).failures
    stored = results()
    assert stored.keys() == {("mine", 4), ("written", 4)}
    assert stored["mine", 4].setting == stored["written", 4].setting
    samples = plain.run(lm, ["written"], num_fewshot=4)["samples"]["written"]
    expected = [row["exact_match"] for row in samples if row["filter"] == "word"]
    assert stored["written", 4].evaluations[1234].outcomes == expected


@pytest.mark.parametrize(
    ("selectors", "baseline"), [("random,plain", None), ("random", "plain"), ("random", "mine")]
)
def test_selectors_and_baseline_can_name_the_plain_task(plain, selectors, baseline):
    plain.compare(BiasedLM(), "mine", {"selectors": selectors}, baseline=baseline, limit=4)
    assert results().keys() == {("mine", 4), ("mine+random", 4)}


def test_a_zero_shot_baseline_is_evaluated_and_an_unknown_one_is_refused(plain):
    lm = BiasedLM()
    with pytest.raises(UsageError, match="--baseline bm25 names no row"):
        plain.compare(lm, "mine+random", baseline="bm25")
    assert not lm.calls
    rows = plain.compare(lm, "mine+random", baseline="zero_shot").leaderboard.rows
    by_k = {row.num_fewshot: row for row in rows}
    assert by_k[4].difference == pytest.approx(by_k[4].mean - by_k[0].mean)
