"""Counts and budgets on a paid API, checked against what a server on loopback has billed."""

import json
import re
import sqlite3
import zlib
from contextlib import closing

import pytest

from lm_eval_icl_select import ModelSpec, estimate, score
from lm_eval_icl_select.backends import api_client, billing
from lm_eval_icl_select.cli import main
from lm_eval_icl_select.core.usage import Usage
from lm_eval_icl_select.errors import ModelError, UsageError
from lm_eval_icl_select.scoring import planner
from tests.support.models import ScriptedLM, tiny_model
from tests.support.plain import GENERATING
from tests.support.server import REFERENCE_REQUESTS, ChatServer, ModelServer
from tests.support.toy import LABELS

CHAT = {"apply_chat_template": True, "subsets": None}


@pytest.fixture
def server(plain, monkeypatch):
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    monkeypatch.setattr(api_client, "RETRY_WAITS", (0,))
    plain.save(**GENERATING)
    server = ChatServer(lambda prompt: "It is " + LABELS[zlib.crc32(prompt.encode()) % 2])
    yield server
    server.stop()


def api(server, backend="local-chat-completions", **arguments):
    url = f"http://127.0.0.1:{server.port}/v1/completions"
    return ModelSpec(backend, {"model": "paid", "base_url": url, "num_concurrent": 4, **arguments})


def search(plain, server, **flags):
    return plain.score(api(server), "mine+search", **{**CHAT, **flags}).scores


def test_the_counts_are_the_servers_and_a_dry_run_predicts_them(plain, server, capsys):
    arguments = f"model=paid,base_url={api(server).model_args['base_url']}"
    command = ["score", "-M", "local-chat-completions", "-a", arguments, "-t", "mine+influence"]
    command += ["--include_path", str(plain.tasks), "--apply_chat_template", "--num_fewshot", "4"]
    command += ["--pool", "12", "--dev", "8", "--budget", "45req"]
    assert main([*command, "--dry_run"]) == 0
    whole, capped = re.findall(r"Total +(\S+) +(\S+) +(\S+)", capsys.readouterr().out)
    assert (whole[0], capped[0], server.requests) == ("728", "40", 0)
    assert main(command) == 0
    printed = " ".join("".join(capsys.readouterr()).split())
    assert f"used 40 requests and {server.tokens:,} tokens ({server.input_tokens:,} in" in printed
    assert "using 32 requests and" in printed
    assert int(capped[1].replace(",", "")) == pytest.approx(server.input_tokens, rel=0.5)


def test_batches_and_repeats_are_counted_as_the_server_counts_them(plain, server):
    plain.save(repeats=2)
    model = api(server, "local-completions", tokenizer_backend="none", batch_size=5)
    plain.score(model, subsets=2)
    requests, tokens = server.billed, server.tokens
    before = plain.score(model, subsets=2).scores.made
    recognition = server.billed - requests, server.tokens - tokens
    assert (before.requests, before.tokens) == (requests - 2, tokens - recognition[1])
    assert (recognition[0], before.requests, before.estimated_requests) == (2, 2 * 4, None)
    assert estimate(model, plain.spec(subsets=3)).costs[1].requests == 4


def test_each_choice_is_a_request_to_a_completions_server(toy, tiny_path, monkeypatch):
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    server = ModelServer(tiny_model())
    model = api(server, "local-completions", tokenizer=tiny_path, tokenizer_backend="huggingface")
    made = toy.score(model, budget="50req").scores.made
    server.stop()
    assert (made.subsets, made.requests) == (2, 2 * 8 * 2)
    assert made.requests < server.requests + server.ignored <= 50


@pytest.mark.parametrize("states_usage", [True, False])
def test_a_token_budget_is_never_passed_and_a_repeat_only_recognises(plain, server, states_usage):
    server.states_usage, budget = states_usage, 24_000 if states_usage else 50_000
    scores = search(plain, server, budget=budget)
    assert (0.6 if states_usage else 0.05) * budget < server.tokens <= budget
    assert scores.made.requests == server.billed - REFERENCE_REQUESTS
    assert ("about" in scores.summary) != states_usage
    assert scores.made.tokens == pytest.approx(server.tokens, rel=0.4)
    billed = server.billed
    assert search(plain, server, budget=scores.flags["budget"]) == scores
    assert server.billed == billed + REFERENCE_REQUESTS


def test_a_larger_budget_extends_a_search_and_includes_what_the_first_cost(plain, server):
    first = search(plain, server, budget="90req")
    assert 60 < server.billed <= 90
    second = search(plain, server, budget="180req")
    assert first.made.requests < second.made.requests == server.billed - 2 * REFERENCE_REQUESTS
    assert second.made.requests <= 180 - REFERENCE_REQUESTS
    assert "gain" in second.diagnostics
    _, again = estimate(api(server), plain.spec("mine+search", **CHAT, budget="180req")).costs
    assert again.within_budget.requests == 0


