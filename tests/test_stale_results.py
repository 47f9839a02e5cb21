"""A stored answer, score or evaluation is reused only if all that could change it is the same."""

import json
import random
import re
import shlex
import shutil
from pathlib import Path

import pytest
import tokenizers
from lm_eval.api.registry import register_model
from lm_eval.models.huggingface import HFLM

from lm_eval_icl_select import ModelSpec, estimate
from lm_eval_icl_select.cli import main
from lm_eval_icl_select.errors import ScoresError, UsageError
from tests.support.models import BiasedLM, ScriptedLM, save_tiny, tiny_model, tiny_tokenizer
from tests.support.plain import GENERATING, WritingLM
from tests.support.server import ModelServer

FORMATS = Path(__file__).parent / "formats"


class Checkpoint(ScriptedLM):
    """They all have one name, and differ by `shift` on the label `calm`."""

    def __init__(self, shift=0.0, noise=0.0):
        super().__init__()
        self.shift, self.noise = shift, random.Random(noise).gauss if noise else None

    def answer(self, context, choice, doc):
        noise = self.noise(0, 0.1) if self.noise else 0
        return super().answer(context, choice, doc) - self.shift * ("calm" in choice) + noise


@register_model("icl-select-test-writer")
class ArgumentsLM(WritingLM):
    def __init__(self, **arguments):
        super().__init__()


@pytest.fixture
def servers(monkeypatch):
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    both = [ModelServer(tiny_model(seed=seed)) for seed in (0, 1)]
    yield both
    for server in both:
        server.stop()


def served(server, tokenizer=None, **arguments):
    arguments = {"model": "m", "base_url": f"http://127.0.0.1:{server.port}/v1", **arguments}
    if tokenizer is None:
        return ModelSpec("local-chat-completions", arguments)
    tokenizer_args = {"tokenizer": tokenizer, "tokenizer_backend": "huggingface"}
    return ModelSpec("local-completions", {**tokenizer_args, **arguments})


def by_seed(done):
    assert not done.failures
    key = done.scores[0].scores.identity.key[:8]
    rows = [row for row in done.leaderboard.rows if "(" not in row.model or key in row.model]
    return {row.task: row.by_seed for row in rows}


def file_used(toy, spec, task="toy_influence", **settings):
    arguments = dict(spec.model_args)
    return toy.evaluate(spec.model, task, model_args=arguments, limit=1, **settings).record[
        "score_file"
    ]


def test_two_checkpoints_of_one_class_are_kept_apart(toy):
    first, second = (toy.compare(Checkpoint(shift)) for shift in (0, 2.5))
    alone = toy.compare(Checkpoint(2.5), scoring={"dir": "alone"})
    assert by_seed(second) == by_seed(alone) != by_seed(first)
    assert len({row.model for row in second.leaderboard.rows}) == 2
    for shift, done in ((0, first), (2.5, second)):
        lm = Checkpoint(shift)
        assert toy.evaluate(lm).record["score_file"] == str(done.scores[1].path)
        assert by_seed(toy.compare(lm)) == by_seed(done)
        assert len(lm.calls) == 1
    with pytest.raises(ScoresError, match=r"scripted with other answers.*icl_scores"):
        toy.evaluate(Checkpoint(0.1))


def test_the_score_file_alone_tells_checkpoints_apart(toy):
    stored = toy.score(Checkpoint())
    shutil.rmtree("icl_runs/logs")
    assert toy.evaluate(Checkpoint()).record["score_file_sha256"] == stored.sha256
    with pytest.raises(ScoresError, match="another model"):
        toy.evaluate(Checkpoint(1))


def test_a_model_whose_answers_jitter_is_still_itself(toy):
    stored = toy.score(Checkpoint(noise=1))
    for seed in range(2, 8):
        lm = Checkpoint(noise=seed)
        assert (toy.score(lm).path, lm.calls) == (stored.path, [])
    assert toy.score(Checkpoint(2, noise=9)).path != stored.path


def test_a_checkpoint_keeps_its_identity_on_another_task(toy):
    (toy.tasks / "other.yaml").write_text((toy.tasks / "toy.yaml").read_text().replace("toy", "b"))
    keys = {
        (task, shift): toy.score(Checkpoint(shift), task).scores.identity.key
        for task, shift in [("toy_maxig", 0), ("b_maxig", 1), ("b_maxig", 0), ("toy_maxig", 1)]
    }
    assert keys["toy_maxig", 0] == keys["b_maxig", 0] != keys["b_maxig", 1] == keys["toy_maxig", 1]


