import csv
import json
from collections import Counter
from pathlib import Path
from random import Random

import numpy as np
import pytest

from lm_eval_icl_select import InitSpec, estimate, init, study
from lm_eval_icl_select.core.specs import STUDIES
from lm_eval_icl_select.errors import IclSelectError, ScoresError, UsageError
from tests.support.models import BiasedLM, ScriptedLM, in_memory, tiny_model
from tests.support.plain import GENERATING, WritingLM
from tests.support.toy import LABELS, toy_rows


def by_level(data, series="influence"):
    return {point.level: point for point in data.points if point.series == series}


def significant(data):
    return {finding.name for finding in data.findings if finding.p_value < 0.05}


def pool_texts(toy, size):
    return [row["text"] for row in toy.load().splits.draw(size, 0, 42, True).pool]


def with_test_rows(toy, count):
    toy.rows["test"], toy.config["icl"]["test"] = toy_rows("test", count), count
    toy.save()


def stored_files(toy):
    paths = [*toy.root.glob("icl_runs/scores/*/*/*"), *toy.root.glob("icl_runs/results/*/*/*")]
    return {path: path.read_bytes() for path in paths}


def test_quintiles_rise_with_planted_effects_and_stay_level_without(toy):
    with_test_rows(toy, 100)
    effects = {text: 0.01 * (index - 15) for index, text in enumerate(pool_texts(toy, 30))}
    by_model = {}
    for lm in (ScriptedLM(effects, "planted"), ScriptedLM(pretrained="noise")):
        toy.score(lm, pool=30, dev=20, subsets=150, num_fewshot=3)
        by_model[lm.pretrained] = toy.study(lm, "quintiles", seeds=5)
    means = [point.mean for point in by_level(by_model["planted"]).values()][:5]
    assert means == sorted(means)
    assert by_model["planted"].findings[0].difference == pytest.approx(means[4] - means[0])
    assert significant(by_model["planted"]) == {"influence: top vs bottom"}
    assert significant(by_model["noise"]) == set()


def test_position_finds_a_planted_pull_to_the_last_label_and_calls_noise_noise(toy):
    sizes = {"pool": 16, "dev": 20}
    biased = toy.study(BiasedLM(), "position", scoring=sizes)
    pulls = [point.mean for point in by_level(biased, "pull to its label").values()]
    assert pulls == sorted(pulls)
    assert "pull to its label: last vs first" in significant(biased)
    assert [len(example.influences) for example in biased.examples] == [4] * 16
    assert (
        significant(toy.study(ScriptedLM(pretrained="noise"), "position", scoring=sizes)) == set()
    )


def test_position_gives_an_example_that_helps_only_when_last_its_influence_there(toy):
    helper = pool_texts(toy, 12)[0]

    class LastOnly(ScriptedLM):
        def answer(self, context, choice, doc):
            self.effects = {helper: 0.5} if helper in context.split("###")[-2] else {}
            return super().answer(context, choice, doc)

    data = toy.study(LastOnly(), "position", scoring={"dev": 30})
    influences = next(example.influences for example in data.examples if helper in example.text)
    assert influences[3] == pytest.approx(0.5, abs=0.06)
    assert max(map(abs, influences[:3])) < 0.2


def test_position_leaves_out_rows_whose_prompts_lost_an_example(toy):
    long = toy.load().splits.draw(12, 40, 42, True).dev[-1]["text"]
    lm = ScriptedLM()
    encode = lm.tok_encode
    lm.tok_encode = lambda text: encode(text.replace(f"{long}\nKind:", "pad " * 4070))
    data = toy.study(lm, "position", scoring={"dev": 40})
    assert data.rows == 39
    assert "1 dev rows are left out" in data.notes[1]


@pytest.mark.parametrize(
    ("name", "level", "options", "k"),
    [
        ("shots", "2", {}, 2),
        ("labels", "random", {"icl_labels": "random"}, 3),
        ("patterns", "rough/calm/rough/rough", {"icl_labels": "rough/calm/rough/rough"}, 4),
        ("addons", "both", {"icl_calibrate": True, "icl_order": "probe"}, 3),
    ],
)
def test_a_figure_is_the_one_that_lm_eval_gives(toy, name, level, options, k):
    lm = in_memory(tiny_model(initializer_range=0.1)) if name == "shots" else BiasedLM()
    toy.score(lm, num_fewshot=3, subsets=20)
    data = toy.study(lm, name, seeds=2)
    for selector in ("influence", "random"):
        point = by_level(data, selector)[level]
        for seed, accuracy in point.by_seed.items():
            task = f"toy_{selector}"
            stock = toy.evaluate(lm, task, options, num_fewshot=k, fewshot_random_seed=seed)
            metric = "acc_calibrated,none" if "icl_calibrate" in options else "acc,none"
            assert stock.output["results"][task][metric] == pytest.approx(accuracy)
            assert stock.record["example_ids"] == point.example_ids[seed]


