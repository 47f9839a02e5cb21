"""What a request costs: a quote before it is sent, and the bill in its reply.

    estimate    = bytes of text / 4, plus 4 for each chat message
    upper bound = bytes of the prompt as JSON or text + 128 + the limit on generated tokens

A token is at least one byte long. A message's JSON keys are longer than a chat template's markers,
and 128 tokens cover a template's own preamble. A prompt of token ids needs no estimate.
"""

from __future__ import annotations

import json
import math
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from lm_eval_icl_select.core.usage import Usage

_BYTES_PER_TOKEN, _TOKENS_PER_MESSAGE, _MAX_PREAMBLE = 4, 4, 128
_DEFAULT_MAX_GEN_TOKS = 256
_LIMITS_READ_BY_LM_EVAL = ("max_tokens", "max_gen_toks")
_LIMITS_PASSED_ON = ("max_new_tokens", "max_completion_tokens")
# OpenAI's and SGLang's names, then Anthropic's, which counts cached input apart.
_INPUT_NAMES = ("input_tokens", "cache_creation_input_tokens", "cache_read_input_tokens")


def quote(lm: Any, prompts: Iterable[tuple[Any, Mapping[str, Any] | None]], requests: int) -> Usage:
    """Return the expected usage of `requests` requests that hold `prompts`.

    Each prompt is a text, a chat or a list of token ids. It comes with its generation settings, or
    with None for a log-likelihood. Every answer is taken to be as long as it may be.
    """
    inputs = outputs = bound = 0
    for prompt, settings in prompts:
        estimate, most = _prompt_tokens(prompt)
        inputs, bound = inputs + estimate, bound + most
        outputs += 1 if settings is None else _max_output(lm, settings)
    return Usage(requests, inputs, outputs, requests, inputs + outputs, bound + outputs)


def reported(quoted: Usage, reply: Any) -> Usage | None:
    """Return the usage that a reply states, or None if it states none."""
    inputs = outputs = 0
    for body in reply if isinstance(reply, list) else [reply]:
        stated = body.get("usage") or body.get("meta_info") if isinstance(body, Mapping) else None
        if not isinstance(stated, Mapping):
            return None
        counts = {name: n for name, n in stated.items() if type(n) is int and n > 0}
        read = counts.get("prompt_tokens") or sum(counts.get(name, 0) for name in _INPUT_NAMES)
        if not read:  # Some servers send zeros in place of a count.
            return None
        written = counts.get("completion_tokens") or counts.get("output_tokens", 0)
        # Some count reasoning only in the total.
        inputs, outputs = (
            inputs + read,
            outputs + max(written, counts.get("total_tokens", 0) - read),
        )
    if not inputs:
        return None
    return Usage(quoted.requests, inputs, outputs, 0, inputs + outputs, quoted.reserved_tokens)


def unreported(quoted: Usage, answers: Iterable[Any] = ()) -> Usage:
    """Return the estimated usage of requests whose tokens nothing has counted."""
    texts = [answer for answer in answers if isinstance(answer, str)]
    written = sum(max(_estimate(text), 1) for text in texts) or quoted.output_tokens
    outputs = min(written, quoted.output_tokens)
    return replace(quoted, output_tokens=outputs, charged_tokens=quoted.reserved_tokens)


def may_be_billed(error: BaseException) -> bool:
    """Whether a request that raised `error` may have been served, though no answer came back.

    A request that was refused with an HTTP status, or that found no connection, was not.
    """
    names = {type(cause).__name__ for cause in (error, *error.args)}
    lost = {"ReadTimeout", "ReadTimeoutError", "Timeout", "ProtocolError", "ContentDecodingError"}
    return isinstance(error, json.JSONDecodeError) or bool(names & lost)


def _prompt_tokens(prompt: Any) -> tuple[int, int]:
    """Return an estimate of a prompt's tokens, and an upper bound."""
    if isinstance(prompt, str):
        return _estimate(prompt), len(prompt.encode()) + _MAX_PREAMBLE
    if hasattr(prompt, "prompt"):  # lm-eval's `JsonChatStr`.
        prompt = json.loads(prompt.prompt)
    if not (prompt and isinstance(prompt[0], Mapping)):
        return len(prompt), len(prompt) + 1  # The server may add a BOS token.
    texts = [str(message.get("content")) for message in prompt]
    estimate = _estimate("".join(texts)) + _TOKENS_PER_MESSAGE * len(texts)
    return estimate, len(json.dumps(prompt, ensure_ascii=False).encode()) + _MAX_PREAMBLE


def _estimate(text: str) -> int:
    return math.ceil(len(text.encode()) / _BYTES_PER_TOKEN)


def _max_output(lm: Any, settings: Mapping[str, Any]) -> int:
    limits = [settings[name] for name in _LIMITS_READ_BY_LM_EVAL if settings.get(name)]
    limits = limits or [getattr(lm, "_max_gen_toks", _DEFAULT_MAX_GEN_TOKS)]
    limits += [settings[name] for name in _LIMITS_PASSED_ON if settings.get(name)]
    return max(map(int, limits)) * int(settings.get("n") or 1)
