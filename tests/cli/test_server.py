"""`local-completions` against a stand-in server on the loopback address."""

import json
import threading
import zlib
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from lm_eval.utils import simple_parse_args_string

from lm_eval_icl_select.cli import main
from lm_eval_icl_select.errors import ScoresError

SECRETS = ("in-login", "in-query", "in-argument", "in-environment")


class Completions(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if self.server.mode == "refuses":
            return self.reply(401, {"error": f"Wrong key: {' '.join(SECRETS)}"})
        choices = []
        for index, prompt in enumerate(request["prompt"]):
            value = -1 - zlib.crc32(str(prompt).encode()) / 2**32
            values = [value] * (1 if self.server.mode == "ignores echo" else len(prompt) + 1)
            logprobs = {"token_logprobs": values, "top_logprobs": [{"x": 0}] * len(values)}
            choices.append({"index": index, "logprobs": logprobs})
        return self.reply(200, {"choices": choices})

    def reply(self, status, body):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def log_message(self, *args):
        pass


@pytest.fixture
def server():
    with HTTPServer(("127.0.0.1", 0), Completions) as server:
        server.mode = "works"
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def model_args(server, tiny_path, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "in-environment")
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    url = f"http://me:in-login@127.0.0.1:{server.server_port}/v1/completions?key=in-query"
    return (
        f"model=served,base_url={url},auth_token=in-argument,max_retries=1,"
        f"tokenizer={tiny_path},tokenizer_backend=huggingface"
    )


@pytest.mark.parametrize(
    ("mode", "message"),
    [
        ("works", "Add your own base_url, auth_token"),
        ("ignores echo", "ignores `echo`"),
        ("refuses", "401"),
    ],
)
def test_no_key_reaches_a_file_a_path_or_a_message(toy, server, model_args, capsys, mode, message):
    server.mode = mode
    flags = ["--include_path", str(toy.tasks), "--tasks", "toy_influence", "--subsets", "4"]
    code = main(["score", "-M", "local-completions", "-a", model_args, "-b", "16", *flags])
    printed = "".join(capsys.readouterr())
    assert (code == 0) == (mode == "works")
    assert message in printed
    files = [path for path in toy.root.glob("icl_runs/**/*") if path.is_file()]
    assert files
    written = printed + "".join(f"{path}{path.read_bytes()}" for path in files)
    assert not [secret for secret in SECRETS if secret in written]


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
