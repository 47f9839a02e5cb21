"""`local-completions` against a small server around a tiny model."""

import pytest
from lm_eval.models.openai_completions import LocalCompletionsAPI
from lm_eval.utils import simple_parse_args_string

from lm_eval_icl_select import ModelSpec
from lm_eval_icl_select.backends import api_client
from lm_eval_icl_select.cli import main
from lm_eval_icl_select.errors import ModelError, ScoresError, UsageError
from lm_eval_icl_select.storage.run_log import read_log
from tests.support.models import tiny_model
from tests.support.plain import GENERATING
from tests.support.server import REFERENCE_REQUESTS, ModelServer

SECRETS = ("in-login", "in-path", "in-query", "in-argument", "in-environment")


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setattr(api_client, "RETRY_WAITS", (0.2,))
    server = ModelServer(tiny_model())
    server.message = f"Wrong key: {' '.join(SECRETS)}"
    yield server
    server.stop()


@pytest.fixture
def model_args(server, tiny_path, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "in-environment")
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    url = f"http://me:in-login@127.0.0.1:{server.port}/in-path/v1/completions?key=in-query"
    return (
        f"model=served,base_url={url},auth_token=in-argument,max_retries=1,"
        f"tokenizer={tiny_path},tokenizer_backend=huggingface"
    )


@pytest.mark.parametrize(
    ("mode", "message"),
    [
        (None, "Add your own base_url, auth_token"),
        ("no echo", "ignores `echo`"),
        (401, "401"),
        ({"error": f"Wrong key: {' '.join(SECRETS)}"}, "Wrong key: ***"),
    ],
)
def test_no_key_reaches_a_file_a_path_or_a_message(toy, server, model_args, capsys, mode, message):
    server.fault = lambda number: mode if number > 1 else None
    flags = ["--include_path", str(toy.tasks), "--tasks", "toy_influence", "--subsets", "4"]
    code = main(["score", "-M", "local-completions", "-a", model_args, "-b", "16", *flags])
    printed = "".join(capsys.readouterr())
    assert (code == 0) == (mode is None)
    assert message in printed
    files = [path for path in toy.root.glob("icl_runs/**/*") if path.is_file()]
    assert files
    written = printed + "".join(f"{path}{path.read_bytes()}" for path in files)
    assert not [secret for secret in SECRETS if secret in written]


@pytest.mark.parametrize("slip", ["model=served api_key=slipped", "api_key slipped model=served"])
def test_a_missing_comma_is_refused_without_quoting_it(toy, server, model_args, capsys, slip):
    arguments = model_args.replace("model=served", slip)
    flags = ["--include_path", str(toy.tasks), "--tasks", "toy_influence"]
    for action in ("score", "compare"):
        assert main([action, "-M", "local-completions", "-a", arguments, *flags]) == 1
    printed = "".join(capsys.readouterr())
    assert printed.count("with a comma between them") == 2
    assert "slipped" not in printed
    assert not [path for path in toy.root.glob("icl_runs/**/*") if path.is_file()]


def test_an_evaluation_keeps_a_stray_key_out_of_its_config(toy, model_args):
    arguments = model_args.replace("model=served", "model=served api_key=slipped")
    metadata = simple_parse_args_string(arguments)
    output = toy.evaluate(
        "local-completions", "toy_random", metadata, model_args=arguments, limit=1
    ).output
    assert not [key for key in (*SECRETS, "slipped") if key in str(output["configs"])]


def test_a_loaded_model_that_cannot_connect_keeps_its_key(toy, server, model_args):
    lm = LocalCompletionsAPI.create_from_arg_string(model_args)
    server.stop()
    with pytest.raises(ModelError, match=r"url: /\*\*\*/v1/completions") as failure:
        toy.score(lm)
    assert not [secret for secret in SECRETS if secret in str(failure.value)]