def test_logs_with_no_reference_answers_go_only_to_the_model_that_agrees_with_them(toy):
    shutil.copytree(FORMATS / "1", "icl_runs")
    with pytest.raises(ScoresError, match="another model"):
        toy.evaluate(Checkpoint(2.5))
    other, same = Checkpoint(2.5), Checkpoint()
    toy.score(other)
    toy.score(same)
    assert (len(other.calls), len(same.calls)) == (12, 0)


@pytest.mark.parametrize("name", ["m", "a local folder"])
def test_two_servers_with_one_model_name_are_kept_apart(toy, servers, tiny_path, name):
    first, second = (served(s, tiny_path, model="m" if name == "m" else tiny_path) for s in servers)
    files = [toy.score(spec, subsets=2, dev=2).path for spec in (first, second)]
    assert len(set(files)) == 2
    servers[0].model, servers[1].model = servers[1].model, servers[0].model
    assert [file_used(toy, spec) for spec in (second, first)] == [*map(str, files)]
    before = servers[0].requests
    assert toy.score(first, subsets=2, dev=2).path == files[1]
    assert servers[0].requests - before <= 3 * 8


def test_two_chat_servers_that_write_the_same_few_answers_are_kept_apart(plain, servers):
    plain.save(**GENERATING)
    flags = {"subsets": 2, "dev": 2, "apply_chat_template": True}
    files = [plain.score(served(server), **flags).path for server in (*servers, servers[0])]
    assert files[0] == files[2] != files[1]


def test_a_cache_of_answers_is_refused_to_another_checkpoint(toy):
    toy.evaluate(Checkpoint(), "toy_random", use_cache="answers")
    toy.evaluate(Checkpoint(), "toy_random", use_cache="answers")
    with pytest.raises(UsageError, match="another model that is also called scripted"):
        toy.evaluate(Checkpoint(1), "toy_random", use_cache="answers")


@pytest.mark.parametrize("chat", [False, True])
def test_a_dry_run_sends_a_server_nothing(plain, servers, tiny_path, monkeypatch, chat):
    plain.save(**GENERATING)
    server, flags = servers[0], {"subsets": 3, "apply_chat_template": chat}
    spec = served(server) if chat else served(server, tiny_path, tokenizer_backend="auto")
    compare_spec = plain.compare_spec("mine+influence", flags)
    with monkeypatch.context() as patch:
        # Without a reply, a request of any kind or to any path would end the dry run.
        patch.setattr("requests.Session.request", lambda *_, **__: pytest.fail("It sent a request"))
        costs = estimate(spec, compare_spec).costs
        assert estimate(spec, plain.experiment("shots", "mine+search", flags | {"pool": 12})).costs
    assert all(cost.tokens > 0 and cost.seconds is None for cost in costs)
    assert not plain.compare(spec, "mine+influence", flags).failures
    assert server.requests == sum(cost.requests for cost in costs)
    assert (
        sum(cost.requests for cost in estimate(spec, compare_spec).costs) == 8
    )  # To recognise it.


@pytest.mark.parametrize(
    "argument", [{"think_end_token": "</think>"}, {"max_gen_toks": 3}, {"steering": "hush-hush"}]
)
def test_a_model_argument_that_may_change_the_answers_keeps_runs_apart(plain, argument):
    plain.save(**GENERATING)
    default, changed = (
        ModelSpec("icl-select-test-writer", model_args) for model_args in ({}, argument)
    )
    first = plain.compare(default, "mine+influence").scores[1]
    with pytest.raises(ScoresError, match=f"another {min(argument)} in --model_args"):
        plain.run(changed.model, ["mine+influence"], model_args=argument)
    second = plain.compare(changed, "mine+influence").scores[1]
    assert first.scores.made.runs != second.scores.made.runs
    assert len(list(plain.root.glob("icl_runs/results/*/mine+influence/*.json"))) == 2
    for spec, stored in ((default, first), (changed, second)):
        output = plain.run(spec.model, ["mine+influence"], model_args=dict(spec.model_args))
        assert output["configs"]["mine+influence"]["icl_select"]["score_file"] == str(stored.path)
    files = (path for path in plain.root.glob("icl_runs/**/*") if path.is_file())
    assert not any(b"hush-hush" in path.read_bytes() for path in files)


def test_harmless_arguments_share_a_run(plain):
    plain.save(**GENERATING)
    harmless = {"batch_size": 4, "api_key": "k" * 12, "timeout": 5, "device": "cpu"}
    specs = [ModelSpec("icl-select-test-writer", model_args) for model_args in ({}, harmless)]
    assert len({plain.score(spec).sha256 for spec in specs}) == 1


