"""`--model hf-shared`: lm-eval's stock `hf` backend, with shared prefixes computed once.

The engine's results are cross-checked against `hf`, on a small trial and on the longest prompts. If
they differ by more than rounding error, or the model is unsupported, it falls back to `hf`.

This file overrides `_encode_pair` and `_loglikelihood_tokens`, private names of lm-eval.
"""

from __future__ import annotations

import math
import random
from array import array
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from types import SimpleNamespace
from typing import Any, Literal

import torch
from lm_eval.api.instance import Instance
from lm_eval.models.huggingface import HFLM
from tqdm import tqdm

from lm_eval_icl_select._util.log import logger
from lm_eval_icl_select.engine import forward, sizing, support
from lm_eval_icl_select.engine.plan import TokenIds, TokenRequest, count_distinct_tokens
from lm_eval_icl_select.engine.tokens import SuffixCache, TokenCache

Result = tuple[float, bool]
"""A continuation's log-likelihood, and whether greedy decoding would produce it."""
EncodedRequest = tuple[tuple[str, str] | None, Sequence[int], Sequence[int]]
"""lm-eval's tokenised request: the two texts, the context's ids and the continuation's ids."""

_FLOAT32_TOLERANCE = 1e-3


class SharedPrefixLM(HFLM):
    """An `HFLM` whose log-likelihood requests share the computation of common prefixes.

    It takes the arguments of `hf`. Generation and rolling log-likelihood are unchanged.
    """

    _token_cache: TokenCache | None = None
    _reported_reason: str | None = None
    _longest_checked = 0

    @classmethod
    def from_hflm(cls, lm: HFLM) -> SharedPrefixLM:
        """Return a backend with the model and settings of a loaded `HFLM`, which is not changed."""
        shared = cls.__new__(cls)
        shared.__dict__.update(lm.__dict__)
        return shared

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

    def loglikelihood(self, requests: list[Instance], disable_tqdm: bool = False) -> list[Result]:
        with self.caching_tokens():
            return list(super().loglikelihood(requests, disable_tqdm=disable_tqdm))

    def shares_prefixes(self) -> bool:
        """Whether the engine is in use for this model. If not, the reason is logged once."""
        if self._why_unsupported not in (None, self._reported_reason):
            self._reported_reason = reason = self._why_unsupported
            logger.warning("Not sharing prefixes, so this runs at the speed of hf: %s.", reason)
        return self._why_unsupported is None

    def sharing_method(self) -> Literal["tree", "copy"] | None:
        """Return how prefixes are shared: in a prefix tree, by copying their state, or not."""
        return "tree" if self.shares_prefixes() else None

    def _encode_pair(self, context: str, continuation: str) -> Any:
        """Run lm-eval's own method, with `tok_encode` replaced by the cached `token_ids`."""
        if self.backend != "causal":
            return super()._encode_pair(context, continuation)
        cached_encoder = SimpleNamespace(backend=self.backend, tok_encode=self.token_ids)
        return HFLM._encode_pair(cached_encoder, context, continuation)

    def _loglikelihood_tokens(
        self, requests: list[EncodedRequest], disable_tqdm: bool = False, **kwargs: Any
    ) -> list[Result]:
        # Rolling log-likelihood requests have no text, and share no prefix.
        can_share = (text and 0 < len(targets) <= self.max_length for text, _, targets in requests)
        if requests and all(can_share) and self.shares_prefixes():
            results = self._run_with_progress(self._to_engine_requests(requests), disable_tqdm)
            self._check_longest(requests, results)
            if self.shares_prefixes():
                for (text, _, _), result in zip(requests, results, strict=True):
                    self.cache_hook.add_partial("loglikelihood", text, result)
                return results
        if self._longest_checked and self._why_unsupported and self.batch_size == "auto":
            # Finding a batch size needs every process, and the others may be on the fast path.
            kwargs["override_bs"] = 1
        return self._run_stock(requests, disable_tqdm=disable_tqdm, **kwargs)

    def _run_stock(self, requests: Sequence[EncodedRequest], **kwargs: Any) -> list[Result]:
        as_lists = [(text, list(context), list(targets)) for text, context, targets in requests]
        return list(super()._loglikelihood_tokens(as_lists, **kwargs))

    def _to_engine_requests(self, requests: Sequence[EncodedRequest]) -> list[TokenRequest]:
        """Join each context to its continuation, and left-truncate to the context window."""
        limit = self.max_length + 1
        if count := sum(len(context) + len(targets) > limit for _, context, targets in requests):
            message = "%d prompts exceed the model's %d tokens and are left-truncated, as in hf."
            logger.warning(message, count, self.max_length)
        return [
            TokenRequest((array("i", context) + array("i", targets))[-limit:-1], targets)
            for _, context, targets in requests
        ]

    def _run_with_progress(self, requests: list[TokenRequest], disable_tqdm: bool) -> list[Result]:
        is_quiet = disable_tqdm or self.rank != 0
        total = None if is_quiet else count_distinct_tokens([inputs for inputs, _ in requests])
        title = "Running loglikelihood requests"
        with tqdm(total=total, desc=title, unit="token", disable=is_quiet) as bar:

            def run(max_batch_tokens: int) -> list[Result]:
                bar.reset()
                return self._run(requests, max_batch_tokens, bar.update)

            return self._batch_sizer.run_with_backoff(run)

    def _run(
        self,
        requests: list[TokenRequest],
        max_batch_tokens: int,
        on_batch: Callable[[int], object] = lambda tokens: None,
    ) -> list[Result]:
        mixed = self.mixed_precision_dtype
        with torch.autocast(self.device.type, dtype=mixed, enabled=mixed is not None):
            return forward.loglikelihoods(self.model, requests, max_batch_tokens, on_batch)

    @cached_property
    def _batch_sizer(self) -> sizing.BatchSizer:
        return sizing.BatchSizer(self.model)

    @cached_property
    def _suffix_cache(self) -> SuffixCache | None:
        algorithm = getattr(getattr(self.tokenizer, "backend_tokenizer", None), "model", None)
        return SuffixCache() if type(algorithm).__name__ == "BPE" else None

    @cached_property
    def _why_unsupported(self) -> str | None:
        """The reason for falling back to `hf`, or None. `_check_longest` may set it later."""
        if self.backend != "causal":
            return "it is an encoder-decoder model"
        return support.why_unsupported(self.model) or self._why_trial_failed()

    def _why_trial_failed(self) -> str | None:
        """Compare with `hf` on a small prefix tree, in case transformers has changed."""
        rng = random.Random(0)

        def tokens(count: int) -> list[int]:
            return [rng.randrange(self.vocab_size) for _ in range(count)]

        prefix = tokens(3)
        contexts = [prefix + tokens(length) for length in (1, 2, 3)]
        probes: list[EncodedRequest] = [
            (None, context, tokens(2)) for context in contexts for _ in range(2)
        ]
        expected = self._run_stock(probes, disable_tqdm=True, override_bs=1)
        try:
            actual = self._run(self._to_engine_requests(probes), max_batch_tokens=8)
        except Exception as error:  # Whatever the cause, the stock path has just worked.
            return f"a trial run raised {type(error).__name__}"
        for shared, stock in zip(actual, expected, strict=True):
            if mismatch := self._mismatch(shared, stock, tokens=2):
                return f"a trial run {mismatch}"
        return None

    def _check_longest(self, requests: Sequence[EncodedRequest], results: list[Result]) -> None:
        """Compare the longest request with `hf`, and stop using the engine if they differ.

        Some faults show only in long prompts. So the check is repeated when a prompt is 25% longer
        than the last one checked, or is the first to exceed the sliding window.
        """
        lengths = [len(context) + len(targets) for _, context, targets in requests]
        window = support.sliding_window(self.model) or math.inf
        crosses_window = self._longest_checked <= window + 1 < max(lengths)
        if max(lengths) <= 1.25 * self._longest_checked and not crosses_window:
            return
        self._longest_checked = max(lengths)
        index = lengths.index(max(lengths))
        _, context, targets = requests[index]
        try:
            (stock,) = self._run_stock([(None, context, targets)], disable_tqdm=True, override_bs=1)
        except RuntimeError as error:  # hf needs more memory: it keeps every position's logits.
            if not sizing.is_out_of_memory(error):
                raise
            logger.warning(
                "hf ran out of memory on the longest prompt, so it is not cross-checked."
            )
            return
        if mismatch := self._mismatch(results[index], stock, len(targets)):
            self._why_unsupported = f"on a prompt of {max(lengths)} tokens it {mismatch}"

    def _mismatch(self, shared: Result, stock: Result, tokens: int) -> str | None:
        """Describe how two results differ, or return None if rounding error explains it.

        The tolerance grows with the dtype's epsilon, the number of tokens and the size of the sum.
        """
        eps = torch.finfo(self.mixed_precision_dtype or self.model.dtype).eps
        rounding = eps * (64 * math.sqrt(tokens) + 4 * abs(stock[0]))
        is_close = abs(shared[0] - stock[0]) <= _FLOAT32_TOLERANCE * max(1, tokens / 20) + rounding
        return None if is_close else f"gave {shared[0]:.4f} where hf gives {stock[0]:.4f}"
