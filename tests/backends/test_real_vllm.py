"""Both backends against a real vLLM, offline and as a server on the loopback address.

Set ICL_SELECT_VLLM_PYTHON to the Python of an environment that has vLLM and this package's
dependencies. Each test starts vLLM once, which takes about a minute.
"""

import json
import os
import signal
import socket
import subprocess
import time
from contextlib import suppress
from pathlib import Path

import peft
import pytest
import requests
import torch
from lm_eval.api.registry import get_model

from lm_eval_icl_select import ModelSpec
from lm_eval_icl_select.backends.loading import load_model
from tests.support.models import save_tiny, tiny_model
from tests.support.vllm_cases import WINDOW, assert_same, hard_cases, true_results

PYTHON = os.environ.get("ICL_SELECT_VLLM_PYTHON")
pytestmark = pytest.mark.skipif(
    not PYTHON, reason="ICL_SELECT_VLLM_PYTHON does not name a Python that has vLLM"
)
SHAPE = {"hidden_size": 128, "initializer_range": 0.1}  # vLLM's smallest attention head is 32.
ENVIRONMENT = {
    "PYTHONPATH": str(Path(__file__).parents[2]),
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_CPU_KVCACHE_SPACE": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
}
OFFLINE = """
import json, sys
from pathlib import Path
import lm_eval, lm_eval_icl_select
from lm_eval.api.registry import get_model
from vllm.lora.punica_wrapper.punica_cpu import PunicaWrapperCPU

# On a CPU, this fails for the stock request. The adapter has no part in the output layer.
PunicaWrapperCPU.add_lora_logits = lambda *args, **kwargs: None
lm_eval_icl_select.register()
arguments, cases = json.loads(Path("in.json").read_text())
lm, out = get_model("vllm-shared")(**arguments), {}
out["routes"] = lm.routes()
adapter, stock = lm.lora_request, get_model("vllm")._loglikelihood_tokens
for lm.lora_request, variant in ((None, "base"), (adapter, "lora")):
    for name, requests in cases.items():
        lm.computed_tokens = 0
        ours = lm._loglikelihood_tokens(requests, True)
        out[f"{variant} {name}"] = ours, stock(lm, requests, True), lm.computed_tokens
Path("out.json").write_text(json.dumps(out))
"""


@pytest.fixture
def folder(tmp_path):
    return save_tiny(tmp_path / "tiny", **SHAPE)


def test_offline(folder, tmp_path):
    model = tiny_model(**SHAPE)
    settings = peft.LoraConfig(r=8, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    adapted = peft.get_peft_model(tiny_model(**SHAPE), settings).eval()
    adapted.save_pretrained(tmp_path / "lora")
    cases = hard_cases(model)
    arguments = {"pretrained": folder, "dtype": "float32", "enforce_eager": True}
    arguments |= {"max_model_len": WINDOW, "lora_local_path": str(tmp_path / "lora")}
    Path("in.json").write_text(json.dumps([arguments, cases]))
    subprocess.run([PYTHON, "-c", OFFLINE], env=os.environ | ENVIRONMENT, check=True, timeout=900)

    out = json.loads(Path("out.json").read_text())
    assert "trie" in out["routes"]
    for name, case in cases.items():
        for variant in ("base", "lora"):
            assert_same(*out[f"{variant} {name}"][:2])
        assert_same(out[f"base {name}"][0], true_results(model, case))
    base, lora = (torch.tensor(out[f"{variant} labels"][0])[:, 0] for variant in ("base", "lora"))
    assert (base - lora).abs().max() > 0.01
    in_full = sum(len(context) for _, context, _ in cases["labels"])
    assert 260 < out["base labels"][2] < in_full / 10


@pytest.fixture
def url(folder, monkeypatch):
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    # The server applies this to every request that does not override it.
    Path(folder, "generation_config.json").write_text('{"repetition_penalty": 5.0}')
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    flags = f"--host 127.0.0.1 --port {port} --dtype float32 --max-model-len {WINDOW}"
    command = [PYTHON, "-m", "vllm.entrypoints.cli.main", "serve", folder, *flags.split()]
    command += ["--enforce-eager", "--served-model-name", "served"]
    server = subprocess.Popen(command, env=os.environ | ENVIRONMENT, start_new_session=True)
    try:
        url, deadline = f"http://127.0.0.1:{port}", time.monotonic() + 900
        while not is_up(url):
            assert server.poll() is None and time.monotonic() < deadline, "vLLM did not start"
            time.sleep(1)
        yield url
    finally:
        with suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGKILL)
        server.wait()


def is_up(url):
    with suppress(requests.ConnectionError):
        return requests.get(f"{url}/health", timeout=60).ok


def cache_hits(url):
    lines = requests.get(f"{url}/metrics", timeout=60).text.splitlines()
    return sum(
        float(line.split()[-1]) for line in lines if line.startswith("vllm:prefix_cache_hits_t")
    )


def test_as_a_server(url, folder, toy):
    arguments = {"model": "served", "base_url": f"{url}/v1/completions", "max_length": WINDOW}
    arguments |= {"tokenizer": folder, "tokenizer_backend": "huggingface"}
    lm = load_model(ModelSpec("local-completions", {**arguments, "num_concurrent": 8}))
    stock = get_model("local-completions")(**arguments, batch_size=32)
    assert lm.routes() == ["trie"]
    assert lm._engine_state.block_size in (16, 128)
    model = tiny_model(**SHAPE)
    for name, case in hard_cases(model).items():
        before = cache_hits(url)
        ours = lm._loglikelihood_tokens(case, True)
        if name == "labels":
            assert cache_hits(url) - before >= 7 * 256
        assert_same(ours, stock._loglikelihood_tokens(case))
        assert_same(ours, true_results(model, case))

    served = toy.score(ModelSpec("local-completions", arguments), metric="probability").scores
    local = toy.score(ModelSpec.named(folder), metric="probability", dir="local").scores
    assert [example.score for example in served.examples] == pytest.approx(
        [example.score for example in local.examples], abs=1e-4
    )
