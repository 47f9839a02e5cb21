"""A model's twin: the same class and layers, but narrow, in float32 and with random weights.

Sharing can go wrong in ways that a short trial on the real model misses: only past a window of
thousands of tokens, or by less than 16-bit rounding. In the twin, every large integer of the config
is small. So a prompt of 46 tokens crosses each window, chunk or threshold, whatever its name.
"""

from __future__ import annotations

import copy
import dataclasses
import re
from collections.abc import Iterator
from typing import Any

import torch
from transformers import PretrainedConfig

VOCAB_SIZE = 128
WINDOW = 12
"""The smallest window of a twin."""

_MAX_POSITIONS = 256
_SMALL = 16
_MAX_VALUES = 40_000_000

# What an integer in a config means, by its name. The first match counts.
_KINDS = {
    "token": r"(pad|bos|eos|start|sep|unk|mask)(_token)?_(id|index)$",
    "vocabulary": r"vocab_size",
    "rotary": r"^rotary_dim",
    "small": r"index.*heads|(linear|kda).*head_dim",
    "kept": r"token_(id|index)|theta|base$|seed|image_size|patch|head_?(dim|size)|d_head"
    r"|kv_channels|^(?!.*size).*layer",
    "window": r"window(_size)?$|attention_chunk",
    "positions": r"^(max_.*position|n_positions|n_ctx|(model_)?max_seq|context_length)",
    "kv_heads": r"(key_value|kv|key)_(n_)?heads|query_groups",
    "heads": r"(^|_)n?heads?$",
    "one": r"(^|_)n_?groups?$|topk_group|expert_group",
    "active_experts": r"per_tok|top_?k_experts|moe_top_?k|^top_?k$|moe_k$",
    "experts": r"experts$",
}


def twin_configs(config: Any) -> Iterator[Any]:
    """Yield small copies of a config, the smallest first. Some architectures reject the first."""
    for heads, width in ((2, 32), (4, 64), (2, None), (4, None)):
        yield _Shrinker(heads, width).config(config)


def build_twin(model_class: Any, config: Any, attention: str | None) -> Any:
    """Build a model with weights large enough that a wrong mask or position changes its answers.

    It draws from torch's global generator. It raises if the config does not give a small model.
    """
    config._attn_implementation, config._experts_implementation = {"": attention}, "eager"
    if config.sub_configs:
        config.get_text_config()._attn_implementation = {"": attention}
    with torch.device("meta"):
        outline = model_class._from_config(copy.deepcopy(config), dtype=torch.float32)
    size = sum(tensor.numel() for tensor in (*outline.parameters(), *outline.buffers()))
    if size > _MAX_VALUES:
        raise ValueError(f"The twin would have {size:,} weights.")
    with torch.device("cpu"):
        twin = model_class._from_config(config, dtype=torch.float32).eval().requires_grad_(False)
    for weight in twin.parameters():
        if weight.is_floating_point() and weight.ndim > 1:
            weight.normal_(std=weight.shape[-1] ** -0.5)
        elif weight.is_floating_point():  # A gate that starts at zero would hide its branch.
            weight.add_(torch.randn_like(weight), alpha=0.3)
    return twin


def dampings(twin: Any, count: int) -> Iterator[None]:
    """Yield `count` times, and halve the gains of the twin's normalisation layers in between.

    Deep models with large gains amplify rounding as much as they would a real error.
    """
    gains = [weight for name, weight in twin.named_parameters() if re.search("norm.*weight", name)]
    offsets = [float(gain.mean() < 0.5) for gain in gains]  # Some layers use 1 + weight.
    yield
    for _ in range(count - 1):
        for gain, offset in zip(gains, offsets, strict=True):
            gain.sub_(offset).mul_(0.5)
        yield


def nudge(twin: Any) -> None:
    """Change the twin's embeddings by about as much as a few roundings would."""
    weight = twin.get_input_embeddings().weight
    weight.mul_(1 + 1e-6 * torch.randn_like(weight))


