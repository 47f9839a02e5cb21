"""Attention for generation, in which many rows read one copy of their prefix's keys and values.

This is Hydragen (Juravsky et al. 2024, arXiv:2402.05099). The queries of all rows with the same
prefix attend to it in one matrix product, and each row attends to its own keys separately. The two
parts are merged by their log-sum-exp (lse), which is exact:

    output = lerp(own_output, prefix_output, sigmoid(prefix_lse - own_lse))

A step is one packed sequence: one token for each running row, then the prompts of the rows that
join. The model runs without a cache of its own, and `Step.attend` stores the keys and values. Each
layer's mask is transformers' own mask function, applied to positions, so sliding windows and
chunked attention need no code here.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import causal_mask_function

from lm_eval_icl_select.engine import support
from lm_eval_icl_select.engine.forward import copy_to_device

_ATTENTION_NAME = "icl_select_decoding"
_CPU_KERNEL: Any = getattr(torch.ops.aten, "_scaled_dot_product_flash_attention_for_cpu", None)
# Joining prompts attend in blocks of this many tokens, whose masked pairs are wasted work.
_CPU_BLOCK_SIZE, _ACCELERATOR_BLOCK_SIZE = 128, 2048
_MAX_UNFUSED_QUERIES = 256


@dataclass(eq=False)
class Prefix:
    """A shared prefix. `layers` has each layer's keys and values, [1, kv_heads, length, dim]."""

    length: int
    layers: list[tuple[Tensor, Tensor]] = field(default_factory=list)


class Span(NamedTuple):
    """The tokens of one row in a step. `cached` of the row's own tokens come before them."""

    tokens: Sequence[int]
    prefix: Prefix | None = None
    cached: int = 0

    @property
    def start(self) -> int:
        """The position of the first token."""
        return self.cached + (self.prefix.length if self.prefix else 0)


class SlotCache:
    """The rows' own keys and values, preallocated as [slots, kv_heads, slot_size, dim]."""

    def __init__(self, slots: int, slot_size: int) -> None:
        self._slots, self._slot_size = slots, slot_size
        self.layers: list[list[Tensor]] = []

    def write(self, layer: int, slots: Tensor, offsets: Tensor, *states: Tensor) -> None:
        """Store keys and values, [1, kv_heads, tokens, dim], at each token's slot and offset."""
        if layer == len(self.layers):
            shapes = ((self._slots, x.shape[1], self._slot_size, x.shape[3]) for x in states)
            self.layers.append([states[0].new_zeros(shape) for shape in shapes])
        for stored, new in zip(self.layers[layer], states, strict=True):
            stored[slots, :, offsets] = new[0].transpose(0, 1)

    def move(self, sources: Tensor, targets: Tensor, length: int) -> None:
        """Copy the first `length` tokens of some slots to others."""
        for layer in self.layers:
            for stored in layer:
                here = stored.device
                stored[targets.to(here), :, :length] = stored[sources.to(here), :, :length]


class _MaskRule(NamedTuple):
    """Which positions a layer attends to. No query sees more than its last `window` keys."""

    function: Callable[..., Tensor]
    window: int | None

    def is_causal_up_to(self, length: int) -> bool:
        return self.function is causal_mask_function or length <= (self.window or 0)

    def first_visible(self, position: int) -> int:
        return max(0, position + 1 - self.window) if self.window else 0

    def allows(self, queries: Tensor, keys: Tensor) -> Tensor:
        first = queries.new_zeros(1)  # The index of the batch and of the head.
        return self.function(first, first, queries, keys)


class _Scoring(NamedTuple):
    """How a layer turns dot products into attention weights. `sinks` is [kv_heads, group, 1]."""

    scale: float
    softcap: float | None
    sinks: Tensor | None


class _Part(NamedTuple):
    """Some queries of a step, a prefix's keys from `first_key` on, and an additive mask or None."""

    queries: Tensor | slice
    prefix: Prefix | None
    first_key: int
    mask: Tensor | None


class _Layout(NamedTuple):
    """The indices and masks of a step, which the layers of one kind on one device share."""

    slots: Tensor
    offsets: Tensor
    own_keys: slice
    own_mask: Tensor | None
    shared: list[_Part]
    joining: list[_Part]


