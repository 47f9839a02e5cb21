import csv
import json
from statistics import fmean

import pytest

from lm_eval_icl_select import estimate
from lm_eval_icl_select.errors import UsageError
from tests.support.models import ScriptedLM, in_memory, tiny_model


def by_task(done):
    return {row.task: row for row in done.leaderboard.rows}


@pytest.mark.parametrize(
    ("format", "options"),
    [({}, {}), ({"apply_chat_template": True}, {"icl_calibrate": True, "icl_balance": True})],
)
def test_every_figure_is_the_one_that_lm_eval_gives(toy, format, options):
    lm = in_memory(tiny_model(initializer_range=0.1), batch_size=16)
    tasks = "toy_influence,toy_best_set_neg"
    done = toy.compare(lm, tasks, format, num_fewshot=[1, 3], metadata=options, limit=0.75)
    assert len(done.leaderboard.rows) == 6
    for row in done.leaderboard.rows:
        assert list(row.by_seed) == [42, 51]
        assert row.mean == pytest.approx(fmean(row.by_seed.values()))
        for seed, accuracy in row.by_seed.items():
            settings = {"num_fewshot": row.num_fewshot, "fewshot_random_seed": seed, "limit": 0.75}
            results = toy.evaluate(lm, row.task, options, **settings, **format).output["results"]
            assert results[row.task][f"{row.metric},none"] == pytest.approx(accuracy)
    assert len({row.mean for row in done.leaderboard.rows}) > 1


def test_it_writes_json_markdown_and_csv_with_the_same_figures(toy):
    done = toy.compare(ScriptedLM(), seeds=7)
    as_json, as_markdown, as_csv = (path.read_text() for path in done.files)
    rows = json.loads(as_json)["rows"]
    for row, line in zip(rows, csv.DictReader(as_csv.splitlines()), strict=True):
        assert list(row["by_seed"]) == ["42", "51", "56", "67", "75", "82", "98"]
        assert row["interval"][0] < row["mean"] == float(line["mean"]) < row["interval"][1]
        assert f"| {row['selector']} | {100 * row['mean']:.1f} |" in as_markdown
    spent = {stored.scores.task: stored.scores.made.tokens for stored in done.scores}
    assert {row["task"]: row["scoring_tokens"] for row in rows} == spent


def test_a_planted_gain_is_significant_and_its_negative_too(toy):
    toy.rows["test"] *= 10
    toy.rows["test"] = [
        {**row, "text": f"{index} {row['text']}"} for index, row in enumerate(toy.rows["test"])
    ]
    toy.config["icl"]["test"] = 200
    toy.save()
    texts = [row["text"] for row in toy.load().splits.draw(40, 0, 42, True).pool]
    lm = ScriptedLM({**dict.fromkeys(texts[:4], 0.11), **dict.fromkeys(texts[4:8], -0.11)})
    scoring = {"pool": 40, "dev": 20, "subsets": None}
    rows = by_task(toy.compare(lm, "toy_influence,toy_influence_neg,toy_maxig", scoring, seeds=12))
    assert rows["toy_influence"].difference > 0.3 > -0.3 > rows["toy_influence_neg"].difference
    assert {task for task, row in rows.items() if row.significant} == {
        "toy_influence",
        "toy_influence_neg",
    }


def test_it_resumes_and_does_only_what_is_missing(toy):
    class Interrupted(ScriptedLM):
        def loglikelihood(self, requests):
            if len(self.calls) == 12 + 4:
                raise KeyboardInterrupt
            return super().loglikelihood(requests)

    with pytest.raises(KeyboardInterrupt):
        toy.compare(Interrupted(), seeds=3)
    lm = ScriptedLM()
    resumed = toy.compare(lm, seeds=3).leaderboard
    assert len(lm.calls) == 2
    assert resumed == toy.compare(ScriptedLM(), scoring={"dir": "reference"}, seeds=3).leaderboard
    toy.compare(lm, seeds=2)
    toy.compare(lm, seeds=4)
    assert len(lm.calls) == 2 + 1  # The fourth seed repeats an earlier order of the selected four.


def test_changed_scores_or_test_rows_are_evaluated_again(toy):
    toy.compare(ScriptedLM())
    lm = ScriptedLM()
    toy.compare(lm, scoring={"subsets": 13})
    assert len(lm.calls) == 1  # The new scores select the same examples.
    toy.rows["test"][0]["label"] ^= 1
    toy.save()
    board = toy.compare(lm, scoring={"subsets": 13}).leaderboard
    assert len(lm.calls) == 1 + 4
    assert (len(board.rows), board.left_out) == (2, 2)


def test_results_from_another_pool_leave_the_leaderboard(toy):
    toy.compare(ScriptedLM())
    for row in toy.rows["train"]:
        row["text"] += " again"
    toy.save()
    assert by_task(toy.compare(ScriptedLM(), "toy_maxig")).keys() == {"toy_maxig", "toy_random"}


@pytest.mark.parametrize("vary", [False, True])
def test_a_table_has_one_set_of_seeds_and_other_seeds_are_not_lost(toy, vary):
    def compared(lm, task, seeds):
        return by_task(toy.compare(lm, task, seeds=seeds, vary_score_seed=vary))

    first = compared(ScriptedLM(), "toy_influence", 3)
    fewer = compared(ScriptedLM(), "toy_maxig", 2)
    assert [list(row.by_seed) for row in fewer.values()] == [[42, 51]] * 3
    assert compared(ScriptedLM(), "toy_maxig", [3]).keys() == {"toy_maxig", "toy_random"}
    lm = ScriptedLM()
    assert compared(lm, "toy_influence", 3) == first
    assert lm.calls == []


