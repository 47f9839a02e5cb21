"""Searches on several processes, and the work that one search does outside the model."""

from contextlib import nullcontext

import pytest

from lm_eval_icl_select import ModelSpec
from lm_eval_icl_select._util.workers import WorkerPool
from lm_eval_icl_select.engine.backend import SharedPrefixLM
from lm_eval_icl_select.prompting.builder import PromptBuilder
from lm_eval_icl_select.scoring.budget import Budget
from lm_eval_icl_select.scoring.execution import score_jobs
from lm_eval_icl_select.scoring.plan import measuring_functions, plan_job, plan_jobs
from lm_eval_icl_select.storage.run_log import RunLog
from tests.support.models import BiasedLM
from tests.support.plain import GENERATING


def searches(toy, lm, folder):
    (first,) = plan_jobs(lm, toy.spec("toy_search", dir=folder))
    specs = [toy.spec("toy_search", dir=folder, search_seed=seed) for seed in (1, 2)]
    return [first, *(plan_job(first.task, first.loaded, spec) for spec in specs)]


def results(jobs, workers, budget):
    done = score_jobs(jobs, lambda job, scores: scores, Budget.starting_now(budget), workers)
    return [(scores.ordered_set, scores.diagnostics, scores.made.tokens) for _, scores in done]


@pytest.mark.parametrize("budget", [None, 30_000])
def test_each_process_runs_whole_searches_and_the_results_are_those_of_one(toy, budget):
    models = [BiasedLM(), BiasedLM()]
    jobs = [searches(toy, lm, "two") for lm in models]
    processes = [WorkerPool(measuring_functions(own), nullcontext) for own in jobs]

    class TwoProcesses:
        size = 2

        def map(self, items):
            return [pool.map([item])[0] for pool, item in zip(processes, items, strict=False)]

    alone = searches(toy, lm := BiasedLM(), "one")
    expected = results(alone, WorkerPool(measuring_functions(alone), nullcontext), budget)
    assert results(jobs[0], TwoProcesses(), budget) == expected
    assert sum(len(model.calls) for model in models) == len(lm.calls)
    assert len(models[1].calls) > len(lm.calls) / 6


def test_a_search_builds_each_prompt_once_and_reads_its_log_once(toy, monkeypatch):
    counts = {"build": 0, "measurement": 0}
    for owner, name in ((PromptBuilder, "build"), (RunLog, "measurement")):
        original = getattr(owner, name)

        def counted(*args, name=name, original=original):
            counts[name] += 1
            return original(*args)

        monkeypatch.setattr(owner, name, counted)
    lm = BiasedLM()
    toy.score(lm, "toy_search", subsets=100)
    prompts = len(lm.contexts) // 2
    assert prompts > 500 and counts["build"] < 1.3 * prompts  # The rest price the search.
    assert counts["measurement"] == 0

    stored = toy.score(lm, "toy_search", subsets=100).scores
    assert 0 < counts["measurement"] < 2 * stored.diagnostics["prompts_tried"]


def test_a_generation_search_that_was_logged_in_whole_prompts_keeps_its_result(plain, tiny_path):
    plain.save(**GENERATING)
    model = ModelSpec.named(tiny_path)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(SharedPrefixLM, "generation_method", lambda self: None)
        old = plain.score(model, "mine+search").scores
    assert plain.score(model, "mine+search").scores == old

    new = plain.score(model, "mine+search", dir="other").scores
    assert new.made.runs != old.made.runs and new.made.tokens < old.made.tokens / 2
