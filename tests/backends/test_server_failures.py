"""A server's failure is never an answer, and what works in stock lm-eval works here."""

import asyncio
from types import SimpleNamespace

import pytest
from lm_eval.api.instance import Instance
from lm_eval.api.registry import get_model
from lm_eval.models.api_models import JsonChatStr

from lm_eval_icl_select import ModelSpec
from lm_eval_icl_select.backends import api_client
from lm_eval_icl_select.backends.api_client import RETRY_WAITS
from lm_eval_icl_select.backends.loading import load_model, with_defaults
from lm_eval_icl_select.backends.requests import respond
from lm_eval_icl_select.errors import ModelError, ScoresError
from lm_eval_icl_select.storage.run_log import read_log
from tests.support.models import tiny_model
from tests.support.plain import GENERATING, Plain, WritingLM
from tests.support.server import REFERENCE_REQUESTS, ModelServer

CHAT, COMPLETIONS = "local-chat-completions", "local-completions"
ERROR = {"error": {"message": "Overloaded"}}


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    monkeypatch.setattr(api_client, "RETRY_WAITS", (0,))
    server = ModelServer(tiny_model())
    yield server
    server.stop()


@pytest.fixture
def spec(server, tiny_path):
    def spec_of(backend=COMPLETIONS, **arguments):
        defaults = {"model": "served", "base_url": f"http://127.0.0.1:{server.port}/v1/completions"}
        if backend == COMPLETIONS:
            defaults |= {"tokenizer": tiny_path, "tokenizer_backend": "huggingface"}
        return ModelSpec(backend, {**defaults, **arguments})

    return spec_of


@pytest.fixture
def load(spec):
    def loaded(backend=COMPLETIONS, **arguments):
        return get_model(backend)(**spec(backend, **{"max_retries": 2, **arguments}).model_args)

    return loaded


def reply(text, reason="stop", **message):
    """In the formats of both chat and completions."""
    choice = {"text": text, "message": {"content": text, **message}, "finish_reason": reason}
    return {"choices": [{"index": 0, **choice}]}


def generated(lm):
    context = "Sea" if lm.tokenizer else JsonChatStr('[{"role": "user", "content": "Sea"}]')
    return respond(lm, [[Instance("generate_until", {}, (context, {}), 0, ("t", 0, 1))]])[0][0][0]


def responses(output, task="mine+random"):
    return [sample["resps"] for sample in output["samples"][task]]


@pytest.mark.parametrize("backend", [CHAT, COMPLETIONS])
@pytest.mark.parametrize("concurrent", [1, 4])
def test_a_reply_with_no_answer_is_retried_and_then_an_error(server, load, backend, concurrent):
    lm = load(backend, num_concurrent=concurrent)
    expected = generated(lm)
    for body in (
        ERROR,
        {},
        [],
        {"object": "error", "message": "Overloaded"},
        {"choices": []},
        {"choices": None},
        {"choices": [{"index": 0}]},
        {"choices": [{"text": "a", "message": {"content": "a"}}]},
        reply(None),
        reply("It i", "error"),
        b"<html>Bad gateway</html>",
        b"null",
    ):
        server.requests, server.fault = 0, {1: body}.get
        assert generated(lm) == expected, body
        server.requests, server.fault = 0, {1: body, 2: body}.get
        with pytest.raises(ModelError, match="The server's reply"):
            generated(lm)


@pytest.mark.parametrize(
    "body",
    [
        reply(""),
        reply(None, "length"),
        reply(None, "content_filter"),
        reply(None, reasoning_content="Let me think"),
    ],
)
def test_an_answer_that_is_really_empty_is_kept(server, load, body):
    server.fault = lambda _: body
    assert (generated(load(CHAT)), server.requests) == ("", 1)


def test_scoring_logs_no_failure(plain, server, spec):
    plain.save(**GENERATING)
    server.fault = lambda number: ERROR if number > REFERENCE_REQUESTS + 2 * 8 + 3 else None
    with pytest.raises(ModelError, match="Overloaded"):
        plain.score(spec(CHAT), "mine+influence", apply_chat_template=True)
    with read_log(next(plain.root.glob("icl_runs/logs/*/*.sqlite"))) as log:
        assert len(log) == 2


@pytest.mark.parametrize("fault", ["short", "long", ERROR])
def test_compare_and_lm_eval_refuse_a_bad_reply_and_keep_nothing(plain, server, load, fault):
    plain.save(doc_to_choice=["calm sea and sun", "rough wind and rain"])
    server.fault = lambda _: fault
    done = plain.compare(load(), "mine+random", limit=2)
    assert (len(done.failures), done.leaderboard.rows) == (1, [])
    with pytest.raises(ModelError):
        plain.run(load(num_concurrent=4), ["mine+random"], limit=2, use_cache="cache")
    server.fault = lambda _: None
    expected = responses(plain.run(load(), ["mine+random"], limit=2))
    assert responses(plain.run(load(), ["mine+random"], limit=2, use_cache="cache")) == expected


def test_calibrating_one_task_leaves_the_task_before_it_checked(toy, server, load):
    for task in ("toy_random", "toy_maxig"):
        toy.score(load(), task, pool=4)
    tasks, calibrate = ["toy_random", "toy_maxig"], {"icl_calibrate": True}
    server.requests = 0
    Plain.run(toy, load(), tasks, calibrate, limit=2)
    # The last eight requests are those of the evaluation itself, four for each task.
    server.requests, server.fault = 0, {server.requests - 6: "long"}.get
    with pytest.raises(ModelError, match="more tokens"):
        Plain.run(toy, load(), tasks, calibrate, limit=2)


