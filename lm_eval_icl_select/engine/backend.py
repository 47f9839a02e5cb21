"""`--model hf-shared`: the stock `hf` backend, with shared prefixes computed once.

This file overrides `_loglikelihood_tokens`, a private name of lm-eval.
"""

from __future__ import annotations

import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import torch
from lm_eval.api.instance import Instance
from lm_eval.models.huggingface import HFLM
from tqdm import tqdm

from lm_eval_icl_select.engine import forward, support
from lm_eval_icl_select.engine.plan import Request, count_distinct_tokens
from lm_eval_icl_select.engine.tokens import TokenMemo
from lm_eval_icl_select.log import logger

Answer = tuple[float, bool]
EncodedRequest = tuple[tuple[str, str] | None, list[int], list[int]]

_ROW_LENGTH_ON_CPU = 512
_ROW_LENGTH_ON_ACCELERATOR = 1024
_FLOAT32_TOLERANCE = 1e-3


class SharedPrefixLM(HFLM):
    """Takes the arguments of `hf`. Generation and rolling log-likelihood are unchanged."""

    _token_memo: TokenMemo | None = None
    _reported_reason: str | None = None

    @classmethod
    def around(cls, lm: HFLM) -> SharedPrefixLM:
        """Use the model and settings of a loaded `HFLM`, which stays as it is."""
        shared = cls.__new__(cls)
        shared.__dict__.update(lm.__dict__)
        return shared

    @contextmanager
    def remembering_tokens(self) -> Iterator[None]:
        """Tokenise each text once. The harness tokenises a context again for every choice."""
        outer = self._token_memo
        algorithm = getattr(getattr(self.tokenizer, "backend_tokenizer", None), "model", None)
        is_byte_pair = type(algorithm).__name__ == "BPE"
        self._token_memo = outer or TokenMemo(super().tok_encode, is_byte_pair)
        try:
            yield
        finally:
            self._token_memo = outer

    def tok_encode(self, string: str, *args: Any, **kwargs: Any) -> list[int]:
        if self._token_memo is None or args or kwargs:
            return list(super().tok_encode(string, *args, **kwargs))
        return self._token_memo(string)

    def loglikelihood(self, requests: list[Instance], disable_tqdm: bool = False) -> list[Answer]:
        with self.remembering_tokens():
            return list(super().loglikelihood(requests, disable_tqdm=disable_tqdm))

    def shares_prefixes(self, longest: int) -> bool:
        """Whether inputs of up to `longest` tokens take the fast path. Logs once why not."""
        reason = self._why_unsupported or support.why_too_long(self.model, longest)
        if reason and reason != self._reported_reason:
            self._reported_reason = reason
            logger.warning("Not sharing prefixes, so this runs at the speed of hf: %s.", reason)
        return reason is None

    def _loglikelihood_tokens(
        self, requests: list[EncodedRequest], disable_tqdm: bool = False, **kwargs: Any
    ) -> list[Answer]:
        # Rolling windows come with no text, and share nothing.
        if all(text and 0 < len(targets) <= self.max_length for text, _, targets in requests):
            planned = self._as_planned(requests)
            if planned and self.shares_prefixes(max(len(request.inputs) for request in planned)):
                answers = self._run_with_progress(planned, disable_tqdm)
                for (text, _, _), answer in zip(requests, answers, strict=True):
                    self.cache_hook.add_partial("loglikelihood", text, answer)
                return answers
        return list(super()._loglikelihood_tokens(requests, disable_tqdm=disable_tqdm, **kwargs))

    def _as_planned(self, requests: Sequence[EncodedRequest]) -> list[Request]:
        limit = self.max_length + 1
        if cut := sum(len(context) + len(targets) > limit for _, context, targets in requests):
            logger.warning(
                "%d prompts exceed the model's %d tokens and are cut from the left, as hf does.",
                cut,
                self.max_length,
            )
        return [
            Request((context + targets)[-limit:-1], targets) for _, context, targets in requests
        ]

    def _run_with_progress(self, requests: list[Request], disable_tqdm: bool) -> list[Answer]:
        on_cpu = self.device.type == "cpu"
        row_length = _ROW_LENGTH_ON_CPU if on_cpu else _ROW_LENGTH_ON_ACCELERATOR
        if disable_tqdm or self.rank != 0:
            return self._run(requests, row_length)
        total = count_distinct_tokens([request.inputs for request in requests])
        with tqdm(total=total, desc="Running loglikelihood requests", unit="token") as bar:
            return self._run(requests, row_length, bar.update)

    def _run(
        self,
        requests: list[Request],
        row_length: int,
        on_row: Callable[[int], object] = lambda tokens: None,
    ) -> list[Answer]:
        mixed = self.mixed_precision_dtype
        with torch.autocast(self.device.type, dtype=mixed, enabled=mixed is not None):
            return forward.loglikelihoods(self.model, requests, row_length, on_row)

    @cached_property
    def _why_unsupported(self) -> str | None:
        if self.backend != "causal":
            return "it is an encoder-decoder model"
        return support.why_unsupported(self.model) or self._why_check_failed()

    def _why_check_failed(self) -> str | None:
        """Compare with the stock path on a small tree, in case transformers has changed."""
        draw = random.Random(0)

        def tokens(count: int) -> list[int]:
            return [draw.randrange(self.vocab_size) for _ in range(count)]

        prefix = tokens(3)
        contexts = [prefix + tokens(length) for length in (1, 2, 3)]
        probes: list[EncodedRequest] = [
            (None, context, tokens(2)) for context in contexts for _ in range(2)
        ]
        expected = super()._loglikelihood_tokens(probes, disable_tqdm=True, override_bs=1)
        try:
            actual = self._run(self._as_planned(probes), row_length=8)
        except Exception as error:  # Whatever the cause, the stock path has just worked.
            return f"a trial run raised {type(error).__name__}"
        rounding = 4 * torch.finfo(self.mixed_precision_dtype or self.model.dtype).eps
        for (stock, _), (shared, _) in zip(expected, actual, strict=True):
            if not abs(stock - shared) <= max(_FLOAT32_TOLERANCE, rounding * abs(stock)):
                return f"a trial run gave {shared:.4f} where hf gives {stock:.4f}"
        return None
