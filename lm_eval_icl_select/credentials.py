"""Keep API keys out of files and messages. Only model arguments listed here are ever shown."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Mapping
from typing import Any

_PUBLIC_ARGUMENTS = frozenset(
    {
        # Which model
        "autogptq", "backend", "base_url", "delta", "gguf_file", "gptqmodel", "lora_local_path",
        "model", "peft", "pretrained", "revision", "subfolder", "trust_remote_code",
        # Its prompts
        "add_bos_token", "chat_template_args", "custom_prefix_token_id", "enable_thinking",
        "max_length", "max_model_len", "prefix_token_id", "tokenized_requests", "tokenizer",
        "tokenizer_backend", "tokenizer_mode", "tokenizer_path", "tokenizer_revision",
        "truncation", "use_fast_tokenizer",
        # Its arithmetic
        "attn_implementation", "dtype", "kv_cache_dtype", "load_in_4bit", "load_in_8bit",
        "mixed_precision_dtype", "quantization", "seed", "softmax_dtype",
        # Where it runs
        "batch_size", "cache_dir", "data_parallel_size", "device", "device_map", "dp_size",
        "enforce_eager", "gpu_memory_utilization", "logits_cache", "max_batch_size",
        "max_cpu_memory", "max_lora_rank", "max_memory_per_gpu", "max_retries", "num_concurrent",
        "offload_folder", "parallelize", "tensor_parallel_size", "timeout", "tp_plan", "tp_size",
        "verify_certificate",
    }
)  # fmt: skip
_URL_LOGIN = re.compile(r"(?<=://)[^/\s]+(?=@)")
_URL = re.compile(r"(?P<scheme>\w+://)(?:[^/\s]+@)?(?P<place>[^\s?#]*)(?:[?#]\S*)?")
_SECRET_VARIABLE = re.compile(r"(API_?KEY|TOKEN|SECRET|PASSWORD)$")
# Shorter values, such as `true` or `512`, would blank out ordinary words.
_SHORTEST_SECRET = 6


def without_url_credentials(text: str) -> str:
    """Remove the login and the query from every URL in `text`."""
    return _URL.sub(r"\g<scheme>\g<place>", text)


def public_arguments(arguments: Mapping[str, Any]) -> dict[str, Any]:
    return {
        name: without_url_credentials(value) if isinstance(value, str) else value
        for name, value in arguments.items()
        if name in _PUBLIC_ARGUMENTS
    }


def redact(text: str, arguments: Mapping[str, Any]) -> str:
    """Make someone else's message, such as a server's, safe to show."""
    from_environment = [
        value for name, value in os.environ.items() if _SECRET_VARIABLE.search(name.upper())
    ]
    secrets = {*from_environment, *_private_values(arguments)}
    text = without_url_credentials(text)
    for secret in sorted(secrets, key=len, reverse=True):
        if len(secret) >= _SHORTEST_SECRET:
            text = text.replace(secret, "***")
    return text


def _private_values(arguments: Mapping[str, Any]) -> Iterator[str]:
    for name, value in arguments.items():
        if isinstance(value, Mapping):
            yield from _private_values(value)
        elif name not in _PUBLIC_ARGUMENTS:
            yield from str(value).split()
        elif isinstance(value, str) and "://" in value:
            for login in _URL_LOGIN.findall(value):
                yield from login.split(":")
            yield from re.findall(r"[?&][^=&]*=([^&#]*)", value)
