"""The batch size: how many tokens go through the model in one forward pass."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import torch

from lm_eval_icl_select._util.log import logger

T = TypeVar("T")

# Enough for efficient matrix products. The attention mask grows with the square of this.
MAX_BATCH_TOKENS = 1024
_MIN_BATCH_TOKENS = 8


class BatchSizer:
    """The limit on tokens per batch, which starts from the free GPU memory and only shrinks."""

    def __init__(self, model: Any) -> None:
        self.tokens = MAX_BATCH_TOKENS
        if model.device.type == "cuda":
            torch.cuda.empty_cache()  # Or what torch holds in reserve would count as used.
            free, _ = torch.cuda.mem_get_info(model.device)
            self.tokens = min(self.tokens, max_tokens_for_memory(free // 2, model.config))
        if self.tokens < MAX_BATCH_TOKENS:
            logger.info("Free GPU memory allows %d tokens per batch.", self.tokens)

    def run_with_backoff(self, run: Callable[[int], T]) -> T:
        """Call `run` with the limit. If memory runs out, halve the limit for good and retry."""
        while True:
            try:
                return run(self.tokens)
            except RuntimeError as error:
                if self.tokens <= _MIN_BATCH_TOKENS or not is_out_of_memory(error):
                    raise
            # Outside the except block, so that the traceback no longer holds any tensors.
            torch.cuda.empty_cache()
            self.tokens = max(self.tokens // 2, _MIN_BATCH_TOKENS)
            logger.warning("Out of memory. Retrying with %d tokens per batch.", self.tokens)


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
