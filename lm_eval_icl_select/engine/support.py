"""The models that the engine is known to compute exactly. Others can be silently wrong."""

from __future__ import annotations

from typing import Any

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
_WITH_SLIDING_WINDOW = ("gemma2", "gemma3_text", "mistral", "phi3", "qwen2", "qwen3")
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


def sliding_window(model: Any) -> int | None:
    """Return the size of the model's sliding attention window, or None.

    Some configs have the key `sliding_window` although their architecture ignores it.
    """
    is_windowed = model.config.model_type in _WITH_SLIDING_WINDOW
    return getattr(model.config, "sliding_window", None) if is_windowed else None


def _rope_types(config: Any) -> list[str | None]:
    rope = getattr(config, "rope_parameters", None) or {}
    by_layer_type = [value for value in rope.values() if isinstance(value, dict)]
    return [settings.get("rope_type") for settings in by_layer_type or [rope]]
