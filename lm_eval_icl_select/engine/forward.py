"""The model runner of the tree method, which sends packed batches through a transformers model.

The host waits for the device only once, after the last batch. In tensor shapes, `tokens` counts the
batch's tokens, `cached` those in the KV cache, `reads` the batch's `Reads`, and `read_nodes`
the distinct tokens that those read from.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from lm_eval_icl_select.engine import attention, support
from lm_eval_icl_select.engine.cache import KVCache, forward_parameters
from lm_eval_icl_select.engine.plan import (
    PackedBatch,
    RequestGroup,
    longest_input,
    plan_batches,
)

# Positions per log_softmax call, few enough that their logits stay in the CPU's cache.
_CPU_LOGITS_CHUNK = 16
MASKED_LAYER_TYPES = ("full_attention", "sliding_attention")


class TreeOptions(NamedTuple):
    """The shortcuts of the tree method, each of which some architectures cannot take."""

    splits_attention: bool = True
    """Whether to use `attention.tree_attention` where it applies, in place of a dense mask."""
    narrows_last_mlp: bool = True


_ALL_SHORTCUTS = TreeOptions()


@torch.no_grad()
def loglikelihoods(
    model: Any,
    groups: Sequence[RequestGroup],
    max_batch_tokens: int,
    on_batch: Callable[[int], object] = lambda tokens: None,
    *,
    options: TreeOptions = _ALL_SHORTCUTS,
    softmax_dtype: torch.dtype | None = None,
) -> list[tuple[float, bool]]:
    """Return each request's log-likelihood, and whether greedy decoding gives its targets.

    `on_batch` is called with the number of tokens after each batch, to report progress.
    """
    window = support.sliding_window(model)
    if window and longest_input(groups) <= window:
        window = None
    runner = _ModelRunner(model, window, options, softmax_dtype)
    results, request_indices = [], []
    with support.using_attention(model, support.attention_with_masks(model)):
        for batch in plan_batches(groups, max_batch_tokens):
            results.append(runner.run(batch))
            request_indices.append(batch.reads[2])
            on_batch(len(batch.tokens))
    count = sum(len(group.continuations) for group in groups)
    return sum_by_request(results, np.concatenate(request_indices), count)


def sum_by_request(
    results: Sequence[Tensor], request_indices: ArrayLike, count: int
) -> list[tuple[float, bool]]:
    """Add up the reads of `target_logprobs` for `count` requests. This waits for the device."""
    logprobs, is_greedy = torch.cat(list(results), dim=1).cpu().double().numpy()
    totals = np.bincount(request_indices, logprobs, count)
    misses = np.bincount(request_indices, 1 - is_greedy, count)
    return list(zip(totals.tolist(), (misses == 0).tolist(), strict=True))


class _ModelRunner:
    """The runner for the batches of one plan, which must come in order as they share a KV cache.

    `window` is the size of the model's sliding attention window, or None if it has no effect.
    """

    def __init__(
        self,
        model: Any,
        window: int | None,
        options: TreeOptions = _ALL_SHORTCUTS,
        softmax_dtype: torch.dtype | None = None,
    ) -> None:
        self._model, self._window = model, window
        self._device, self._dtype = model.device, model.dtype
        self._cache, self._parameters = KVCache(model), forward_parameters(model)
        self._softmax_dtype = softmax_dtype
        self._uses_tree_attention = (
            options.splits_attention and window is None and attention.applies_to(model)
        )
        self._last_mlp = _last_mlp(model) if options.narrows_last_mlp else None
        self._has_full_layers = None in support.layer_windows(model)

    def run(self, batch: PackedBatch) -> Tensor:
        """Run one batch, and return the tensor that `target_logprobs` describes, [2, reads]."""
        # Some output layers reject an empty input, so every batch reads at least one position.
        read_nodes, logit_indices = np.unique(batch.reads[0], return_inverse=True)
        tokens, depths, nodes, ends, read, indices, targets, keep = to_device(
            self._device,
            *(batch.tokens, batch.key_depths, batch.key_nodes, batch.key_ends),
            read_nodes - batch.start if len(read_nodes) else [0],
            logit_indices,
            batch.reads[1],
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
            arguments = {
                "position_ids": depths[None, in_batch],
                "attention_mask": self._with_sliding_window(mask, masked, depths),
                **self._cache.as_arguments(),
            }
            logits, _ = logits_at(self._model, self._parameters, tokens[None], read, arguments)
        self._cache.keep(keep, is_prefix=batch.keep[-1:] in ([], [len(batch.keep) - 1]))
        return target_logprobs(logits[0], indices, targets, self._softmax_dtype)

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
        if self._has_full_layers:
            return dict(zip(MASKED_LAYER_TYPES, (mask, sliding), strict=True))
        return sliding

    def _additive_mask(self, masked: Tensor) -> Tensor:
        """Turn a boolean [tokens, keys] mask into an additive one, [1, 1, tokens, keys].

        Eager attention would add a boolean mask to the scores as 0 or 1.
        """
        mask = torch.zeros(masked.shape, dtype=self._dtype, device=masked.device)
        return mask.masked_fill_(masked, torch.finfo(self._dtype).min)[None, None]


def copy_to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy a small tensor from the host. On CUDA the host does not wait for the device."""
    if device.type != "cuda":
        return tensor.to(device)
    return tensor.pin_memory().to(device, non_blocking=True)


def to_device(device: torch.device, *lists: ArrayLike) -> tuple[Tensor, ...]:
    """Move integer lists to the device in one copy, and return a 1-D tensor for each."""
    arrays = [np.asarray(values, np.int64) for values in lists]
    joined = torch.from_numpy(np.concatenate(arrays))
    return copy_to_device(joined, device).split(list(map(len, arrays)))  # type: ignore[no-any-return]


def logits_at(
    model: Any, parameters: Collection[str], tokens: Tensor, kept: Tensor, arguments: dict[str, Any]
) -> tuple[Tensor, Any]:
    """Run the model on `tokens`, [rows, tokens]. `parameters` is its `forward_parameters`.

    Returns:
        The logits at the positions `kept`, [rows, kept, vocab_size], and the model's whole output.
    """
    if "logits_to_keep" in parameters:
        # Calling the output layer directly would skip later steps, such as soft-capping.
        output = model(input_ids=tokens, logits_to_keep=kept, **arguments)
        return output.logits, output
    output = model(input_ids=tokens, **arguments)
    return output.logits[:, kept.to(output.logits.device)], output


def _last_mlp(model: Any) -> torch.nn.Module | None:
    # The decoder, because a vision tower has MLPs too.
    modules = support.base_model(model).get_decoder().named_modules()
    mlps = [module for name, module in modules if name.endswith(".mlp")]
    return mlps[-1] if mlps else None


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


def target_logprobs(
    logits: Tensor, indices: Tensor, targets: Tensor, softmax_dtype: torch.dtype | None = None
) -> Tensor:
    """Gather the log-probabilities of the target tokens.

    Args:
        logits: [read_nodes, vocab_size].
        indices: For each read, its index into `logits`, [reads].
        targets: For each read, its token id, [reads].
        softmax_dtype: The type of the softmax, as in `hf`. The default is float32 or wider.

    Returns:
        [2, reads]: each target's log-probability, and 1 where the target is the argmax.
    """
    indices, targets = indices.to(logits.device), targets.to(logits.device)
    logits = logits.to(softmax_dtype or logits.dtype)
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
    logprobs = (best_logprobs[indices, 0] + below_best).to(softmax_dtype or dtype).to(dtype)
    return torch.stack([logprobs, (best[indices] == targets).to(dtype)])
