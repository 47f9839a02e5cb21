"""The batch size for generation: how many rows run together, and how large their cache may be."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch

from lm_eval_icl_select.engine import decoding, sizing
from lm_eval_icl_select.engine.decoding import Limits

# On a CPU, matrix products are near their best rate at these sizes.
_CPU_STEP_TOKENS = 256
_CPU_MIN_ROWS, _CPU_MAX_ROWS = 16, 64
_ACCELERATOR_MAX_ROWS = 256
_MIN_CACHE_BYTES, _MAX_CACHE_BYTES = 2**28, 2**32
# What one more prefix in the batch costs in each step, as a number of prompt tokens.
_CPU_PREFIX_OVERHEAD, _ACCELERATOR_PREFIX_OVERHEAD = 2, 32


class DecodingSizer:
    """The limits of a batch. They shrink for good if memory runs out."""

    def __init__(self, model: Any) -> None:
        self._model, self._is_cpu = model, model.device.type == "cpu"
        self._bytes_per_token = decoding.cache_bytes_per_token(model)
        self._sizer = sizing.BatchSizer(model)
        self._initial_tokens = self._sizer.tokens

    def run_with_backoff(self, run: Callable[[Limits], None], steps: int, batch_size: int) -> None:
        """Call `run`, for answers of up to `steps` tokens. If memory runs out, halve and retry.

        `batch_size` is that of `hf`. That many rows are known to fit.
        """
        rows, step_tokens = _ACCELERATOR_MAX_ROWS, self._initial_tokens
        if self._is_cpu:
            # With short answers, the joining prompts fill each step, and more rows gain nothing.
            rows, step_tokens = min(max(_CPU_MIN_ROWS, 2 * steps), _CPU_MAX_ROWS), _CPU_STEP_TOKENS
        sizes = (rows, step_tokens, self._cache_bytes() // self._bytes_per_token, batch_size)

        def run_scaled(tokens: int) -> None:
            run(Limits(*(max(1, size * tokens // self._initial_tokens) for size in sizes)))

        self._sizer.run_with_backoff(run_scaled)

    def _cache_bytes(self) -> int:
        device = self._model.device
        if device.type in ("cuda", "xpu"):
            gpu = getattr(torch, device.type)
            with suppress(RuntimeError):  # Some of Intel's GPUs cannot tell.
                reusable = gpu.memory_reserved(device) - gpu.memory_allocated(device)
                # A third each for the slots, the prefixes and the activations.
                return int(gpu.mem_get_info(device)[0] + reusable) // 3
        # Once a step reads as much cache as weights, more rows gain little.
        weights: int = sum(weight.nbytes for weight in self._model.parameters())
        return min(max(weights, _MIN_CACHE_BYTES), _MAX_CACHE_BYTES)


def prefix_overhead(model: Any, steps: int) -> int:
    """Return the number of tokens that a prefix must save to be worth attending to apart."""
    is_cpu = model.device.type == "cpu"
    return steps * (_CPU_PREFIX_OVERHEAD if is_cpu else _ACCELERATOR_PREFIX_OVERHEAD)
