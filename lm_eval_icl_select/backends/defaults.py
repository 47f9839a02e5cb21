"""The defaults that keep a server or an inference engine busy, and that outlast its failures."""

from __future__ import annotations

from dataclasses import replace

from lm_eval_icl_select.backends.registry import refuse_data_parallel
from lm_eval_icl_select.core.shell import ModelSpec

INFERENCE_ENGINES = ("vllm", "vllm-shared", "sglang")
LOCAL_SERVERS = ("local-completions", "local-completions-shared", "local-chat-completions")
# lm-eval's other `TemplateAPI` backends. Their concurrency is left alone, as it meets rate limits.
_OTHER_APIS = (
    "anthropic-chat",
    "anthropic-chat-completions",
    "litellm",
    "litellm-chat",
    "litellm-chat-completions",
    "openai-chat-completions",
    "openai-completions",
    "sglang-generate",
)
_OTHER_CLIENTS = ("anthropic-completions", "gguf", "ggml", "textsynth", "watsonx_llm")
REMOTE_BACKENDS = (*LOCAL_SERVERS, *_OTHER_APIS, *_OTHER_CLIENTS, "azure-openai-chat-completions")
_MAX_RETRIES = 8  # See `RETRY_WAITS` in api_client.py.
_NUM_CONCURRENT = 16


def with_server_defaults(spec: ModelSpec) -> ModelSpec:
    """Return the spec with defaults for an API or an inference engine. Others are unchanged."""
    if spec.model in INFERENCE_ENGINES:
        refuse_data_parallel(spec.model_args if spec.model != "sglang" else {})
        has_batch_size = spec.batch_size or "batch_size" in spec.model_args
        return spec if has_batch_size else replace(spec, batch_size="auto")
    defaults: dict[str, object] = {}
    if spec.model in LOCAL_SERVERS:
        defaults["num_concurrent"] = _NUM_CONCURRENT
    if spec.model in LOCAL_SERVERS or spec.model in _OTHER_APIS:
        defaults["max_retries"] = _MAX_RETRIES
    return replace(spec, model_args={**defaults, **spec.model_args}) if defaults else spec
