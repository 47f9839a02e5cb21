"""Attention on a CPU that masks only what needs it.

Every token of a row sees the whole trunk: the cached tokens that are ancestors of all of them.
That part needs no mask, and heads that share keys go through it as one. The rest is done a block
of queries at a time, on just the keys that the block can see. The parts merge by log-sum-exp.

Accelerators keep the dense mask, as torch gives the log-sum-exp by another private call on each.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from transformers import AttentionInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward

_NAME = "icl_select_tree"
_KERNEL = "_scaled_dot_product_flash_attention_for_cpu"
_BLOCK = 96


class _Block(NamedTuple):
    queries: torch.Tensor | slice
    keys: torch.Tensor
    mask: torch.Tensor


class _Layout(NamedTuple):
    trunk: int
    blocks: list[_Block]
    last_layer: int
    read: _Block
    """The tokens whose output is read. The last layer needs no others."""


_layout: ContextVar[_Layout] = ContextVar("layout of the row")


def applies_to(model: Any) -> bool:
    on_cpu = all(weight.device.type == "cpu" for weight in model.parameters())
    return (
        on_cpu and model.config._attn_implementation == "sdpa" and hasattr(torch.ops.aten, _KERNEL)
    )


@contextmanager
def tree_attention(
    model: Any, mask: torch.Tensor, trunk: int, read: torch.Tensor
) -> Iterator[None]:
    """`mask` is [row, cache + row], and `read` holds places in the row."""

    def block(queries: torch.Tensor | slice) -> _Block:
        own = mask[queries, trunk:]
        keys = (own == 0).any(dim=0).nonzero()[:, 0]
        return _Block(queries, keys + trunk, own[:, keys])

    blocks = [block(slice(start, start + _BLOCK)) for start in range(0, len(mask), _BLOCK)]
    token = _layout.set(_Layout(trunk, blocks, model.config.num_hidden_layers - 1, block(read)))
    model.config._attn_implementation = _NAME
    try:
        yield
    finally:
        model.config._attn_implementation = "sdpa"
        _layout.reset(token)


def _attend(
    module: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor,
    **settings: Any,
) -> tuple[torch.Tensor, None]:
    """From [1, heads, row, size] and [1, key heads, keys, size] to [1, row, heads, size]."""
    if not query.dtype == key.dtype == value.dtype == attention_mask.dtype:  # Mixed precision.
        return sdpa_attention_forward(module, query, key, value, attention_mask, **settings)  # type: ignore[no-any-return]
    layout, scale = _layout.get(), settings.get("scaling")
    is_last = getattr(module, "layer_idx", None) == layout.last_layer
    blocks = [layout.read] if is_last else layout.blocks
    key_heads, size = key.shape[1], key.shape[3]
    grouped = query[0].unflatten(0, (key_heads, -1))  # [key heads, group, row, size]

    def attend(queries: torch.Tensor, keys: Any, mask: torch.Tensor | None) -> tuple[Any, Any]:
        flat = queries.reshape(1, key_heads, -1, size)
        output, total = getattr(torch.ops.aten, _KERNEL)(
            flat, key[:, :, keys], value[:, :, keys], attn_mask=mask, scale=scale
        )
        return output[0].unflatten(1, queries.shape[1:3]), total[0].unflatten(1, queries.shape[1:3])

    group = grouped.shape[1]
    parts = [attend(grouped[:, :, at], keys, mask.repeat(group, 1)) for at, keys, mask in blocks]
    output, total = (torch.cat(part, dim=2) for part in zip(*parts, strict=True))
    if layout.trunk:
        asking = grouped[:, :, layout.read.queries] if is_last else grouped
        from_trunk, trunk_total = attend(asking, slice(layout.trunk), None)
        share = (trunk_total - total).sigmoid_()[..., None]
        output = torch.lerp(output.to(share.dtype), from_trunk.to(share.dtype), share)
    output = output.flatten(0, 1).transpose(0, 1).to(query.dtype)
    if is_last:
        whole = output.new_zeros(query.shape[2], *output.shape[1:])
        output = whole.index_copy_(0, torch.as_tensor(layout.read.queries), output)
    return output.contiguous()[None], None


AttentionInterface.register(_NAME, _attend)