def test_a_loaded_model_shows_its_think_end_token_only_where_it_generates(plain, tiny_path):
    def run_ids():
        models = (HFLM(tiny_path, device="cpu", think_end_token=end) for end in (None, "</t>"))
        return {plain.score(lm, subsets=2, dev=2).scores.made.runs[0] for lm in models}

    assert len(run_ids()) == 1
    plain.save(**GENERATING)
    assert len(run_ids()) == 2


def test_scores_made_with_a_bos_token_need_one(toy, servers, tmp_path):
    path, tokenizer = save_tiny(tmp_path / "with_bos"), tiny_tokenizer()
    tokenizer.bos_token = "</s>"
    tokenizer.backend_tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        single="</s> $A", special_tokens=[("</s>", 0)]
    )
    tokenizer.save_pretrained(path)
    stored = toy.score(ModelSpec.named(path), subsets=2, dev=2)
    with pytest.raises(ScoresError, match="set add_bos_token=True"):
        file_used(toy, served(servers[0], path, model=path))
    matching = served(servers[0], path, model=path, add_bos_token=True)
    assert file_used(toy, matching) == str(stored.path)
    with pytest.raises(ScoresError, match="BOS"):
        file_used(toy, ModelSpec("hf", {"pretrained": path, "add_bos_token": False}), device="cpu")


def test_other_gen_kwargs_need_their_own_scores_and_the_printed_command_makes_them(plain):
    plain.save(**GENERATING)
    model, task = "icl-select-test-writer", "mine+influence"
    default = plain.score(ModelSpec(model))

    def used(**settings):
        return plain.run(model, [task], **settings)["configs"][task]["icl_select"]["score_file"]

    other = {"max_gen_toks": 2, "until": ["\n", ","]}
    with pytest.raises(ScoresError, match="max_gen_toks was 4 and is now 2") as refused:
        used(gen_kwargs=other)
    assert used(gen_kwargs=other, metadata={"icl_scores": default.path}) == str(default.path)
    assert main(shlex.split(re.search("^    icl-select (.*)", str(refused.value), re.M)[1])) == 0
    assert (
        used(gen_kwargs=other) != used() == used(gen_kwargs="max_gen_toks=4") == str(default.path)
    )


METRIC_CODE = """
import pathlib

def last_word(text):
    return text.split()[{}]

def judge(doc, results):
    labels = (pathlib.Path(__file__).parent / "labels.txt").read_text().split()
    return {{"exact_match": float(last_word(results[0]) == labels[doc["label"]])}}
"""


@pytest.mark.parametrize("change", ["helper", "data file"])
def test_stored_answers_get_their_metric_recomputed_after_a_correction(plain, change):
    def write(index, labels):
        config = {**GENERATING, "filter_list": None, "process_results": "!utils.judge"}
        plain.save(METRIC_CODE.format(index), **config)
        (plain.tasks / "labels.txt").write_text(labels)

    write(*((0, "calm rough") if change == "helper" else (-1, "a b")))
    wrong = plain.compare(WritingLM(), "mine+random")
    assert by_seed(wrong) == {"mine+random": {42: 0, 51: 0}}
    write(-1, "calm rough")
    lm = WritingLM()
    corrected = plain.compare(lm, "mine+random")
    assert lm.calls == []
    assert by_seed(corrected) == by_seed(plain.compare(lm, "mine+random", {"dir": "new"}))
    assert corrected.leaderboard.rows[0].mean > 0.3


def test_a_corrected_helper_outdates_the_scores_and_the_other_rows_of_the_table(plain):
    def write(index):
        config = {**GENERATING, "filter_list": None, "process_results": "!utils.judge"}
        plain.save(METRIC_CODE.format(index), **config)
        (plain.tasks / "labels.txt").write_text("calm rough")

    write(0)
    plain.compare(WritingLM(), "mine+search,mine+influence")
    write(-1)
    with pytest.raises(ScoresError, match="code that computes the metric"):
        plain.run(WritingLM(), ["mine+search"])
    again = plain.compare(WritingLM(), "mine+search")
    assert by_seed(again) == by_seed(plain.compare(WritingLM(), "mine+search", {"dir": "new"}))


