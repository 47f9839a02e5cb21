"""A client that sends requests through one of lm-eval's API backends, and checks each reply.

Concurrent requests go through lm-eval's sequential client, one in each thread. Its asynchronous
client cannot start inside a running event loop, ignores proxy variables, rejects a URL with a
login, and leaves EOS out of the stop list.

This file uses `_concurrent`, `_batch_size` and `_header`, private names of lm-eval.
"""

from __future__ import annotations

import copy
import json
import sys
import threading
from collections.abc import Callable, Sequence
from functools import partial
from itertools import count
from multiprocessing.pool import ThreadPool
from typing import Any
from unittest import mock

from lm_eval.api.instance import Instance
from lm_eval.api.model import LM
from tqdm import tqdm

from lm_eval_icl_select._util.log import logger
from lm_eval_icl_select._util.redaction import redact
from lm_eval_icl_select.backends import replies
from lm_eval_icl_select.backends.replies import BadReplyError
from lm_eval_icl_select.errors import IclSelectError, UsageError

# Seconds before each retry, as in lm-eval. Later retries use the last value.
RETRY_WAITS = (1, 1, 2, 4, 8, 10)
_MAX_RETRY_AFTER = 120
_EXCERPT_LENGTH = 300
_OPENAI_MODULE = "lm_eval.models.openai_completions"
# lm-eval raises one of the last two for a request that it cannot send.
_NOT_RETRIED = (IclSelectError, NotImplementedError, AssertionError)


def is_api_backend(lm: LM) -> bool:
    """Whether `lm` is one of lm-eval's `TemplateAPI` backends. This does not import them."""
    module = sys.modules.get("lm_eval.models.api_models")
    return module is not None and isinstance(lm, module.TemplateAPI)


def counts_reply_tokens(lm: LM) -> bool:
    """Whether `send` can detect a reply that lacks a token's log-probability."""
    return is_api_backend(lm) and lm.parse_logprobs.__module__ == _OPENAI_MODULE


def connection_arguments(lm: LM) -> dict[str, Any]:
    """Return the arguments of a loaded backend that may hold an API key, for `redact`."""
    names = ("model", "base_url", "auth_token", "api_key", "header", "_header")
    return {name: value for name in names if (value := vars(lm).get(name))}


def send(lm: LM, requests: Sequence[Instance], on_progress: Callable[[int], object]) -> list[Any]:
    """Send requests of one type, with retries, and return their answers in order.

    `on_progress` is called with the size of each finished batch. If a request fails on every
    attempt, its last error is raised.
    """
    first = requests[0]
    if _is_chat(lm) and first.request_type == "generate_until" and isinstance(first.args[0], str):
        raise UsageError("A chat server takes messages. Pass --apply_chat_template.")
    client = copy.copy(lm)
    client._concurrent = client.max_retries = 1
    client.model_call = partial(_checked_call, lm)
    # From the class: a method that was set on `lm` itself is still bound to it in the copy.
    method = getattr(type(lm), first.request_type)
    batches = _batches(requests, max(lm._batch_size, 1))
    stopped = threading.Event()

    def answer_batch(batch: list[int]) -> dict[int, Any]:
        call = partial(method, client, [requests[index] for index in batch])
        return dict(zip(batch, _with_retries(call, lm, stopped), strict=False))

    answers: dict[int, Any] = {}
    # Unlike an executor's threads, these do not keep the process alive after Ctrl-C.
    with (
        # lm-eval would draw a progress bar for each batch, whatever it is told.
        mock.patch("lm_eval.models.api_models.tqdm", partial(tqdm, disable=True)),
        ThreadPool(max(min(lm._concurrent, len(batches)), 1)) as pool,
    ):
        try:
            for answered in pool.imap_unordered(answer_batch, batches):
                answers |= answered
                on_progress(len(answered))
        except Exception:
            # Requests under way may still log a failure, which the caller has to redact.
            pool.close()
            pool.join()
            raise
        finally:
            stopped.set()
    return [answers[index] for index in sorted(answers)]


def _is_chat(lm: LM) -> bool:
    module = sys.modules.get(_OPENAI_MODULE)
    return module is not None and isinstance(lm, module.LocalChatCompletion)


def _batches(requests: Sequence[Instance], size: int) -> list[list[int]]:
    """Split the requests' indices into batches whose requests have equal generation settings."""
    groups: dict[str, list[int]] = {}
    for index, request in enumerate(requests):
        settings = repr(request.args[1]) if request.request_type == "generate_until" else ""
        groups.setdefault(settings, []).append(index)
    return [group[i : i + size] for group in groups.values() for i in range(0, len(group), size)]


def _with_retries(call: Callable[[], list[Any]], lm: LM, stopped: threading.Event) -> list[Any]:
    """Return the result of `call`, retrying it after a failure.

    The final failure sets `stopped`. Once any thread has set it, this returns an empty list.
    """
    for attempt in count(1):
        if stopped.is_set():
            break
        try:
            return call()
        except Exception as error:
            if attempt >= lm.max_retries or isinstance(error, _NOT_RETRIED):
                stopped.set()
                raise
            logger.warning("A request failed and will be retried. %s", _excerpt(error, lm))
            stopped.wait(_seconds_to_wait(attempt, error))
    return []


def _seconds_to_wait(attempt: int, error: Exception) -> float:
    """Return the backoff for this attempt, or the server's Retry-After if that is longer."""
    headers = getattr(getattr(error, "response", None), "headers", None) or {}
    retry_after = str(headers.get("Retry-After", ""))
    requested = min(int(retry_after), _MAX_RETRY_AFTER) if retry_after.isdecimal() else 0
    return max(requested, RETRY_WAITS[min(attempt, len(RETRY_WAITS)) - 1])


def _checked_call(lm: LM, messages: Sequence[Any], *, generate: bool = True, **kwargs: Any) -> Any:
    """Call `lm.model_call`, and raise `BadReplyError` if the reply holds no answer."""
    try:
        reply = lm.model_call(messages=messages, generate=generate, **kwargs)
    except json.JSONDecodeError as error:
        raise BadReplyError(f"The server's reply is not JSON: {_excerpt(error.doc, lm)}") from None
    try:
        replies.check_not_an_error(reply)
        if generate and lm.parse_generations.__module__ == _OPENAI_MODULE:
            replies.check_generations(reply, len(messages), _is_chat(lm))
        elif not generate and counts_reply_tokens(lm):
            replies.check_logprobs(reply, messages, bool(lm.tokenized_requests))
    except BadReplyError as fault:
        raise BadReplyError(f"The server's reply {fault}: {_excerpt(reply, lm)}") from None
    return reply


def _excerpt(reply: object, lm: LM) -> str:
    """Return the start of a reply or an error on one line, with secrets redacted."""
    # Redacted before it is cut, because half a key would not be recognised.
    return " ".join(redact(str(reply), connection_arguments(lm)).split())[:_EXCERPT_LENGTH]
