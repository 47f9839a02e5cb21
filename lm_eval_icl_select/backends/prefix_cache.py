"""`PrefixCacheLM`: log-likelihood requests that keep an inference engine's prefix cache in use.

A request takes the cheapest of three routes, which give the same result:

- trie: one query for each node of the trie of a context's continuations (`engine/vllm_plan.py`).
- tail: one request for the log-probabilities of the prompt's last tokens only.
- stock: lm-eval's own request, which computes the whole prompt.

Before the first request, each route that the engine offers is compared with the stock route.

This file overrides `_loglikelihood_tokens`, a private name of lm-eval.
"""

from __future__ import annotations

import math
from array import array
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import cycle, islice
from typing import Any, ClassVar, Literal, TypeAlias
from weakref import WeakKeyDictionary

from lm_eval.api.model import LM
from tqdm import tqdm

from lm_eval_icl_select._util.log import logger
from lm_eval_icl_select.core.usage import Usage
from lm_eval_icl_select.engine.encoding import CachedEncoding
from lm_eval_icl_select.engine.plan import EncodedRequest, Result, TokenIds
from lm_eval_icl_select.engine.vllm_plan import Logprobs, Path, Trie, plan_tries
from lm_eval_icl_select.errors import ModelError

Route: TypeAlias = Literal["trie", "tail"]
OnAnswers: TypeAlias = Callable[[Trie, Sequence[Logprobs]], object]

_TRIAL_TEXT = " The tide came in, and seven boats left the harbour."
_TRIAL_TOKENS = 160  # More than vLLM's largest default block, so that the cache is read.
TRIAL_USAGE = Usage.counted(5, 5 * (_TRIAL_TOKENS + 2))
"""The most that the trial sends to a server: two prompts of a trie, and three stock requests."""
_TAILS_PER_CALL = 1024
_FLOAT32_TOLERANCE = {"abs_tol": 1e-3, "rel_tol": 1e-4}
_16_BIT_TOLERANCE = {"abs_tol": 0.3, "rel_tol": 0.03}


class UnsupportedRequestError(ModelError):
    """The engine refused or misread a request that keeps its cache."""

    def __init__(self, reason: str) -> None:
        super().__init__(
            f"The model has changed during the run: {reason}. Run the same command again. "
            "What was stored is kept."
        )
        self.reason = reason


@dataclass
class _EngineState:
    """What is known of one engine. Copies of a backend share it."""

    routes: list[Route] | None = None
    """The routes that passed the trial, or None before it."""
    block_size: int | None = None


_STATES: WeakKeyDictionary[LM, _EngineState] = WeakKeyDictionary()


