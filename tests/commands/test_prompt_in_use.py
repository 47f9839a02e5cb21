"""The prompt that `lm_eval` uses changes only when the user asks, and never silently."""

import re
import shlex

import pytest

from lm_eval_icl_select import CompareSpec, ExportSpec, ScoreSpec, compare, estimate, export
from lm_eval_icl_select.cli import main
from lm_eval_icl_select.errors import IclSelectError
from lm_eval_icl_select.storage.result_file import read_result
from tests.support.models import BiasedLM, ScriptedLM

SIZES = {"num_fewshot": 3, "pool": 10, "dev": 6}


def compare_with_no_sizes(toy, lm, tasks, **flags):
    spec = CompareSpec(ScoreSpec(tasks, include_path=toy.tasks), seeds=2, report=False, **flags)
    done = compare(lm, spec)
    assert not done.failures
    return done


def in_use(toy, task="toy_influence", lm=ScriptedLM, **settings):
    return toy.evaluate(lm(), task, limit=1, **settings).record["score_file"]


@pytest.mark.parametrize("length", [{"subsets": 9}, {"subsets": None, "budget": 1500}])
@pytest.mark.parametrize("task", ["toy_search", "toy_influence"])
def test_compare_with_no_sizes_tests_the_stored_prompt(toy, task, length):
    stored = toy.score(BiasedLM(), task, **SIZES, **length)
    content, lm = stored.path.read_bytes(), BiasedLM()
    spec = CompareSpec(ScoreSpec(task, include_path=toy.tasks), seeds=2)
    assert {cost.unit for cost in estimate(BiasedLM(), spec).costs} == {"evaluation"}
    rows = {row.task: row for row in compare_with_no_sizes(toy, lm, task).leaderboard.rows}

    assert {name: row.num_fewshot for name, row in rows.items()} == {task: 3, "toy_random": 3}
    assert all("Note: test" in context for context in lm.contexts)
    assert [path.read_bytes() for path in stored.path.parent.iterdir()] == [content]
    for name, row in rows.items():
        assert toy.evaluate(BiasedLM(), name, fewshot_random_seed=51).accuracy == row.by_seed[51]


def test_a_selector_with_no_scores_joins_the_table_of_one_that_has_them(toy):
    toy.score(ScriptedLM(), **SIZES)
    done = compare_with_no_sizes(toy, ScriptedLM(), "toy_maxig,toy_influence,toy_datamodel")
    assert [(row.num_fewshot, row.variant) for row in done.leaderboard.rows] == [(3, "")] * 4
    assert {file.scores.made.subsets for file in done.scores} == {12, None}


def test_prompts_stored_at_other_sizes_each_get_a_table_with_its_own_baseline(toy):
    toy.score(ScriptedLM(), **SIZES)
    toy.score(ScriptedLM(), "toy_maxig", **SIZES | {"pool": 14})
    rows = compare_with_no_sizes(toy, ScriptedLM(), "toy_influence,toy_maxig").leaderboard.rows
    assert {(row.selector, row.variant) for row in rows} == {
        ("influence", "pool 10, dev 6"),
        ("random", "pool 10, dev 6"),
        ("maxig", "pool 14, dev 6"),
        ("random", "pool 14, dev 6"),
    }


def test_compare_renews_a_file_whose_data_has_changed_at_its_sizes(toy, caplog):
    old = toy.score(ScriptedLM(), **SIZES)
    for row in toy.rows["train"]:
        row["text"] += " again"
    toy.save()
    compare_with_no_sizes(toy, ScriptedLM(), "toy_influence")
    record = toy.evaluate(ScriptedLM()).record
    assert (record["num_fewshot"], record["scored_pool"], record["scored_dev"]) == (3, 10, 6)
    assert f"in place of {old.path}" in caplog.text


