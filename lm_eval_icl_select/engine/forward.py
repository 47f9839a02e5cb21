"""Run a plan through a transformers model. The host waits for the device once, at the end."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lm_eval_icl_select.engine import attention, support
from lm_eval_icl_select.engine.cache import KVCache
from lm_eval_icl_select.engine.plan import PackedBatch, Request, plan_rows

# The logits of so many positions stay in a CPU's cache between the passes over them.
_CPU_LOGITS_CHUNK = 16


@torch.no_grad()
def loglikelihoods(
    model: Any,
    requests: Sequence[Request],
    max_batch_tokens: int,
    on_batch: Callable[[int], object] = lambda tokens: None,
) -> list[tuple[float, bool]]:
    """Each request's summed log-probability, and whether greedy decoding gives its targets."""
    window = support.sliding_window(model)
    if window and max(len(request.inputs) for request in requests) <= window:
        window = None
    runner = _RowRunner(model, window)
    request_indices: list[int] = []
    results = []
    for batch in plan_rows(requests, max_batch_tokens):
        results.append(runner.run(batch))
        request_indices += (read.request for read in batch.reads)
        on_batch(len(batch.tokens))

    totals, greedy = [0.0] * len(requests), [True] * len(requests)
    logprobs, greedy_flags = torch.cat(results, dim=1).tolist()
    for index, logprob, is_greedy in zip(request_indices, logprobs, greedy_flags, strict=True):
        totals[index] += logprob
        greedy[index] &= bool(is_greedy)
    return list(zip(totals, greedy, strict=True))


class _RowRunner:
    def __init__(self, model: Any, window: int | None) -> None:
        self._model, self._window = model, window
        self._device, self._dtype = model.device, model.dtype
        self._cache = KVCache(model)
        self._uses_tree_attention = window is None and attention.applies_to(model)
        mlps = [module for name, module in model.named_modules() if name.endswith(".mlp")]
        self._last_mlp = mlps[-1] if mlps else None

    def run(self, batch: PackedBatch) -> Tensor:
        """[2, reads]: log-probabilities, and 1 where the token is the likeliest."""
        # Some output layers reject an empty input, so a row of pure prefix reads one position too.
        read_nodes = sorted({read.node for read in batch.reads}) or [batch.start]
        logit_index = {node: index for index, node in enumerate(read_nodes)}
        tokens, depths, nodes, ends, read, indices, targets, keep = self._to_device(
            *(batch.tokens, batch.key_depths, batch.key_nodes, batch.key_ends),
            [node - batch.start for node in read_nodes],
            [logit_index[read.node] for read in batch.reads],
            [read.token for read in batch.reads],
            batch.keep,
        )
        in_batch = slice(-len(tokens), None)
        masked = (nodes[in_batch, None] < nodes) | (nodes[in_batch, None] >= ends)
        mask = self._additive_mask(masked)
        with ExitStack() as stack:
            if self._uses_tree_attention:
                tree = attention.tree_attention(self._model, mask[0, 0], batch.prefix_len, read)
                stack.enter_context(tree)
            if self._last_mlp is not None:
                stack.enter_context(_mlp_only_at(self._last_mlp, read, len(tokens)))
            logits = self._model(
                input_ids=tokens[None],
                position_ids=depths[None, in_batch],
                attention_mask=self._with_sliding_window(mask, masked, depths),
                # Calling the output layer ourselves would miss what follows it, such as a cap.
                logits_to_keep=read,
                **self._cache.as_arguments(),
            ).logits[0]  # [read nodes, vocabulary]
        self._cache.keep(keep, is_prefix=batch.keep[-1:] in ([], [len(batch.keep) - 1]))
        return _target_logprobs(logits, indices.to(logits.device), targets.to(logits.device))

    def _with_sliding_window(self, mask: Tensor, masked: Tensor, depths: Tensor) -> Any:
        if not self._window:
            return mask
        too_far = depths[-len(masked) :, None] - depths >= self._window
        sliding = self._additive_mask(masked | too_far)
        if getattr(self._model.config, "layer_types", None):
            return {"full_attention": mask, "sliding_attention": sliding}
        return sliding

    def _additive_mask(self, masked: Tensor) -> Tensor:
        """[1, 1, row, cache + row]. Eager attention would add a boolean mask as 0 or 1."""
        mask = torch.zeros(masked.shape, dtype=self._dtype, device=masked.device)
        return mask.masked_fill_(masked, torch.finfo(self._dtype).min)[None, None]

    def _to_device(self, *lists: Sequence[int]) -> tuple[Tensor, ...]:
        """In one copy, which from pinned memory does not wait for the row before."""
        joined = torch.from_numpy(np.fromiter(chain(*lists), np.int64))
        if is_cuda := self._device.type == "cuda":
            joined = joined.pin_memory()
        return joined.to(self._device, non_blocking=is_cuda).split(list(map(len, lists)))  # type: ignore[no-any-return]


@contextmanager
def _mlp_only_at(mlp: torch.nn.Module, indices: Tensor, length: int) -> Iterator[None]:
    """The last layer's feed-forward part matters only where the output is read."""

    def narrow(_: Any, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        return inputs[0].index_select(1, indices.to(inputs[0].device)), *inputs[1:]

    def widen(_: Any, __: Any, output: Tensor) -> Tensor:
        padded = output.new_zeros(1, length, output.shape[2])
        return padded.index_copy_(1, indices.to(output.device), output)

    with mlp.register_forward_pre_hook(narrow), mlp.register_forward_hook(widen):
        yield


def _target_logprobs(logits: Tensor, indices: Tensor, targets: Tensor) -> Tensor:
    dtype = torch.promote_types(logits.dtype, torch.float32)
    if logits.device.type == "cpu":
        # On a CPU, numpy finds the largest ten times as fast.
        best = torch.from_numpy(logits.to(dtype).numpy().argmax(-1))
        size = _CPU_LOGITS_CHUNK
    else:
        best, size = logits.argmax(-1), len(logits)
    # By log_softmax as in stock, since logsumexp rounds otherwise, and that adds up over an answer.
    chunks = zip(logits.split(size), best[:, None].split(size), strict=True)
    best_logprobs = torch.cat([x.log_softmax(-1, dtype=dtype).gather(1, top) for x, top in chunks])
    below_best = logits[indices, targets].to(dtype) - logits[indices, best[indices]].to(dtype)
    logprobs = best_logprobs[indices, 0] + below_best
    return torch.stack([logprobs, (best[indices] == targets).to(dtype)])
