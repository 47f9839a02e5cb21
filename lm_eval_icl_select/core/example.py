"""An example, as every layer sees it."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

from lm_eval_icl_select._util.hashing import digest

DEFAULT_SCORE_SEED = 42
"""Draws the pool, dev and subsets."""
PLACE_COLUMN = "place_in_file"
"""In a data set made from a user's file: where each row stands in it."""


@dataclass(frozen=True)
class Example:
    text: str
    """The input, rendered by the task's template."""
    choices: tuple[str, ...]
    """A task with no choices has its target as the only one."""
    label: int | None
    """The index of the right choice, if the row has one."""

    @cached_property
    def id(self) -> str:
        """The same for a repeat of the question, also with its choices shuffled."""
        return digest([self.text, sorted(self.choices)])

    @property
    def answer(self) -> str | None:
        return None if self.label is None else self.choices[self.label]
