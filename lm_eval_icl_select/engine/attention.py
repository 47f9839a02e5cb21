"""Tree attention for CPUs, which applies a mask only where one is needed.

Every token of a batch attends to the whole shared prefix: the cached tokens that are ancestors of
all of them. That part needs no mask, and the query heads that share a KV head go through it
together. The rest is computed one block of queries at a time, on only the keys that the block can
see. The two parts are merged by their log-sum-exp (lse), which is exact:

    output = lerp(block_output, prefix_output, sigmoid(prefix_lse - block_lse))

Accelerators keep the dense mask, because torch exposes the log-sum-exp through a different private
function on each.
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

from lm_eval_icl_select.engine import support

_ATTENTION_NAME = "icl_select_tree"
_SDPA_OP = "_scaled_dot_product_flash_attention_for_cpu"
_BLOCK_SIZE = 96


class _Block(NamedTuple):
    """Some queries of a batch, and the keys after the shared prefix that any of them can see.

    `queries` indexes the batch and `keys` indexes cache + batch. `mask` is [queries, keys].
    """

    queries: Tensor | slice
    keys: Tensor
    mask: Tensor


class _AttentionContext(NamedTuple):
    """What `_attend` needs to know about the current batch."""

    prefix_len: int
    blocks: list[_Block]
    last_layer: int
    read: _Block
    """The tokens whose logits are read. The last layer computes attention for these only."""


_context: ContextVar[_AttentionContext] = ContextVar("tree attention context")


def applies_to(model: Any) -> bool:
    """Whether the model is on the CPU and uses SDPA, and torch has the kernel that this needs."""
    on_cpu = all(weight.device.type == "cpu" for weight in model.parameters())
    uses_sdpa = support.attention_with_masks(model) == "sdpa"
    return on_cpu and uses_sdpa and hasattr(torch.ops.aten, _SDPA_OP)


@contextmanager
def tree_attention(model: Any, mask: Tensor, prefix_len: int, read: Tensor) -> Iterator[None]:
    """Make the model use tree attention for one batch.

    Args:
        model: A transformers model for which `applies_to` is true.
        mask: The additive attention mask, [tokens, cached + tokens].
        prefix_len: The number of leading cached tokens that every token of the batch sees.
        read: The batch indices of the tokens whose logits are read, [read_nodes].
    """

    def block(queries: Tensor | slice) -> _Block:
        visible_mask = mask[queries, prefix_len:]
        keys = (visible_mask == 0).any(dim=0).nonzero()[:, 0]
        return _Block(queries, keys + prefix_len, visible_mask[:, keys])

    blocks = [block(slice(i, i + _BLOCK_SIZE)) for i in range(0, len(mask), _BLOCK_SIZE)]
    last_layer = support.text_config(model).num_hidden_layers - 1
    token = _context.set(_AttentionContext(prefix_len, blocks, last_layer, block(read)))
    try:
        with support.using_attention(model, _ATTENTION_NAME):
            yield
    finally:
        _context.reset(token)


@contextmanager
def without_cudnn() -> Iterator[None]:
    """Keep SDPA off cuDNN, which builds a plan for each new pair of lengths.

    Almost every batch here has a new pair. The flag has no effect on other devices than CUDA's.
    """
    was_enabled = torch.backends.cuda.cudnn_sdp_enabled()
    torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        torch.backends.cuda.enable_cudnn_sdp(was_enabled)


def _attend(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor, **settings: Any
) -> tuple[Tensor, None]:
    """Compute one layer's attention, with the signature of transformers' attention functions.

    Args:
        query: [1, heads, tokens, head_dim].
        key, value: [1, kv_heads, cached + tokens, head_dim].
        attention_mask: [1, 1, tokens, cached + tokens]. Used only under mixed precision.

    Returns:
        The output, [1, tokens, heads, head_dim], and None for the attention weights.
    """
    if not query.dtype == key.dtype == value.dtype == attention_mask.dtype:  # Mixed precision.
        return sdpa_attention_forward(module, query, key, value, attention_mask, **settings)  # type: ignore[no-any-return]
    context, scale = _context.get(), settings.get("scaling")
    is_last = getattr(module, "layer_idx", None) == context.last_layer
    blocks = [context.read] if is_last else context.blocks
    num_kv_heads, head_dim = key.shape[1], key.shape[3]
    grouped = query[0].unflatten(0, (num_kv_heads, -1))  # [kv_heads, group_size, tokens, head_dim]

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
