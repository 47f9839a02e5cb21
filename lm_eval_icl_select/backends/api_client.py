"""A client that sends requests through one of lm-eval's API backends, and checks each reply.

Concurrent requests go through lm-eval's sequential client, one in each thread. Its asynchronous
client cannot start inside a running event loop, ignores proxy variables, rejects a URL with a
login, and leaves EOS out of the stop list.

This file uses `_concurrent`, `_batch_size` and `_header`, private names of lm-eval.
"""

from __future__ import annotations

import copy
import json
import re
import sys
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from contextvars import copy_context
from email.utils import mktime_tz, parsedate_tz
from functools import partial
from itertools import count
from multiprocessing.pool import ThreadPool
from typing import Any, TypeVar
from unittest import mock

from lm_eval.api.instance import Instance
from lm_eval.api.model import LM
from tqdm import tqdm

from lm_eval_icl_select._util.log import logger
from lm_eval_icl_select._util.redaction import redact
from lm_eval_icl_select.backends import billing, meter, replies
from lm_eval_icl_select.backends.prefix_cache import PrefixCacheLM
from lm_eval_icl_select.backends.replies import BadReplyError
from lm_eval_icl_select.core.usage import Usage
from lm_eval_icl_select.errors import IclSelectError, UsageError

T = TypeVar("T")

# Seconds before each retry. Later retries use the last value. Eight tries outlast a rate limit of
# one minute.
RETRY_WAITS = (1, 1, 2, 4, 8, 16, 32)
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


def send(lm: LM, requests: Sequence[Instance], show_progress: bool) -> list[Any]:
    """Send requests of one type, with retries, and return their answers in order.

    If a request fails on every attempt, its last error is raised.
    """
    first = requests[0]
    if _is_chat(lm) and first.request_type == "generate_until" and isinstance(first.args[0], str):
        raise UsageError("A chat server takes messages. Pass --apply_chat_template.")
    # From the class: a method that was set on `lm` itself is still bound to it in a copy.
    method = getattr(type(lm), first.request_type)
    if first.request_type == "loglikelihood" and isinstance(lm, PrefixCacheLM):
        # It plans over all the requests, and then sends them through this file.
        return list(method(lm, requests, disable_tqdm=not show_progress))
    meter.check_room(Usage(count_calls(lm, requests)))  # Half of the answers would be of no use.
    return send_through(method, lm, requests, show_progress)


def send_through(
    method: Callable[[LM, list[Any]], Iterable[Any]],
    lm: LM,
    requests: Sequence[Any],
    show_progress: bool,
) -> list[Any]:
    """Call a method of lm-eval's sequential client on each batch of the requests."""
    client = copy.copy(lm)
    client._concurrent = client.max_retries = 1
    client.model_call = partial(_checked_stock_call, lm)
    answers: dict[int, Any] = {}

    def answer_batch(batch: list[int]) -> dict[int, Any]:
        return dict(zip(batch, method(client, [requests[index] for index in batch]), strict=False))

    def keep(answered: dict[int, Any]) -> None:
        answers.update(answered)
        bar.update(len(answered))

    with (
        # lm-eval would draw a progress bar for each batch, whatever it is told.
        mock.patch("lm_eval.models.api_models.tqdm", partial(tqdm, disable=True)),
        tqdm(desc="Requesting API", total=len(requests), disable=not show_progress) as bar,
    ):
        batches = _batches(requests, max(lm._batch_size, 1))
        run_all(lm, [partial(answer_batch, batch) for batch in batches], keep)
    return [answers[index] for index in sorted(answers)]


def run_all(lm: LM, calls: Sequence[Callable[[], T]], on_result: Callable[[T], object]) -> None:
    """Make the calls in `num_concurrent` threads, with retries. `on_result` runs in this thread."""
    stopped, context = threading.Event(), copy_context()

    def run(call: Callable[[], T]) -> T | None:
        return context.copy().run(_with_retries, lm, stopped, call)  # With the active meters.

    # Unlike an executor's threads, these do not keep the process alive after Ctrl-C.
    with ThreadPool(max(min(lm._concurrent, len(calls)), 1)) as pool:
        try:
            for result in pool.imap_unordered(run, calls):
                if result is not None:
                    on_result(result)
        except Exception:
            # Requests under way may still log a failure, which the caller has to redact.
            stopped.set()
            pool.close()
            pool.join()
            raise
        finally:
            stopped.set()


