"""Ask a backend, and pass on only answers that can be trusted."""

from __future__ import annotations

import inspect
import io
import math
from collections.abc import Sequence
from contextlib import nullcontext, redirect_stderr
from itertools import islice
from typing import Any
from weakref import WeakSet

from lm_eval.api.instance import Instance
from lm_eval.api.model import LM

from lm_eval_icl_select.errors import ModelError, UsageError

_NO_ECHO = (
    "The model gave log-likelihoods of zero, which are not used. A completions server does this "
    "when it ignores `echo`, or leaves a token out of its reply: use one that returns all the "
    "prompt's log-probabilities, such as vLLM, or use --model hf."
)
_SERVERS_CHECKED: WeakSet[LM] = WeakSet()
NO_LOGLIKELIHOODS = (
    "This backend only writes text, and this run needs log-likelihoods. It can score a "
    "generate_until task, such as gsm8k+search, with search, influence, datamodel, best_set or "
    "one_shot. For this task, use --model hf, vllm, or local-completions with "
    "tokenizer_backend=huggingface,tokenized_requests=True."
)


def respond(lm: LM, prompts: Sequence[Sequence[Instance]]) -> list[list[list[Any]]]:
    """By prompt, request and repeat: a text, or a log-likelihood and whether it is greedy."""
    requests = [one for prompt in prompts for one in prompt for _ in range(one.repeats)]
    generates = requests[0].request_type == "generate_until"
    if not generates and hasattr(lm, "base_url") and lm not in _SERVERS_CHECKED:
        # A reply that is one token short shows only on an answer of one token.
        _call(lm, [Instance("loglikelihood", {}, ("It is so", "."), 0)])
        _SERVERS_CHECKED.add(lm)
    answers = _call(lm, requests)
    each = iter(answers) if generates else ((float(value), bool(best)) for value, best in answers)
    responses = [[list(islice(each, one.repeats)) for one in prompt] for prompt in prompts]
    if not generates:
        check_answers(loglikelihoods(responses))
    return responses


def _call(lm: LM, requests: list[Instance]) -> list[Any]:
    generates = requests[0].request_type == "generate_until"
    method = lm.generate_until if generates else lm.loglikelihood
    has_bar = "disable_tqdm" in inspect.signature(method).parameters
    # The API backends draw a progress bar for each call, whatever they are told.
    with redirect_stderr(io.StringIO()) if hasattr(lm, "base_url") else nullcontext():
        try:
            answers = list(method(requests, **({"disable_tqdm": True} if has_bar else {})))
        except NotImplementedError:
            if generates:
                raise
            raise UsageError(NO_LOGLIKELIHOODS) from None
    if len(answers) != len(requests):
        raise ModelError(
            f"The backend gave {len(answers)} answers to {len(requests)} requests. "
            "Check the server, then run the same command again to resume."
        )
    # lm-eval sums no log-probabilities at all to the integer 0, and any others to a float.
    if not generates and any(type(value) is int and not value for value, _ in answers):
        raise ModelError(_NO_ECHO)
    return answers


def ask(lm: LM, prompts: Sequence[Sequence[Instance]]) -> list[list[float]]:
    """The log-likelihood of each request of each prompt."""
    return loglikelihoods(respond(lm, prompts))


def loglikelihoods(responses: Sequence[Sequence[Sequence[Any]]]) -> list[list[float]]:
    return [[one[0][0] for one in prompt if not isinstance(one[0], str)] for prompt in responses]


def check_answers(prompts: Sequence[Sequence[float]]) -> None:
    """Either fault would give an accuracy that looks ordinary."""
    for values in prompts:
        if not all(map(math.isfinite, values)):
            raise ModelError(
                f"The model gave non-finite log-likelihoods, {values}, which are not used. "
                "float16 often overflows: set dtype=bfloat16 or dtype=float32 in --model_args."
            )
    # A model can be certain of one answer, but not of several choices, nor of every answer.
    zeros = [len(values) for values in prompts if not any(values)]
    if max(zeros, default=0) > 1 or len(zeros) == len(prompts) > 1:
        raise ModelError(_NO_ECHO)