def test_a_generating_task_is_evaluated_by_its_own_metric(plain):
    plain.save(**GENERATING)
    plain.score(WritingLM(), "mine+influence")
    data = plain.study(WritingLM(), "shots", "mine+influence", seeds=[7])
    stock = plain.run(WritingLM(), ["mine+influence"], fewshot_random_seed=7)["results"]
    assert by_level(data)["4"].mean == stock["mine+influence"]["exact_match,word"]
    assert (data.value_name, data.findings[0].p_value) == ("exact_match,word", None)
    assert plain.study(WritingLM(), "position", "mine+influence").rows == 8
    for name in ("patterns", "labels", "addons"):
        with pytest.raises(UsageError, match="Choose another task or study"):
            plain.study(WritingLM(), name, "mine+influence")


def test_calibration_undoes_a_planted_bias(toy):
    class Calm(ScriptedLM):
        def answer(self, context, choice, doc):
            is_right = doc["text"].startswith("test") and choice.strip() == LABELS[doc["label"]]
            return -9.0 + is_right + 2 * (choice == " calm")

    data = toy.study(Calm(), "addons", "toy_random", num_fewshot=[2])
    assert "random: calibration vs neither" in significant(data)
    means = {level: point.mean for level, point in by_level(data, "random").items()}
    assert means == {"neither": 0.5, "calibration": 1, "order probing": 0.5, "both": 1}


def test_top_tries_each_of_the_best_examples_alone(toy):
    with_test_rows(toy, 100)
    lm = ScriptedLM({(best := pool_texts(toy, 12)[5]): 0.45})
    scores = toy.score(lm, subsets=60).scores
    points = by_level(toy.study(lm, "top", count=3))
    assert [point.example_ids[42] for point in points.values()] == [
        [example.id] for example in scores.examples[:3]
    ]
    assert best in points["1"].text
    assert points["1"].mean > 0.85 > 0.7 > points["2"].mean


def test_budget_reads_the_start_of_the_log_and_a_search_starts_from_nothing(toy):
    toy.score(BiasedLM(), subsets=32)
    lm = BiasedLM()
    points = by_level(toy.study(lm, "budget"))
    assert not any("Note: train" in context.split("###")[-1] for context in lm.contexts)
    quarter = toy.score(BiasedLM(), subsets=8, dir="reference").scores
    assert points["1/4"].x == quarter.made.tokens
    assert set(points["1/4"].example_ids[42]) == {example.id for example in quarter.examples[:4]}

    searched = by_level(toy.study(BiasedLM(), "budget", "toy_search"), "search")
    alone = toy.score(BiasedLM(), "toy_search", subsets=18, dir="alone").scores
    assert searched["1"].example_ids[42] == alone.ordered_set


def test_transfer_evaluates_each_models_selection_on_this_one(toy):
    with_test_rows(toy, 100)
    texts = pool_texts(toy, 12)
    here = ScriptedLM({text: 0.12 if text in texts[:4] else -0.06 for text in texts}, "here")
    toy.score(here, subsets=60)
    with pytest.raises(UsageError, match="another model's scores"):
        toy.study(here, "transfer")
    toy.score(ScriptedLM(here.effects, "alike"), subsets=60)
    other = toy.score(ScriptedLM(dict.fromkeys(texts[4:8], 0.12), "unlike"), subsets=60)
    points = by_level(toy.study(here, "transfer"))
    assert points["this model"].mean == points["alike"].mean > 0.9 > 0.4 > points["unlike"].mean
    stock = toy.evaluate(here, metadata={"icl_scores": other.path}, fewshot_random_seed=42)
    assert points["unlike"].by_seed[42] == stock.accuracy


def test_patterns_are_all_tried_or_a_stated_sample_that_the_pool_can_fill(toy):
    toy.score(ScriptedLM(), subsets=30)
    whole = toy.study(ScriptedLM(), "patterns", seeds=1)
    assert (len(by_level(whole)), whole.notes) == (16, [])
    some = toy.study(ScriptedLM(), "patterns", seeds=1, num_fewshot=[8], count=20)
    assert "20 of the 256 patterns" in some.notes[0]
    assert all(max(Counter(level.split("/")).values()) <= 6 for level in by_level(some))


