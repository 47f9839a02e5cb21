"""The backends that keep an engine's prefix cache, against stand-ins for vLLM and SGLang."""

import logging
import shlex
from array import array

import pytest
from hypothesis import given
from hypothesis import strategies as st
from lm_eval.api.registry import get_model

from lm_eval_icl_select import ModelSpec, estimate
from lm_eval_icl_select.backends import api_client, registry
from lm_eval_icl_select.backends.info import backend_info
from lm_eval_icl_select.backends.loading import load_model
from lm_eval_icl_select.cli import main
from lm_eval_icl_select.engine.vllm_plan import plan_tries
from lm_eval_icl_select.errors import ModelError, UsageError
from lm_eval_icl_select.storage.run_log import read_log
from tests.support import engines
from tests.support.engines import BlockCache
from tests.support.models import save_tiny, tiny_model
from tests.support.plain import GENERATING, Plain
from tests.support.server import ModelServer
from tests.support.vllm_cases import WINDOW, assert_same, hard_cases, true_results

SERVER = "local-completions"
TRIAL_REQUESTS = 4


@pytest.fixture(scope="module")
def cases():
    model = tiny_model()
    return {name: (case, true_results(model, case)) for name, case in hard_cases(model).items()}


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    monkeypatch.setattr(api_client, "RETRY_WAITS", (0,))
    server = ModelServer(tiny_model(), BlockCache(16))
    server.message = "No, in-query"
    yield server
    server.stop()


@pytest.fixture
def arguments(server, tiny_path, tmp_path, monkeypatch):
    """A function from a stock backend's name to its arguments, which also installs the engine."""

    def of(backend, release="0.32.0", **changes):
        if backend == SERVER:
            url = f"http://127.0.0.1:{server.port}/v1/completions?key=in-query"
            named = {"model": "served", "base_url": url, "max_length": WINDOW}
            return {**named, "tokenizer": tiny_path, "tokenizer_backend": "huggingface", **changes}
        if backend == "sglang":
            engines.install_sglang(monkeypatch)
            return {"pretrained": tiny_path, **changes}
        if not (tmp_path / release).exists():
            engines.install_vllm(monkeypatch, tmp_path, release)
        return {"pretrained": tiny_path, "max_model_len": WINDOW, **changes}

    return of


@pytest.fixture
def load(arguments):
    return lambda backend, **changes: load_model(ModelSpec(backend, arguments(backend, **changes)))


def warnings(caplog):
    return [record.getMessage() for record in caplog.records if record.levelno >= logging.WARNING]


def entries_of(path):
    with read_log(path) as log:
        yield from log.first(len(log))


def check(lm, case):
    assert_same(lm._loglikelihood_tokens(case[0], True), case[1])


@pytest.mark.parametrize(
    ("backend", "changes", "routes"),
    [
        ("vllm", {}, ["trie"]),
        ("vllm", {"release": "0.34.0"}, ["trie", "tail"]),
        (SERVER, {"num_concurrent": 4}, ["trie"]),
        ("sglang", {"max_model_len": WINDOW - 1}, ["tail"]),
    ],
)
def test_hard_requests_are_exact_and_use_the_cache(load, server, cases, backend, changes, routes):
    server.repetition_penalty = 50.0
    lm = load(backend, **changes)
    assert lm.routes() == routes
    cache, fraction = server.cache if backend == SERVER else lm.model.cache, {}
    for name, case in cases.items():
        cache.computed = 0
        check(lm, case)
        fraction[name] = cache.computed / sum(len(ids + targets) for _, ids, targets in case[0])
    assert fraction["labels"] < 0.08 and fraction["phrases"] < 0.25
    assert fraction["no context"] <= 1  # A trie of its 40 tokens would cost far more.
    assert fraction["long and short"] < (0.4 if "tail" in routes else 0.7)


def test_the_cases_have_greedy_answers_and_others(cases):
    assert [is_greedy for _, is_greedy in cases["greedy"][1][:4]] == [True, True, False, False]


@given(
    st.lists(st.tuples(*[st.lists(st.integers(0, 2), min_size=1, max_size=5)] * 2), max_size=12),
    st.sampled_from([None, 1, 4]),
    st.booleans(),
)
def test_a_trie_sums_each_token_of_its_own_request(pairs, block_size, has_tail_route):
    def logprob(ids, token):
        return -float(hash((*ids, token)) % 3)

    requests = {i: (array("i", ids), tuple(ending)) for i, (ids, ending) in enumerate(pairs)}
    for trie in plan_tries(requests, block_size, has_tail_route):
        prompts = [trie.prompt(query) for query in trie.queries]
        answers = [{token: logprob(prompt, token) for token in range(3)} for prompt in prompts]
        assert len({*map(tuple, prompts)}) == len(prompts)
        for index, result in trie.results(answers).items():
            ids, ending = pairs[index]
            steps = [(ids + ending[:at], token) for at, token in enumerate(ending)]
            best = [max(logprob(before, token) for token in range(3)) for before, _ in steps]
            values = [logprob(*step) for step in steps]
            assert result == (sum(values), values == best)


