"""`--model local-completions-shared`: `local-completions`, with a vLLM server's cache in use.

This file overrides `_create_payload` and `_loglikelihood_tokens`, private names of lm-eval.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, suppress
from functools import partial
from typing import Any
from unittest import mock
from urllib.parse import urlsplit

import requests as http
from lm_eval.models import api_models
from lm_eval.models.openai_completions import LocalCompletionsAPI

from lm_eval_icl_select._util.log import logger
from lm_eval_icl_select.backends import api_client, replies
from lm_eval_icl_select.backends.failures import CHECK_THE_SERVER, as_model_error
from lm_eval_icl_select.backends.prefix_cache import (
    OnAnswers,
    PrefixCacheLM,
    Route,
    UnsupportedRequestError,
)
from lm_eval_icl_select.engine.plan import EncodedRequest, Result
from lm_eval_icl_select.engine.vllm_plan import MAX_CANDIDATES, Logprobs, Query, Trie
from lm_eval_icl_select.errors import UsageError

_MAX_PROMPTS = 256  # In one HTTP request. By default vLLM refuses more than 1,024.
_TEMPORARY_STATUSES = (408, 429, 502, 503, 504)
_METRICS_TIMEOUT = 10
_IGNORES_CANDIDATES = "the server ignores `logprob_token_ids`, which needs vLLM 0.32 or later"


class SharedCompletionsAPI(PrefixCacheLM, LocalCompletionsAPI):
    """A `LocalCompletionsAPI` whose log-likelihood requests read a vLLM server's prefix cache.

    It takes the arguments of `local-completions`, and `block_size` for a server whose `/metrics`
    cannot be read. With `enable_prefix_caching=False` it sends only the stock request. Either way,
    its log-likelihood requests are checked and retried by `api_client`.
    """

    stock_name = "local-completions"
    _given_block_size: int | None = None
    _is_enabled = True

    def __init__(
        self,
        *args: Any,
        block_size: int | None = None,
        enable_prefix_caching: bool = True,
        **kwargs: Any,
    ) -> None:
        if block_size is not None and (type(block_size) is not int or block_size < 1):
            raise UsageError("Set block_size to the server's, a number of tokens such as 16.")
        super().__init__(*args, **kwargs)
        self._given_block_size, self._is_enabled = block_size, enable_prefix_caching

    def _offered(self) -> list[Route]:
        if not self._is_enabled:
            raise UnsupportedRequestError("--model_args has enable_prefix_caching=False")
        if not self.tokenized_requests:
            raise UnsupportedRequestError("it needs a tokenizer and tokenized_requests=True")
        return ["trie"]

    def _block_size(self) -> int | None:
        if self._given_block_size:
            return self._given_block_size
        labels = self._cache_labels()
        if labels.get("enable_prefix_caching") == "False":
            logger.warning(
                "The server's prefix cache is off, so every context is computed in full. If the "
                "model supports it, start the server with --enable-prefix-caching."
            )
        elif labels.get("block_size", "").isdecimal():
            return int(labels["block_size"])
        else:
            logger.warning(
                "The server's /metrics gives no block size, so most choices of several tokens skip "
                "its cache. Add it to --model_args: it is usually block_size=16."
            )
        return None

    def _cache_labels(self) -> dict[str, str]:
        """Return the settings of the server's cache from vLLM's metrics, if they can be read."""
        url = urlsplit(self.base_url)
        path = url.path.rstrip("/").removesuffix("/completions").removesuffix("/v1") + "/metrics"
        with suppress(http.RequestException):
            reply = http.get(
                url._replace(path=path).geturl(),
                headers=self.header,
                verify=self.verify_certificate,
                timeout=_METRICS_TIMEOUT,
                allow_redirects=False,
            )
            if line := re.search(r"^vllm:cache_config_info\{.*", reply.text, re.MULTILINE):
                return dict(re.findall(r'(\w+)="([^"]*)"', line[0]))
        return {}

    def _loglikelihood_tokens(
        self, requests: Sequence[EncodedRequest], disable_tqdm: bool = False
    ) -> list[Result]:
        arguments = api_client.connection_arguments(self)
        with as_model_error("The model failed", CHECK_THE_SERVER, arguments):
            return super()._loglikelihood_tokens(requests, disable_tqdm)

    def _run_stock(self, requests: list[EncodedRequest], disable_tqdm: bool) -> list[Result]:
        method = LocalCompletionsAPI._loglikelihood_tokens
        return api_client.send_through(method, self, requests, show_progress=not disable_tqdm)

    def _in_trial(self) -> AbstractContextManager[Any]:  # type: ignore[override]
        """Silence lm-eval, which would say that it retries a refusal. See `_ask` for the errors."""
        return mock.patch.object(api_models.eval_logger, "disabled", True)

    def _run_tries(self, tries: Sequence[Trie], on_answers: OnAnswers) -> None:
        def answer(trie: Trie) -> tuple[Trie, list[Logprobs]]:
            return trie, [row for call in _calls(trie.queries) for row in self._ask(trie, call)]

        calls = [partial(answer, trie) for trie in tries]
        api_client.run_all(self, calls, lambda answered: on_answers(*answered))

    def _ask(self, trie: Trie, queries: Sequence[Query]) -> list[Logprobs]:
        """Send one HTTP request. Its prompts share one list of candidates."""
        candidates = sorted({token for query in queries for token in query.candidates})
        is_trial = self._engine_state.routes is None
        try:
            answers = api_client.checked_call(
                self,
                [trie.prompt(query) for query in queries],
                partial(replies.next_token_logprobs, prompts=len(queries)),
                generate=False,
                candidates=candidates,
            )
        except http.HTTPError as error:
            if is_trial and (status := error.response.status_code) not in _TEMPORARY_STATUSES:
                raise UnsupportedRequestError(f"a trial request got HTTP {status}") from None
            raise
        except replies.BadReplyError:
            if is_trial:
                raise UnsupportedRequestError("a trial request got no log-probabilities") from None
            raise
        if not all(answer.keys() >= set(candidates) for answer in answers):
            raise UnsupportedRequestError(_IGNORES_CANDIDATES)
        return list(answers)

    def _create_payload(
        self, *args: Any, candidates: list[int] | None = None, **kwargs: Any
    ) -> dict[str, Any]:
        payload: dict[str, Any] = super()._create_payload(*args, **kwargs)
        if candidates:
            del payload["echo"]
            payload["logprob_token_ids"] = candidates
            payload["return_tokens_as_token_ids"] = True
            # The generated token must be the likeliest one, whatever the model's default is.
            payload["repetition_penalty"] = 1.0
        return payload


def _calls(queries: Sequence[Query]) -> Iterator[list[Query]]:
    """Pack queries into as few HTTP requests as vLLM's limits allow, in order."""
    call: list[Query] = []
    candidates: set[int] = set()
    for query in queries:
        if len(call) == _MAX_PROMPTS or len(candidates.union(query.candidates)) > MAX_CANDIDATES:
            yield call
            call, candidates = [], set()
        call.append(query)
        candidates.update(query.candidates)
    yield call
