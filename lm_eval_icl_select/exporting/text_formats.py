"""The `text`, `messages` and `jsonl` formats, which hold only the examples and the instruction."""

from __future__ import annotations

import json

from lm_eval_icl_select._util.log import logger
from lm_eval_icl_select.core.shell import ModelSpec
from lm_eval_icl_select.data.rows import Row
from lm_eval_icl_select.errors import UsageError
from lm_eval_icl_select.exporting.measuring import NO_SYSTEM_MESSAGE, was_shown_system_message
from lm_eval_icl_select.prompting import contexts
from lm_eval_icl_select.prompting.builder import PromptBuilder
from lm_eval_icl_select.selection.result import Selection


def as_text(
    format: str, builder: PromptBuilder, selection: Selection, model: ModelSpec | None
) -> str:
    """Return the examples in the `text`, `messages` or `jsonl` format."""
    task = builder.task
    if selection.calibration:
        logger.warning(
            f"These examples were selected for use with calibration, which --format {format} "
            "cannot hold. --format prompt and yaml include it."
        )
    if format == "jsonl":
        return "".join(_json_line(row) for row in selection.shots)
    if not contexts.has_fixed_prefix(task):
        raise UsageError(
            f"The description of {task.name} changes with the question, so no one prompt prefix "
            "serves them all. Use --format prompt, yaml or jsonl."
        )
    is_chat = builder.format.chat_template is not None
    if selection.source and is_chat != (format == "messages"):
        template, measured = ("a", "messages") if is_chat else ("no", "text")
        logger.warning(
            f"The examples were scored with {template} chat template. --format {measured} gives "
            "the prompt that was measured."
        )
    if format == "text":
        return contexts.prefix_text(task, selection.shots, builder.format)
    return _json(_messages(builder, selection, model), indent=1)


def _json_line(row: Row) -> str:
    example = row.example
    return _json({"id": example.id, "text": example.text, "answer": example.answer, "row": row})


def _messages(
    builder: PromptBuilder, selection: Selection, model: ModelSpec | None
) -> list[dict[str, str]]:
    """Return the prompt prefix as the chat messages that the model was shown."""
    messages = contexts.prefix_messages(builder.task, selection.shots, builder.format)
    if contexts.is_single_turn(builder.format):
        logger.info("This chat is single-turn: append the question to the last message.")
    has_system = bool(messages) and messages[0]["role"] == "system"
    if has_system and not was_shown_system_message(builder, selection, model):
        logger.warning(NO_SYSTEM_MESSAGE)
        return messages[1:]
    return messages


def _json(value: object, indent: int | None = None) -> str:
    return json.dumps(value, ensure_ascii=False, default=str, indent=indent) + "\n"