def checked_call(lm: LM, messages: Sequence[Any], read: Callable[[Any], T], **kwargs: Any) -> T:
    """Call `lm.model_call` and `read` its reply. Raises `BadReplyError` if it holds no answer."""
    try:
        reply = _metered_call(lm, messages, **kwargs)
    except json.JSONDecodeError as error:
        raise BadReplyError(f"The server's reply is not JSON: {_excerpt(error.doc, lm)}") from None
    try:
        replies.check_not_an_error(reply)
        return read(reply)
    except BadReplyError as fault:
        raise BadReplyError(f"The server's reply {fault}: {_excerpt(reply, lm)}") from None


def count_calls(lm: LM, requests: Sequence[Instance]) -> int:
    """Return the number of HTTP requests that `send` makes. A prefix cache may need fewer."""
    return len(_batches(requests, max(lm._batch_size, 1)))


def _metered_call(lm: LM, messages: Sequence[Any], **kwargs: Any) -> Any:
    """Send one HTTP request, if the active meters allow it, and charge them what it cost."""
    settings = kwargs.get("gen_kwargs") or {} if kwargs["generate"] else None
    quote = billing.quote(lm, [(message, settings) for message in messages], requests=1)
    settle, usage = meter.reserve(quote), Usage()
    try:
        reply = lm.model_call(messages=messages, **kwargs)
        usage = billing.reported(quote, reply) or billing.unreported(quote, _texts(lm, reply))
    except Exception as error:
        if billing.may_be_billed(error):
            usage = billing.unreported(quote)
        raise
    finally:
        settle(usage)
    return reply


def _texts(lm: LM, reply: Any) -> list[Any]:
    with suppress(Exception):  # The caller rejects a reply that cannot be read.
        replies.check_not_an_error(reply)
        return list(lm.parse_generations(outputs=reply))
    return []


def _is_chat(lm: LM) -> bool:
    module = sys.modules.get(_OPENAI_MODULE)
    return module is not None and isinstance(lm, module.LocalChatCompletion)


def _batches(requests: Sequence[Any], size: int) -> list[list[int]]:
    """Split the requests' indices into batches whose requests have equal generation settings."""
    groups: dict[str, list[int]] = {}
    for index, request in enumerate(requests):
        generates = isinstance(request, Instance) and request.request_type == "generate_until"
        settings = repr(request.args[1]) if generates else ""
        groups.setdefault(settings, []).append(index)
    return [group[i : i + size] for group in groups.values() for i in range(0, len(group), size)]


def _with_retries(lm: LM, stopped: threading.Event, call: Callable[[], T]) -> T | None:
    """Return the result of `call`, retrying it after a failure.

    The final failure sets `stopped`. Once any thread has set it, this returns None.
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
    return None


def _seconds_to_wait(attempt: int, error: Exception) -> float:
    """Return the backoff for this attempt, or the server's Retry-After if that is longer."""
    headers = getattr(getattr(error, "response", None), "headers", None) or {}
    retry_after = str(headers.get("Retry-After", ""))
    if re.fullmatch(r"\d+(\.\d+)?", retry_after):
        requested = float(retry_after)
    else:
        date = parsedate_tz(retry_after)
        requested = mktime_tz(date) - time.time() if date else 0
    return max(min(requested, _MAX_RETRY_AFTER), RETRY_WAITS[min(attempt, len(RETRY_WAITS)) - 1])


def _checked_stock_call(
    lm: LM, messages: Sequence[Any], *, generate: bool = True, **kwargs: Any
) -> Any:
    """A replacement for `lm.model_call` that checks the reply to lm-eval's own request."""

    def checked(reply: Any) -> Any:
        if generate and lm.parse_generations.__module__ == _OPENAI_MODULE:
            replies.check_generations(reply, len(messages), _is_chat(lm))
        elif not generate and counts_reply_tokens(lm):
            replies.check_logprobs(reply, messages, bool(lm.tokenized_requests))
        return reply

    return checked_call(lm, messages, checked, generate=generate, **kwargs)


def _excerpt(reply: object, lm: LM) -> str:
    """Return the start of a reply or an error on one line, with secrets redacted."""
    # Redacted before it is cut, because half a key would not be recognised.
    return " ".join(redact(str(reply), connection_arguments(lm)).split())[:_EXCERPT_LENGTH]
