"""`--pooled`: the tasks of a group share one pool, dev set and selection."""

import re
import shutil

import pytest

from lm_eval_icl_select import ExportSpec, estimate, export, score
from lm_eval_icl_select.errors import ScoresError, UsageError
from lm_eval_icl_select.storage.result_file import read_result
from lm_eval_icl_select.storage.store import Store
from tests.support.group import MEMBERS
from tests.support.models import BiasedLM
from tests.support.plain import requests_of
from tests.support.toy import toy_rows, write_rows


def shots_in(context):
    return re.findall(r"Note: (\w+).*\nKind: \w", context)


def test_members_share_one_selection_and_keep_their_descriptions(group):
    lm = BiasedLM()
    (stored,) = score(lm, group.spec(pooled=True))
    assert stored.scores.task == "coast+search"
    assert {example.text[6:9] for example in stored.scores.examples} == {"bay", "cap", "dun"}
    for context in lm.contexts:  # Each dev row was asked as its own member asks it.
        assert re.fullmatch(r"On (\w+)\.\n\nNote.*Note: \1train[^\n]*\nKind:", context, re.S)

    output = group.run(lm, ["coast+search"])
    selected = [example.text.split()[1] for example in stored.scores.selected]
    for name in MEMBERS:
        record = output["configs"][f"{name}+search"]["icl_select"]
        assert (record["score_file"], record["pooled_group"]) == (str(stored.path), "coast+search")
        for (context, _), _ in requests_of(output, f"{name}+search"):
            assert context.startswith(f"On {name}.\n\nNote")
            assert shots_in(context) == selected

    alone = group.run(lm, ["cape+search"])
    assert requests_of(alone, "cape+search") == requests_of(output, "cape+search")
    exported = export(ExportSpec(group.spec(), output_path=group.root / "out"), lm)
    again = group.run(lm, exported.tasks, folder=group.root / "out")
    assert requests_of(again, "dune_search_export") == requests_of(output, "dune+search")


def test_the_later_scoring_is_in_use_unless_an_option_decides(group, caplog):
    lm = BiasedLM()

    def pooled(**metadata):
        return {r["pooled_group"] for r in group.records(lm, metadata=metadata).values()}

    score(lm, group.spec(pooled=True))
    score(lm, group.spec())
    assert "icl_pooled=True" in caplog.text
    assert pooled() == {None}
    assert pooled(icl_pooled=True) == {"coast+search"}
    lm.calls.clear()
    score(lm, group.spec(pooled=True))
    assert not lm.calls
    assert pooled() == {"coast+search"}
    assert pooled(icl_pooled=False) == {None}


def test_compare_refuses_a_group_that_mixes_pooled_and_own_selections(group):
    lm, flags = BiasedLM(), {"subsets": None}
    score(lm, group.spec(pooled=True))
    score(lm, group.spec("bay+search"))
    done = group.compare(lm, "coast+search", flags, limit=2)
    (failure,) = done.failures
    assert "Add --pooled" in failure.message
    assert not done.leaderboard.rows
    assert not group.compare(lm, "coast+search", {**flags, "pooled": True}, limit=2).failures


def test_retrieval_draws_on_the_group_and_never_on_any_members_test_rows(group):
    copy = toy_rows("dunetest", 1)
    write_rows(group.root / "bay" / "train.jsonl", toy_rows("baytrain", 10) + copy)
    output = group.run(BiasedLM(), ["coast+bm25"], {"icl_pooled": True}, num_fewshot=4)
    assert output["configs"]["bay+bm25"]["icl_select"]["retrieval_pool"] == 30
    shown = {s for (text, _), _ in requests_of(output, "dune+bm25") for s in shots_in(text)}
    assert {name[:3] for name in shown} == {"bay", "cap", "dun"}
    assert not any("test" in name for name in shown)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"doc_to_text": "Q: {{text}}\nKind:"}, "bay and dune differ in doc_to_text"),
        ({"doc_to_choice": ["calm", "wild"]}, "differ in doc_to_choice"),
        ({"metric_list": [{"metric": "acc_norm"}]}, "differ in metric_list"),
    ],
)
def test_members_that_cannot_be_mixed_are_refused_with_the_reason(group, caplog, change, cause):
    group.save(dune=change)
    lm = BiasedLM()
    with pytest.raises(UsageError, match=cause):
        score(lm, group.spec(pooled=True))
    assert not lm.calls
    estimate(lm, group.compare_spec("coast+search"))
    assert "too few rows" in caplog.text
    assert "--pooled" not in caplog.text


