import hashlib
import json

import lm_eval.caching.cache
import pytest
from lm_eval.models.huggingface import HFLM

from lm_eval_icl_select.errors import ModelError, UsageError
from lm_eval_icl_select.harness.loading import task_manager
from tests.support.models import ScriptedLM, in_memory, tiny_model


def test_the_results_record_where_the_examples_came_from(toy):
    stored = toy.score(ScriptedLM())
    evaluation = toy.evaluate(ScriptedLM(), fewshot_random_seed=7)
    record = json.loads(json.dumps(evaluation.record))
    assert set(record.pop("example_ids")) == {example.id for example in stored.scores.selected}
    assert len(record.pop("example_answers")) == 4
    assert record == {
        "options": {},
        "selector": "influence",
        "num_fewshot": 4,
        "prompts_by_shots": {"4": 20},
        "shortened_prompts": 0,
        "fewshot_seed": 7,
        "score_file": str(stored.path),
        "score_file_sha256": hashlib.sha256(stored.path.read_bytes()).hexdigest(),
        "scored_model": "scripted",
        "repeats_of_test_left_out": None,
        "scored_num_fewshot": 4,
        "scored_pool": 12,
        "scored_dev": 8,
        "strategy": None,
        "pooled_group": None,
        "retrieval_pool": None,
        "encoder": None,
        "scored_tokens": stored.scores.made.tokens,
    }
    assert evaluation.n_shot == 4


@pytest.mark.parametrize(
    "format",
    [
        {},
        {"system_instruction": "Be brief."},
        {"apply_chat_template": True},
        {"apply_chat_template": True, "fewshot_as_multiturn": False, "system_instruction": "Hi"},
    ],
)
def test_scoring_evaluation_and_a_stock_task_send_the_same_bytes(toy, format):
    toy.config["description"] = "Sort the notes.\n\n"
    toy.save()
    sent = []

    class Recording(HFLM):
        def loglikelihood(self, requests, **kwargs):
            sent.extend(request.args for request in requests)
            return super().loglikelihood(requests, **kwargs)

    lm = in_memory(tiny_model(), Recording, batch_size=16)
    # 18 subsets are all the prompts that this pool can make, so evaluation uses one of them.
    toy.score(lm, pool=6, dev=1, num_fewshot=2, subsets=18, **format)
    drawn, in_scoring = toy.load().splits.draw(6, 1, 42, True), set(sent)
    for seed in range(3):
        toy.score(lm, "toy_random", pool=6, num_fewshot=2, **format)
        ours = toy.evaluate(lm, "toy_random", limit=1, fewshot_random_seed=seed, **format)
        query = toy.load().splits.test[0]["text"]
        as_on_dev = {(text.replace(query, drawn.dev[0]["text"]), c) for text, c in ours.requests}
        assert as_on_dev <= in_scoring

    by_id = {row.example.id: dict(row) for row in drawn.pool}
    stock = {key: value for key, value in toy.config.items() if key != "icl"} | {
        "task": "stock",
        "num_fewshot": 2,
        "fewshot_config": {
            "sampler": "first_n",
            "samples": [by_id[id] for id in ours.record["example_ids"]],
        },
    }
    sent.clear()
    lm_eval.simple_evaluate(model=lm, tasks=[stock], task_manager=task_manager(), **format)
    assert set(ours.requests) <= set(sent)


def test_one_prompt_serves_every_row_however_the_rows_are_chosen(toy):
    everything = toy.evaluate(ScriptedLM(), "toy_random")
    some = toy.evaluate(ScriptedLM(), "toy_random", samples={"toy_random": [3, 11]})
    assert len({context.rpartition("Note:")[0] for context in everything.contexts}) == 1
    assert some.contexts == [everything.contexts[3], everything.contexts[11]]


def test_the_test_rows_depend_on_neither_seed_nor_on_the_sizes(toy):
    toy.config["icl"]["test"] = 9
    toy.save()

    def queries(seed, **flags):
        toy.score(ScriptedLM(), score_seed=seed, **flags)
        contexts = toy.evaluate(ScriptedLM(), fewshot_random_seed=seed).contexts
        return [context.rpartition("Note:")[2] for context in contexts]

    assert queries(1) == queries(2, pool=8, dev=20)


def test_zero_shots_need_no_scores(toy):
    evaluation = toy.evaluate(ScriptedLM(), num_fewshot=0)
    assert evaluation.n_shot == 0
    assert all(context.count("Note:") == 1 for context in evaluation.contexts)


def test_cached_requests_never_outlive_the_scores(toy, tmp_path, monkeypatch):
    monkeypatch.setattr(lm_eval.caching.cache, "PATH", str(tmp_path / "requests"))
    toy.score(ScriptedLM())
    old = toy.evaluate(ScriptedLM(), cache_requests=True)
    toy.score(ScriptedLM(), score_seed=1)
    new = toy.evaluate(ScriptedLM(), cache_requests=True)
    assert new.contexts == toy.evaluate(ScriptedLM()).contexts != old.contexts


def test_cached_answers_are_reused_by_their_model_and_refused_to_another(toy):
    first = toy.evaluate(ScriptedLM(), "toy_random", use_cache="answers")
    again = ScriptedLM()
    assert toy.evaluate(again, "toy_random", use_cache="answers").accuracy == first.accuracy
    assert again.calls == []
    with pytest.raises(UsageError, match="another model"):
        toy.evaluate(ScriptedLM(pretrained="other"), "toy_random", use_cache="answers")


@pytest.mark.parametrize(("value", "message"), [(float("nan"), "non-finite"), (0.0, "echo")])
def test_impossible_loglikelihoods_give_no_accuracy(toy, value, message):
    lm = ScriptedLM()
    lm.answer = lambda *_: value
    with pytest.raises(ModelError, match=message):
        toy.evaluate(lm, "toy_random")


def test_a_misspelt_option_is_an_error(toy):
    with pytest.raises(UsageError, match=r"'icl_score'.*icl_scores"):
        toy.evaluate(ScriptedLM(), "toy_random", metadata={"icl_score": "file.json"})


def test_secrets_in_the_metadata_stay_out_of_the_task_config(toy):
    metadata = {
        "auth_token": "hunter2!",
        "base_url": "http://me:hunter2!@localhost/v1?key=hunter2!",
    }
    config = toy.evaluate(ScriptedLM(), "toy_random", metadata).output["configs"]["toy_random"]
    assert config["metadata"] == {"base_url": "http://localhost/v1"}
    assert "hunter2" not in str(config)


def test_prompts_cannot_be_built_without_a_model(toy):
    with pytest.raises(UsageError, match=r"lm_eval\.evaluate"):
        toy.load("toy_random").lm_eval_task.build_all_requests(limit=1)
