"""lm-eval's `sglang` backend, with SGLang's cache in use and its context window put right.

This file uses `_max_length` and `_model_generate`, private names of lm-eval.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from lm_eval.api.model import LM, TemplateLM
from lm_eval.models.sglang_causallms import SGLangLM

from lm_eval_icl_select._util.log import logger
from lm_eval_icl_select.backends.prefix_cache import PrefixCacheLM, Route, UnsupportedRequestError
from lm_eval_icl_select.engine.plan import Result, TokenIds
from lm_eval_icl_select.engine.vllm_plan import Path

_RESERVED_TOKENS = 6  # SGLang's limit on a prompt is so far below the model's context window.


class SharedSGLangLM(PrefixCacheLM, SGLangLM):
    """An `SGLangLM` that asks only for the log-probabilities of each continuation."""

    stock_name = "sglang"
    # The stock class returns None, although its `apply_chat_template` works.
    chat_template = TemplateLM.chat_template

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._max_length: int | None = self._max_length or self._context_window

    @classmethod
    def from_stock(cls, lm: LM) -> PrefixCacheLM:
        """Keep the window of `lm`, which may be the backend that the prompts are evaluated on."""
        shared = super().from_stock(lm)
        if not lm._max_length and (window := shared._context_window or 0) > lm.max_length:
            logger.warning(
                f"lm-eval assumes a context window of {lm.max_length} tokens, and this model has "
                f"{window}. To use it all, add max_model_len={window} to --model_args."
            )
        return shared

    @property
    def max_length(self) -> int:
        assumed, window = int(super().max_length), self._context_window
        return min(assumed, window - _RESERVED_TOKENS) if window else assumed

    @property
    def _context_window(self) -> int | None:
        manager = self.model.tokenizer_manager
        return getattr(getattr(manager, "model_config", manager), "context_len", None)

    def _offered(self) -> list[Route]:
        return ["tail"]

    def _run_tails(self, requests: Sequence[tuple[TokenIds, Path]]) -> list[Result]:
        outputs = self._model_generate(
            requests=[[*context, *targets] for context, targets in requests],
            return_logprob=True,
            top_logprobs_num=2,
            logprob_start_len=[len(context) - 1 for context, _ in requests],
        )
        results = []
        for output, (_, targets) in zip(outputs, requests, strict=True):
            # The reply starts at the context's last token, which has no log-probability.
            scored = output["meta_info"]["input_token_logprobs"][1:]
            if tuple(token for _, token, _ in scored) != targets:
                raise UnsupportedRequestError("SGLang scored other tokens than it was asked to")
            results.append(self._parse_logprobs([-1, *targets], output, ctxlen=1))
        return results
