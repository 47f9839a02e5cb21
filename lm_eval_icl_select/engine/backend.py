"""`--model hf-shared`: lm-eval's stock `hf` backend, with shared prefixes computed once.

`trial` chooses the method. The results are then cross-checked against `hf` on the longest prompts.
If they differ by more than rounding error, or no method is exact, the backend falls back to `hf`.

This file overrides `_loglikelihood_tokens`, a private name of lm-eval.
"""

from __future__ import annotations

import math
from array import array
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from typing import Any, Literal

import torch
from lm_eval.api.instance import Instance
from lm_eval.models.huggingface import HFLM
from tqdm import tqdm

from lm_eval_icl_select._util.log import logger
from lm_eval_icl_select.engine import (
    attention,
    copy_plan,
    copying,
    forward,
    sizing,
    subclasses,
    support,
    trial,
)
from lm_eval_icl_select.engine.generation import SharedGeneration
from lm_eval_icl_select.engine.plan import (
    EncodedRequest,
    RequestGroup,
    Result,
    count_planned_tokens,
    group_requests,
    longest_input,
)

NOT_SHARING = "Not sharing prefixes, so this runs at the speed of hf: %s."


class SharedPrefixLM(SharedGeneration):
    """An `HFLM` whose requests share the computation of common prefixes.

    It takes the arguments of `hf`. Rolling log-likelihood is unchanged.
    """

    stock_class: type | None = None
    """The subclass of `HFLM` that `from_hflm` combined with this class, if any."""
    _reported_reason: str | None = None
    _longest_checked = 0

    @classmethod
    def from_hflm(cls, lm: HFLM) -> SharedPrefixLM:
        """Return a backend with the model and settings of a loaded `HFLM`, which is not changed.

        For a subclass of `HFLM`, the result is an instance of that subclass too.
        """
        shared_class: Any = type(lm)
        if not isinstance(lm, cls):
            shared_class = cls if type(lm) is HFLM else _combined(type(lm), cls)
        shared: SharedPrefixLM = object.__new__(shared_class)
        shared.__dict__.update(lm.__dict__)
        return shared

    def shares_prefixes(self) -> bool:
        """Whether the engine is in use for this model. If not, the reason is logged once."""
        if self._choice.reason:
            self._report(self._choice.reason)
        return self._choice.method is not None

    def sharing_method(self) -> Literal["tree", "copy"] | None:
        """Return how prefixes are shared: in a prefix tree, by copying their state, or not."""
        if not self.shares_prefixes():
            return None
        return "tree" if isinstance(self._choice.method, forward.TreeOptions) else "copy"

    def shared_tokens(self, requests: Sequence[Instance]) -> int | None:
        """Count the tokens that the engine computes for one call. None if `hf` would run it."""
        if not self.shares_prefixes():
            return None
        no_context = array("i", [self.prefix_token_id])
        with self.caching_tokens():
            groups, _ = group_requests(
                self._encode_pair(context, text) if context else (no_context, self.token_ids(text))
                for context, text in (request.arguments for request in requests)
            )
        return self._count_tokens(groups) if self._can_share(longest_input(groups)) else None

    def _count_tokens(self, groups: Sequence[RequestGroup]) -> int:
        if self.sharing_method() == "tree":
            return count_planned_tokens(groups)
        inputs = [request.inputs for group in groups for request in group.requests()]
        segments = copy_plan.build_segments(inputs, sizing.min_saving(self.model))
        return copy_plan.count_tokens(segments)

    def _loglikelihood_tokens(
        self, requests: list[EncodedRequest], disable_tqdm: bool = False, **kwargs: Any
    ) -> list[Result]:
        # Rolling log-likelihood requests have no text, and share no prefix.
        limit = self.max_length
        can_share = (text and ids and 0 < len(targets) <= limit for text, ids, targets in requests)
        if requests and all(can_share) and self.shares_prefixes():
            lengths = [len(context) + len(targets) for _, context, targets in requests]
            while self._can_share(max(lengths) - 1):
                groups, positions = group_requests(self._truncated(requests, lengths))
                grouped = self._run_with_progress(groups, disable_tqdm)
                results = [grouped[position] for position in positions]
                if self._check_longest(requests, lengths, results):
                    for (text, _, _), result in zip(requests, results, strict=True):
                        self.cache_hook.add_partial("loglikelihood", text, result)
                    return results
        return self._run_stock(requests, disable_tqdm=disable_tqdm, **kwargs)

    def _can_share(self, longest: int) -> bool:
        """Whether the engine can run a call whose longest input has so many tokens."""
        if not self.shares_prefixes():
            return False
        limit = support.length_limit(self.model)
        if longest > limit and self.max_length > limit:
            self._report(f"its rotary embedding changes in calls with more than {limit} tokens")
            return False
        return True

    def _report(self, reason: str) -> None:
        if reason != self._reported_reason:
            self._reported_reason = reason
            logger.warning(NOT_SHARING, reason)

    def _run_stock(self, requests: Sequence[EncodedRequest], **kwargs: Any) -> list[Result]:
        as_lists = [(text, list(context), list(targets)) for text, context, targets in requests]
        return list(super()._loglikelihood_tokens(as_lists, **kwargs))

    def _truncated(
        self, requests: Sequence[EncodedRequest], lengths: Sequence[int]
    ) -> list[tuple[Sequence[int], Sequence[int]]]:
        """Return each context and continuation, left-truncated to the context window."""
        limit = self.max_length + 1
        if max(lengths) > limit:
            message = "%d prompts exceed the model's %d tokens and are left-truncated, as in hf."
            logger.warning(message, sum(length > limit for length in lengths), self.max_length)
        return [
            (context if length <= limit else context[length - limit :], targets)
            for (_, context, targets), length in zip(requests, lengths, strict=True)
        ]

    def _run_with_progress(self, groups: list[RequestGroup], disable_tqdm: bool) -> list[Result]:
        is_quiet = disable_tqdm or self.rank != 0
        total = None if is_quiet else self._count_tokens(groups)
        title = "Running loglikelihood requests"
        with tqdm(total=total, desc=title, unit="token", disable=is_quiet) as bar:

            def run(max_batch_tokens: int) -> list[Result]:
                bar.reset()
                return self._run(groups, max_batch_tokens, bar.update)

            return self._batch_sizer.run_with_backoff(run)

    def _run(
        self,
        groups: list[RequestGroup],
        max_batch_tokens: int,
        on_batch: Callable[[int], object] = lambda tokens: None,
    ) -> list[Result]:
        run: Callable[..., list[Result]] = forward.loglikelihoods
        if isinstance(self._choice.method, copying.CopyOptions):
            run = partial(copying.loglikelihoods, min_saving=sizing.min_saving(self.model))
        settings = {"options": self._choice.method, "softmax_dtype": self.softmax_dtype}
        with self._computing():
            return run(self.model, groups, max_batch_tokens, on_batch, **settings)

    @contextmanager
    def _computing(self) -> Iterator[None]:
        """Set the precision and the attention kernels for the engine's forward passes."""
        mixed = self.mixed_precision_dtype
        autocast = torch.autocast(self.device.type, dtype=mixed, enabled=mixed is not None)
        with autocast, attention.without_cudnn():
            yield

    @cached_property
    def _batch_sizer(self) -> sizing.BatchSizer:
        return sizing.BatchSizer(self.model)

    def _uses_bpe(self) -> bool:
        # A subclass's own ids need not follow the rules of BPE.
        return super()._uses_bpe() and not subclasses.overrides(self, "tok_encode")

    @cached_property
    def _choice(self) -> trial.Choice:
        """The method in use, or the reason for falling back to `hf`. It may change later."""
        if self.backend != "causal":
            return trial.Choice(None, "it is an encoder-decoder model")
        reason = subclasses.why_unsupported(self) or support.why_unsupported(self.model)
        return trial.Choice(None, reason) if reason else self._run_trial(allows_tree=True)

    def _run_trial(self, allows_tree: bool) -> trial.Choice:
        return trial.choose_method(
            self.model,
            trial.ModelCalls(
                self._model_call, self._computing, self.vocab_size, self.compute_dtype
            ),
            allows_tree,
        )

    def _check_longest(
        self, requests: Sequence[EncodedRequest], lengths: list[int], results: list[Result]
    ) -> bool:
        """Compare the longest request with `hf`. If they differ, drop the method and return False.

        Some faults show only in long prompts. So the check is repeated when a prompt is 25% longer
        than the last one checked, or is the first to exceed the sliding window.
        """
        window = support.sliding_window(self.model) or math.inf
        crosses_window = self._longest_checked <= window + 1 < max(lengths)
        if max(lengths) <= 1.25 * self._longest_checked and not crosses_window:
            return True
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
            return True
        mismatch = self._mismatch(results[index], stock, len(targets))
        if mismatch is None:
            return True
        if self.sharing_method() == "tree":
            self._choice, self._longest_checked = self._run_trial(allows_tree=False), 0
        else:
            self._choice = trial.Choice(None, f"on a prompt of {max(lengths)} tokens it {mismatch}")
        return False

    def _mismatch(self, shared: Result, stock: Result, tokens: int) -> str | None:
        """Describe how two results differ, or return None if rounding error explains it."""
        dtypes = self.compute_dtype, self.softmax_dtype or self.compute_dtype
        limit = max(trial.tolerance(dtype, tokens, stock[0]) for dtype in dtypes)
        is_close = abs(shared[0] - stock[0]) <= limit
        return None if is_close else f"gave {shared[0]:.4f} where hf gives {stock[0]:.4f}"


def _combined(subclass: type, shared: type) -> Any:
    """Return a class in which the subclass's overrides run first, and `super()` is the engine."""
    # Run ids hold the subclass's name, and its module says whether it is one of lm-eval's.
    namespace = {"__module__": subclass.__module__, "stock_class": subclass}
    return type(subclass.__name__, (subclass, shared), namespace)