def test_one_request_covers_the_labels_of_a_row_or_all_its_choices(load, server, cases):
    offline, served = load("vllm"), load(SERVER)
    offline.routes(), served.routes()
    offline.model.requests.clear()
    offline.computed_tokens = offline.model.cache.computed = server.requests = 0
    check(offline, cases["labels"])
    check(served, cases["phrases"])
    assert (len(offline.model.requests), server.requests) == (8, 4)
    assert offline.computed_tokens == offline.model.cache.computed


@pytest.mark.parametrize("release", ["0.32.0", "0.34.0"])
def test_an_adapter_applies_on_every_route(load, cases, release):
    lm, (requests, base) = (
        load("vllm", release=release, lora_local_path="a"),
        cases["long and short"],
    )
    ours = lm._loglikelihood_tokens(requests, True)
    assert lm.routes()
    assert_same(ours, get_model("vllm")._loglikelihood_tokens(lm, requests, True))
    assert abs(ours[0][0] - base[0][0]) > 1


@pytest.mark.parametrize(
    ("backend", "fault", "reason"),
    [
        ("vllm", "old", "needs vLLM 0.20 or later, and this is 0.19.1"),
        ("vllm", "wrong", "where the stock request gives"),
        (SERVER, "old", "ignores `logprob_token_ids`"),
        (SERVER, 400, "got HTTP 400"),
        (SERVER, {"choices": [{"index": 0, "text": "a"}]}, "got no log-probabilities"),
    ],
)
def test_an_engine_that_fails_the_trial_gets_stock_requests_and_one_line(
    load, server, cases, caplog, monkeypatch, backend, fault, reason
):
    monkeypatch.setattr(engines.LLM, "bias", 0.01)
    if fault == "old":
        server.cache = None
    elif backend == SERVER:
        server.fault = {1: fault}.get
    lm = load(backend, **({"release": "0.19.1"} if (backend, fault) == ("vllm", "old") else {}))
    check(lm, cases["greedy"])
    check(lm, cases["labels"])
    (line,) = warnings(caplog)
    assert f"at the speed of {backend}: " in line and reason in line
    assert not server.pages


@pytest.mark.parametrize("setting", ["off", "hidden", "given"])
def test_without_a_known_cache_no_request_costs_more_than_stock(
    load, server, cases, caplog, setting
):
    server.cache.is_on, server.has_metrics = setting != "off", setting == "off"
    lm = load(SERVER, **({"block_size": 16} if setting == "given" else {}))
    lm.routes()
    server.cache.computed = 0
    check(lm, cases["phrases"])
    in_full = sum(len(ids + targets) for _, ids, targets in cases["phrases"][0])
    assert server.cache.computed <= in_full / (4 if setting == "given" else 1)
    assert len(warnings(caplog)) == (setting != "given")


def test_a_server_can_be_sent_only_the_stock_request(load, server, cases):
    check(load(SERVER, enable_prefix_caching=False), cases["greedy"])
    assert all(payload["echo"] for payload in server.payloads)


def test_failures_are_retried_and_never_show_a_key(arguments, server, cases, caplog):
    lm = get_model(f"{SERVER}-shared")(**arguments(SERVER, max_retries=2))
    server.fault = {1: 429}.get
    assert lm.routes() == ["trie"]
    empty = {"index": 0, "logprobs": {"top_logprobs": [{"token_id:0": None, "token_id:7": -1}]}}
    for fault in (500, {"error": "No, in-query"}, {"choices": [empty]}, {"choices": []}, b"<html>"):
        server.requests, server.fault = 0, {2: fault}.get
        check(lm, cases["labels"])
        server.requests, server.fault = 0, {2: fault, 3: fault}.get
        with pytest.raises(ModelError) as failure:
            check(lm, cases["labels"])
        assert "in-query" not in str(failure.value) + caplog.text
    server.cache = None
    with pytest.raises(ModelError, match="changed during the run"):
        check(lm, cases["labels"])


def test_an_interrupted_run_keeps_its_answers_in_the_cache_file(plain, arguments, server):
    plain.save()
    settings = {"model_args": arguments(SERVER, max_retries=1), "limit": 6, "use_cache": "cache"}
    server.fault = {TRIAL_REQUESTS + 5: 500}.get
    with pytest.raises(ModelError):
        plain.run(f"{SERVER}-shared", ["mine"], num_fewshot=4, **settings)
    server.requests, server.fault = 0, lambda _: None
    for _ in range(2):
        plain.run(f"{SERVER}-shared", ["mine"], num_fewshot=4, **settings)
        assert server.requests == TRIAL_REQUESTS + 2


