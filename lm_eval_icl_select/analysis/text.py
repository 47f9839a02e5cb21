"""Helpers that format numbers and tables, and escape users' text for each kind of output."""

from __future__ import annotations

import csv
import io
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

from lm_eval_icl_select.analysis.alpha import ALPHA
from lm_eval_icl_select.storage.study_file import Finding

_VERDICT_NOTES = {
    "prompt only": "these examples differ significantly, but a lucky or unlucky draw might too.",
    "untested": "a test needs at least two seeds.",
}


class TextTable(NamedTuple):
    """A table of formatted cells that can be shown in a terminal, in HTML or in Markdown."""

    title: str
    headers: Sequence[str]
    rows: Sequence[Sequence[str]]
    text_columns: int = 1
    """The number of leading columns that hold text. The others hold numbers."""
    notes: Sequence[str] = ()
    """Paragraphs that belong right below this table."""


class Scale(NamedTuple):
    """A formatter for a metric: in percent if it is a fraction of rows, and otherwise unscaled."""

    is_percent: bool

    @property
    def factor(self) -> int:
        return 100 if self.is_percent else 1

    def number(self, value: float, sign: str = "", decimals: int = 1) -> str:
        """Format `value` with no unit. Pass `sign="+"` for a difference."""
        if self.is_percent:
            # Adding 0.0 turns -0.0 into 0.0.
            return f"{round(100 * value, decimals) + 0.0:{sign}.{decimals}f}"
        return f"{value:{sign}.{decimals + 3}g}"

    def interval(self, bounds: Iterable[float], sign: str = "", decimals: int = 0) -> str:
        """Format an interval as `low to high`."""
        return " to ".join(self.number(bound, sign, decimals) for bound in bounds)


def significance(result: Finding) -> str:
    """Return the verdict of the Significant column: yes, prompt only, no or untested."""
    if result.p_value is None or result.prompt_p_value is None:
        return "untested"
    if result.p_value < ALPHA:
        return "yes"
    return "prompt only" if result.prompt_p_value < ALPHA else "no"


def significance_notes(verdicts: Collection[str], difference: str) -> list[str]:
    """Return the footnotes for a Significant column that holds `verdicts` about `difference`."""
    if not verdicts:
        return []
    definition = f"Significant: {difference} has p < {ALPHA} after Holm's correction."
    notes = [f'"{name}": {note}' for name, note in _VERDICT_NOTES.items() if name in verdicts]
    return [definition, *notes]


def short_count(count: float) -> str:
    """Format a count compactly, as in `9,500`, `120k` or `1.2M`."""
    if count < 10_000:
        return f"{count:,.0f}"
    return f"{count / 1e3:.0f}k" if count < 999_500 else f"{count / 1e6:.1f}M"


def pluralize(count: int, noun: str) -> str:
    """Return the count with its noun, as in `1 seed` or `1,200 batches`."""
    plural = noun + ("es" if noun.endswith(("ch", "ss")) else "s")
    return f"{count:,} {noun if count == 1 else plural}"


def join_nonempty(*parts: str) -> str:
    """Join the parts that are not empty with commas."""
    return ", ".join(filter(None, parts))


def natural_key(text: str) -> list[str | int]:
    """Return a sort key that puts `step500` before `step1000`."""
    parts = re.split(r"(\d+)", text)
    return [int(part) if index % 2 else part for index, part in enumerate(parts)]


def printable(text: str) -> str:
    """Replace line breaks and control characters, which terminals obey and XML bans, by spaces."""
    return "".join(character if character.isprintable() else " " for character in text)


def escape_markdown(text: str) -> str:
    """Return `text` on one line, with Markdown syntax escaped."""
    # An underscore inside a word is not emphasis, and escaping it would clutter the source.
    return re.sub(r"[\\`*\[\]<>|&~$]|(?<!\w)_|_(?!\w)", r"\\\g<0>", " ".join(text.split()))


def to_csv(records: Iterable[Mapping[str, object]]) -> str:
    """Return the records as CSV. A key that ends in `interval` becomes a low and a high column."""
    text = io.StringIO()
    writer = csv.writer(text)
    for index, record in enumerate(records):
        cells: dict[str, object] = {}
        for name, value in record.items():
            if name.endswith("interval"):
                bounds = value if isinstance(value, tuple) else (None, None)
                cells[f"{name}_low"], cells[f"{name}_high"] = bounds
            else:
                cells[name] = _escape_formula(value) if isinstance(value, str) else value
        if index == 0:
            writer.writerow(cells.keys())
        writer.writerow(cells.values())
    return text.getvalue()


def _escape_formula(text: str) -> str:
    """Prefix a quote to text that a spreadsheet would run as a formula."""
    is_formula = text.lstrip().startswith(("=", "+", "-", "@")) or text.startswith(("\t", "\r"))
    return f"'{text}" if is_formula else text
