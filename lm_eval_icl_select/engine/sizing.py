"""How many tokens go through the model at once."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import torch

from lm_eval_icl_select._util.log import logger

T = TypeVar("T")

# Enough to keep a matrix product efficient. The mask grows with its square.
MAX_BATCH_TOKENS = 1024
_MIN_BATCH_TOKENS = 8


class BatchSizer:
    def __init__(self, model: Any) -> None:
        self.tokens = MAX_BATCH_TOKENS
        if model.device.type == "cuda":
            torch.cuda.empty_cache()  # Or what torch holds in reserve would count as used.
            free, _ = torch.cuda.mem_get_info(model.device)
            self.tokens = min(self.tokens, max_tokens_for_memory(free // 2, model.config))
        if self.tokens < MAX_BATCH_TOKENS:
            logger.info("Memory allows %d tokens at a time.", self.tokens)

    def run_with_backoff(self, run: Callable[[int], T]) -> T:
        """Call `run` with the length, and halve that for good each time that memory runs out."""
        while True:
            try:
                return run(self.tokens)
            except RuntimeError as error:
                if self.tokens <= _MIN_BATCH_TOKENS or not is_out_of_memory(error):
                    raise
            # Here the error is gone, and with it the tensors that its traceback held.
            torch.cuda.empty_cache()
            self.tokens = max(self.tokens // 2, _MIN_BATCH_TOKENS)
            logger.warning("Out of memory. Going on with %d tokens at a time.", self.tokens)


def max_tokens_for_memory(memory: int, config: Any) -> int:
    """Roughly: each has its logits twice, its keys and values, and one layer's activations."""
    floats = 2 * config.vocab_size + config.hidden_size * (2 * config.num_hidden_layers + 16)
    return max(int(memory // (4 * floats)), _MIN_BATCH_TOKENS)


def is_out_of_memory(error: RuntimeError) -> bool:
    """Only CUDA's allocator has an error class of its own."""
    phrases = ("out of memory", "can't allocate memory")
    return isinstance(error, torch.OutOfMemoryError) or any(
        phrase in str(error) for phrase in phrases
    )
