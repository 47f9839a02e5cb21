"""The objective is the task's own metric, with its direction, filter and aggregation."""

import math

import numpy as np
import pytest
from sklearn.metrics import f1_score

from lm_eval_icl_select.analysis.leaderboard_tables import as_markdown
from lm_eval_icl_select.errors import ModelError, ScoresError, UsageError
from lm_eval_icl_select.storage.run_log import read_log
from tests.support.models import BiasedLM, in_memory, tiny_model
from tests.support.plain import GENERATING, WritingLM
from tests.support.toy import toy_rows

LIKELIHOOD = {
    "output_type": "loglikelihood",
    "doc_to_choice": None,
    "doc_to_target": " {{['calm', 'rough'][label]}}",
    "metric_list": None,
}
F1 = {"metric_list": [{"metric": "f1"}, {"metric": "acc"}]}


def influences(tmp_path, value_of):
    with read_log(next(tmp_path.glob("icl_runs/logs/*/*subsets*.sqlite"))) as log:
        header, runs = log.header, list(log.first(len(log)))
    values = np.array(
        [value_of(run.values, [query.label for query in header.queries]) for run in runs]
    )
    shown = np.array([[index in run.shots for run in runs] for index in range(len(header.pool))])
    return {
        example.id: values[has].mean() - values[~has].mean()
        for example, has in zip(header.pool, shown, strict=True)
    }


@pytest.mark.parametrize(
    ("changes", "value_of"),
    [
        (F1, lambda values, labels: f1_score(labels, np.argmax(values, axis=1))),
        (LIKELIHOOD, lambda values, _: -math.exp(-np.mean(values))),
        (
            {"metric_list": [{"metric": "acc_norm"}]},
            lambda values, labels: np.mean(np.argmax(np.divide(values, [4, 5]), 1) == labels),
        ),
    ],
)
def test_influence_is_equation_1_on_the_first_metric(plain, tmp_path, changes, value_of):
    class NearZero(BiasedLM):
        def answer(self, *arguments):
            return (super().answer(*arguments) + 10) / 2

    plain.save(**changes)
    scores = plain.score(NearZero(), "mine+influence", subsets=30).scores
    score_by_id = {example.id: example.score for example in scores.examples}
    assert score_by_id == pytest.approx(influences(tmp_path, value_of))
    assert len(set(score_by_id.values())) > 3


def test_another_metric_or_filter_costs_nothing_and_is_recorded(plain):
    plain.save(**GENERATING)
    first, lm = plain.score(WritingLM(), "mine+best_set").scores, WritingLM()
    never = plain.score(lm, "mine+best_set", metric="exact_match,never").scores
    assert lm.calls == []
    assert (first.made.metric, never.made.metric) == ("exact_match,word", "exact_match,never")
    assert first.examples[0].score > never.examples[0].score == 0
    for metric in ("bleu", "exact_match,none", "probability"):
        with pytest.raises(
            UsageError, match=r"one of exact_match. A filter may follow a comma: word"
        ):
            plain.score(lm, "mine+best_set", metric=metric)


@pytest.mark.parametrize(
    ("changes", "key"),
    [(GENERATING, "exact_match,word"), (F1, "f1,none"), (LIKELIHOOD, "perplexity,none")],
)
def test_search_improves_the_metric_and_the_leaderboard_has_lm_evals_figure(plain, changes, key):
    plain.rows["test"] = toy_rows("test", 70)
    plain.save(**changes)
    sharp = [row["text"] for row in plain.load("mine+random").splits.draw(24, 0, 42, True).pool[:5]]
    lm = WritingLM(sharp)
    done = plain.compare(lm, "mine+search", {"pool": 24, "dev": 24, "subsets": 40}, seeds=3)
    best, random = done.leaderboard.rows
    assert (best.selector, random.selector) == ("search", "random")
    assert best.mean == pytest.approx(plain.run(lm, ["mine+search"])["results"]["mine+search"][key])
    assert best.signed_mean - random.signed_mean > 0.2 * random.mean
    assert random.interval[0] < random.mean < random.interval[1]
    assert done.scores[-1].scores.diagnostics["gain"] > 0
    assert ("lower is better" in as_markdown(done.leaderboard)) == (changes is LIKELIHOOD)


def test_a_server_that_gives_zeros_is_caught_where_there_is_one_request_a_row(plain):
    class Silent(BiasedLM):
        def answer(self, *arguments):
            return 0.0

    plain.save(**LIKELIHOOD)
    with pytest.raises(ModelError, match="echo"):
        plain.score(Silent(), "mine+influence")
    with pytest.raises(ModelError, match="echo"):
        plain.run(Silent(), ["mine+random"])


def test_scores_for_another_filter_are_refused_but_predict_only_changes_nothing(plain):
    plain.save(**GENERATING)
    plain.score(WritingLM(), "mine+influence")
    output = plain.run(WritingLM(), ["mine+influence"], predict_only=True)
    assert output["n-shot"] == {"mine+influence": 4}
    plain.save(filter_list=[{"name": "word", "filter": [{"function": "take_first"}]}])
    with pytest.raises(ScoresError, match="another objective"):
        plain.run(WritingLM(), ["mine+influence"])


def test_a_metric_that_is_a_function_may_name_its_figures_and_keeps_its_identity(plain):
    functions = """
from functools import partial
def passes(references, predictions): return {"pass@1": float(references == predictions), "n": 7}
def average(items, scale): return scale * sum(items) / len(items)
halved = partial(average, scale=0.5)
"""
    metric = {"metric": "!utils.passes", "aggregation": "!utils.halved", "higher_is_better": True}
    plain.save(functions, **{**GENERATING, "metric_list": [metric]})
    lm = WritingLM()
    rows = plain.compare(lm, "mine+search").leaderboard.rows
    figure = plain.run(lm, ["mine+search"])["results"]["mine+search"]["pass@1,word"]
    assert next(row.mean for row in rows if row.selector == "search") == pytest.approx(figure)

    plain.save(functions + "\n")  # The module is loaded anew, as in another process.
    lm.calls.clear()
    plain.compare(lm, "mine+search")
    assert lm.calls == []
    with pytest.raises(UsageError, match="gives pass@1, n for a row"):
        plain.score(lm, "mine+influence", metric="pass@5")
    assert len(lm.calls) == 1


def test_compare_evaluates_again_when_a_test_rows_other_answers_change(plain):
    def accuracy(alias):
        for row in (*plain.rows["train"], *plain.rows["test"]):
            row["answers"] = [
                ["calm", "rough"][row["label"]],
                alias if "test" in row["text"] else "-",
            ]
        plain.save(**{**GENERATING, "doc_to_target": "answers"})
        return plain.compare(WritingLM(), "mine+random", seeds=3).leaderboard.rows[0].mean

    assert len({accuracy("-"), accuracy("calm"), accuracy("rough")}) > 1


def test_sampled_answers_do_not_depend_on_where_a_run_was_resumed(plain, tmp_path):
    sampling = {"until": ["\n"], "max_gen_toks": 2, "do_sample": True, "temperature": 1}
    plain.save(**{**GENERATING, "generation_kwargs": sampling})
    lm, answers = in_memory(tiny_model()), []
    plain.score(lm, "mine+influence", subsets=2, dir="resumed")
    for folder in ("whole", "resumed"):
        plain.score(lm, "mine+influence", subsets=3, dir=folder)
        with read_log(next(tmp_path.glob(f"{folder}/logs/*/*.sqlite"))) as log:
            answers.append([measurement.responses for measurement in log.first(3)])
    assert answers[0] == answers[1]
