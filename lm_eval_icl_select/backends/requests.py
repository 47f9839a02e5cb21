"""Sending requests to a backend, and checking that its answers are valid."""

from __future__ import annotations

import inspect
import math
from collections.abc import Iterable, Sequence
from itertools import islice
from typing import Any
from weakref import WeakSet

from lm_eval.api.instance import Instance
from lm_eval.api.model import LM

from lm_eval_icl_select.backends import api_client, billing, meter
from lm_eval_icl_select.backends.failures import CHECK_THE_SERVER, as_model_error
from lm_eval_icl_select.backends.info import backend_info
from lm_eval_icl_select.backends.prefix_cache import TRIAL_USAGE, PrefixCacheLM
from lm_eval_icl_select.backends.replies import MISSING_LOGPROBS_MESSAGE
from lm_eval_icl_select.core.usage import Usage
from lm_eval_icl_select.errors import ModelError, UsageError

_SERVERS_CHECKED: WeakSet[LM] = WeakSet()
_PROBE = Instance("loglikelihood", {}, ("It is so", "."), 0)
NO_LOGLIKELIHOODS = (
    "This backend only writes text, and this run needs log-likelihoods. It can score a "
    "generate_until task, such as gsm8k+search, with search, influence, datamodel, best_set or "
    "one_shot. For this task, use --model hf, vllm, or local-completions with "
    "tokenizer_backend=huggingface,tokenized_requests=True. For a file of your own, icl-select "
    "init --generate writes a generate_until task."
)


def respond(lm: LM, prompts: Sequence[Sequence[Instance]]) -> list[list[list[Any]]]:
    """Return the model's responses, indexed by prompt, request and repeat.

    Each is a generated text, or a log-likelihood and whether the continuation is the greedy one.
    """
    requests = repeated(request for prompt in prompts for request in prompt)
    generates = requests[0].request_type == "generate_until"
    answers = answers_to(lm, requests)
    if not generates:
        answers = [(float(value), bool(is_greedy)) for value, is_greedy in answers]
    stream = iter(answers)
    responses = [[[*islice(stream, request.repeats)] for request in prompt] for prompt in prompts]
    if not generates:
        check_answers(loglikelihoods(responses))
    return responses


def repeated(requests: Iterable[Instance]) -> list[Instance]:
    """Return each request as many times as the task's `repeats` sends it."""
    return [request for request in requests for _ in range(request.repeats)]


def count_requests(lm: LM, requests: Sequence[Instance]) -> int:
    """Return the number of requests that `answers_to` sends. A batch to an API is one."""
    return api_client.count_calls(lm, requests) if api_client.is_api_backend(lm) else len(requests)


def quote(lm: LM, requests: Sequence[Instance]) -> Usage:
    """Return the expected usage of `answers_to` on a metered backend. Nothing is sent."""
    backend = backend_info(lm)

    def as_sent(request: Instance) -> tuple[Any, Any]:
        prompt, settings = request.args[:2]
        generates = request.request_type == "generate_until"
        if not generates:
            prompt, settings = prompt + settings if isinstance(prompt, str) else prompt, None
        is_ids = not generates or getattr(lm, "tokenized_requests", True)
        if is_ids and isinstance(prompt, str) and backend.has_tokenizer:
            prompt = backend.encode(prompt)
        return prompt, settings

    return billing.quote(lm, map(as_sent, requests), count_requests(lm, requests))


def quote_first_use(lm: LM) -> Usage:
    """Return an upper bound on the trial requests that come before the first log-likelihoods."""
    if not backend_info(lm).is_server:
        return Usage()
    if isinstance(lm, PrefixCacheLM):
        return TRIAL_USAGE
    return Usage() if api_client.counts_reply_tokens(lm) else quote(lm, [_PROBE])


