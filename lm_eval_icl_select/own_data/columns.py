"""Matching of the user's column names against a file's header."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from difflib import get_close_matches
from pathlib import Path
from typing import NamedTuple

from lm_eval_icl_select._util.names import normalised as normalised
from lm_eval_icl_select.errors import UsageError

MAX_HEADER_ROW = 50
"""The header must be within this many lines or rows of the start."""
Records = Iterator[tuple[str, list[str]]]
"""For each row, its location in the file, such as `row 12`, and its values."""


class Columns(NamedTuple):
    """A file, and the columns to read from it."""

    path: Path
    names: Sequence[str]
    optional: int = 0
    """How many names at the end of `names` may be missing. Their values are then blank."""

    def missing_from(self, header: Iterable[str]) -> list[str]:
        """Return the required columns that `header` lacks."""
        present = set(map(normalised, header))
        required = self.names[: max(len(self.names) - self.optional, 0)]
        return [name for name in required if normalised(name) not in present]

    def header_rank(self, cells: Sequence[str]) -> tuple[int, bool]:
        """Return a sort key that is lowest for the row most likely to be the header.

        Rows that lack fewer columns come first. A row of one cell loses ties, as it may be a title.
        """
        return len(self.missing_from(cells)), sum(map(bool, cells)) < 2

    def indices_in(self, header: Sequence[str]) -> list[int | None]:
        """Return each column's index in `header`, or None for a missing optional column.

        Raises:
            UsageError: A required column is missing, or a column appears twice.
        """
        present = [name.strip() for name in header if name.strip()]
        if missing := self.missing_from(header) or self._misspelt_optional(present):
            listed = ", ".join(repr(name[:40]) for name in present[:20]) or "none"
            similar = get_close_matches(missing[0], present, n=1)
            hint = f"Did you mean {similar[0]!r}?" if similar else "Name one of those."
            raise UsageError(f"{self.path} has no column {missing[0]!r}. It has {listed}. {hint}")
        keys = [normalised(name) for name in header]
        if duplicates := [name for name in self.names if keys.count(normalised(name)) > 1]:
            raise UsageError(f"{self.path} has two columns called {duplicates[0]!r}. Rename one.")
        return [keys.index(key) if key in keys else None for key in map(normalised, self.names)]

    def select(self, header: Sequence[str], rows: Iterable[tuple[int, list[str]]]) -> Records:
        """Yield these columns from the numbered rows below `header`."""
        indices, names = self.indices_in(header), [normalised(name) for name in header]
        for number, cells in rows:
            cells += [""] * (len(header) - len(cells))
            # Files that were joined end to end repeat their header.
            if normalised(cells[0]) != names[0] or [*map(normalised, cells)] != names:
                yield f"row {number}", ["" if index is None else cells[index] for index in indices]

    def _misspelt_optional(self, header: Sequence[str]) -> list[str]:
        """Return the optional column if the header has a near match, so it is not read as blank."""
        present, requested = set(map(normalised, header)), set(map(normalised, self.names))
        last = normalised(self.names[-1])
        if self.optional != 1 or last in present:
            return []
        return [self.names[-1]] if get_close_matches(last, present - requested, cutoff=0.65) else []
