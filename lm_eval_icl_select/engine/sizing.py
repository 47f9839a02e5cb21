"""The batch size: how many tokens go through the model in one forward pass."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

import torch

from lm_eval_icl_select._util.log import logger
from lm_eval_icl_select.engine import support

T = TypeVar("T")

# Enough for efficient matrix products. The attention mask grows with the square of this.
MAX_BATCH_TOKENS = 1024
# A forward pass takes the host about 18 ms, and a fast GPU should need no less for its tokens.
MAX_GPU_BATCH_TOKENS = 4096
_MIN_BATCH_TOKENS = 8
CACHED_PER_NEW_TOKEN = 8
"""Where each row has its own cache, a batch may hold this many times its limit in all."""
_GPUS = ("cuda", "xpu")


class BatchSizer:
    """The limit on tokens per batch, which starts from the free GPU memory and only shrinks."""

    def __init__(self, model: Any) -> None:
        is_gpu = model.device.type in _GPUS
        self.tokens = limit = MAX_GPU_BATCH_TOKENS if is_gpu else MAX_BATCH_TOKENS
        self._gpu = getattr(torch, model.device.type) if is_gpu else None
        if self._gpu:
            self._gpu.empty_cache()  # Or what torch holds in reserve would count as used.
            # Some of Intel's GPUs cannot tell, and some configs name their sizes otherwise.
            with suppress(AttributeError, RuntimeError):
                free, _ = self._gpu.mem_get_info(model.device)
                self.tokens = min(
                    limit, max_tokens_for_memory(free // 2, support.text_config(model))
                )
        if self.tokens < limit:
            logger.info("Free GPU memory allows %d tokens per batch.", self.tokens)

    def run_with_backoff(self, run: Callable[[int], T], min_tokens: int = 0) -> T:
        """Call `run` with the limit. If memory runs out, halve the limit for good and retry.

        A limit below `min_tokens` would save no memory, so there the error is raised.
        """
        while True:
            try:
                return run(self.tokens)
            except RuntimeError as error:
                if self.tokens <= max(min_tokens, _MIN_BATCH_TOKENS) or not is_out_of_memory(error):
                    raise
            # Outside the except block, so that the traceback no longer holds any tensors.
            if self._gpu:
                self._gpu.empty_cache()
            self.tokens = max(self.tokens // 2, _MIN_BATCH_TOKENS)
            logger.warning("Out of memory. Retrying with %d tokens per batch.", self.tokens)


def min_saving(model: Any) -> int:
    """Return about how many tokens cost as much as the overhead of one more forward pass."""
    return 1024 if model.device.type in _GPUS else 32


def max_tokens_for_memory(memory: int, config: Any) -> int:
    """Estimate how many tokens of one batch fit into `memory` bytes.

    Each token needs two copies of its logits, its keys and values, and one layer's activations.
    """
    floats = 2 * config.vocab_size + config.hidden_size * (2 * config.num_hidden_layers + 16)
    return max(int(memory // (4 * floats)), _MIN_BATCH_TOKENS)


def is_out_of_memory(error: RuntimeError) -> bool:
    """Whether the error is a failed allocation. Only CUDA has an error class for that."""
    in_message = "out of memory" in str(error) or "can't allocate memory" in str(error)
    return in_message or isinstance(error, torch.OutOfMemoryError)