def answers_to(lm: LM, requests: list[Instance], show_progress: bool = False) -> list[Any]:
    """Return the answer to each request, all of one request type. A failure is a `ModelError`."""
    if not backend_info(lm).is_server:
        return _call(lm, requests)
    with as_model_error("The model failed", CHECK_THE_SERVER, api_client.connection_arguments(lm)):
        needs_probe = not api_client.counts_reply_tokens(lm) and lm not in _SERVERS_CHECKED
        if needs_probe and requests[0].request_type != "generate_until":
            # In a format that we cannot count, a missing token shows only on a one-token answer.
            _call(lm, [_PROBE])
            _SERVERS_CHECKED.add(lm)
        return _call(lm, requests, show_progress)


def _call(lm: LM, requests: list[Instance], show_progress: bool = False) -> list[Any]:
    generates = requests[0].request_type == "generate_until"
    try:
        if api_client.is_api_backend(lm):
            answers = api_client.send(lm, requests, show_progress)
        else:
            answers = _call_directly(lm, requests, show_progress)
    except NotImplementedError:
        if generates:
            raise
        raise UsageError(NO_LOGLIKELIHOODS) from None
    if len(answers) != len(requests):
        cause = f"The backend gave {len(answers)} answers to {len(requests)} requests."
        raise ModelError(f"{cause} {CHECK_THE_SERVER}")
    check_answered(answers)
    return answers


def _call_directly(lm: LM, requests: list[Instance], show_progress: bool) -> list[Any]:
    """Call a backend that has no HTTP client of ours, if the active meters allow it."""
    generates = requests[0].request_type == "generate_until"
    method = lm.generate_until if generates else lm.loglikelihood
    has_bar = "disable_tqdm" in inspect.signature(method).parameters
    # A local model's tokens are counted where its prompts are built.
    quoted = quote(lm, requests) if backend_info(lm).is_metered else Usage(len(requests))
    settle, answers = meter.reserve(quoted), []
    try:
        answers = list(method(requests, **({"disable_tqdm": not show_progress} if has_bar else {})))
    finally:
        settle(billing.unreported(quoted, answers))
    return answers


def check_answered(answers: Sequence[Any]) -> None:
    """Raise for the placeholders that backends return when a request has failed."""
    if failed := sum(answer is None for answer in answers):
        cause = f"The backend failed on {failed} of {len(answers)} requests."
        raise ModelError(f"{cause} {CHECK_THE_SERVER}")
    # lm-eval sums no log-probabilities at all to the integer 0, and any others to a float.
    values = (answer[0] for answer in answers if isinstance(answer, tuple))
    if any(type(value) is int and not value for value in values):
        raise ModelError(MISSING_LOGPROBS_MESSAGE)


def request_loglikelihoods(lm: LM, prompts: Sequence[Sequence[Instance]]) -> list[list[float]]:
    """Return the log-likelihood of each request of each prompt."""
    return loglikelihoods(respond(lm, prompts))


def loglikelihoods(responses: Sequence[Sequence[Sequence[Any]]]) -> list[list[float]]:
    """Return the log-likelihoods in the result of `respond`, by prompt and request."""
    return [
        [repeats[0][0] for repeats in prompt if not isinstance(repeats[0], str)]
        for prompt in responses
    ]


def check_answers(prompts: Sequence[Sequence[float]]) -> None:
    """Refuse non-finite or all-zero log-likelihoods, whose accuracy would look ordinary."""
    for values in prompts:
        if not all(map(math.isfinite, values)):
            raise ModelError(
                f"The model gave non-finite log-likelihoods, {values}, which are not used. "
                "float16 often overflows: set dtype=bfloat16 or dtype=float32 in --model_args."
            )
    # A model can be certain of one answer, but not of several choices, nor of every answer.
    zeros = [len(values) for values in prompts if not any(values)]
    if max(zeros, default=0) > 1 or len(zeros) == len(prompts) > 1:
        raise ModelError(MISSING_LOGPROBS_MESSAGE)
