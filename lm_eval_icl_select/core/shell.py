"""Builders for the shell commands that messages and the report tell users to run."""

from __future__ import annotations

import json
import re
import shlex
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from lm_eval_icl_select._util.redaction import (
    MASK,
    NOT_ALWAYS_RECORDED,
    is_argument_name,
    public_arguments,
)
from lm_eval_icl_select.core.identity import PromptFormat
from lm_eval_icl_select.core.specs import ScoreSpec

# lm-eval splits `a=1,b=2` on commas and guesses each value's type.
_SAFE_UNQUOTED = re.compile(r"[^\s,'\"\[\]{}()]+")
_READ_AS_ANOTHER_TYPE = re.compile(r"(?i:true|false)|None|[-+]?\d+\.?\d*(?:[eE][-+]?\d+)?")


@dataclass(frozen=True)
class ModelSpec:
    """A description of the model to load, in the terms of lm-eval's command line.

    Attributes:
        model: The lm-eval backend, such as `hf` or `vllm`.
        model_args: The backend's arguments, such as `{"pretrained": "gpt2"}`. They may hold API
            keys, so they are left out of the `repr`.
        device: The device to run on. With None, the best available one is used.
        batch_size: The batch size or `"auto"`, for a model that cannot share prompt prefixes.
    """

    model: str = "hf"
    model_args: Mapping[str, Any] = field(default_factory=dict, repr=False)
    device: str | None = None
    batch_size: int | str | None = None

    @classmethod
    def named(cls, name: str) -> ModelSpec:
        """Return the spec of a Hugging Face model, given its name or its local path."""
        return cls("hf", {"pretrained": name})


SMALL_MODEL = ModelSpec.named("HuggingFaceTB/SmolLM2-135M")


def task_command(
    program: str,
    model: ModelSpec | None,
    tasks: str,
    extra_flags: Mapping[str, object],
    *,
    include_path: object = None,
    dir: object = None,
    set_aside: int | None = None,
    gen_kwargs: Mapping[str, Any] | None = None,
    chat: PromptFormat | ScoreSpec | None = None,
    unsafe_code: bool = False,
) -> str:
    """Return a command that runs `program` on `tasks`, set up as an earlier command was.

    The keyword arguments are the settings that must carry over from one command to the next, or
    it would load other tasks, rows or scores. Only this function knows how each is spelled.

    Args:
        program: `lm_eval`, or `icl-select` with its subcommand.
        model: The model to name, or None for no model flags.
        tasks: The task names, joined by commas.
        extra_flags: This command's other flags. They cannot override a setting that carries over.
        include_path: The folder of the user's task YAMLs.
        dir: The folder of score files and run logs, if the user named one.
        set_aside: The number of test rows that were set aside to select examples from.
        gen_kwargs: The generation settings that the user overrode.
        chat: The source of the three chat flags.
        unsafe_code: Whether the task needs `--confirm_run_unsafe_code`.
    """
    flags = {"include_path": include_path, "tasks": tasks, **extra_flags}
    options = {"dir": dir or None, "set_aside": set_aside or None}
    if program == "lm_eval":  # It has no such flags, and passes them to the task as metadata.
        metadata = {f"icl_{name}": value for name, value in options.items() if value}
        flags["metadata"] = format_key_values(metadata)
    else:
        flags |= options
    if chat:
        is_chat = chat.apply_chat_template if isinstance(chat, ScoreSpec) else chat.chat_template
        flags["apply_chat_template"] = bool(is_chat)
        if is_chat and not chat.fewshot_as_multiturn:
            flags["fewshot_as_multiturn"] = "false"
        flags["system_instruction"] = chat.system_instruction
    flags |= {
        "gen_kwargs": format_key_values(gen_kwargs or {}),
        "confirm_run_unsafe_code": unsafe_code,
    }
    return command(program, model, flags)


def command(program: str, model: ModelSpec | None, flags: Mapping[str, object]) -> str:
    """Return `program` with the model's flags and `flags`, as one indented, quoted line.

    Flags whose value is None or False are left out. So are secrets among the model's arguments,
    and a second line then tells the user to add them.
    """
    arguments = model.model_args if model else {}
    shown = {
        name: value
        for name, value in public_arguments(arguments).items()
        if value is not None or name not in NOT_ALWAYS_RECORDED
    }
    model_flags = {**vars(model), "model_args": format_key_values(shown)} if model else {}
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


def format_key_values(values: Mapping[str, Any]) -> str | None:
    """Format `values` as the value of `--model_args` or `--metadata`. None if it is empty."""
    if all(map(_survives_unquoted, values.values())):
        return ",".join(f"{name}={value}" for name, value in values.items()) or None
    return json.dumps(values, default=str, ensure_ascii=False)


def _survives_unquoted(value: object) -> bool:
    """Whether lm-eval parses `key=value` back to the same value."""
    if isinstance(value, str) and _READ_AS_ANOTHER_TYPE.fullmatch(value):
        return False
    return _SAFE_UNQUOTED.fullmatch(str(value)) is not None
