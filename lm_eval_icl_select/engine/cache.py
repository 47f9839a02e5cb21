"""The KV cache. Only this file touches transformers' cache, whose interface often changes."""

from __future__ import annotations

import inspect
from typing import Any

import torch
from transformers import DynamicCache


class KVCache:
    """The keys and values of the tokens on the path from the tree's root to the next batch."""

    def __init__(self, model: torch.nn.Module) -> None:
        # Given a config, the cache would discard tokens by their index in the packed batch.
        self._cache = DynamicCache()
        parameters = inspect.signature(model.forward).parameters
        self._keyword = "cache" if "cache" in parameters else "past_key_values"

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
