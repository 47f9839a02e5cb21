"""Checks that detect a failure which a server sent with HTTP status 200.

lm-eval would read such a failure as an empty text, and a reply that lacks a token as a sum over
fewer tokens.
"""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any

from lm_eval_icl_select._util.log import logger
from lm_eval_icl_select.errors import ModelError

MISSING_LOGPROBS_MESSAGE = (
    "The model gave no log-probability for some tokens, so its answers are not used. A completions "
    "server does this when it ignores `echo`, or leaves a token out of its reply: use one that "
    "returns all the prompt's log-probabilities, such as vLLM, or use --model hf."
)
_EXTRA_TOKENS = (
    "The server gave log-probabilities for more tokens than it was sent, so they cannot be matched "
    "to the answer and are not used. Stop it from adding tokens of its own, or use --model hf."
)
_TOKEN_ID = re.compile(r"token_id:(\d+)")
_FAILED_REASONS = ("error", "abort", "insufficient_system_resource")
# Asking again would give the same: the token limit or the provider's filter ended the answer.
_CUT_OFF_REASONS = ("length", "content_filter")
_OTHER_OUTPUT = ("reasoning", "reasoning_content", "refusal", "tool_calls")


class BadReplyError(Exception):
    """A reply that holds no answer. A retry may succeed.

    The message completes the sentence "The server's reply ...".
    """


def check_not_an_error(reply: Any) -> None:
    """Reject a reply that is empty, reports an error or has no choices. This suits any API."""
    if not reply:
        raise BadReplyError("is empty")
    for body in _bodies(reply):
        if isinstance(body, Mapping) and body.get("error"):
            raise BadReplyError("is an error")
        if isinstance(body, Mapping) and body.get("choices") == []:
            raise BadReplyError("has no choices")


def check_generations(reply: Any, prompts: int, is_chat: bool) -> None:
    """Check that an OpenAI-format reply has a text for each prompt. An empty text is valid."""
    for choice in _choices(reply, prompts):
        message = choice.get("message")
        message = message if isinstance(message, Mapping) else {}
        text = message.get("content") if is_chat else choice.get("text")
        if isinstance(text, str):
            continue
        reason = choice.get("finish_reason")
        has_cause = reason in _CUT_OFF_REASONS or any(map(message.get, _OTHER_OUTPUT))
        if text is not None or not has_cause:
            raise BadReplyError("has no text")
        logger.warning(
            "The model gave no text (finish_reason %s), which counts as an empty answer.", reason
        )


def check_logprobs(reply: Any, prompts: Sequence[Sequence[int]], sent_as_ids: bool) -> None:
    """Check that an OpenAI-format reply covers each prompt's tokens and one generated token."""
    for choice, prompt in zip(_choices(reply, len(prompts)), prompts, strict=False):
        values = (choice.get("logprobs") or {}).get("token_logprobs")
        if not values:
            raise BadReplyError("has no log-probabilities")
        # These are faults of the server's set-up, which no retry cures.
        if len(values) < len(prompt) + 1:
            raise ModelError(MISSING_LOGPROBS_MESSAGE)
        # Given text, a server tokenises it, and may rightly put a BOS token first.
        if len(values) > len(prompt) + 1 and sent_as_ids:
            raise ModelError(_EXTRA_TOKENS)


def next_token_logprobs(reply: Any, prompts: int) -> list[dict[int, float]]:
    """Return the log-probabilities of the token after each prompt, for the tokens named by id."""
    answers = []
    for choice in _choices(reply, prompts):
        match choice.get("logprobs"):
            case {"top_logprobs": [dict(top)]} if top and all(map(_is_number, top.values())):
                ids = ((_TOKEN_ID.fullmatch(name), value) for name, value in top.items())
                answers.append({int(id[1]): float(value) for id, value in ids if id})
            case _:
                raise BadReplyError("has no log-probabilities for one generated token")
    if len(answers) > prompts:
        raise BadReplyError(f"has {len(answers)} choices for {prompts} prompts")
    return answers


def _is_number(value: object) -> bool:
    return isinstance(value, int | float)


def _bodies(reply: Any) -> list[Any]:
    return reply if isinstance(reply, list) else [reply]


def _choices(reply: Any, prompts: int) -> list[Mapping[str, Any]]:
    """Return the entries of the API's `choices` field in prompt order, after checking them."""
    ordered = []
    for body in _bodies(reply):
        choices = body.get("choices") if isinstance(body, Mapping) else None
        if not isinstance(choices, list):
            raise BadReplyError("has no choices")
        by_index = {item.get("index"): item for item in choices if isinstance(item, Mapping)}
        if by_index.keys() != set(range(len(choices))):
            raise BadReplyError("has choices with no valid index")
        ordered += [by_index[index] for index in range(len(choices))]
    if len(ordered) < prompts:
        raise BadReplyError(f"has {len(ordered)} choices for {prompts} prompts")
    if any(
        choice.get("error") or choice.get("finish_reason") in _FAILED_REASONS for choice in ordered
    ):
        raise BadReplyError("is an error")
    return ordered