def test_a_smaller_run_overwrites_neither_the_larger_file_nor_its_evaluations(toy, caplog):
    larger = toy.score(ScriptedLM(), subsets=40)
    before = toy.compare(ScriptedLM(), scoring={"subsets": 40}).leaderboard
    toy.compare(ScriptedLM(), scoring={"subsets": 4})
    assert in_use(toy) == str(larger.path)
    assert f"lm_eval still uses {larger.path}" in caplog.text

    smaller = toy.score(ScriptedLM(), subsets=4)
    assert in_use(toy) == str(smaller.path) != str(larger.path)
    lm = ScriptedLM()
    assert toy.compare(lm, scoring={"subsets": 40}).leaderboard == before
    assert lm.calls == []
    assert toy.score(lm, subsets=40).path == larger.path


@pytest.mark.parametrize(
    "flags", [{"vary_score_seed": True}, {"num_fewshot": [2, 3]}, {"scoring": {"pool": 9}}]
)
@pytest.mark.parametrize("first", ["score", "compare"])
def test_compare_leaves_the_prompt_in_use(toy, first, flags):
    toy.score(ScriptedLM(), score_seed=5) if first == "score" else toy.compare(ScriptedLM())
    before = in_use(toy), in_use(toy, num_fewshot=4)
    assert not toy.compare(ScriptedLM(), **flags).failures
    assert (in_use(toy), in_use(toy, num_fewshot=4)) == before


def test_varying_the_score_seed_keeps_the_stored_sizes(toy):
    toy.score(ScriptedLM(), **SIZES)
    done = compare_with_no_sizes(toy, ScriptedLM(), "toy_influence", vary_score_seed=True)
    assert {(file.scores.num_fewshot, file.scores.made.pool) for file in done.scores} == {(3, 10)}


@pytest.mark.parametrize(
    ("task", "first", "second"),
    [
        ("toy_influence", "--subsets 6", "--subsets 6 --pool 9"),
        ("toy_influence", "--budget 1500", "--subsets 9"),
        ("toy_search", "--budget 1500", "--subsets 9"),
        ("toy_search", "--pool 6 --dev 4", "--pool 6 --dev 4 --subsets 30"),
    ],
)
def test_score_names_the_file_that_it_displaces_and_the_way_back_works(
    toy, tiny_path, capsys, task, first, second
):
    def run(words):
        assert main(words) == 0
        out, err = capsys.readouterr()
        return re.search("^Scores: (.*)", out, re.M)[1], err

    start = ["score", "-a", f"pretrained={tiny_path}", "--include_path", "tasks", "-t", task]
    old, _ = run([*start, *first.split()])
    new, output = run([*start, *second.split()])
    assert re.search(rf"now uses {new} \(k=4, pool .* tokens\) in place of {old} ", output)
    assert run(shlex.split(re.search("^    icl-select (.*)", output, re.M)[1]))[0] == old


def test_lm_eval_states_the_k_sizes_and_cost_of_its_file(toy, caplog):
    made = toy.score(ScriptedLM(), **SIZES).scores.made
    toy.evaluate(ScriptedLM(), limit=1)
    assert f"(k=3, pool 10, dev 6, 12 subsets, {made.tokens:,} tokens)" in caplog.text


def test_a_longer_log_changes_neither_the_default_nor_a_budget_of_another_selector(toy):
    toy.score(ScriptedLM(), subsets=120)
    for flags in ({"subsets": None}, {"subsets": None, "budget": 4000}):
        here, fresh = (
            toy.score(ScriptedLM(), "toy_best_set", dir=d, **flags) for d in (None, "new")
        )
        assert here.scores.examples == fresh.scores.examples
        assert here.scores.made.subsets < 120


@pytest.mark.parametrize(
    "override",
    [{"metric_list": [{"metric": "acc_norm"}]}, {"description": "Sort.\n"}, {"num_fewshot": 2}],
)
@pytest.mark.parametrize("order", [1, -1])
def test_a_group_that_overrides_its_member_and_the_member_each_find_their_file(
    plain, override, order
):
    plain.write("both", {"group": "both", "task": [{"task": "mine", **override}]})
    names = ["both+influence", "mine+influence"][::order]
    files = {name: plain.score(ScriptedLM(), name, num_fewshot=None).path for name in names}
    assert len(set(files.values())) == 2
    for name, path in files.items():
        record = plain.run(ScriptedLM(), [name], limit=1)["configs"]["mine+influence"]["icl_select"]
        assert record["score_file"] == str(path)