class Step:
    """One forward pass. Span i belongs to slot i, and the running rows come first.

    If `cache` is a `Prefix`, the step has one span, whose keys and values fill that prefix.
    """

    def __init__(self, spans: Sequence[Span], cache: SlotCache | Prefix) -> None:
        self._spans, self._cache = spans, cache
        self._running = sum(span.cached > 0 for span in spans)
        self._layouts: dict[object, _Layout] = {}
        self.layers_run = 0
        self.applies_softcap = True
        sizes = torch.tensor([len(span.tokens) for span in spans])
        self._slots = torch.repeat_interleave(sizes)
        self.last_tokens = sizes.cumsum(0) - 1
        within = torch.arange(len(self._slots)) - (self.last_tokens + 1 - sizes)[self._slots]
        self._offsets = within + torch.tensor([span.cached for span in spans])[self._slots]
        self.positions = within + torch.tensor([span.start for span in spans])[self._slots]

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, rule: _MaskRule, scoring: _Scoring
    ) -> Tensor:
        """Store the next layer's keys and values, and return its output, [tokens, heads, dim].

        Args:
            query: [kv_heads, group, tokens, dim].
            key, value: [1, kv_heads, tokens, dim].
        """
        layer, self.layers_run = self.layers_run, self.layers_run + 1
        if (kind := (rule, query.device, query.dtype)) not in self._layouts:
            self._layouts[kind] = self._lay_out(*kind)
        layout, outputs = self._layouts[kind], []
        if isinstance(self._cache, Prefix):
            self._cache.layers.append((key.contiguous(), value.contiguous()))
        else:
            self._cache.write(layer, layout.slots, layout.offsets, key, value)
            if self._running:
                own = [x[: self._running, :, layout.own_keys] for x in self._cache.layers[layer]]
                outputs.append(_decode(query[:, :, : self._running], own, layer, layout, scoring))
        for tokens, prefix, first_key, mask in layout.joining:
            states = [key[:, :, tokens], value[:, :, tokens]]
            if prefix:
                pairs = zip(prefix.layers[layer], states, strict=True)
                states = [torch.cat([old[:, :, first_key:], new], dim=2) for old, new in pairs]
            outputs.append(_prefill(query[:, :, tokens], states, mask, scoring).permute(2, 0, 1, 3))
        return torch.cat(outputs).flatten(1, 2)

    def _lay_out(self, rule: _MaskRule, device: torch.device, dtype: torch.dtype) -> _Layout:
        indices = torch.stack([self._slots, self._offsets, self.positions])
        slots, offsets, positions = copy_to_device(indices, device)
        running = self._spans[: self._running]

        def additive(allowed: Tensor) -> Tensor:
            return torch.zeros_like(allowed, dtype=dtype).masked_fill_(
                ~allowed, torch.finfo(dtype).min
            )

        prefix: Prefix | None
        own_keys, own_mask, shared, joining = slice(0), None, [], []
        if running:
            first = min(rule.first_visible(span.cached) for span in running)
            own_keys = slice(first, max(span.cached for span in running) + 1)
            queries = positions[: len(running), None]
            keys = torch.arange(first, own_keys.stop, device=device)
            keys = keys + queries - offsets[: len(running), None]
            own_mask = additive(rule.allows(queries, keys) & (keys <= queries))[:, None, None]

        for prefix in dict.fromkeys(span.prefix for span in running if span.prefix):
            members = [slot for slot, span in enumerate(running) if span.prefix is prefix]
            starts = [running[slot].start for slot in members]
            if (first := rule.first_visible(min(starts))) >= prefix.length:
                continue
            rows: Tensor | slice = slice(members[0], members[-1] + 1)
            if members[-1] - members[0] >= len(members):
                rows = copy_to_device(torch.tensor(members), device)
            mask = None
            if not rule.is_causal_up_to(max(starts) + 1):
                keys = torch.arange(first, prefix.length, device=device)
                mask = additive(rule.allows(positions[rows, None], keys))
            shared.append(_Part(rows, prefix, first, mask))

        block_size = _CPU_BLOCK_SIZE if device.type == "cpu" else _ACCELERATOR_BLOCK_SIZE
        for tokens, block in _blocks(self._spans[len(running) :], len(running), block_size):
            prefix, start = block[0].prefix, block[0].start
            first, mask = rule.first_visible(start), None
            if prefix or len(block) > 1 or not rule.is_causal_up_to(len(block[0].tokens)):
                queries = positions[tokens, None]
                keys = torch.cat([torch.arange(first, start, device=device), positions[tokens]])
                allowed = rule.allows(queries, keys) & (keys <= queries)
                allowed[:, start - first :] &= slots[tokens, None] == slots[tokens]
                mask = additive(allowed)
            joining.append(_Part(tokens, prefix, first, mask))
        return _Layout(slots, offsets, own_keys, own_mask, shared, joining)


def _blocks(spans: Sequence[Span], start: int, size: int) -> Iterator[tuple[slice, list[Span]]]:
    """Yield runs of spans with one prefix, of at most `size` tokens unless a span is longer."""
    for _, with_one_prefix in groupby(spans, key=lambda span: span.prefix):
        block: list[Span] = []
        stop = start
        for span in with_one_prefix:
            if block and stop + len(span.tokens) - start > size:
                yield slice(start, stop), block
                block, start = [], stop
            block.append(span)
            stop += len(span.tokens)
        yield slice(start, stop), block
        start = stop


