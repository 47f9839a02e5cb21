"""All that touches transformers' key-value cache, whose interface changes between releases."""

from __future__ import annotations

import inspect
from typing import Any

import torch
from transformers import DynamicCache


class KVCache:
    """Keys and values of the tokens between the tree's root and the next row."""

    def __init__(self, model: torch.nn.Module) -> None:
        # Given a config, the cache would discard tokens by their place in the packed row.
        self._cache = DynamicCache()
        parameters = inspect.signature(model.forward).parameters
        self._keyword = "cache" if "cache" in parameters else "past_key_values"

    def as_arguments(self) -> dict[str, Any]:
        return {self._keyword: self._cache, "use_cache": True}

    def keep(self, indices: torch.Tensor, is_prefix: bool) -> None:
        """Drop every cached token but these. Layers hold [1, heads, tokens, head size]."""
        for layer in self._cache.layers:
            index = slice(len(indices)) if is_prefix else indices.to(layer.keys.device)
            layer.keys, layer.values = layer.keys[:, :, index], layer.values[:, :, index]
