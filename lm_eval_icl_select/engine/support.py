"""The models that the engine is known to compute exactly. Others can be silently wrong."""

from __future__ import annotations

from typing import Any

import torch
from transformers import PreTrainedModel

# Each has a case in tests/engine/test_backend.py.
TESTED_MODEL_TYPES = frozenset(
    {
        "falcon",
        "gemma",
        "gemma2",
        "gemma3_text",
        "gpt2",
        "gpt_neox",
        "gptj",
        "llama",
        "mistral",
        "olmo2",
        "opt",
        "phi",
        "phi3",
        "qwen2",
        "qwen3",
    }
)
_ATTENTION_WITH_ANY_MASK = ("eager", "sdpa")
_LENGTH_DEPENDENT_ROPE = ("dynamic", "longrope")


def why_unsupported(model: Any) -> str | None:
    """Return the reason that this model must use the stock `hf` backend, or None."""
    config = model.config
    if not type(model).__module__.startswith("transformers.models."):
        return f"{type(model).__name__} is an adapter, a wrapper or custom code"
    if config.model_type not in TESTED_MODEL_TYPES:
        return f"the '{config.model_type}' architecture is not known to give exact results with it"
    if config._attn_implementation not in _ATTENTION_WITH_ANY_MASK:
        return f"{config._attn_implementation} attention takes no custom mask"
    if getattr(config, "alibi", False):
        return "ALiBi ignores position ids"
    if any(kind in _LENGTH_DEPENDENT_ROPE for kind in _rope_types(config)):
        return "its rotary embedding depends on the longest prompt in a call"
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
    window = (getattr(config, "sliding_window", None) or None) if is_declared else None
    if kinds := getattr(config, "layer_types", None):
        return [window if kind == "sliding_attention" else None for kind in kinds]
    return [window] * getattr(config, "num_hidden_layers", 1)


def sliding_window(model: Any) -> int | None:
    """Return the size of the model's sliding attention window, or None if no layer has one."""
    return next(filter(None, layer_windows(model)), None)


def _rope_types(config: Any) -> list[str | None]:
    rope = getattr(config, "rope_parameters", None) or {}
    by_layer_type = [value for value in rope.values() if isinstance(value, dict)]
    return [settings.get("rope_type") for settings in by_layer_type or [rope]]