def _decode(
    query: Tensor, own: list[Tensor], layer: int, layout: _Layout, scoring: _Scoring
) -> Tensor:
    """Attend with one query for each row, [kv_heads, group, rows, dim].

    Returns:
        [rows, kv_heads, group, dim].
    """
    by_row = query.permute(2, 0, 1, 3)
    output, lse = _attend_with_lse(by_row, own, layout.own_mask, scoring)
    for rows, prefix, first_key, mask in layout.shared:
        assert prefix is not None
        states = [stored[:, :, first_key:] for stored in prefix.layers[layer]]
        together = query[:, :, rows]
        repeated = None if mask is None else mask.repeat(query.shape[1], 1)
        results = _attend_with_lse(together.flatten(1, 2)[None], states, repeated, scoring)
        prefix_output, prefix_lse = (
            x[0].unflatten(1, together.shape[1:3]).permute(2, 0, 1, 3) for x in results
        )
        output[rows] = torch.lerp(output[rows], prefix_output, (prefix_lse - lse[rows]).sigmoid())
        if scoring.sinks is not None:
            lse[rows] = torch.logaddexp(lse[rows], prefix_lse)
    if scoring.sinks is not None:
        output *= (lse - scoring.sinks).sigmoid()
    return output.to(query.dtype)


def _prefill(query: Tensor, states: list[Tensor], mask: Tensor | None, scoring: _Scoring) -> Tensor:
    """Attend with prompt tokens, [kv_heads, group, tokens, dim]. No mask means a causal one."""
    key, value = (x.transpose(0, 1).expand(-1, query.shape[1], -1, -1) for x in states)
    if scoring.softcap is None and scoring.sinks is None:
        return scaled_dot_product_attention(
            query, key, value, mask, is_causal=mask is None, scale=scoring.scale
        )
    if mask is None:
        mask = query.new_full((key.shape[2],) * 2, torch.finfo(query.dtype).min).triu_(1)
    outputs = []
    size = _MAX_UNFUSED_QUERIES
    for queries, rows in zip(query.split(size, dim=2), mask.split(size), strict=True):
        output, lse = _attend_with_lse(queries, [key, value], rows, scoring)
        if scoring.sinks is not None:
            output *= (lse - scoring.sinks[..., None]).sigmoid()
        outputs.append(output.to(query.dtype))
    return torch.cat(outputs, dim=2)


def _attend_with_lse(
    query: Tensor, states: list[Tensor], mask: Tensor | None, scoring: _Scoring
) -> tuple[Tensor, Tensor]:
    """Return the output, [batch, heads, queries, dim], and its lse, [batch, heads, queries, 1].

    Both are float32 or wider. Attention sinks are left to the caller.
    """
    key, value = states
    wide = torch.promote_types(query.dtype, torch.float32)
    has_kernel = _CPU_KERNEL is not None and query.is_cpu and key.shape[3] == value.shape[3]
    if has_kernel and scoring.softcap is None:
        output, lse = _CPU_KERNEL(query, key, value, attn_mask=mask, scale=scoring.scale)
        return output.to(wide), lse[..., None]
    # Fused kernels keep their scores in float32. With 16 bits, large keys would lose accuracy.
    may_autocast = torch.amp.is_autocast_available(query.device.type)
    with torch.autocast(query.device.type, enabled=False) if may_autocast else nullcontext():
        scores = (query.to(wide) * scoring.scale) @ key.to(wide).mT
    if scoring.softcap is not None:
        scores = scores.div_(scoring.softcap).tanh_().mul_(scoring.softcap)
    if mask is not None:
        scores += mask
    output = scores.softmax(-1).to(value.dtype) @ value
    return output.to(wide), scores.logsumexp(-1, keepdim=True)


_step: ContextVar[Step] = ContextVar("decoding step")


@contextmanager
def decoding_attention(model: Any, step: Step) -> Iterator[None]:
    """Make the model use `step.attend` for one forward pass."""
    step.applies_softcap = support.attention_with_masks(model) != "sdpa"
    token = _step.set(step)
    try:
        with support.using_attention(model, _ATTENTION_NAME):
            yield
    finally:
        _step.reset(token)
    if not step.layers_run:
        raise NotImplementedError("its attention does not use transformers' attention interface")


def _attend(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **settings: Any
) -> tuple[Tensor, None]:
    """Compute one layer's attention, with the signature of transformers' attention functions."""
    if not isinstance(attention_mask, _MaskRule):
        raise NotImplementedError("it builds its own attention mask")
    step, heads, sinks = _step.get(), (key.shape[1], -1), settings.get("s_aux")
    scoring = _Scoring(
        settings.get("scaling") or query.shape[3] ** -0.5,
        settings.get("softcap") if step.applies_softcap else None,
        None if sinks is None else sinks.view(*heads, 1),
    )
    # Under mixed precision, the rotary embedding leaves queries and keys wider than values.
    grouped, key = query[0].unflatten(0, heads).to(value.dtype), key.to(value.dtype)
    return step.attend(grouped, key, value, attention_mask, scoring)[None], None


def _mask_rule(
    mask_function: Callable[..., Tensor], local_size: int | None = None, **_: Any
) -> _MaskRule:
    """Stand in for a layer's mask, with the signature of transformers' mask builders."""
    return _MaskRule(mask_function, local_size)


AttentionInterface.register(_ATTENTION_NAME, _attend)
AttentionMaskInterface.register(_ATTENTION_NAME, _mask_rule)