class _Shrinker:
    """A rule for making configs small. A `width` of None keeps the size of an attention head."""

    def __init__(self, heads: int, width: int | None) -> None:
        self._heads, self._width = heads, width
        self._windows: dict[int, int] = {}

    def config(self, config: Any, is_text: bool = True) -> Any:
        small = copy.deepcopy(config)
        values = vars(small)
        values.pop("quantization_config", None)
        sizes = _Sizes.of(config, self._heads, self._width)
        for name, value in values.items():
            if isinstance(value, PretrainedConfig):
                is_tower = bool(re.search("vision|audio|image|vq", name))
                values[name] = self.config(value, is_text and not is_tower)
            else:
                values[name] = self._value(name, value, sizes)
        self._fit_state_space_heads(values, sizes)
        if not is_text:  # Text never reaches these layers.
            values |= {name: 1 for name in ("num_hidden_layers", "depth") if name in values}
        return small

    def _value(self, name: str, value: Any, sizes: _Sizes) -> Any:
        if isinstance(value, dict):
            return {key: self._value(str(key), item, sizes) for key, item in value.items()}
        if dataclasses.is_dataclass(value) and not isinstance(value, type):  # Per-layer settings.
            return dataclasses.replace(value, **self._value(name, vars(value), sizes))
        if isinstance(value, list) and re.search("size|window|head|experts|top_?k|_id$", name):
            return [self._value(name, item, sizes) for item in value]
        return self._integer(name, value, sizes) if type(value) is int and value > 1 else value

    def _integer(self, name: str, value: int, sizes: _Sizes) -> int:
        match next((kind for kind, words in _KINDS.items() if re.search(words, name)), None):
            case "token":
                return value if value < VOCAB_SIZE else 0
            case "vocabulary":
                return VOCAB_SIZE
            case "rotary":
                return min(value, 8)
            case "small":  # With fewer heads, the scores of sparse attention would tie.
                return min(value, _SMALL)
            case "kept":
                return value
            case "window":  # Windows that differ must still differ.
                return self._windows.setdefault(value, WINDOW + 2 * len(self._windows))
            case "positions":
                return _MAX_POSITIONS
            case "kv_heads":
                query_heads = sizes.heads
                if "key_value" in name:  # Some kinds of layer have their own pair of counts.
                    query_heads = sizes.values.get(
                        name.replace("key_value", "attention"), query_heads
                    )
                return self._heads if value == query_heads else self._heads // 2
            case "heads":
                return self._heads
            case "one":
                return 1
            case "active_experts":
                return 2
            case "experts":
                return min(value, 4)
        if name == "original_max_position_embeddings" and sizes.has_length_limit:
            return _MAX_POSITIONS  # The engine takes no longer prompts.
        return sizes.new_width if value == sizes.width else min(value, _SMALL)

    def _fit_state_space_heads(self, values: dict[str, Any], sizes: _Sizes) -> None:
        """Mamba 2's heads must add up to its inner width."""
        expand = values.get("mamba_expand") or values.get("expand")
        if not expand:
            return
        inner = int(expand * sizes.new_width)
        names = ["mamba_d_head", "mamba_headdim", *([] if sizes.heads else ["head_dim"])]
        values |= {name: inner // self._heads for name in names if name in values}
        if values.get("mamba_d_ssm"):
            values["mamba_d_ssm"] = inner
        if values.get("attention_hidden_size"):  # Zamba's attention also reads the embeddings.
            values["attention_hidden_size"] = 2 * sizes.new_width
            values["attention_head_dim"] = 2 * sizes.new_width // self._heads


@dataclasses.dataclass(frozen=True)
class _Sizes:
    """The sizes of one config that its other sizes depend on."""

    values: dict[str, Any]
    width: int | None
    new_width: int
    heads: int | None
    has_length_limit: bool

    @classmethod
    def of(cls, config: Any, new_heads: int, new_width: int | None) -> _Sizes:
        values = vars(config)
        width, heads = (
            values.get(config.attribute_map.get(name, name))
            for name in ("hidden_size", "num_attention_heads")
        )
        per_head = width // heads if isinstance(width, int) and isinstance(heads, int) else 32
        has_limit = "longrope" in str(values.get("rope_parameters"))
        return cls(values, width, new_width or new_heads * per_head, heads, has_limit)
