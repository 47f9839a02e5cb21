"""The model runner, which sends packed batches through a transformers model.

The host waits for the device only once, after the last batch. In tensor shapes, `tokens` counts the
batch's tokens, `cached` those in the KV cache, `reads` the batch's `LogitRead`s, and `read_nodes`
the distinct tokens that those read from.
"""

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
from lm_eval_icl_select.engine.plan import PackedBatch, TokenRequest, plan_batches

# Positions per log_softmax call, few enough that their logits stay in the CPU's cache.
_CPU_LOGITS_CHUNK = 16


@torch.no_grad()
def loglikelihoods(
    model: Any,
    requests: Sequence[TokenRequest],
    max_batch_tokens: int,
    on_batch: Callable[[int], object] = lambda tokens: None,
) -> list[tuple[float, bool]]:
    """Return each request's log-likelihood, and whether greedy decoding gives its targets.

    `on_batch` is called with the number of tokens after each batch, to report progress.
    """
    window = support.sliding_window(model)
    if window and max(len(request.inputs) for request in requests) <= window:
        window = None
    runner = _ModelRunner(model, window)
    request_indices: list[int] = []
    results = []
    for batch in plan_batches(requests, max_batch_tokens):
        results.append(runner.run(batch))
        request_indices += (read.request for read in batch.reads)
        on_batch(len(batch.tokens))

    totals, greedy = [0.0] * len(requests), [True] * len(requests)
    logprobs, greedy_flags = torch.cat(results, dim=1).tolist()
    for index, logprob, is_greedy in zip(request_indices, logprobs, greedy_flags, strict=True):
        totals[index] += logprob
        greedy[index] &= bool(is_greedy)
    return list(zip(totals, greedy, strict=True))


class _ModelRunner:
    """The runner for the batches of one plan, which must come in order as they share a KV cache.

    `window` is the size of the model's sliding attention window, or None if it has no effect.
    """

    def __init__(self, model: Any, window: int | None) -> None:
        self._model, self._window = model, window
        self._device, self._dtype = model.device, model.dtype
        self._cache = KVCache(model)
        self._uses_tree_attention = window is None and attention.applies_to(model)
        mlps = [module for name, module in model.named_modules() if name.endswith(".mlp")]
        self._last_mlp = mlps[-1] if mlps else None

    def run(self, batch: PackedBatch) -> Tensor:
        """Run one batch, and return the tensor that `_target_logprobs` describes, [2, reads]."""
        # Some output layers reject an empty input, so every batch reads at least one position.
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
                # Calling the output layer directly would skip later steps, such as soft-capping.
                logits_to_keep=read,
                **self._cache.as_arguments(),
            ).logits[0]  # [read_nodes, vocab_size]
        self._cache.keep(keep, is_prefix=batch.keep[-1:] in ([], [len(batch.keep) - 1]))
        return _target_logprobs(logits, indices.to(logits.device), targets.to(logits.device))

    def _with_sliding_window(self, mask: Tensor, masked: Tensor, depths: Tensor) -> Any:
        """Return the model's `attention_mask` argument, with any sliding window applied.

        The window is measured in positions within a prompt, whereas transformers would measure it
        in indices within the packed batch.

        Args:
            mask: The additive mask without a window, [1, 1, tokens, cached + tokens].
            masked: True where a token may not attend to a key, [tokens, cached + tokens].
            depths: Each key's position in its prompt, [cached + tokens].
        """
        if not self._window:
            return mask
        too_far = depths[-len(masked) :, None] - depths >= self._window
        sliding = self._additive_mask(masked | too_far)
        if getattr(self._model.config, "layer_types", None):
            return {"full_attention": mask, "sliding_attention": sliding}
        return sliding

    def _additive_mask(self, masked: Tensor) -> Tensor:
        """Turn a boolean [tokens, keys] mask into an additive one, [1, 1, tokens, keys].

        Eager attention would add a boolean mask to the scores as 0 or 1.
        """
        mask = torch.zeros(masked.shape, dtype=self._dtype, device=masked.device)
        return mask.masked_fill_(masked, torch.finfo(self._dtype).min)[None, None]

    def _to_device(self, *lists: Sequence[int]) -> tuple[Tensor, ...]:
        """Move integer lists to the device in one copy, and return a 1-D tensor for each.

        On CUDA the copy is from pinned memory, so it does not wait for the previous batch.
        """
        joined = torch.from_numpy(np.fromiter(chain(*lists), np.int64))
        if is_cuda := self._device.type == "cuda":
            joined = joined.pin_memory()
        return joined.to(self._device, non_blocking=is_cuda).split(list(map(len, lists)))  # type: ignore[no-any-return]


@contextmanager
def _mlp_only_at(mlp: torch.nn.Module, indices: Tensor, length: int) -> Iterator[None]:
    """Run the last layer's MLP only at `indices`, the tokens whose logits are read.

    Its input is narrowed from [1, length, hidden] to [1, read_nodes, hidden], and its output is
    padded back with zeros.
    """

    def narrow(_: Any, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        return inputs[0].index_select(1, indices.to(inputs[0].device)), *inputs[1:]

    def widen(_: Any, __: Any, output: Tensor) -> Tensor:
        padded = output.new_zeros(1, length, output.shape[2])
        return padded.index_copy_(1, indices.to(output.device), output)

    with mlp.register_forward_pre_hook(narrow), mlp.register_forward_hook(widen):
        yield


def _target_logprobs(logits: Tensor, indices: Tensor, targets: Tensor) -> Tensor:
    """Gather the log-probabilities of the target tokens.

    Args:
        logits: [read_nodes, vocab_size].
        indices: For each read, its index into `logits`, [reads].
        targets: For each read, its token id, [reads].

    Returns:
        [2, reads]: each target's log-probability, and 1 where the target is the argmax.
    """
    dtype = torch.promote_types(logits.dtype, torch.float32)
    if logits.device.type == "cpu":
        # On a CPU, numpy's argmax is ten times as fast as torch's.
        best = torch.from_numpy(logits.to(dtype).numpy().argmax(-1))
        size = _CPU_LOGITS_CHUNK
    else:
        best, size = logits.argmax(-1), len(logits)
    # log_softmax, as in hf: logsumexp rounds differently, and that adds up over a long answer.
    chunks = zip(logits.split(size), best[:, None].split(size), strict=True)
    best_logprobs = torch.cat([x.log_softmax(-1, dtype=dtype).gather(1, top) for x, top in chunks])
    below_best = logits[indices, targets].to(dtype) - logits[indices, best[indices]].to(dtype)
    logprobs = best_logprobs[indices, 0] + below_best
    return torch.stack([logprobs, (best[indices] == targets).to(dtype)])
