"""This package's backends: their entries in lm-eval's registry, and when each replaces its twin."""

from __future__ import annotations

from collections.abc import Mapping
from pkgutil import resolve_name
from typing import Any

from lm_eval_icl_select.errors import UsageError

SHARED_BACKENDS = {
    "hf-shared": "lm_eval_icl_select.engine.backend:SharedPrefixLM",
    "vllm-shared": "lm_eval_icl_select.backends.vllm_shared:SharedVLLM",
    "local-completions-shared": (
        "lm_eval_icl_select.backends.completions_shared:SharedCompletionsAPI"
    ),
}
_VLLM = "lm_eval.models.vllm_causallms.VLLM"
# For each stock class, the one that keeps its engine's prefix cache.
_WITH_PREFIX_CACHE = {
    _VLLM: "vllm-shared",
    "lm_eval.models.openai_completions.LocalCompletionsAPI": "local-completions-shared",
    "lm_eval.models.sglang_causallms.SGLangLM": (
        "lm_eval_icl_select.backends.sglang_shared:SharedSGLangLM"
    ),
}


def register_shared_backend() -> None:
    """Make the `-shared` backends available, without importing any until it is used."""
    from lm_eval.api.registry import model_registry

    for name, target in SHARED_BACKENDS.items():
        if name not in model_registry:
            model_registry.register(name, target=target)


def backend_class(name: str) -> Any:
    """Return the class for `--model NAME`, or its twin that keeps the engine's prefix cache."""
    from lm_eval.api.registry import model_registry

    stock = model_registry.get(name)
    return _with_prefix_cache(stock) or stock


def with_prefix_cache(lm: Any) -> Any:
    """Return a backend that keeps the prefix cache of a loaded stock backend, or else `lm`."""
    if _full_name(type(lm)) == _VLLM and lm.data_parallel_size > 1:
        return lm  # It holds no engine, and so no cache.
    shared = _with_prefix_cache(type(lm))
    return shared.from_stock(lm) if shared else lm


def refuse_data_parallel(model_args: Mapping[str, Any]) -> None:
    """Refuse the arguments of a `vllm` backend that would start new engines for every call."""
    size = str(model_args.get("data_parallel_size", 1))
    if size.isdecimal() and int(size) > 1:
        raise UsageError(
            f"With data_parallel_size={size}, lm-eval loads the model again for every call, and "
            f"loses its cache. Set tensor_parallel_size={size} instead. Or start `vllm serve MODEL "
            f"--data-parallel-size {size}`, and use --model local-completions-shared --model_args "
            "model=MODEL,base_url=http://localhost:8000/v1/completions,num_concurrent=64,"
            "add_bos_token=True,max_length=CONTEXT_WINDOW."
        )


def check_keeps_engine(lm: Any) -> None:
    """Apply `refuse_data_parallel` to a backend that is already loaded."""
    if _full_name(type(lm)) == _VLLM:
        refuse_data_parallel(vars(lm))


def _with_prefix_cache(stock: type) -> Any:
    from lm_eval.api.registry import model_registry

    # A subclass may compute something else, so it keeps its own path.
    target = _WITH_PREFIX_CACHE.get(_full_name(stock))
    if target in SHARED_BACKENDS:
        register_shared_backend()
        return model_registry.get(target)  # So that the registry can name the class afterwards.
    return resolve_name(target) if target else None


def _full_name(backend: type) -> str:
    return f"{backend.__module__}.{backend.__qualname__}"
