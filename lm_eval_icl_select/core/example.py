"""`Example`, the rendered form of a row that all subpackages share."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property
from typing import Annotated

from pydantic import Field

from lm_eval_icl_select._util.hashing import digest

DEFAULT_SCORE_SEED = 42
"""The default seed for drawing the pool, the dev set and the subsets."""
LOCATION_COLUMN = "place_in_file"
"""The column that holds each row's location in the user's own file, such as `row 12`."""
MEMBER_COLUMN = "icl_member"
"""In a pooled group, the column that names the task that each row comes from."""


@dataclass(frozen=True)
class Example:
    """One row of a task, rendered by the task's template. It serves as an example or as a query."""

    text: str
    """The input, rendered by the task's template."""
    choices: tuple[str, ...]
    """The answer options. For a task that has none, this holds only the row's target."""
    label: int | None
    """The index of the correct answer in `choices`, or None if the row is unlabelled."""
    input: Annotated[str, Field(exclude=True)] = field(default="", compare=False, repr=False)
    """`text` without the template's own words. It is set only for a per-query `ShotPolicy`."""

    @cached_property
    def id(self) -> str:
        """A hash of the text and the choices, which ignores the label and the choices' order."""
        return digest([self.text, sorted(self.choices)])

    @property
    def answer(self) -> str | None:
        """The text of the correct answer, or None if the row is unlabelled."""
        return None if self.label is None else self.choices[self.label]
