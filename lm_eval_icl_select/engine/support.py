"""What a model's class and config say about sharing. `trial` then tests it by behaviour."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from transformers import PreTrainedModel

_ATTENTION_WITH_ANY_MASK = ("eager", "sdpa")
_ORIGINAL_LENGTH = "original_max_position_embeddings"


def why_unsupported(model: Any) -> str | None:
    """Return a reason to use the stock `hf` backend that needs no trial, or None."""
    if base_model(model) is None:
        return f"{type(model).__name__} is not a transformers model"
    adapters = getattr(model, "peft_config", None) or {}
    for adapter in adapters.values():
        if adapter.is_prompt_learning:
            return "its adapter adds virtual tokens to every call"
        # Random tokens would never set such an adapter off.
        if getattr(adapter, "alora_invocation_tokens", None):
            return "its adapter is switched on by tokens in the prompt"
    return None


def base_model(model: Any) -> Any:
    """Return the transformers model inside a wrapper, such as PEFT's, or None if there is none."""
    modules = model.modules() if isinstance(model, torch.nn.Module) else ()
    return next((module for module in modules if isinstance(module, PreTrainedModel)), None)


def text_config(model: Any) -> Any:
    """Return the language model's config, which a multimodal checkpoint nests in its own."""
    config = model.config
    return config.get_text_config() if config.sub_configs else config


def layer_windows(model: Any) -> list[int | None]:
    """Return the size of each layer's sliding attention window, or None for a layer without one."""
    config = text_config(model)
    # Some checkpoints have the key `sliding_window` although their architecture ignores it.
    is_declared = hasattr(type(config), "sliding_window") or hasattr(config, "layer_types")
    is_own = "sliding_window" in (getattr(config, "per_layer_attributes", None) or ())
    if is_own:
        windows = [layer.sliding_window for layer in config.per_layer_config]
    else:
        window = getattr(config, "sliding_window", None) if is_declared else None
        windows = [window or None] * getattr(config, "num_hidden_layers", 1)
    kinds = getattr(config, "layer_types", None) or ["sliding_attention"] * len(windows)
    pairs = zip(windows, kinds, strict=False)
    return [window if kind == "sliding_attention" else None for window, kind in pairs]


def sliding_window(model: Any) -> int | None:
    """Return the size of the model's sliding attention window, or None if no layer has one."""
    return next(filter(None, layer_windows(model)), None)


def length_limit(model: Any) -> float:
    """Return the longest input whose prefix is computed as it would be alone, or infinity.

    Past it, dynamic RoPE and LongRoPE change the frequencies of all positions in the call.
    """
    config = text_config(model)
    rope = getattr(config, "rope_parameters", None) or {}
    by_layer_type = [value for value in rope.values() if isinstance(value, dict)]
    limit = math.inf
    for settings in by_layer_type or [rope]:
        kind = settings.get("rope_type") or settings.get("type") or ""
        if kind == "longrope":
            limit = min(limit, settings.get(_ORIGINAL_LENGTH, getattr(config, _ORIGINAL_LENGTH, 0)))
        elif "dynamic" in kind:
            limit = min(limit, config.max_position_embeddings)
    return limit


def attention_with_masks(model: Any) -> str:
    """Return the model's attention implementation, or its stand-in if that takes no tree mask."""
    config = text_config(model)
    if config._attn_implementation in _ATTENTION_WITH_ANY_MASK:
        return str(config._attn_implementation)
    caps_scores = getattr(config, "attn_logit_softcapping", None)  # SDPA cannot.
    return "sdpa" if base_model(model)._supports_sdpa and not caps_scores else "eager"


def can_take_masks(model: Any) -> bool:
    """Whether `attention_with_masks` can be used. Older models fix theirs when built."""
    is_ready = text_config(model)._attn_implementation in _ATTENTION_WITH_ANY_MASK
    return is_ready or bool(base_model(model)._can_set_attn_implementation())


@contextmanager
def using_attention(model: Any, name: str) -> Iterator[None]:
    """Make the language model use the attention implementation `name` in the block."""
    config = text_config(model)
    # As a dict, the name does not spread to nested configs.
    previous, config._attn_implementation = config._attn_implementation, {"": name}
    try:
        yield
    finally:
        config._attn_implementation = {"": previous}