def test_a_task_that_samples_is_evaluated_once_for_each_seed(plain, tiny_path):
    sampling = {"until": ["\n"], "max_gen_toks": 1, "do_sample": True, "temperature": 1.0}
    metric_code = "def judge(doc, results):\n    return {'exact_match': len(results[0]) % 2}\n"
    config = {"generation_kwargs": sampling, "filter_list": None, "process_results": "!utils.judge"}
    plain.save(metric_code, **GENERATING | config)
    lm, flags = HFLM(tiny_path, device="cpu", batch_size=20), {"subsets": 2, "dev": 2}
    plain.compare(lm, "mine+search", flags, seeds=3)
    result = json.loads(next(plain.root.glob("icl_runs/results/*/mine+search/*.json")).read_text())
    assert len({evaluation["right"] for evaluation in result["evaluations"].values()}) == 3
    points = plain.study(lm, "shots", "mine+search", seeds=3, num_fewshot=[2, 4]).points
    (search_point,) = (point for point in points if (point.series, point.level) == ("search", "4"))
    assert len(set(search_point.by_seed.values())) > 1


def test_a_search_log_of_format_1_that_had_a_warm_start_is_not_continued(toy, monkeypatch):
    flags = {"task": "toy_search", "subsets": 10}
    cold = toy.score(BiasedLM(), dir="cold", **flags).scores
    toy.score(BiasedLM())
    with monkeypatch.context() as patch:  # Its id then says nothing of how it started.
        patch.setattr("lm_eval_icl_select.scoring.planner._start_of", lambda request: {})
        warm = toy.score(BiasedLM(), warm_start=12, **flags).scores
    assert warm.diagnostics["prompts_from_log"] == 12
    assert toy.score(BiasedLM(), **flags).scores.diagnostics == cold.diagnostics


def test_a_corrected_data_file_of_the_metric_outdates_the_scores(plain):
    plain.save(
        METRIC_CODE.format(-1),
        **{**GENERATING, "filter_list": None, "process_results": "!utils.judge"},
    )
    (plain.tasks / "labels.txt").write_text("rough calm")
    plain.score(WritingLM(), "mine+search")
    plain.run(WritingLM(), ["mine+search"], limit=1)
    (plain.tasks / "labels.txt").write_text("calm rough")
    with pytest.raises(ScoresError, match="another objective"):
        plain.run(WritingLM(), ["mine+search"], limit=1)


def test_a_checkpoints_generation_defaults_are_part_of_its_settings(plain, tiny_path):
    plain.save(**GENERATING)
    lm = HFLM(tiny_path, device="cpu")
    plain.score(lm, "mine+influence", subsets=6, dev=2)
    plain.run(lm, ["mine+influence"], limit=1)
    lm.model.generation_config.repetition_penalty = 1000.0
    with pytest.raises(ScoresError, match="another generation_config"):
        plain.run(lm, ["mine+influence"], limit=1)


def test_two_settings_of_a_subclass_of_hf_are_kept_apart(toy, tiny_path):
    class Scaled(HFLM):
        factor = 1

        def loglikelihood(self, requests, **settings):
            answers = super().loglikelihood(requests, **settings)
            return [(value * self.factor, is_greedy) for value, is_greedy in answers]

    lm = Scaled(tiny_path, device="cpu")
    first = toy.score(lm).scores.identity
    lm.factor = -1
    assert not toy.score(lm).scores.identity.same_as(first)


def test_two_local_writers_that_differ_on_few_rows_are_kept_apart(plain):
    class Writer(WritingLM):
        def __init__(self, odd_text=None):
            super().__init__()
            self.odd_text = odd_text

        def generate_until(self, requests):
            texts = zip(requests, super().generate_until(requests), strict=True)
            return [
                "?" if request.doc["text"] == self.odd_text else text for request, text in texts
            ]

    plain.save(**GENERATING)
    first = plain.score(Writer(), "mine+random").scores.identity
    twentieth = plain.load("mine+random").splits.draw(8, 48, 42, True).dev[20]
    assert plain.score(Writer(), "mine+random").scores.identity.same_as(first)
    assert not plain.score(Writer(twentieth["text"]), "mine+random").scores.identity.same_as(first)


@pytest.mark.parametrize("name", ["api_key", "api-key", "hf_token", "token", "Authorization"])
def test_a_key_in_gen_kwargs_is_refused_without_being_shown(plain, name):
    plain.spec(gen_kwargs={"max_tokens": 5, "max_new_tokens": 5, "stop_token_ids": [1]})
    with pytest.raises(UsageError, match=f"cannot hold {name}") as refusal:
        plain.spec(gen_kwargs={name: "SECRET"})
    assert "SECRET" not in str(refusal.value)