def test_patterns_find_that_a_model_which_copies_labels_needs_both_and_call_noise_noise(toy):
    with_test_rows(toy, 100)
    by_model = {}
    for lm in (BiasedLM(sharp=pool_texts(toy, 12)), ScriptedLM(pretrained="noise")):
        toy.score(lm, subsets=30)
        by_model[lm.pretrained] = toy.study(lm, "patterns", seeds=5)
    findings = {finding.name: finding for finding in by_model["scripted"].findings}
    assert findings["random: 2 different labels vs 1"].interval[0] > 0
    assert "random: 2 different labels vs 1" in significant(by_model["scripted"])
    assert significant(by_model["noise"]) == set()


@pytest.mark.parametrize("name", STUDIES)
def test_every_study_resumes_costs_what_it_said_and_changes_no_score_file(toy, name):
    tasks, flags = "toy_influence,toy_maxig", {"seeds": 2, "limit": 6}
    for lm in (ScriptedLM(pretrained="other"), BiasedLM()):
        toy.score(lm, tasks, num_fewshot=2, pool=10, dev=4, subsets=20)
    before, spec = stored_files(toy), toy.experiment(name, tasks, **flags)
    estimated_steps = sum(cost.steps - cost.logged for cost in estimate(BiasedLM(), spec).costs)
    with pytest.raises(KeyboardInterrupt):
        toy.study(BiasedLM(fail_at=3), name, tasks, **flags)
    resumed, again = BiasedLM(), BiasedLM()
    first, second = (toy.study(lm, name, tasks, **flags) for lm in (resumed, again))
    assert again.calls == []
    assert (first.points, first.findings) == (second.points, second.findings)
    if name != "addons":  # Which order wins is not known before.
        assert 2 + len(resumed.calls) == estimated_steps
        assert not any(cost.tokens for cost in estimate(BiasedLM(), spec).costs)
    assert stored_files(toy) == before


def test_with_nothing_scored_it_scores_in_the_log_and_writes_no_score_file(toy):
    spec = toy.experiment("shots", "toy_influence,toy_best_set", {"subsets": 12})
    assert sum(cost.tokens for cost in estimate(ScriptedLM(), spec).costs) > 0
    assert not (toy.root / "icl_runs").exists()
    data = study(ScriptedLM(), spec)[0].data
    assert stored_files(toy) == {}
    lm = ScriptedLM()
    for k in (2, 4):
        selected = toy.score(lm, "toy_best_set", num_fewshot=k).scores.ordered_set
        assert set(by_level(data, "best_set")[str(k)].example_ids[42]) == set(selected)
    assert lm.calls == []


def test_flags_that_are_left_out_are_those_of_the_stored_scores(toy):
    scores = toy.score(ScriptedLM(), pool=20, dev=4, num_fewshot=2, subsets=30).scores
    lm = ScriptedLM()
    data = toy.study(lm, "labels", "toy_datamodel")
    assert data.num_fewshot == [2]
    assert all("Note: test" in context for context in lm.contexts)
    shown = {id for point in data.points for ids in point.example_ids.values() for id in ids}
    assert shown <= {example.id for example in scores.examples}


def test_each_selector_keeps_its_stored_seed_sizes_length_and_metric(toy):
    flags = {"score_seed": 7, "dev": 100, "metric": "probability"}
    influence = toy.score(BiasedLM(), subsets=20, **flags).scores
    search = toy.score(BiasedLM(), "toy_search", subsets=4, dir="alone", **flags).scores
    toy.score(BiasedLM(), "toy_search", subsets=4, **flags)
    toy.score(BiasedLM(), "toy_maxig", pool=20)
    lm = BiasedLM()
    data = toy.study(lm, "labels", "toy_influence,toy_maxig")
    assert all("Note: test" in context for context in lm.contexts)
    assert data.variant == "scored by probability"
    assert "not all scored on one pool" in data.notes[0]
    data = toy.study(lm, "budget", "toy_influence,toy_search,toy_maxig", {"dev": 100})
    assert by_level(data)["1"].x == influence.made.tokens
    assert by_level(data, "search")["1"].example_ids[42] == search.ordered_set


def test_a_dry_run_with_a_budget_prices_the_scoring_that_it_brings(toy):
    toy.score(ScriptedLM())
    costs = estimate(ScriptedLM(), toy.experiment("labels", scoring={"budget": "1M"})).costs
    assert (costs[0].unit, costs[0].logged, costs[0].steps) == ("subset", 12, 90)


def test_rows_that_a_task_sets_aside_itself_do_not_hide_its_scores(plain):
    plain.save(metadata={"icl_set_aside": 6})
    plain.score(ScriptedLM(), "mine+influence", num_fewshot=2)
    assert plain.study(ScriptedLM(), "labels", "mine+influence").num_fewshot == [2]