class PrefixCacheLM(CachedEncoding):
    """A mixin that goes before a stock backend, and changes only its log-likelihood requests."""

    stock_name: ClassVar[str]

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._engine_state = _EngineState()

    @classmethod
    def from_stock(cls, lm: LM) -> PrefixCacheLM:
        """Return a backend with the engine and settings of a loaded one, which is not changed."""
        shared = cls.__new__(cls)
        shared.__dict__.update(vars(lm), _engine_state=_STATES.setdefault(lm, _EngineState()))
        return shared

    def routes(self) -> list[Route]:
        """Return the routes that agree with the stock one. The first call sends a few requests."""
        state = self._engine_state
        if state.routes is None:
            try:
                failures = {route: self._why_trial_failed(route) for route in self._offered()}
                reason = next(iter(failures.values()))
            except UnsupportedRequestError as error:
                failures, reason = {}, error.reason
            routes = [route for route, failure in failures.items() if failure is None]
            if routes:
                state.block_size = self._block_size()
            else:
                message = "Not using the prefix cache, so this runs at the speed of %s: %s."
                logger.warning(message, self.stock_name, reason)
            state.routes = routes
        return state.routes

    def _offered(self) -> list[Route]:
        """Return the routes to try, or raise `UnsupportedRequestError` if there is none."""
        raise NotImplementedError

    def _block_size(self) -> int | None:
        """Return the tokens in a block of the cache, or None if there may be no cache."""
        return None

    def _longest_prompt(self) -> int:
        """Return the number of tokens above which the stock route truncates a request."""
        return int(self.max_length)

    def _is_float32(self) -> bool:
        return False

    def _run_tries(self, tries: Sequence[Trie], on_answers: OnAnswers) -> None:
        """Send the tries' queries, and call `on_answers` for each trie that is finished."""
        raise NotImplementedError

    def _run_tails(self, requests: Sequence[tuple[TokenIds, Path]]) -> list[Result]:
        """Return the result for each context and continuation, by the tail route."""
        raise NotImplementedError

    def _run_stock(self, requests: list[EncodedRequest], disable_tqdm: bool) -> list[Result]:
        return list(super()._loglikelihood_tokens(requests, disable_tqdm=disable_tqdm))

    @contextmanager
    def _in_trial(self) -> Iterator[None]:
        """Turn the engine's refusal of a trial request into `UnsupportedRequestError`."""
        try:
            yield
        except Exception as error:  # Each version refuses an unknown field in its own way.
            raise UnsupportedRequestError(
                f"a trial request raised {type(error).__name__}"
            ) from None

    def _loglikelihood_tokens(
        self, requests: Sequence[EncodedRequest], disable_tqdm: bool = False
    ) -> list[Result]:
        # A rolling request has no text. Like a truncated one, it shares no prefix.
        limit = self._longest_prompt()
        fitting = [
            index
            for index, (text, context, targets) in enumerate(requests)
            if text and context and len(context) + len(targets) <= limit
        ]
        results: dict[int, Result] = {}
        if fitting and (routes := self.routes()):
            pairs = {index: requests[index][1:] for index in fitting if requests[index][2]}
            with tqdm(total=len(pairs), desc="Using the prefix cache", disable=disable_tqdm) as bar:

                def keep(finished: Mapping[int, Result]) -> None:
                    for index, result in finished.items():
                        self.cache_hook.add_partial("loglikelihood", requests[index][0], result)
                    results.update(finished)
                    bar.update(len(finished))

                self._run_with_cache(pairs, routes, keep)
                bar.total = bar.n  # The others are cheaper by the stock route, which has a bar too.
        if rest := [index for index in range(len(requests)) if index not in results]:
            stock = self._run_stock([_with_lists(requests[index]) for index in rest], disable_tqdm)
            results.update(zip(rest, stock, strict=True))
        return [results[index] for index in range(len(requests))]

    def _run_with_cache(
        self,
        requests: Mapping[int, tuple[Sequence[int], Sequence[int]]],
        routes: Sequence[Route],
        on_results: Callable[[Mapping[int, Result]], object],
    ) -> None:
        """Answer the requests that one of `routes` suits."""
        pairs = {
            index: (context if isinstance(context, array) else array("i", context), tuple(targets))
            for index, (context, targets) in requests.items()
        }
        in_tries: set[int] = set()
        if "trie" in routes:
            tries = plan_tries(pairs, self._engine_state.block_size, "tail" in routes)
            self._run_tries(tries, lambda trie, answers: on_results(trie.results(answers)))
            in_tries = {index for trie in tries for index in trie.continuations}
        if "tail" in routes:
            ordered = iter(sorted(pairs.keys() - in_tries, key=pairs.__getitem__))
            while batch := list(islice(ordered, _TAILS_PER_CALL)):
                results = self._run_tails([pairs[index] for index in batch])
                on_results(dict(zip(batch, results, strict=True)))

    def _why_trial_failed(self, route: Route) -> str | None:
        """Compare a route with the stock one, on a repeated text and on wrong endings of it."""
        text = self.tok_encode(_TRIAL_TEXT)
        length = min(_TRIAL_TOKENS, self._longest_prompt())
        *start, first, second = islice(cycle(text), length)
        other = next(token for token in reversed(text) if token not in (first, second))
        context, endings = array("i", start), [(first, second), (first, other), (other,)]
        actual: list[Result] = []
        try:
            with self._in_trial():
                if route == "tail":
                    actual += self._run_tails([(context, ending) for ending in endings])
                else:
                    self._run_tries(
                        [Trie(context, dict(enumerate(endings)))],
                        lambda trie, answers: actual.extend(trie.results(answers).values()),
                    )
        except UnsupportedRequestError as error:
            return error.reason
        expected = self._run_stock([(None, start, [*ending]) for ending in endings], True)
        tolerance = _FLOAT32_TOLERANCE if self._is_float32() else _16_BIT_TOLERANCE
        for ours, stock in zip(actual, expected, strict=True):
            if not math.isclose(ours[0], stock[0], **tolerance):
                return f"a trial gave {ours[0]:.4f} where the stock request gives {stock[0]:.4f}"
            if ours[1] != stock[1]:
                return "a trial differed from the stock request on the likeliest token"
        return None


def _with_lists(request: EncodedRequest) -> EncodedRequest:
    text, context, targets = request
    return text, list(context), list(targets)