def test_a_dry_run_reports_what_cannot_work_beside_the_cost_of_the_rest(toy):
    spec = toy.compare_spec("toy_similarity,toy_maxig", {"encoder": "/no/such/encoder"})
    forecast = estimate(ScriptedLM(), spec)
    assert "toy zero-shot" in {cost.run for cost in forecast.costs}
    assert "Cannot load the encoder" in forecast.failures[0].message


def test_a_misspelt_pattern_costs_no_scoring(toy):
    lm = ScriptedLM()
    done = toy.compare(lm, metadata={"icl_labels": "calm/rouhg"})
    assert "'rouhg', which is not a label" in done.failures[0].message
    assert lm.calls == []


def test_a_prompt_that_no_seed_can_change_is_evaluated_once(toy):
    lm = ScriptedLM()
    toy.compare(lm, "toy_maxig", num_fewshot=[1], seeds=5)
    assert len(lm.calls) == 1 + 5 + 1


def test_varying_the_score_seed_draws_a_pool_for_each_seed(toy):
    done = toy.compare(ScriptedLM(), "toy_maxig", vary_score_seed=True)
    files = [stored for stored in done.scores if stored.scores.selector == "maxig"]
    assert [stored.scores.made.score_seed for stored in files] == [42, 51]
    assert (
        len({frozenset(example.id for example in stored.scores.examples) for stored in files}) == 2
    )
    row = by_task(done)["toy_maxig"]
    assert row.p_value == row.prompt_p_value
    for stored, (seed, accuracy) in zip(files, row.by_seed.items(), strict=True):
        named = {"icl_scores": stored.path}
        assert (
            toy.evaluate(ScriptedLM(), "toy_maxig", named, fewshot_random_seed=seed).accuracy
            == accuracy
        )


def test_models_and_options_in_one_folder_make_one_leaderboard(toy):
    toy.compare(ScriptedLM(pretrained="small"))
    toy.compare(ScriptedLM(pretrained="small"), metadata={"icl_labels": "random"})
    board = toy.compare(ScriptedLM(pretrained="large")).leaderboard
    assert [(row.model, row.variant) for row in board.rows[::2]] == [
        ("large", ""),
        ("small", ""),
        ("small", "labels=random"),
    ]
    assert (board.positive.groups, board.comparisons) == (3, 3)


def test_what_fails_is_reported_and_the_rest_finishes(toy):
    class NoPerplexity(ScriptedLM):
        def answer(self, context, choice, doc):
            return super().answer(context, choice, doc) if context else float("nan")

    (toy.tasks / "gone.yaml").write_text(
        (toy.tasks / "toy.yaml").read_text().replace("toy", "gone").replace("/data", "/nothing")
    )
    tasks = "gone_random,toy_perplexity,toy_influence"
    done = toy.compare(NoPerplexity(), tasks, num_fewshot=[2, 12])
    assert {(row.task, row.num_fewshot) for row in done.leaderboard.rows} == {
        ("toy_influence", 2),
        ("toy_random", 2),
        ("toy_random", 12),
    }
    causes = {(failure.task, failure.num_fewshot): failure.message for failure in done.failures}
    assert len(causes) == 4
    assert "Cannot load the data set" in causes["gone_random", None]
    assert "non-finite" in causes["toy_perplexity", 2]
    assert "pool of at least 13" in causes["toy_influence", 12]


def test_a_damaged_result_is_named_and_the_others_stay(toy):
    toy.compare(ScriptedLM(), "toy_influence,toy_maxig")
    path = next(toy.root.glob("icl_runs/results/*/toy_maxig/*.json"))
    path.write_text(path.read_text()[:-9])
    done = toy.compare(ScriptedLM())
    assert by_task(done).keys() == {"toy_influence", "toy_random"}
    assert f"{path.name} is damaged" in done.failures[0].message


@pytest.mark.parametrize("options", [{}, {"icl_order": "probe", "icl_calibrate": True}])
def test_a_dry_run_gives_the_whole_cost_and_then_what_is_left(toy, options):
    spec = toy.compare_spec("toy_influence,toy_cbs_maxig", num_fewshot=[1, 3], metadata=options)
    predicted = sum(cost.tokens for cost in estimate(ScriptedLM(), spec).costs)
    assert not (toy.root / "icl_runs").exists()
    lm = ScriptedLM()
    toy.compare(lm, "toy_influence,toy_cbs_maxig", num_fewshot=[1, 3], metadata=options)
    sent = sum(len("".join(args).split()) - 1 for call in lm.calls for args in call)
    # Probing gives some seeds the same order, and that prompt is sent only once.
    assert sent < predicted < 1.1 * sent if options else predicted == sent
    assert sum(cost.tokens for cost in estimate(ScriptedLM(), spec).costs) == 0


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"seeds": 0}, "--seeds must be"),
        ({"seeds": 10**12}, "--seeds must be"),
        ({"scoring": {"subsets": 10**12}}, "--subsets must be at most"),
        ({"limit": 0}, "--limit must be"),
        ({"num_fewshot": [4, -1]}, "--num_fewshot must be"),
        ({"metadata": {"icl_calibrated": True}}, "Unknown option"),
        ({"metadata": {"iclbalance": True}}, "Unknown option"),
        ({"metadata": {"icl_scores": "a.json"}}, "scores nothing"),
    ],
)
def test_bad_flags_are_refused_before_any_work(toy, flags, message):
    lm = ScriptedLM()
    with pytest.raises(UsageError, match=message):
        toy.compare(lm, **flags)
    assert lm.calls == []
