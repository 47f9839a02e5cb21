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
from torch import Tensor
from transformers import AttentionInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward

_ATTENTION_NAME = "icl_select_tree"
_SDPA_OP = "_scaled_dot_product_flash_attention_for_cpu"
_BLOCK_SIZE = 96


class _Block(NamedTuple):
    queries: Tensor | slice
    keys: Tensor
    mask: Tensor


class _AttentionContext(NamedTuple):
    prefix_len: int
    blocks: list[_Block]
    last_layer: int
    read: _Block
    """The tokens whose output is read. The last layer needs no others."""


_context: ContextVar[_AttentionContext] = ContextVar("tree attention context")


def applies_to(model: Any) -> bool:
    on_cpu = all(weight.device.type == "cpu" for weight in model.parameters())
    uses_sdpa = model.config._attn_implementation == "sdpa"
    return on_cpu and uses_sdpa and hasattr(torch.ops.aten, _SDPA_OP)


@contextmanager
def tree_attention(model: Any, mask: Tensor, prefix_len: int, read: Tensor) -> Iterator[None]:
    """`mask` is [row, cache + row], and `read` holds places in the row."""

    def block(queries: Tensor | slice) -> _Block:
        visible_mask = mask[queries, prefix_len:]
        keys = (visible_mask == 0).any(dim=0).nonzero()[:, 0]
        return _Block(queries, keys + prefix_len, visible_mask[:, keys])

    blocks = [block(slice(i, i + _BLOCK_SIZE)) for i in range(0, len(mask), _BLOCK_SIZE)]
    last_layer = model.config.num_hidden_layers - 1
    token = _context.set(_AttentionContext(prefix_len, blocks, last_layer, block(read)))
    model.config._attn_implementation = _ATTENTION_NAME
    try:
        yield
    finally:
        model.config._attn_implementation = "sdpa"
        _context.reset(token)


def _attend(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor, **settings: Any
) -> tuple[Tensor, None]:
    """From [1, heads, row, size] and [1, key heads, keys, size] to [1, row, heads, size]."""
    if not query.dtype == key.dtype == value.dtype == attention_mask.dtype:  # Mixed precision.
        return sdpa_attention_forward(module, query, key, value, attention_mask, **settings)  # type: ignore[no-any-return]
    context, scale = _context.get(), settings.get("scaling")
    is_last = getattr(module, "layer_idx", None) == context.last_layer
    blocks = [context.read] if is_last else context.blocks
    num_kv_heads, head_dim = key.shape[1], key.shape[3]
    grouped = query[0].unflatten(0, (num_kv_heads, -1))  # [key heads, group, row, size]

    def attend(queries: Tensor, keys: Any, mask: Tensor | None) -> tuple[Any, Any]:
        flat = queries.reshape(1, num_kv_heads, -1, head_dim)
        output, lse = getattr(torch.ops.aten, _SDPA_OP)(
            flat, key[:, :, keys], value[:, :, keys], attn_mask=mask, scale=scale
        )
        return output[0].unflatten(1, queries.shape[1:3]), lse[0].unflatten(1, queries.shape[1:3])

    group_size = grouped.shape[1]
    parts = [attend(grouped[:, :, q], keys, mask.repeat(group_size, 1)) for q, keys, mask in blocks]
    output, lse = (torch.cat(part, dim=2) for part in zip(*parts, strict=True))
    if context.prefix_len:
        active = grouped[:, :, context.read.queries] if is_last else grouped
        prefix_output, prefix_lse = attend(active, slice(context.prefix_len), None)
        weight = (prefix_lse - lse).sigmoid_()[..., None]
        output = torch.lerp(output.to(weight.dtype), prefix_output.to(weight.dtype), weight)
    output = output.flatten(0, 1).transpose(0, 1).to(query.dtype)
    if is_last:
        padded = output.new_zeros(query.shape[2], *output.shape[1:])
        output = padded.index_copy_(0, torch.as_tensor(context.read.queries), output)
    return output.contiguous()[None], None


AttentionInterface.register(_ATTENTION_NAME, _attend)
