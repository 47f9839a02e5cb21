"""No key is shown, and nothing harmless is hidden."""

import inspect
import shlex

import pytest
from lm_eval._cli.utils import key_val_to_dict, try_parse_json
from lm_eval.api.registry import get_model
from lm_eval.models.api_models import TemplateAPI

from lm_eval_icl_select._util.redaction import (
    public_arguments,
    redact,
    runs_into_another_argument,
    without_url_credentials,
)
from lm_eval_icl_select.core.shell import ModelSpec, command

KEY = "plum4tree"
LONG_KEY = "Zq81mmVt03LwPx7aNc5Rk2Ju"


@pytest.mark.parametrize(
    "arguments",
    [
        {"base_url": f"http://host:8000/{KEY}/v1/completions"},
        {"base_url": f"https://host/v1/completions/{KEY}"},
        {"base_url": f"https://host/v1/completions;key={KEY}"},
        {"base_url": f"https://host/v1/models/{LONG_KEY}/completions"},
        {"base_url": f"https://me:ab/{KEY}@host/v1"},
        {"base_url": f"host:8000/{KEY}/v1"},
        {"base_url": f"http://host/v1 api_key={KEY}"},
        *({"model": f"m{gap}api_key={KEY}"} for gap in (" ", ";", "&", "\n", ".", "", "\uff0c")),
        {"model": f"m api_key: {KEY}"},
        {"model": f"m --api-key {KEY}"},
        {"model": f"m unheard_of={KEY}"},
        {"model": f"m {LONG_KEY}"},
        {"model": f"m/{LONG_KEY}", "auth_token": LONG_KEY},
        {"max_length": f"512 token={KEY}"},
        {"chat_template_args": {"effort": "low", "api_key": KEY}},
        {f"api_key {KEY} model": "m"},
        {LONG_KEY: ""},
    ],
)
def test_a_key_is_neither_printed_nor_quoted(arguments):
    printed = command("lm_eval", ModelSpec("local-completions", arguments), {})
    key = KEY if KEY in str(arguments) else LONG_KEY
    assert key not in printed + redact(f"Sent {arguments}. Unknown key '{key}'.", arguments)
    assert "Add your own" in printed


@pytest.mark.parametrize(
    "value",
    [
        "http://host:8000/v1/completions",
        "https://[::1]:8000/api/v1/chat/completions",
        "https://host/openai/deployments/team-gpt-4o/chat/completions",
        "owner/Some-Model-3.1-8B-Instruct",
        "sk-team/hf_checkpoint_of_last_week",
        "/runs/lr=0.001/epoch=3-step=500",
        "/runs/max_token=512/monkey=1",
        "Llama 3 8B",
        "qwen3:8b",
        "0123456789abcdef0123456789abcdef01234567",
    ],
)
def test_an_ordinary_value_is_kept(value, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "qwen3:8b")
    assert without_url_credentials(value) == value
    assert (
        public_arguments({"base_url" if "://" in value else "model": value}).popitem()[1] == value
    )
    assert not runs_into_another_argument("model", value)


def test_a_folder_that_exists_is_no_typing_slip(tmp_path):
    folder = str(tmp_path / "lr=1 seed=2")
    assert runs_into_another_argument("pretrained", folder)
    (tmp_path / "lr=1 seed=2").mkdir()
    assert not runs_into_another_argument("pretrained", folder)
    assert without_url_credentials(folder) == folder


def test_a_providers_key_is_known_by_its_form():
    assert without_url_credentials(f"sk-proj-{LONG_KEY}") == "***"
    assert redact(f"Bad token hf_{LONG_KEY}", {}) == "Bad token ***"


def test_a_link_in_a_message_stays_whole():
    message = "See https://example.org/manual/troubleshooting for help"
    assert redact(message, {"base_url": f"http://host/{KEY}/v1"}) == message


def test_every_named_argument_of_the_backends_is_shown_but_the_credentials():
    backends = [TemplateAPI, *map(get_model, ("hf", "sglang", "local-chat-completions"))]
    names = {name for backend in backends for name in inspect.signature(backend).parameters}
    hidden = names - public_arguments(dict.fromkeys(names)).keys()
    assert hidden == {"auth_token", "header", "kwargs"}


@pytest.mark.parametrize("end", ["</think>", "\n\n", "128", 128])
def test_a_printed_command_gives_the_same_arguments(end):
    arguments = {"pretrained": "m", "think_end_token": end, "max_gen_toks": 64}
    (printed,) = command("lm_eval", ModelSpec("hf", arguments), {}).splitlines()
    parsed = try_parse_json(shlex.split(printed)[-1])
    assert (parsed if isinstance(parsed, dict) else key_val_to_dict(parsed)) == arguments


def test_an_argument_that_a_flags_file_has_no_value_for_is_asked_for():
    printed = command("lm_eval", ModelSpec("vllm", {"max_gen_toks": None}), {})
    assert "None" not in printed
    assert "Add your own max_gen_toks" in printed