def test_mixed_metrics_are_named_and_a_file_that_was_not_asked_for_is_left(toy):
    toy.score(ScriptedLM(), metric="probability")
    toy.score(ScriptedLM(), "toy_datamodel")
    Path("paper.pdf").write_text("Mine")
    data = toy.study(ScriptedLM(), "labels", "toy_influence,toy_datamodel", output_path="paper.csv")
    assert "scored by acc and probability" in data.notes[0]
    assert Path("paper.pdf").read_text() == "Mine"


def test_scores_of_another_prompt_format_are_refused_and_not_made_anew(toy):
    toy.score(ScriptedLM(), system_instruction="Be brief.")
    with pytest.raises(ScoresError, match="Be brief"):
        toy.study(ScriptedLM(), "labels")


def test_unlabelled_rows_are_scored_before_any_is_named_for_labelling(plain):
    rows = (
        f"{row['text']},{LABELS[0] * (index < 9)}" for index, row in enumerate(toy_rows("own", 60))
    )
    Path("own.csv").write_text("\n".join(["text,label", *rows]))
    init(InitSpec("own.csv", "text", choices=LABELS, output_path=plain.tasks))
    with pytest.raises(ScoresError, match=r"labelled first[\s\S]*icl-select score"):
        plain.study(ScriptedLM(), "labels", "own+cbs_maxig")


def test_a_ranking_that_knows_nothing_of_real_effects_is_seldom_said_to_stand(toy):
    with_test_rows(toy, 60)
    texts, p_values = pool_texts(toy, 30), []
    for seed in range(8):
        effects = {text: Random(f"{seed} {text}").gauss(0, 0.08) for text in texts}
        lm, sizes = ScriptedLM(effects, f"model {seed}"), {"pool": 30}
        (finding,) = toy.study(
            lm, "quintiles", "toy_perplexity", sizes, num_fewshot=[5], seeds=6
        ).findings
        p_values.append((finding.p_value, finding.prompt_p_value))
    of_ranking, of_examples = (np.array(p_values) < 0.05).sum(axis=0)
    assert of_ranking <= 1 < of_examples


def test_scores_of_changed_data_are_refused(toy):
    toy.score(ScriptedLM())
    for row in toy.rows["train"]:
        row["label"] ^= 1
    toy.save()
    with pytest.raises(ScoresError, match="has changed"):
        toy.study(ScriptedLM(), "top")


def test_it_saves_its_data_and_figure_and_text_in_them_stays_text(toy):
    toy.config |= {"doc_to_text": "={{text}}\nKind:", "doc_to_choice": ["-$a$", "@<b>"]}
    toy.save()
    spec = toy.experiment("position", output_path="paper/order.pdf", figures="svg")
    (done,) = study(ScriptedLM(), spec)
    files = {path.name: path.read_bytes() for path in done.files}
    assert files["order.pdf"].startswith(b"%PDF")
    assert b"Position</text>" in files["order.svg"]
    assert len(json.loads(files["order.json"])["points"]) == 8
    points, findings, examples = (
        list(csv.DictReader(files[f"order{part}.csv"].decode().splitlines(True)))
        for part in ("", "-findings", "-examples")
    )
    assert float(points[0]["mean"]) == done.data.points[0].mean
    assert float(findings[0]["interval_low"]) == done.data.findings[0].interval[0]
    assert {(example["text"][:2], example["answer"]) for example in examples} == {
        ("'=", "'-$a$"),
        ("'=", "'@<b>"),
    }


@pytest.mark.parametrize(
    ("name", "tasks", "flags", "message"),
    [
        ("quintiles", "toy_influence", {}, "--pool of 20 or more, or pass --num_fewshot 2"),
        ("top", "toy_search", {}, "picks a whole prompt"),
        ("shots", "toy_random", {}, "compares a selector with random"),
        ("shots", "toy_influence", {"num_fewshot": [2, 13]}, "pool of at least 14"),
        ("position", "toy_influence", {"count": 5}, "twice as many"),
        ("labels", "toy_influence", {"num_fewshot": [1, 2]}, "takes one --num_fewshot"),
        ("labels", "toy_influence", {"count": 2}, "--count is for"),
        ("top", "toy_influence", {"count": 10**9}, "--count must be"),
        ("top", "toy_influence", {"output_path": "tasks/toy.yaml/out"}, "Cannot write"),
        ("budget", "toy_influence", {"scoring": {"budget": "2k"}}, "sets its own budgets"),
        ("transfer", "toy_influence", {"scoring": {"subsets": 9}}, "stored scores alone"),
        ("order", "toy_influence", {}, "Unknown study 'order'"),
    ],
)
def test_what_cannot_work_is_refused_before_the_model_is_asked(toy, name, tasks, flags, message):
    lm = ScriptedLM()
    with pytest.raises(IclSelectError, match=message):
        toy.study(lm, name, tasks, **flags)
    assert lm.calls == []