def test_the_cache_serves_checked_answers_and_no_others(plain, server, load):
    plain.save(**GENERATING)
    settings = {"limit": 3, "use_cache": "cache", "apply_chat_template": True, "num_fewshot": 0}
    server.fault = lambda _: ERROR
    assert responses(plain.run(load(CHAT), ["mine"], **settings), "mine")[0] == [[""]]

    server.requests, server.fault = (
        0,
        lambda number: ERROR if number > REFERENCE_REQUESTS + 2 else None,
    )
    with pytest.raises(ModelError, match="Overloaded"):
        plain.run(load(CHAT), ["mine+random"], **settings)
    server.requests, server.fault = 0, lambda _: None
    for runs in (1, 2):
        answers = responses(plain.run(load(CHAT), ["mine+random"], **settings))
        assert all(answer[0][0].startswith("It is") for answer in answers)
        assert server.requests == runs * REFERENCE_REQUESTS + 1


def test_other_tasks_get_the_stock_backend_during_and_after_a_run_of_ours(plain, server, load):
    plain.save(**GENERATING)
    lm, settings = load(CHAT), {"limit": 1, "apply_chat_template": True}
    server.fault = lambda number: ERROR if number > 1 else None
    both = plain.run(lm, ["mine", "mine+random"], **settings)
    assert responses(both, "mine")[0] == [[""]] != responses(both)[0]
    assert "generate_until" not in vars(lm)
    with pytest.raises(ScoresError):
        plain.run(lm, ["mine+random", "mine+search"], **settings)
    assert responses(plain.run(lm, ["mine"], **settings), "mine")[0] == [[""]]


def test_a_backend_that_gives_none_for_a_text_is_refused(plain):
    class Failing(WritingLM):
        def generate_until(self, requests):
            return [None, *super().generate_until(requests[1:])]

    plain.save(**GENERATING)
    with pytest.raises(ModelError, match="failed on 1 of"):
        plain.score(Failing(), "mine+influence")
    with pytest.raises(ModelError, match="failed on 1 of 2"):
        plain.run(Failing(), ["mine+random"], limit=2)


@pytest.mark.parametrize("batch_size", [1, 3])
def test_concurrent_requests_are_those_that_stock_sends_one_by_one(server, load, batch_size):
    requests = [
        Instance("generate_until", {}, ("sea " * length, {"until": [stop]}), 0, ("t", 0, 1))
        for length in range(1, 6)
        for stop in "\n."
    ]
    stock = load().generate_until(requests)
    stops = {str(payload["stop"]) for payload in server.payloads}
    server.payloads.clear()
    assert respond(load(num_concurrent=16, batch_size=batch_size), [requests]) == [
        [[text] for text in stock]
    ]
    assert {str(payload["stop"]) for payload in server.payloads} == stops
    assert all("</s>" in stop for stop in stops)


def test_scoring_works_inside_an_event_loop(toy, server, spec):
    async def notebook_cell():
        return toy.score(spec(), subsets=3)

    assert asyncio.run(notebook_cell()).scores.made.complete
    assert server.max_waiting > 1


def test_scoring_goes_through_a_proxy(toy, server, spec, monkeypatch):
    proxy = ModelServer(server.model)  # It answers for the server behind it.
    for name in ("HTTP_PROXY", "http_proxy"):
        monkeypatch.setenv(name, f"http://127.0.0.1:{proxy.port}")
    for name in ("NO_PROXY", "no_proxy"):
        monkeypatch.delenv(name, raising=False)
    try:
        toy.score(spec(), subsets=3)
    finally:
        proxy.stop()
    assert (server.requests, proxy.requests) == (0, REFERENCE_REQUESTS + 3 * 16)
    assert proxy.max_waiting > 1


@pytest.fixture
def waits(monkeypatch):
    waits = []
    stopped = SimpleNamespace(is_set=lambda: False, set=lambda: None, wait=waits.append)
    monkeypatch.setattr(api_client, "threading", SimpleNamespace(Event=lambda: stopped))
    monkeypatch.setattr(api_client, "time", SimpleNamespace(time=lambda: 0))
    return waits


@pytest.mark.parametrize(
    ("header", "seconds"),
    [("60", 60), ("7.5", 7.5), ("Thu, 01 Jan 1970 00:00:45 GMT", 45), ("9999", 120), ("soon", 0)],
)
def test_a_rate_limit_is_waited_out_for_as_long_as_the_server_asks(
    server, load, waits, header, seconds
):
    server.fault, server.message, server.headers = {1: 429}.get, "Slow", {"Retry-After": header}
    assert generated(load(CHAT)).startswith("It is")
    assert waits == [seconds]


@pytest.mark.parametrize("backend", [CHAT, "openai-chat-completions"])
def test_the_default_retries_outlast_a_limit_of_one_minute(
    server, spec, waits, monkeypatch, backend
):
    monkeypatch.setenv("OPENAI_API_KEY", "made-up")
    monkeypatch.setattr(api_client, "RETRY_WAITS", RETRY_WAITS)
    server.fault, server.message = lambda _: 429 if sum(waits) <= 60 else None, "Slow"
    assert generated(load_model(with_defaults(spec(backend)))).startswith("It is")