def test_refused_requests_are_free_and_empty_replies_are_not(plain, server):
    server.fault = lambda number: {0: 429, 1: "empty"}.get(number % 5) if number > 8 else None
    made = plain.score(api(server, num_concurrent=1), **CHAT, budget="49req").scores.made
    assert server.requests > server.billed == 49 == made.requests + REFERENCE_REQUESTS
    plain.score(api(server, num_concurrent=1), **CHAT, budget="49req")
    assert server.billed <= 49 + 2 * REFERENCE_REQUESTS


def test_a_step_that_failed_halfway_counts_when_the_run_resumes(plain, server):
    server.fault = lambda number: 500 if number > REFERENCE_REQUESTS + 13 else None
    with pytest.raises(ModelError):
        plain.score(api(server, max_retries=1), **CHAT, budget="40req")
    server.fault = lambda _: None
    made = plain.score(api(server), **CHAT, budget="40req").scores.made
    assert (made.subsets, made.requests) == (3, 3 * 8 + 5)
    assert made.requests == server.billed - 2 * REFERENCE_REQUESTS


def test_a_hidden_system_prompt_does_not_break_a_token_budget(plain, server):
    server.hidden_tokens = 900
    plain.score(api(server), **CHAT, budget=45_000)
    assert 20_000 < server.tokens <= 45_000


@pytest.mark.parametrize("small", ["20req", "500"])
def test_a_budget_that_is_too_small_sends_nothing_and_names_one_that_works(plain, server, small):
    def run(budget):
        flags = {**CHAT, "subsets": 6, "budget": budget}
        return score(api(server), plain.spec("mine+search,mine+influence", **flags))

    with pytest.raises(UsageError, match="too small") as refusal:
        run(small)
    assert server.requests == 0
    amount, unit = re.search(r"Give --budget (\d+)(req)?", str(refusal.value)).groups("")
    assert len(run(amount + unit)) == 2
    assert (server.billed if unit else server.tokens) <= int(amount)


def test_the_budget_of_a_comparison_covers_its_evaluations(plain, server):
    def compare(budget):
        return plain.compare(api(server), "mine+search", {**CHAT, "budget": budget}, limit=10)

    with pytest.raises(UsageError, match="30 for the evaluations"):
        compare("60req")
    assert server.requests == 0
    done = compare("120req")
    assert (len(done.leaderboard.rows), done.failures) == (2, [])
    assert 90 < (billed := server.billed) <= 120
    compare("120req")
    assert server.billed == billed + REFERENCE_REQUESTS


def test_a_request_budget_covers_a_whole_study_on_a_local_model(toy):
    lm = ScriptedLM()
    toy.study(lm, "top", scoring={"budget": "400req"}, count=2, seeds=2, limit=5)
    assert 350 < len(lm.contexts) + REFERENCE_REQUESTS <= 400


def test_a_search_that_an_older_release_logged_keeps_its_prompt_and_resumes(plain, server):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(planner, "_is_text_api", lambda _: False)
        old = search(plain, server, subsets=6)
    path = next(plain.root.glob("icl_runs/logs/*/*.sqlite"))
    with closing(sqlite3.connect(path)) as log, log:
        for number, body in log.execute("SELECT * FROM measurements").fetchall():
            entry = json.loads(zlib.decompress(body)) | {"tokens": 0, "usage": None}
            body = zlib.compress(json.dumps(entry).encode())
            log.execute("UPDATE measurements SET body = ? WHERE number = ?", (body, number))
    billed, new = server.billed, search(plain, server, subsets=6)
    assert server.billed == billed + REFERENCE_REQUESTS
    assert (new.made.runs, new.ordered_set) == (old.made.runs, old.ordered_set)
    assert new.made.tokens and new.made.estimated_requests == new.made.requests == old.made.requests
    longer = search(plain, server, subsets=9)
    assert longer.made.runs == old.made.runs and longer.made.requests > old.made.requests


@pytest.mark.parametrize(
    ("usage", "counts"),
    [
        ({"input_tokens": 3, "cache_read_input_tokens": 7, "output_tokens": 2}, (10, 2)),
        ({"prompt_tokens": 10, "completion_tokens": 2, "total_tokens": 50}, (10, 40)),
        ({"prompt_tokens": 0, "completion_tokens": 0}, None),
        ({"prompt_tokens": "ten"}, None),
    ],
)
def test_each_providers_usage_is_read(usage, counts):
    read = billing.reported(Usage(1), {"usage": usage})
    assert (read and (read.input_tokens, read.output_tokens)) == counts


def test_auto_keeps_all_its_runs_within_one_cap(plain, server):
    scores = plain.score(api(server), "mine+auto", budget="300req", **CHAT).scores
    assert server.requests == scores.made.requests + REFERENCE_REQUESTS <= 300
    assert len(scores.strategies) == 5
