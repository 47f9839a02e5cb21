"""Redaction of API keys from files and messages.

Only model arguments on an allowlist are ever written or printed. Their values are filtered too,
because a key may be part of a URL, or may have run into the previous argument through a missing
comma.
"""

from __future__ import annotations

import base64
import os
import re
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import quote, unquote

MASK = "***"
# Release 0.3.0 treated these as secrets, so its flags files hold null for their values.
NOT_ALWAYS_RECORDED = frozenset(
    {
        "api_version", "bnb_4bit_compute_dtype", "bnb_4bit_quant_type",
        "bnb_4bit_use_double_quant", "ca_cert_path", "chunked_prefill_size", "context_length",
        "cpu_offload_gb", "distributed_executor_backend", "download_dir", "enable_chunked_prefill",
        "enable_expert_parallel", "enable_lora", "enable_prefix_caching", "eos_string", "gpus",
        "load_format", "local_files_only", "low_cpu_mem_usage", "max_gen_toks", "max_images",
        "max_num_batched_tokens", "max_num_seqs", "mem_fraction_static", "pipeline_parallel_size",
        "swap_space", "think_end_token", "truncate", "truncation_side",
    }
)  # fmt: skip
_PUBLIC_ARGUMENTS = NOT_ALWAYS_RECORDED | frozenset(
    {
        # The model
        "autogptq", "backend", "base_url", "delta", "gguf_file", "gptqmodel", "lora_local_path",
        "model", "peft", "pretrained", "revision", "subfolder", "trust_remote_code",
        # Prompts and tokenisation
        "add_bos_token", "chat_template_args", "custom_prefix_token_id", "enable_thinking",
        "max_length", "max_model_len", "prefix_token_id", "tokenized_requests", "tokenizer",
        "tokenizer_backend", "tokenizer_mode", "tokenizer_path", "tokenizer_revision",
        "truncation", "use_fast_tokenizer",
        # Numerics
        "attn_implementation", "dtype", "kv_cache_dtype", "load_in_4bit", "load_in_8bit",
        "mixed_precision_dtype", "quantization", "seed", "softmax_dtype",
        # Hardware and transport
        "batch_size", "cache_dir", "data_parallel_size", "device", "device_map", "dp_size",
        "enforce_eager", "gpu_memory_utilization", "logits_cache", "max_batch_size",
        "max_cpu_memory", "max_lora_rank", "max_memory_per_gpu", "max_retries", "num_concurrent",
        "offload_folder", "parallelize", "tensor_parallel_size", "timeout", "tp_plan", "tp_size",
        "verify_certificate", "block_size",
    }
)  # fmt: skip
# Masking shorter values, such as `true` or `512`, would also mask ordinary words.
_MIN_SECRET_LENGTH = 6
# Local servers take dummy keys such as `ollama`, which may well be the name of their host too.
_MIN_SECRET_LENGTH_IN_NAME = 10

_URL = re.compile(
    r"(?P<scheme>\w+://)"
    r"(?:(?P<login>[^/\s]+|[^/\s:\[]+:(?!\d+/)\S*)@)?"  # A password may hold a slash.
    r"(?P<host>[^\s/?#]*)(?P<path>[^\s?#]*)(?:[?#]\S*)?"
)
# A key can look like anything, so a segment of a URL's path is shown only if it is known.
_BEFORE_A_MODEL_NAME = ("deployments", "engines", "models", "serving-endpoints")
_PATH_SEGMENT = re.compile(
    r"v\d{1,2}(?:(?:alpha|beta)\d?)?|completions?|messages|responses|generate|complete|inference"
    r"|invocations|predict|openai|openapi|anthropic|gateway|router|serving|server|ollama|sglang"
    r"|litellm|compat(?:ible-mode)?|hf-inference|llama\.cpp|" + "|".join(_BEFORE_A_MODEL_NAME)
)

_SECRET_NAME = (
    r"(?:api[_-]?key|(?:access|api|auth|hf)[_-]?token|authorization|secret|passw(?:or)?d"
    r"|(?<![^\W_])key|(?<!\w)token)"
)
_SECRET_VARIABLE = re.compile(r"(API_?KEY|TOKEN|SECRET|PASSWORD)$")
# What a missing or mistyped comma leaves in a value: the next argument, or a bare key.
_STRAY_ARGUMENT = re.compile(
    r"(?:[\s;,&|\uff0c\uff1b\u3001]+-*[a-z_][\w.-]*\s*="
    rf"|\W*{_SECRET_NAME}['\"]?\s*="
    rf"|[\s;,&|]+[\w'\"-]*{_SECRET_NAME}['\"]?[\s:]"
    r"|[\s;,&|]+(?:bearer\s|sk-|[\w-]*[a-z0-9]{20})).*",
    re.IGNORECASE | re.DOTALL,
)
# The prefixes of well-known providers' keys, before a long random part.
_PROVIDER_KEY = re.compile(
    r"(?<![A-Za-z0-9])(?:sk-|hf_|gsk_|xai-|nvapi-|pplx-|ghp_|AIza|eyJ)[\w-]*[A-Za-z0-9]{20}[\w.-]*"
)


def without_url_credentials(text: str) -> str:
    """Return a model's name, path or URL with every part that may be a key removed or masked."""
    return _public_text(text, {})


