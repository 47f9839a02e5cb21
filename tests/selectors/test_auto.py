"""`auto`: it keeps the strategy that wins on held-out rows, and `lm_eval` then uses that one."""

import random
import re

import pytest

from lm_eval_icl_select import ExportSpec, clean, estimate, export, load_prompt, report
from lm_eval_icl_select.analysis.score_notes import describe_gain
from lm_eval_icl_select.cli.costs import show_costs
from lm_eval_icl_select.cli.scores import show_scores
from lm_eval_icl_select.errors import ScoresError, UsageError
from tests.support.models import BiasedLM, ScriptedLM
from tests.support.plain import GENERATING, WritingLM
from tests.support.toy import LABELS, toy_rows

ALL_ROWS = {"pool": None, "dev": None, "subsets": 6}


class RuleLM(ScriptedLM):
    """Correct with a probability that `rule` gives, from the examples' texts and the query's."""

    def __init__(self, rule):
        super().__init__()
        self.rule = rule

    def answer(self, context, choice, doc):
        *shots, query = re.findall(r"Note: (.*)\nKind:", context)
        is_right = random.Random(query).random() < self.rule(shots, query)
        return -1.0 if (choice.strip() == LABELS[doc["label"]]) == is_right else -2.0


def shares_words(shots, query):
    return 0.95 if shots and set(query.split()[1:]) <= set(shots[-1].split()) else 0.4


@pytest.fixture
def task(plain):
    plain.rows["train"] = toy_rows("train", 300)
    plain.save()
    return plain


def test_retrieval_is_chosen_where_it_helps_and_is_then_used_everywhere(task, capsys):
    lm = RuleLM(shares_words)
    stored = task.score(lm, "mine+auto", **ALL_ROWS)
    scores = stored.scores
    assert str(scores.strategy) == "bm25, 4-shot"
    assert scores.diagnostics["gain_low"] > 0
    assert not any("Note: test" in context for context in lm.contexts)
    assert min(strategy.rows for strategy in scores.strategies) < scores.strategy.rows
    show_scores(stored)
    assert "Chose bm25, 4-shot, which did best" in capsys.readouterr().out

    chosen = task.evaluate(lm, "mine+auto")
    assert chosen.contexts == task.evaluate(lm, "mine+bm25", num_fewshot=4).contexts
    assert chosen.record["strategy"] == "bm25"
    done = task.compare(lm, "mine+auto", dict.fromkeys(ALL_ROWS))
    (row,) = [row for row in done.leaderboard.rows if row.selector == "auto"]
    assert (row.mean, row.strategy) == (chosen.accuracy, "bm25, 4-shot")
    assert "auto (bm25)" in report().path.read_text()

    spec = task.spec("mine+auto")
    (path,) = export(ExportSpec(spec, format="prompt"), lm).files
    assert [load_prompt(path).text(row) for row in task.rows["test"]] == chosen.contexts
    with pytest.raises(UsageError, match="selects examples for each query"):
        export(ExportSpec(spec))


def test_it_says_so_when_examples_do_not_help(task, capsys):
    lm = RuleLM(lambda shots, query: 0.7)
    show_scores(task.score(lm, "mine+auto", **ALL_ROWS))
    assert "Examples did not help" in " ".join(capsys.readouterr().out.split())
    assert task.evaluate(lm, "mine+auto", num_fewshot=4).n_shot == 0
    assert "auto has selected zero-shot" in report().path.read_text()


def test_with_no_k_it_chooses_one_and_a_tie_goes_to_the_cheaper(task):
    lm = RuleLM(lambda shots, query: 0.9 if len(shots) >= 8 else 0.5)
    scores = task.score(lm, "mine+auto", num_fewshot=None, **ALL_ROWS).scores
    assert str(scores.strategy) == "search, 8-shot"
    assert {strategy.num_fewshot for strategy in scores.strategies} == {0, 4, 8, 16}
    assert f"gain over random {scores.num_fewshot}-shot prompts" in describe_gain(scores)
    for k in (None, 8):
        evaluation = task.evaluate(lm, "mine+auto", num_fewshot=k)
        assert evaluation.record["example_ids"] == scores.ordered_set
    with pytest.raises(ScoresError, match="chose search, 8-shot"):
        task.evaluate(lm, "mine+auto", num_fewshot=5)
    assert (
        export(ExportSpec(task.spec("mine+auto", num_fewshot=None), "text"), lm).text
        == (evaluation.contexts[0].rpartition("Note:")[0])
    )


def test_the_race_is_on_rows_that_guided_no_search(task):
    lm = RuleLM(lambda shots, query: 0.5)
    task.score(lm, "mine+search", **ALL_ROWS)
    asked = [context.rpartition("Note: ")[2] for context in lm.contexts]
    held_out = set(asked[-100:])  # The search ends by measuring its 50 held-out rows.
    lm.calls.clear()
    task.score(lm, "mine+auto", **ALL_ROWS)
    raced = {context.removeprefix("Note: ") for context in lm.contexts if "\n\n" not in context}
    assert held_out < raced
    assert not raced & (set(asked) - held_out)


@pytest.mark.parametrize("budget", ["1500req", 60_000])
def test_one_budget_covers_every_strategy_and_a_stopped_run_resumes(task, budget):
    flags = {**ALL_ROWS, "subsets": None, "budget": budget}
    whole = task.score(lm := BiasedLM(), "mine+auto", dir=task.root / "whole", **flags).scores
    assert len(lm.contexts) <= 1500 if budget == "1500req" else whole.made.tokens <= budget
    assert whole.made.requests == len(lm.contexts)
    with pytest.raises(KeyboardInterrupt):
        task.score(BiasedLM(fail_at=len(lm.calls) - 3), "mine+auto", **flags)
    resumed = task.score(again := BiasedLM(), "mine+auto", **flags).scores
    assert len(again.calls) == 4
    assert (resumed.strategies, resumed.ordered_set) == (whole.strategies, whole.ordered_set)


def test_it_works_on_generation_and_after_calibration_within_its_dry_run(task):
    scores = task.score(BiasedLM(), "mine+auto", metric="acc_calibrated").scores
    assert (
        "acc_calibrated,none"
        in task.evaluate(BiasedLM(), "mine+auto").output["results"]["mine+auto"]
    )
    task.save(**GENERATING)
    expected = sum(cost.requests for cost in estimate(WritingLM(), task.spec("mine+auto")).costs)
    scores = task.score(WritingLM(), "mine+auto").scores
    assert 0 < scores.made.requests <= expected


def test_the_wide_table_of_its_dry_run_cuts_nothing_off(task, capsys):
    spec = task.spec("mine+auto", num_fewshot=None, **ALL_ROWS | {"subsets": 1000})
    show_costs(estimate(BiasedLM(), spec).costs, None)
    printed = capsys.readouterr().out
    assert "strategies" in printed
    assert "…" not in printed


def test_compare_scores_a_pooled_group_and_gives_lm_evals_figure(group):
    lm = RuleLM(lambda shots, query: 0.9 if len(shots) >= 8 else 0.3)
    done = group.compare(lm, "coast+auto", {"pooled": True, "num_fewshot": None}, seeds=1)
    (row,) = [row for row in done.leaderboard.rows if row.task == "coast+auto"]
    assert row.strategy == "search, 8-shot"
    output = group.run(lm, ["coast+auto"])
    assert row.mean == pytest.approx(output["results"]["coast+auto"]["acc,none"])
    assert not clean().files
