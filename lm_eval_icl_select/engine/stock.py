"""The stock path: the code of `hf`, with a batch size that is computed and not searched for.

With `batch_size=auto`, `hf` runs five trial batches for each size that it tries, in every call, and
all processes must take part. Scoring makes hundreds of calls.

This file overrides `_loglikelihood_tokens` and `_detect_batch_size`, private names of lm-eval.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property, partial
from typing import Any, TypeVar

import torch
from lm_eval.api.instance import Instance
from lm_eval.models.huggingface import HFLM
from lm_eval.models.utils import normalize_gen_kwargs

from lm_eval_icl_select.engine import attention, sizing, support, trial

T = TypeVar("T")


class StockLM(HFLM):
    """An `HFLM` whose `batch_size=auto` fills a budget of tokens, and halves it if memory ends."""

    def _loglikelihood_tokens(
        self, requests: list[Any], disable_tqdm: bool = False, **kwargs: Any
    ) -> list[tuple[float, bool]]:
        run = partial(super()._loglikelihood_tokens, requests, disable_tqdm=disable_tqdm, **kwargs)
        with attention.without_cudnn():
            if self.batch_size != "auto" or kwargs.get("override_bs") or not requests:
                return list(run())
            longest = max(len(context) + len(targets) for _, context, targets in requests)
            return list(self._run_batched(run, longest, 1, self._ignores_right_padding))

    def generate_until(self, requests: list[Instance], disable_tqdm: bool = False) -> list[str]:
        run = partial(super().generate_until, requests, disable_tqdm=disable_tqdm)
        with attention.without_cudnn():
            if self.batch_size != "auto" or not requests:
                return list(run())
            context, settings, *_ = max((r.args for r in requests), key=lambda args: len(args[0]))
            answer = normalize_gen_kwargs(dict(settings), self.max_gen_toks)["max_gen_toks"]
            longest = len(self.tok_encode(context)) + answer
            # Generation keeps the logits of one position only, so it can hold more tokens.
            factor = sizing.CACHED_PER_NEW_TOKEN
            return list(self._run_batched(run, longest, factor, self._ignores_left_padding))

    @property
    def compute_dtype(self) -> torch.dtype:
        """The type that the model computes in."""
        dtype: torch.dtype = self.mixed_precision_dtype or self.model.dtype
        return dtype

    def _detect_batch_size(self, requests: Any = None, pos: int = 0) -> int:
        """Return 1. Only rolling log-likelihood gets here, and its rows fill the context window."""
        return 1

    def _run_batched(self, run: Callable[[], T], longest: int, factor: int, can_pad: bool) -> T:
        """Call `run` with as many rows of `longest` tokens as fit `factor` times the budget."""
        longest = min(longest, self.max_length)
        can_pad = can_pad and longest <= support.length_limit(self.model)
        max_rows = (self.max_batch_size or 64) if can_pad else 1

        def run_with(tokens: int) -> T:
            self.batch_size_per_gpu = max(1, min(factor * tokens // longest, max_rows))
            try:
                return run()
            finally:
                self.batch_size_per_gpu = "auto"

        if not can_pad:
            return run_with(0)
        return self._stock_sizer.run_with_backoff(run_with, min_tokens=longest // factor)

    @cached_property
    def _stock_sizer(self) -> sizing.BatchSizer:
        return sizing.BatchSizer(self.model)

    @cached_property
    def _ignores_right_padding(self) -> bool:
        """Whether a log-likelihood stays the same in a batch. `hf` pads those with no mask."""
        if self.backend != "causal":
            return True  # Here `hf` does pass a mask.
        return self._is_unchanged(lambda ids, _: self._model_call(ids)[:, :4], padding=(0, 8))

    @cached_property
    def _ignores_left_padding(self) -> bool:
        """Whether generation stays the same in a batch. Some recurrent models ignore the mask."""

        def next_logits(ids: torch.Tensor, mask: torch.Tensor) -> Any:
            settings = {"max_new_tokens": 1, "do_sample": False, "output_logits": True}
            settings |= {
                "return_dict_in_generate": True,
                "pad_token_id": self.tokenizer.pad_token_id,
            }
            return self.model.generate(input_ids=ids, attention_mask=mask, **settings).logits[0]

        return self._is_unchanged(next_logits, padding=(8, 0))

    def _is_unchanged(self, logits: Callable[..., Any], padding: tuple[int, int]) -> bool:
        """Whether the `logits` of four tokens stay the same with this left and right padding."""
        ids = torch.arange(1, 5, device=self.device)[None] * (self.vocab_size // 8)
        inputs = ids, torch.ones_like(ids)
        try:
            alone = logits(*inputs).float().log_softmax(-1)
            padded = logits(*(torch.nn.functional.pad(x, padding) for x in inputs))
            error = (padded.float().log_softmax(-1) - alone).abs().mean()
            return float(error) <= trial.tolerance(self.compute_dtype, 1, 0) / 4
        except Exception:  # Then the real call, at batch size 1, reports any real fault.
            return False
