"""The KV cache and other state. Only this file touches transformers' caches, which often change."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Collection
from typing import Any

import torch
from transformers import DynamicCache

from lm_eval_icl_select.engine import support

_STATE_KEYWORDS = ("cache", "past_key_values", "cache_params", "state")


class KVCache:
    """The keys and values of the tokens on the path from the tree's root to the next batch."""

    def __init__(self, model: torch.nn.Module) -> None:
        # Given a config, the cache would discard tokens by their index in the packed batch.
        self._cache = DynamicCache()
        self._keyword = state_keyword(forward_parameters(model))

    def as_arguments(self) -> dict[str, Any]:
        """Return the keyword arguments that make a forward pass use and extend this cache."""
        return {self._keyword: self._cache, "use_cache": True}

    def keep(self, indices: torch.Tensor, is_prefix: bool) -> None:
        """Drop all cached tokens except those at `indices`, which has shape [kept].

        Each layer holds [1, kv_heads, tokens, head_dim]. `is_prefix` says that the indices are 0,
        1, 2, ..., so that a slice can replace the copy.
        """
        for layer in self._cache.layers:
            index = slice(len(indices)) if is_prefix else indices.to(layer.keys.device)
            layer.keys, layer.values = layer.keys[:, :, index], layer.values[:, :, index]


def forward_parameters(model: Any) -> Collection[str]:
    """Return the names of the arguments that the model takes, looking through any wrapper."""
    return inspect.signature(support.base_model(model).forward).parameters.keys()


def state_keyword(parameters: Collection[str]) -> str:
    """Return the argument, among a model's `forward_parameters`, that takes its cache."""
    return next((name for name in _STATE_KEYWORDS if name in parameters), "past_key_values")


def state_of(output: Any) -> Any:
    """Return the cache or recurrent state in a model's output. Raise if it has none."""
    for name in _STATE_KEYWORDS:
        if output.get(name) is not None:
            return output[name]
    raise NotImplementedError("The model returns no state.")


def copy_state(state: Any, rows: torch.Tensor | None) -> Any:
    """Return a copy of a state that has these rows of it, [new_rows], or else the same rows."""
    if rows is not None and isinstance(state, list):
        return [tensor.index_select(0, rows.to(tensor.device)) for tensor in state]
    copied = copy.deepcopy(state)
    if rows is not None:
        copied.reorder_cache(rows)  # Beam search's operation, which may repeat and drop rows.
    return copied