@pytest.mark.parametrize("backend", ["vllm", SERVER])
@pytest.mark.parametrize("chat", [False, True])
def test_any_lm_eval_task_gives_the_answers_of_stock(plain, arguments, caplog, backend, chat):
    plain.save(doc_to_choice=["calm sea", "calm wind", "rough"])
    settings = {"limit": 3, "num_fewshot": 4, "apply_chat_template": chat}
    ours, stock = (
        plain.run(name, ["mine"], model_args=arguments(backend), **settings)["samples"]["mine"]
        for name in (f"{backend}-shared", backend)
    )
    assert "prefix cache" not in caplog.text
    for row, stock_row in zip(ours, stock, strict=True):
        assert_same(row["filtered_resps"], stock_row["filtered_resps"])


@pytest.mark.parametrize("backend", ["vllm", SERVER])
def test_logs_and_scores_pass_between_a_backend_and_its_twin(toy, arguments, monkeypatch, backend):
    def score(name, dir):
        spec = ModelSpec(name, arguments(backend))
        return toy.score(spec, "toy_search", subsets=2, pool=6, dir=dir).scores

    def logs():
        paths = toy.root.glob("stock/logs/*/*.sqlite")
        return {path: [*entries_of(path)] for path in paths}

    with monkeypatch.context() as without_twins:
        without_twins.setattr(registry, "_WITH_PREFIX_CACHE", {})
        stored, logged = score(backend, "stock"), logs()
    for name in (backend, f"{backend}-shared"):
        assert score(name, "stock").examples == stored.examples
    assert logs() == logged != {}
    score(f"{backend}-shared", "shared")
    for name, dir in ((backend, "shared"), (f"{backend}-shared", "stock")):
        settings = {"model_args": arguments(backend), "limit": 1}
        assert toy.evaluate(name, "toy_search", {"icl_dir": dir}, **settings).n_shot == 4


@pytest.mark.parametrize("backend", [SERVER, f"{SERVER}-shared"])
def test_a_dry_run_sends_nothing(toy, arguments, server, backend):
    named = arguments(SERVER)
    del named["tokenizer_backend"]
    assert estimate(ModelSpec(backend, named), toy.spec()).costs[0].tokens
    assert (server.payloads, server.pages) == ([], [])


def test_a_loaded_server_is_tried_once_and_never_for_generation(toy, arguments, server):
    lm, server.cache = get_model(SERVER)(**arguments(SERVER)), None
    for seed in (1, 2):
        toy.score(lm, subsets=2, score_seed=seed)
    plain = Plain(toy.root, toy.encoder)
    plain.save(**GENERATING)
    plain.score(ModelSpec(f"{SERVER}-shared", arguments(SERVER)), subsets=2)
    assert server.ignored == 1


def test_data_parallel_engines_are_refused_with_advice_that_works(
    toy, arguments, server, tiny_path
):
    named, loaded = arguments("vllm", data_parallel_size=2), get_model("vllm")(**arguments("vllm"))
    loaded.data_parallel_size = 2
    assert load_model(loaded) is loaded  # lm_eval calls it once, so there it is of use.
    for attempt in (
        lambda: get_model("vllm-shared")(**named),
        lambda: toy.score(ModelSpec("vllm", named)),
        lambda: toy.score(loaded),
    ):
        with pytest.raises(UsageError, match="tensor_parallel_size=2") as refusal:
            attempt()
    advice = str(refusal.value).partition("and use ")[2].removesuffix(".")
    advice = advice.replace("MODEL", tiny_path).replace("CONTEXT_WINDOW", str(WINDOW))
    advice = advice.replace("localhost:8000", f"127.0.0.1:{server.port}")
    flags = ["--include_path", str(toy.tasks), "--tasks", "toy_influence", "--subsets", "2"]
    assert main(["score", *shlex.split(advice), *flags]) == 0
    assert "logprob_token_ids" in server.payloads[-1]


def test_sglang_takes_a_chat_template(toy, arguments):
    spec = ModelSpec("sglang", arguments("sglang"))
    assert toy.score(spec, subsets=2, apply_chat_template=True).scores.prompt_format.chat_template


def test_sglang_gets_its_whole_window_and_no_more(load, arguments, tmp_path, caplog):
    assert backend_info(load("sglang")).token_limit <= 512 - 6
    assert backend_info(load("sglang", context_length=512)).token_limit <= 512 - 6
    long = save_tiny(tmp_path / "long", max_position_embeddings=4096)
    assert 4080 < load("sglang", pretrained=long).max_length <= 4096 - 6
    # The stock backend would cut what does not fit the window that it assumes.
    assert load_model(get_model("sglang")(pretrained=long)).max_length == 2048
    assert "add max_model_len=4096" in caplog.text
