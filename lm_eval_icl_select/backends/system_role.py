"""Checks of whether a chat template shows the system message to the model.

If a chat template rejects that message, lm-eval's `hf` backend drops it, and with it the task's
description and the system instruction.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import jinja2

from lm_eval_icl_select._util.hashing import digest
from lm_eval_icl_select.core.identity import PromptFormat

_SYSTEM = {"role": "system", "content": "Follow the examples."}
_USER = {"role": "user", "content": "What is next?"}


def shows_system_message(apply_chat_template: Callable[[list[dict[str, str]]], Any]) -> bool:
    """Whether adding a system message changes the text that the chat template renders."""
    return bool(apply_chat_template([_SYSTEM, _USER]) != apply_chat_template([_USER]))


def tokenizer_shows_system_message(
    model_args: Mapping[str, Any], format: PromptFormat
) -> bool | None:
    """Answer `shows_system_message` for an `hf` model, loading only its tokenizer.

    Returns None if the tokenizer is not on disk, or its chat template is not the one in `format`.
    """
    from transformers import AutoTokenizer

    try:
        tokenizer = AutoTokenizer.from_pretrained(
            model_args.get("tokenizer") or model_args["pretrained"],
            revision=str(model_args.get("revision") or "main"),
            subfolder=model_args.get("subfolder") or "",
            local_files_only=True,
            trust_remote_code=False,
        )
    except Exception:  # transformers has no common base for its errors.
        return None
    options = dict(model_args.get("chat_template_args") or {})
    if model_args.get("enable_thinking") is not None:
        options["enable_thinking"] = model_args["enable_thinking"]
    if digest([tokenizer.chat_template, options]) != format.chat_template:
        return None
    try:
        return shows_system_message(
            lambda messages: tokenizer.apply_chat_template(messages, tokenize=False, **options)
        )
    except jinja2.TemplateError:
        return False