def test_pooled_needs_a_group(group):
    with pytest.raises(UsageError, match="needs a group"):
        score(BiasedLM(), group.spec("bay+search", pooled=True))


def test_an_edited_description_outdates_the_selection(group):
    lm = BiasedLM()
    score(lm, group.spec(pooled=True))
    for name in MEMBERS:
        group.save(**{name: {"description": "Other.\n"}})
        with pytest.raises(ScoresError, match=r"(?s)another template.*--pooled"):
            group.run(lm, ["coast+search"])


def test_too_few_rows_are_reported_once_before_any_scoring(group, caplog):
    lm = BiasedLM(fail_at=1)
    with pytest.raises(KeyboardInterrupt):
        score(lm, group.spec())
    (warning,) = [line for line in caplog.messages if "too few rows" in line]
    assert "3 of its 3 tasks" in warning
    assert "With --pooled, the tasks of coast+search share one pool of 15 rows" in warning


def test_a_pool_no_larger_than_k_is_reported(plain, caplog):
    plain.score(BiasedLM(), "mine+search", pool=4, subsets=2)
    assert "a pool of 4 for prompts of 4 examples" in caplog.text
    assert "Pass a --pool of 5 or more" in caplog.text


def test_compare_tests_the_pooled_prompt_as_lm_eval_does(group):
    lm = BiasedLM()
    score(lm, group.spec(pooled=True))
    metadata, flags = {"icl_calibrate": "fitted"}, {"subsets": None}
    lm.calls.clear()
    done = group.compare(lm, "coast+search", flags, seeds=[7], limit=8, metadata=metadata)
    assert not done.failures
    fits = [call for call in lm.calls if "train" in call[0][0].rsplit("Note: ", 1)[1]]
    assert len(fits) == 2  # One for `random` and one for `search`, and not one for each member.

    tasks = ["coast+random", "coast+search"]
    output = group.run(lm, tasks, metadata, limit=8, fewshot_random_seed=7)
    results = [read_result(path) for path in Store().paths_of("results")]
    assert len(results) == 6
    for result in results:
        outcomes = result.evaluations[7].outcomes
        assert outcomes == [row["acc_calibrated"] for row in output["samples"][result.task]]
        assert result.group.name == f"coast+{result.selector}"
        assert "pooled" in result.setting.variant


@pytest.mark.parametrize(("weight_by_size", "pooled"), [(True, True), (False, False)])
def test_the_aggregate_equals_lm_evals(group, weight_by_size, pooled):
    group.save(weight_by_size)
    lm, tasks = BiasedLM(), ["coast", "coast+search"]
    done = group.compare(lm, tasks, {"pooled": pooled}, seeds=[7], limit=10, baseline="coast")
    output = group.run(lm, tasks, num_fewshot=4, limit=10, fewshot_random_seed=7)
    plain, searched = (output["results"][task]["acc,none"] for task in tasks)
    rows = {row.task: row for row in done.leaderboard.rows}
    assert (rows["coast"].mean, rows["coast+search"].mean) == pytest.approx((plain, searched))
    assert rows["coast+search"].difference == pytest.approx(searched - plain)


def test_a_folder_pins_a_pooled_group_for_another_model(group):
    (stored,) = score(BiasedLM(), group.spec(pooled=True))
    shutil.copytree(Store().root, group.root / "pinned")
    shutil.rmtree(Store().root)
    other, metadata = BiasedLM(), {"icl_scores": str(group.root / "pinned")}
    other.pretrained = "other"
    for record in group.records(other, metadata=metadata).values():
        assert record["example_ids"] == stored.scores.ordered_set
    done = group.compare(other, "coast+search", {"subsets": None}, metadata=metadata)
    assert not done.failures
    assert stored.sha256 in [file.sha256 for file in done.scores]
