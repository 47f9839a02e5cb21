"""How many tokens go through the model at once."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import torch

from lm_eval_icl_select._util.log import logger

T = TypeVar("T")

# Enough to keep a matrix product efficient. The mask grows with its square.
MOST = 1024
_FEWEST = 8


class RowLength:
    def __init__(self, model: Any) -> None:
        self.tokens = MOST
        if model.device.type == "cuda":
            torch.cuda.empty_cache()  # Or what torch holds in reserve would count as used.
            free, _ = torch.cuda.mem_get_info(model.device)
            self.tokens = min(self.tokens, tokens_within(free // 2, model.config))
        if self.tokens < MOST:
            logger.info("Memory allows %d tokens at a time.", self.tokens)

    def fitting(self, run: Callable[[int], T]) -> T:
        """Call `run` with the length, and halve that for good each time that memory runs out."""
        while True:
            try:
                return run(self.tokens)
            except RuntimeError as error:
                if self.tokens <= _FEWEST or not is_out_of_memory(error):
                    raise
            # Here the error is gone, and with it the tensors that its traceback held.
            torch.cuda.empty_cache()
            self.tokens = max(self.tokens // 2, _FEWEST)
            logger.warning("Out of memory. Going on with %d tokens at a time.", self.tokens)


def tokens_within(memory: int, config: Any) -> int:
    """Roughly: each has its logits twice, its keys and values, and one layer's activations."""
    floats = 2 * config.vocab_size + config.hidden_size * (2 * config.num_hidden_layers + 16)
    return max(int(memory // (4 * floats)), _FEWEST)


def is_out_of_memory(error: RuntimeError) -> bool:
    """Only CUDA's allocator has an error class of its own."""
    words = ("out of memory", "can't allocate memory")
    return isinstance(error, torch.OutOfMemoryError) or any(one in str(error) for one in words)
