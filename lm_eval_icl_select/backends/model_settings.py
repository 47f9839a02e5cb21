"""Which model arguments may change a model's answers. Any argument may, unless it is listed."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from lm_eval.api.model import LM

from lm_eval_icl_select._util.hashing import digest
from lm_eval_icl_select._util.redaction import is_argument_name, is_secret_name
from lm_eval_icl_select.backends.info import backend_info
from lm_eval_icl_select.core.identity import ModelSettings

_NO_EFFECT_ON_ANSWERS = frozenset(
    {
        # Where and how fast it runs
        "attn_implementation", "batch_size", "block_size", "cache_dir", "chunked_prefill_size",
        "cpu_offload_gb", "data_parallel_size", "device", "device_map", "disable_cuda_graph",
        "disable_custom_all_reduce", "disable_log_stats", "distributed_executor_backend",
        "download_dir", "dp_size", "enable_chunked_prefill", "enable_expert_parallel",
        "enable_lora", "enable_prefix_caching", "enforce_eager", "force_download",
        "gpu_memory_utilization", "gpus", "load_format", "local_files_only", "log_level",
        "logits_cache", "low_cpu_mem_usage", "max_batch_size", "max_cpu_memory", "max_images",
        "max_lora_rank", "max_memory", "max_memory_per_gpu", "max_num_batched_tokens",
        "max_num_seqs", "max_retries", "mem_fraction_static", "num_concurrent", "offload_folder",
        "parallelize", "pipeline_parallel_size", "swap_space", "tensor_parallel_size", "timeout",
        "tp_plan", "tp_size", "trust_remote_code", "use_safetensors", "write_out",
        # Credentials
        "access_token", "api_token", "auth_token", "ca_cert_path", "header", "headers", "hf_token",
        "key", "token", "use_auth_token", "verify_certificate",
        # No prompt is ever cut
        "truncate", "truncation", "truncation_side",
    }
)  # fmt: skip
_COVERED_ELSEWHERE = frozenset(
    {
        # By the hash of the weights, or by the reference answers
        "autogptq", "backend", "base_url", "delta", "gguf_file", "gptqmodel", "load",
        "lora_local_path", "model", "model_id", "model_path", "path", "peft", "pretrained",
        "revision", "subfolder", "tokenized_requests",
        # By the hash of the tokens, the prompt format and the token limit
        "add_bos_token", "chat_template_args", "context_length", "max_length", "max_model_len",
        "tokenizer", "tokenizer_backend", "tokenizer_mode", "tokenizer_path", "tokenizer_revision",
        "use_fast_tokenizer",
        # By `numeric_settings` and `sampling_seed`
        "dtype", "kv_cache_dtype", "load_in_4bit", "load_in_8bit", "mixed_precision_dtype",
        "quantization", "seed", "softmax_dtype", "torch_dtype",
        # By `_known_settings`
        "custom_prefix_token_id", "enable_thinking", "eos_string", "max_gen_toks",
        "prefix_token_id", "think_end_token",
    }
)  # fmt: skip
_DEFAULT_MAX_GEN_TOKS, _DEFAULT_SEED = 256, 1234


def model_settings(lm: LM, arguments: Mapping[str, Any] | None, generates: bool) -> ModelSettings:
    """Return the settings that may change the model's answers, other than its weights.

    `arguments` is `--model_args`, or None if the caller passed a model that was already loaded.
    """
    known = _known_settings(lm, arguments or {}, generates)
    engine_arguments = getattr(lm, "model_args", None)  # vLLM and SGLang keep theirs.
    if isinstance(engine_arguments, dict):
        arguments = {**engine_arguments, **(arguments or {})}
    if arguments is None:
        return ModelSettings(known=known)
    unknown = {
        name if is_argument_name(name) else digest(name): digest([name, value], _stable_repr)
        for name, value in arguments.items()
        if value is not None and _is_unknown(name)
    }
    return ModelSettings(known=known, unknown=unknown)


def sampling_seed(lm: LM, arguments: Mapping[str, Any] | None) -> int | None:
    """Return the seed that a server or vLLM samples with, or None for lm-eval's default."""
    seed = getattr(lm, "_seed", None) or (arguments or {}).get("seed")
    return seed if isinstance(seed, int) and seed != _DEFAULT_SEED else None


def _is_unknown(name: str) -> bool:
    is_listed = name in _NO_EFFECT_ON_ANSWERS or name in _COVERED_ELSEWHERE
    return not (is_listed or name.startswith("icl_") or is_secret_name(name))


def _known_settings(lm: LM, arguments: Mapping[str, Any], generates: bool) -> dict[str, str]:
    """Read settings from the backend, so that they do not depend on how the model was loaded."""
    attributes = vars(lm)

    def value_of(name: str) -> Any:
        return attributes.get(f"_{name}", attributes.get(name, arguments.get(name)))

    settings = {"prefix_token_id": value_of("custom_prefix_token_id")}
    if "enable_thinking" not in (attributes.get("chat_template_args") or {}):
        settings["enable_thinking"] = value_of("enable_thinking")
    if generates:
        if defaults := backend_info(lm).generation_defaults():
            settings["generation_config"] = digest(defaults, _stable_repr)
        settings |= {name: value_of(name) for name in ("think_end_token", "eos_string")}
        if value_of("max_gen_toks") != _DEFAULT_MAX_GEN_TOKS:
            settings["max_gen_toks"] = value_of("max_gen_toks")
    return {name: str(value) for name, value in settings.items() if value is not None}


def _stable_repr(value: object) -> str:
    """Return `repr(value)` without memory addresses, which differ in each process."""
    return re.sub(r" at 0x[0-9a-fA-F]+", "", repr(value))