def public_arguments(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Return the model arguments that are safe to write or print, with their values filtered."""
    public = {}
    for name, value in arguments.items():
        if name not in _PUBLIC_ARGUMENTS:
            continue
        if name == "base_url" and isinstance(value, str) and "://" not in value:
            public[name] = _public_text(f"http://{value}", arguments).removeprefix("http://")
        elif isinstance(value, str):
            public[name] = _public_text(value, arguments)
        else:
            public[name] = _public_structure(value, arguments)
    return public


def is_secret_name(name: str) -> bool:
    """Return whether an argument's name says that it holds a secret, as `hf_token` does."""
    return (
        re.search(rf"{_SECRET_NAME}$|api_?key|password|secret|credential|headers$", name, re.I)
        is not None
    )


def is_argument_name(name: object) -> bool:
    """Return whether `name` looks like an argument's name, and not like a mistyped API key."""
    looks_like_key = re.search(r"^sk-|[A-Za-z0-9]{20}", str(name))
    return str(name).replace("-", "_").isidentifier() and not looks_like_key


def runs_into_another_argument(name: str, value: object) -> bool:
    """Return whether a public argument's value contains what was meant as the next argument."""
    if name not in _PUBLIC_ARGUMENTS or not isinstance(value, str):
        return False
    # A URL's own query has `key=value` pairs too.
    return _stray_argument(_URL.sub("url", value)) is not None


def redact(text: str, arguments: Mapping[str, Any]) -> str:
    """Mask the secrets in a third party's message, such as a server's error.

    Secrets are taken from the model's `arguments`, from environment variables, and from the known
    formats of providers' keys.
    """
    public = public_arguments(arguments)
    secrets = set(_environment_secrets())
    for name, value in arguments.items():
        if name not in public:
            secrets.update(_words(value))
            if not is_argument_name(name):
                secrets.update(_words(name))
        elif isinstance(value, str | Mapping | list) and public[name] != value:
            text = text.replace(str(value), str(public[name]))
            secrets.update(_hidden_parts(str(value), str(public[name])))
    text = _URL.sub(r"\g<scheme>\g<host>\g<path>", text)
    # HTTP libraries and servers quote a URL in either form.
    secrets |= {recode(secret) for secret in secrets for recode in (quote, unquote)}
    for secret in sorted(secrets, key=len, reverse=True):
        if len(secret) >= _MIN_SECRET_LENGTH:
            text = text.replace(secret, MASK)
    return _PROVIDER_KEY.sub(MASK, text)


def _public_text(text: str, arguments: Mapping[str, Any]) -> str:
    """Filter a string argument: its URLs, any argument that ran into it, and known keys."""
    text = _URL.sub(lambda url: _public_url(url, arguments.get("model")), text)
    if stray := _stray_argument(text):
        text = f"{text[: stray.start()]} {MASK}"
    return _without_known_keys(text, arguments)


def _public_structure(value: Any, arguments: Mapping[str, Any]) -> Any:
    """Filter a nested value such as `chat_template_args`, whose strings may contain `a=b`."""
    if isinstance(value, Mapping):
        return {
            name: MASK if _is_secret_name(name) else _public_structure(item, arguments)
            for name, item in value.items()
        }
    if isinstance(value, list):
        return [_public_structure(item, arguments) for item in value]
    if isinstance(value, str):
        return _without_known_keys(_URL.sub(_public_url, value), arguments)
    return value


def _public_url(url: re.Match[str], model: object = None) -> str:
    """Return a URL without its login and query, and with unknown path segments masked."""
    segments, previous = [], ""
    for segment in url["path"].split("/"):
        is_known = (
            len(segment) < _MIN_SECRET_LENGTH
            or _PATH_SEGMENT.fullmatch(segment)
            or segment in str(model).split("/")
            or (previous in _BEFORE_A_MODEL_NAME and not re.search(r"[^\W_]{16}|^sk-", segment))
        )
        segments.append(segment if is_known else MASK)
        previous = segment
    return url["scheme"] + url["host"] + "/".join(segments)


def _stray_argument(text: str) -> re.Match[str] | None:
    """Find another argument or a key inside a value, where a comma was missing or mistyped."""
    stray = _STRAY_ARGUMENT.search(text)
    # A checkpoint's folder may be called `lr=0.1, seed=2`. `Path.exists` raises on long texts.
    return None if stray and os.path.exists(os.path.expanduser(text)) else stray  # noqa: PTH110, PTH111


def _without_known_keys(text: str, arguments: Mapping[str, Any]) -> str:
    secret_values = (value for name, value in arguments.items() if _is_secret_name(name))
    for secret in (*_environment_secrets(), *_words(list(secret_values))):
        if len(secret) >= _MIN_SECRET_LENGTH_IN_NAME:
            text = text.replace(secret, MASK)
    return _PROVIDER_KEY.sub(MASK, text)


def _is_secret_name(name: object) -> bool:
    return re.search(f"{_SECRET_NAME}$", str(name), re.IGNORECASE) is not None


def _environment_secrets() -> list[str]:
    return [value for name, value in os.environ.items() if _SECRET_VARIABLE.search(name.upper())]


def _words(value: object) -> Iterator[str]:
    if isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _words(item)
    else:
        yield from str(value).split()


def _hidden_parts(value: str, public: str) -> Iterator[str]:
    """Yield each part of `value` that `public` omits, since a message may quote one by itself."""
    yield from (part for part in re.findall(r"[^\s/?&=:;,@#'\"]+", value) if part not in public)
    for url in _URL.finditer(value):
        if url["login"]:  # As it is sent in the Authorization header.
            yield base64.b64encode(unquote(url["login"]).encode()).decode()
