"""`CachedEncoding`: tokenisation that reuses the work on shared prefixes and on repeated choices.

This file overrides `_encode_pair`, a private name of lm-eval.
"""

from __future__ import annotations

from array import array
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

from lm_eval.api.instance import Instance
from lm_eval.api.model import TemplateLM

from lm_eval_icl_select.engine.plan import TokenIds
from lm_eval_icl_select.engine.tokens import SuffixCache, TokenCache


class CachedEncoding(TemplateLM):
    """A mixin that goes before a stock backend, and gives the same token ids faster."""

    _token_cache: TokenCache | None = None

    @contextmanager
    def caching_tokens(self) -> Iterator[None]:
        """Cache tokenisation in the block. lm-eval tokenises a context again for each choice."""
        outer = self._token_cache
        self._token_cache = outer or TokenCache(self.tok_encode, self._suffix_cache)
        try:
            yield
        finally:
            self._token_cache = outer

    def token_ids(self, text: str) -> TokenIds:
        """Return the ids of `tok_encode` as an array, which is much faster to copy than a list."""
        return self._token_cache(text) if self._token_cache else array("i", self.tok_encode(text))

    def joined_token_ids(self, start: str, end: str) -> TokenIds:
        """Return `token_ids` of `start + end`."""
        cache = self._token_cache
        return cache.joined(start, end) if cache else self.token_ids(start + end)

    def loglikelihood(
        self, requests: list[Instance], disable_tqdm: bool = False
    ) -> list[tuple[float, bool]]:
        with self.caching_tokens():
            return list(super().loglikelihood(requests, disable_tqdm=disable_tqdm))

    def _encode_pair(self, context: str, continuation: str) -> Any:
        if self._token_cache is None or self.backend != "causal" or self.tokenizer is None:
            return super()._encode_pair(context, continuation)
        return self._token_cache.pair(context, continuation)

    @cached_property
    def _suffix_cache(self) -> SuffixCache | None:
        return SuffixCache() if self._uses_bpe() else None

    def _uses_bpe(self) -> bool:
        algorithm = getattr(getattr(self.tokenizer, "backend_tokenizer", None), "model", None)
        return type(algorithm).__name__ == "BPE"
