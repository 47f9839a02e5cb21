"""Generation from a copy of the prefix's state, for models whose attention cannot be replaced.

Each row is a stock call at batch size 1 that skips the prefix. Rows cannot be batched, because
padding would stand between the prefix and their own tokens, and enter a recurrent state.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from lm_eval_icl_select.engine import cache


@torch.no_grad()
def run_prefix(model: Any, prefix: Sequence[int]) -> Callable[[], dict[str, Any]]:
    """Run a prefix. Each call of the result gives the arguments that resume `generate` after it."""
    parameters = cache.forward_parameters(model)
    last_only = {"logits_to_keep": 1} if "logits_to_keep" in parameters else {}
    ids = torch.tensor([list(prefix)], device=model.device)
    state = cache.state_of(model(input_ids=ids, use_cache=True, **last_only))
    keyword = cache.state_keyword(parameters)
    return lambda: {keyword: cache.copy_state(state, None), "cache_implementation": None}
