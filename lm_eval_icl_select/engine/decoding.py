"""The decoding loop, with continuous batching: a finished row gives its slot to a waiting one.

The host waits for the device once in each step, to read the chosen tokens.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lm_eval_icl_select.engine.decoding_attention import (
    Prefix,
    SlotCache,
    Span,
    Step,
    decoding_attention,
)
from lm_eval_icl_select.engine.decoding_plan import PrefixGroup, bucket_by_length
from lm_eval_icl_select.engine.forward import copy_to_device
from lm_eval_icl_select.engine.plan import TokenIds


@dataclass(eq=False)
class Row:
    """One answer in the making. `seed` drives its sampling."""

    prompt: TokenIds
    max_new_tokens: int
    seed: int = 0
    answer: list[int] = field(default_factory=list)


class Limits(NamedTuple):
    """The size of a batch. One row always runs, whatever its length."""

    max_rows: int
    step_tokens: int
    """The most prompt tokens that join in one step."""
    cached_tokens: int
    """The most tokens in the rows' slots, and again in the prefixes."""
    min_rows: int = 1
    """This many slots are allowed even if they exceed `cached_tokens`."""


ChooseTokens = Callable[[Sequence[Row], Tensor], list[int]]
"""Gives each row's next token from its logits, [rows, vocab_size]."""


def decode(
    model: Any,
    rows: Sequence[Row],
    groups: Sequence[PrefixGroup],
    limits: Limits,
    choose: ChooseTokens,
    has_stopped: Callable[[Row], bool],
) -> Iterator[Row]:
    """Fill in each row's answer, and yield the row as soon as it is finished."""
    lengths = [len(row.prompt) + row.max_new_tokens - 1 for row in rows]
    for slot_size, bucket in bucket_by_length(groups, lengths):
        waiting: deque[tuple[Row, Prefix | None]] = deque()
        for group in bucket:
            prefix = Prefix(group.prefix_len) if group.prefix_len else None
            waiting.extend((rows[index], prefix) for index in group.rows)
        batch = _Batch(model, waiting, slot_size, limits)
        while waiting or batch.running:
            batch.admit()
            running = [row for row, _ in batch.running]
            for row, token in zip(running, choose(running, batch.step()), strict=True):
                row.answer.append(token)
            done = [r for r in running if len(r.answer) >= r.max_new_tokens or has_stopped(r)]
            batch.remove(set(done))
            yield from done
        del batch  # Its cache, before the next one is allocated.


def cache_bytes_per_token(model: Any) -> int:
    """Measure the size of one token's keys and values."""
    prefix = Prefix(1)
    _forward(model, [Span([0])], prefix)
    return sum(states.nbytes for layer in prefix.layers for states in layer)


class _Batch:
    """The running rows, each with its prefix. Row i has slot i of the cache."""

    def __init__(
        self, model: Any, waiting: deque[tuple[Row, Prefix | None]], slot_size: int, limits: Limits
    ) -> None:
        self._model, self._waiting, self._limits = model, waiting, limits
        fitting = min(limits.max_rows, limits.cached_tokens // slot_size)
        self._slots = min(max(fitting, limits.min_rows), len(waiting))
        self._cache = SlotCache(self._slots, slot_size)
        self.running: list[tuple[Row, Prefix | None]] = []

    def admit(self) -> None:
        """Move waiting rows into free slots, and compute any prefix that is new."""
        tokens = 0
        while self._waiting and len(self.running) < self._slots:
            row, prefix = self._waiting[0]
            size = len(_next_span(row, prefix).tokens)
            if tokens and tokens + size > self._limits.step_tokens:
                return
            if prefix and not prefix.layers:
                in_use = {other for _, other in self.running if other}
                if in_use and sum(p.length for p in (prefix, *in_use)) > self._limits.cached_tokens:
                    return
                _forward(self._model, [Span(row.prompt[: prefix.length])], prefix)
            self.running.append(self._waiting.popleft())
            tokens += size

    def step(self) -> Tensor:
        """Return the logits of each running row's next token, [rows, vocab_size]."""
        return _forward(self._model, [_next_span(*entry) for entry in self.running], self._cache)

    def remove(self, done: set[Row]) -> None:
        """Free the slots of finished rows. The last rows move into the gaps."""
        running, kept = self.running, len(self.running) - len(done)
        gaps = [slot for slot in range(kept) if running[slot][0] in done]
        last = [slot for slot in range(kept, len(running)) if running[slot][0] not in done]
        if gaps:
            length = max(_next_span(*running[slot]).cached for slot in last)
            sources, targets = copy_to_device(torch.tensor([last, gaps]), self._model.device)
            self._cache.move(sources, targets, length)
        for gap, slot in zip(gaps, last, strict=True):
            running[gap] = running[slot]
        del running[kept:]


def _next_span(row: Row, prefix: Prefix | None) -> Span:
    shared = prefix.length if prefix else 0
    if not row.answer:
        return Span(row.prompt[shared:], prefix)
    return Span(row.answer[-1:], prefix, len(row.prompt) - shared + len(row.answer) - 1)


@torch.no_grad()
def _forward(model: Any, spans: Sequence[Span], cache: SlotCache | Prefix) -> Tensor:
    """Run one step, and return the logits after each span's last token, [spans, vocab_size]."""
    step = Step(spans, cache)
    ids = torch.from_numpy(np.fromiter(chain(*(span.tokens for span in spans)), np.int64))
    tokens, positions, read = (
        copy_to_device(x, model.device) for x in (ids, step.positions, step.last_tokens)
    )
    with decoding_attention(model, step):
        logits: Tensor = model(
            input_ids=tokens[None],
            position_ids=positions[None],
            # Without a mask, transformers would take each jump in position for a new sequence.
            attention_mask=torch.ones_like(tokens)[None],
            logits_to_keep=read,
            use_cache=False,
        ).logits[0]
    return logits if len(logits) == len(read) else logits[read.to(logits.device)]
