"""Joining the instruction, the examples and a question, as lm-eval's `fewshot_context` does.

lm-eval cannot be imported here, so each export compares the result with lm-eval's own.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from lm_eval_icl_select.application.prompt_file import Chat, Shot, Template
from lm_eval_icl_select.application.rows import Query

Messages = list[dict[str, str]]


class Turn(NamedTuple):
    """A message, and the delimiter that follows it in plain text."""

    role: str
    content: str
    delimiter: str = ""


def turns_of(template: Template, shots: Sequence[Shot], query: Query) -> list[Turn]:
    """Return the prompt's turns. The last is the assistant's if the task has a `gen_prefix`."""
    instruction, description = template.system_instruction, query.description
    between = _delimiter(instruction, description, template.fewshot_delimiter)
    system = instruction + between + description
    turns = [Turn("system", system)] if system else []
    for shot in shots:
        turns.append(Turn("user", shot.question, shot.delimiter))
        if shot.answer is not None:
            turns.append(Turn("assistant", shot.answer, shot.ending))
    between = _delimiter(query.question, query.gen_prefix, template.target_delimiter)
    turns.append(Turn("user", query.question, between))
    return [*turns, Turn("assistant", query.gen_prefix)] if query.gen_prefix else turns


def as_text(turns: Iterable[Turn]) -> str:
    """Return the turns as one text, with no chat template."""
    return "".join(turn.content + turn.delimiter for turn in turns)


def as_messages(turns: Sequence[Turn], chat: Chat | None) -> Messages:
    """Return the turns as chat messages. With no `chat`, each turn is a message."""
    if chat and not chat.is_multiturn:
        start = int(turns[0].role == "system")
        question = len(turns) - (2 if turns[-1].role == "assistant" else 1)
        user = Turn("user", as_text(turns[start:question]) + turns[question].content)
        turns = [*turns[:start], user, *turns[question + 1 :]]
    if chat and not chat.has_system_role:
        turns = [turn for turn in turns if turn.role != "system"]
    return [{"role": turn.role, "content": turn.content} for turn in turns]


def _delimiter(left: str, right: str, delimiter: str) -> str:
    """Return the delimiter, unless a side is empty or has whitespace at the join."""
    return delimiter if left[-1:].strip() and right[:1].strip() else ""
