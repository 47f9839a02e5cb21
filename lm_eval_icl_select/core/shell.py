"""Commands that users can paste into a shell."""

from __future__ import annotations

import json
import re
import shlex
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from lm_eval_icl_select._util.redaction import (
    MASK,
    SOMETIMES_UNRECORDED,
    is_argument_name,
    public_arguments,
)
from lm_eval_icl_select.core.identity import PromptFormat

# lm-eval splits `a=1,b=2` on commas and guesses each value's type.
_SAFE_UNQUOTED = re.compile(r"[^\s,'\"\[\]{}()]+")
_READ_AS_ANOTHER_TYPE = re.compile(r"(?i:true|false)|None|[-+]?\d+\.?\d*(?:[eE][-+]?\d+)?")


@dataclass(frozen=True)
class ModelSpec:
    """A model to load, given as on lm-eval's command line."""

    model: str = "hf"
    model_args: Mapping[str, Any] = field(default_factory=dict, repr=False)
    device: str | None = None
    batch_size: int | str | None = None

    @classmethod
    def named(cls, name: str) -> ModelSpec:
        return cls("hf", {"pretrained": name})


SMALL_MODEL = ModelSpec.named("HuggingFaceTB/SmolLM2-135M")


def command(program: str, model: ModelSpec | None, flags: Mapping[str, object]) -> str:
    """One indented line. Flags that are None or False, and secrets, are left out."""
    arguments = model.model_args if model else {}
    shown = {
        name: value
        for name, value in public_arguments(arguments).items()
        if value is not None or name not in SOMETIMES_UNRECORDED
    }
    model_flags = {**vars(model), "model_args": as_argument(shown)} if model else {}
    words = program.split()
    for name, value in {**model_flags, **flags}.items():
        if value is True:
            words.append(f"--{name}")
        elif value is not None and value is not False:
            text = str(value)
            words += [f"--{name}={text}"] if text.startswith("-") else [f"--{name}", text]
    line = "    " + shlex.join(words)
    hidden = [
        name if is_argument_name(name) else "key"
        for name, value in arguments.items()
        # Stored arguments have been masked already.
        if name not in shown or shown[name] != value or MASK in str(value)
    ]
    if hidden:
        line += f"\n  Add your own {', '.join(hidden)} to --model_args: secrets are never shown."
    return line


def as_argument(values: Mapping[str, Any]) -> str | None:
    """The value of `--model_args` or `--metadata` that gives `values`."""
    if all(map(_survives_unquoted, values.values())):
        return ",".join(f"{name}={value}" for name, value in values.items()) or None
    return json.dumps(values, default=str, ensure_ascii=False)


def _survives_unquoted(value: object) -> bool:
    if isinstance(value, str) and _READ_AS_ANOTHER_TYPE.fullmatch(value):
        return False
    return _SAFE_UNQUOTED.fullmatch(str(value)) is not None


def chat_flags(chat: bool, multiturn: bool, system_instruction: str | None) -> dict[str, object]:
    return {
        "apply_chat_template": chat,
        "fewshot_as_multiturn": "false" if chat and not multiturn else None,
        "system_instruction": system_instruction,
    }


def format_flags(format: PromptFormat) -> dict[str, object]:
    chat = format.chat_template is not None
    return chat_flags(chat, format.fewshot_as_multiturn, format.system_instruction)