def test_tasks_with_names_in_another_script_are_kept_apart(plain):
    files = {}
    for name, k in (("便签", 2), ("天气", 3)):
        plain.write(name, {**plain.config, "task": name})
        files[name] = plain.score(ScriptedLM(), f"{name}+influence", num_fewshot=k).path
    assert len({path.parent for path in files.values()}) == 2
    assert {name: in_use(plain, f"{name}+influence") for name in files} == {
        name: str(path) for name, path in files.items()
    }

    shared = files["便签"].parents[1] / "+influence"  # Where format 1 may hold them.
    shared.mkdir()
    moved = {name: str(path.rename(shared / path.name)) for name, path in files.items()}
    assert {name: in_use(plain, f"{name}+influence") for name in files} == moved


def test_two_comparisons_at_once_keep_both_sets_of_seeds(toy):
    toy.score(ScriptedLM())
    first = ScriptedLM()
    answer = first.loglikelihood

    def start_another(requests):
        if len(first.calls) == 1:
            assert not toy.compare(ScriptedLM(), seeds=[7, 8]).failures
        return answer(requests)

    first.loglikelihood = start_another
    rows = toy.compare(first, seeds=[1, 2]).leaderboard.rows
    assert [list(row.by_seed) for row in rows] == [[1, 2]] * 2
    results = map(read_result, toy.root.glob("icl_runs/results/*/*/*.json"))
    assert [sorted(result.evaluations) for result in results] == [[1, 2, 7, 8]] * 2


def test_an_interrupted_comparison_resumes_its_search(toy):
    with pytest.raises(KeyboardInterrupt):
        compare_with_no_sizes(toy, BiasedLM(fail_at=5), "toy_search")
    done = compare_with_no_sizes(toy, BiasedLM(), "toy_search")
    assert all(file.scores.made.complete for file in done.scores)


@pytest.mark.parametrize(
    "override", [{"metric_list": [{"metric": "acc_norm"}]}, {"num_fewshot": 2}]
)
def test_a_member_that_was_scored_in_its_group_is_exported_by_its_own_name(plain, override, caplog):
    plain.write("both", {"group": "both", "task": [{"task": "mine", **override}]})
    scores = plain.score(ScriptedLM(), "both+search", num_fewshot=None).scores
    spec = ExportSpec(ScoreSpec("mine+search", include_path=plain.tasks), format="text")
    assert export(spec).text == scores.prompt
    assert f"({scores.summary})" in caplog.text


def test_an_export_with_no_model_does_not_ignore_the_chat_flags(plain):
    def exported(task, **flags):
        return export(ExportSpec(ScoreSpec(task, include_path=plain.tasks, **flags), "text")).text

    assert exported("mine+random", system_instruction="Be brief.").startswith("Be brief.")
    for instruction in ("Be brief.", "Be kind."):
        plain.score(ScriptedLM(), system_instruction=instruction)
    assert exported("mine+influence", system_instruction="Be brief.").startswith("Be brief.")
    with pytest.raises(IclSelectError):
        exported("mine+influence", system_instruction="Be rude.")


@pytest.mark.parametrize("flags", [{"search_seed": 5}, {"metric": "probability"}, {"subsets": 4}])
def test_a_new_run_in_compare_keeps_the_sizes_in_use_and_says_what_random_now_uses(
    plain, caplog, flags
):
    plain.save()
    plain.score(ScriptedLM(), "mine+search", num_fewshot=3, pool=10, dev=8, subsets=8)
    spec = ScoreSpec("mine+search", include_path=plain.tasks, **flags)
    done = compare(ScriptedLM(), CompareSpec(spec, seeds=1, report=False))
    sizes = {(f.scores.num_fewshot, f.scores.made.pool, f.scores.made.dev) for f in done.scores}
    assert sizes == {(3, 10, 8)}
    assert "mine+random now has the settings compared here" in caplog.text