def test_the_command_in_an_evaluation_error_names_the_backend_and_no_key(toy, model_args):
    metadata = simple_parse_args_string(model_args)
    with pytest.raises(ScoresError, match="--model local-completions") as missing:
        toy.evaluate("local-completions", metadata=metadata, model_args=model_args)
    assert not [secret for secret in SECRETS if secret in str(missing.value)]


def test_a_served_model_uses_the_scores_that_hf_made(toy, tiny_path, model_args):
    flags = ["--include_path", str(toy.tasks), "--tasks", "toy_maxig"]
    assert main(["score", "-a", f"pretrained={tiny_path}", *flags]) == 0
    served = model_args.replace("model=served", f"model={tiny_path}")
    evaluation = toy.evaluate("local-completions", "toy_maxig", model_args=served, limit=1)
    assert evaluation.record["scored_model"] == "tiny"


@pytest.fixture
def served(server, tiny_path, monkeypatch):
    def spec(backend="local-completions", **arguments):
        url = f"http://127.0.0.1:{server.port}/v1/completions"
        tokenizer_args = {"tokenizer": tiny_path, "tokenizer_backend": "huggingface"}
        tokenizer_args = tokenizer_args if backend == "local-completions" else {}
        return ModelSpec(
            backend, {"model": "served", "base_url": url, **tokenizer_args, **arguments}
        )

    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    return spec


def influences(toy, model, **flags):
    scores = toy.score(model, subsets=6, metric="probability", **flags).scores
    return {example.id: example.score for example in scores.examples}


def test_limits_errors_and_a_restart_change_no_score(toy, server, served, tiny_path):
    server.fault = {3: 429, 4: 429, 20: 500, 41: 503, 60: "restart"}.get
    local = influences(toy, ModelSpec("hf", {"pretrained": tiny_path}), dir="local")
    assert influences(toy, served()) == pytest.approx(local, abs=1e-4)
    assert server.requests >= 6 * 16 + 5
    assert server.max_waiting > 1


@pytest.mark.parametrize("fault", [500, "no echo"])
def test_a_server_that_stays_broken_loses_only_the_subset_in_hand(toy, server, served, fault):
    server.fault = lambda number: fault if number > REFERENCE_REQUESTS + 4 * 16 else None
    with pytest.raises(ModelError):
        influences(toy, served(max_retries=1))
    with read_log(next(toy.root.glob("icl_runs/logs/*/*.sqlite"))) as log:
        assert len(log) == 4
    server.fault = lambda _: None
    resumed = influences(toy, served())
    assert resumed == pytest.approx(influences(toy, served(), dir="whole"), abs=1e-4)


def test_a_failed_request_is_logged_without_its_key(toy, server, served, caplog, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "in-environment")
    server.fault, server.message = {3: 500}.get, "Busy for Bearer in-environment"
    influences(toy, served())
    assert "Bearer ***" in caplog.text
    assert "in-environment" not in caplog.text


def test_replies_that_lack_their_last_token_are_refused_however_long_the_choices(
    toy, server, served
):
    toy.config["doc_to_choice"] = ["calm sea and sun", "rough wind and rain"]
    toy.save()
    server.fault = lambda _: "short"
    with pytest.raises(ModelError, match="leaves a token out"):
        influences(toy, served())


def test_one_reply_with_no_echo_among_good_ones_is_not_used(toy, server, served):
    server.fault = {5: "no echo"}.get
    with pytest.raises(ModelError, match="echo"):
        influences(toy, served())


@pytest.mark.parametrize("chat", [False, True])
def test_a_chat_only_api_is_told_what_it_can_score(plain, served, chat):
    with pytest.raises(UsageError, match="can score a generate_until task"):
        plain.score(served("local-chat-completions"), "mine+search", apply_chat_template=chat)


def test_a_chat_only_api_scores_a_generating_task(plain, served):
    plain.save(**GENERATING)
    model = served("local-chat-completions")
    scores = plain.score(model, "mine+search", subsets=4, apply_chat_template=True).scores
    assert len(scores.ordered_set) == 4
    assert 0 < scores.examples[0].score < 1
