"""Send requests through one of lm-eval's API backends, and check each reply.

Concurrent requests go through lm-eval's sequential client, one in each thread. Its asynchronous
client cannot start inside a running event loop, ignores proxy variables, refuses a URL with a
login, and leaves EOS out of the stop list.

This file uses `_concurrent`, `_batch_size` and `_header`, private names of lm-eval.
"""

from __future__ import annotations

import copy
import json
import sys
import threading
import traceback
from collections.abc import Callable, Sequence
from functools import partial
from itertools import count
from multiprocessing.pool import ThreadPool
from typing import Any

from lm_eval.api.instance import Instance
from lm_eval.api.model import LM

from lm_eval_icl_select._util.log import logger
from lm_eval_icl_select._util.redaction import redact
from lm_eval_icl_select.backends import replies
from lm_eval_icl_select.backends.replies import BadReplyError
from lm_eval_icl_select.errors import IclSelectError

# In seconds, as lm-eval waits. The last one repeats.
RETRY_WAITS = (1, 1, 2, 4, 8, 10)
_MAX_RETRY_AFTER = 120
_EXCERPT_LENGTH = 300
_OPENAI_MODULE = "lm_eval.models.openai_completions"
# lm-eval refuses a request that it cannot send with one of the last two.
_NOT_RETRIED = (IclSelectError, NotImplementedError, AssertionError)


def is_api_backend(lm: LM) -> bool:
    module = sys.modules.get("lm_eval.models.api_models")
    return module is not None and isinstance(lm, module.TemplateAPI)


def counts_reply_tokens(lm: LM) -> bool:
    """Whether `send` can see that a reply lacks a token."""
    return is_api_backend(lm) and lm.parse_logprobs.__module__ == _OPENAI_MODULE


def connection_arguments(lm: LM) -> dict[str, Any]:
    """The arguments of a loaded backend that may hold a key, for `redact`."""
    names = ("model", "base_url", "auth_token", "api_key", "header", "_header")
    return {name: value for name in names if (value := vars(lm).get(name))}


def send(lm: LM, requests: Sequence[Instance], on_progress: Callable[[int], object]) -> list[Any]:
    """The answer to each request, all of one type. Raises what the last try of one raised."""
    client = copy.copy(lm)
    client._concurrent = client.max_retries = 1
    client.model_call = partial(_checked_call, lm)
    # From the class: a method that was set on `lm` itself is still bound to it in the copy.
    method = getattr(type(lm), requests[0].request_type)
    batches = _batches(requests, max(lm._batch_size, 1))
    stopped = threading.Event()

    def answer_batch(batch: list[int]) -> dict[int, Any]:
        call = partial(method, client, [requests[index] for index in batch])
        return dict(zip(batch, _with_retries(call, lm, stopped), strict=False))

    answers: dict[int, Any] = {}
    # Unlike an executor's threads, these do not keep the process alive after Ctrl-C.
    with ThreadPool(max(min(lm._concurrent, len(batches)), 1)) as pool:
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


def _batches(requests: Sequence[Instance], size: int) -> list[list[int]]:
    """Indices of the requests to send together, which need the same generation settings."""
    groups: dict[str, list[int]] = {}
    for index, request in enumerate(requests):
        settings = repr(request.args[1]) if request.request_type == "generate_until" else ""
        groups.setdefault(settings, []).append(index)
    return [group[i : i + size] for group in groups.values() for i in range(0, len(group), size)]


def _with_retries(call: Callable[[], list[Any]], lm: LM, stopped: threading.Event) -> list[Any]:
    """Gives no answers once `stopped` is set, and sets it when it fails for good."""
    for attempt in count(1):
        if stopped.is_set():
            break
        try:
            return call()
        except Exception as error:
            # The frames hold lm-eval's progress bar, which would push later bars down the screen.
            traceback.clear_frames(error.__traceback__)
            if attempt >= lm.max_retries or isinstance(error, _NOT_RETRIED):
                stopped.set()
                raise
            logger.warning("A request failed, and is tried again. %s", _excerpt(error, lm))
            stopped.wait(_seconds_to_wait(attempt, error))
    return []


def _seconds_to_wait(attempt: int, error: Exception) -> float:
    headers = getattr(getattr(error, "response", None), "headers", None) or {}
    retry_after = str(headers.get("Retry-After", ""))
    requested = min(int(retry_after), _MAX_RETRY_AFTER) if retry_after.isdecimal() else 0
    return max(requested, RETRY_WAITS[min(attempt, len(RETRY_WAITS)) - 1])


def _checked_call(lm: LM, messages: Sequence[Any], *, generate: bool = True, **kwargs: Any) -> Any:
    try:
        reply = lm.model_call(messages=messages, generate=generate, **kwargs)
    except json.JSONDecodeError as error:
        raise BadReplyError(f"The server's reply is not JSON: {_excerpt(error.doc, lm)}") from None
    try:
        replies.check_not_an_error(reply)
        if generate and lm.parse_generations.__module__ == _OPENAI_MODULE:
            is_chat = isinstance(lm, sys.modules[_OPENAI_MODULE].LocalChatCompletion)
            replies.check_generations(reply, len(messages), is_chat)
        elif not generate and counts_reply_tokens(lm):
            replies.check_logprobs(reply, messages, bool(lm.tokenized_requests))
    except BadReplyError as fault:
        raise BadReplyError(f"The server's reply {fault}: {_excerpt(reply, lm)}") from None
    return reply


def _excerpt(reply: object, lm: LM) -> str:
    # Redacted before it is cut, because half a key would not be recognised.
    return " ".join(redact(str(reply), connection_arguments(lm)).split())[:_EXCERPT_LENGTH]
