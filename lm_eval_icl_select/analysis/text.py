"""Figures as text, and users' text as nothing but text."""

from __future__ import annotations

import csv
import io
import re
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from lm_eval_icl_select.analysis.uncertainty import ALPHA


class TextTable(NamedTuple):
    title: str
    headers: tuple[str, ...]
    rows: list[tuple[str, ...]]
    text_columns: int = 1
    """The first so many hold words, and the others figures."""


class Scale(NamedTuple):
    """A share of the rows is shown in percent, and any other metric as it is."""

    is_share_right: bool

    @property
    def factor(self) -> int:
        return 100 if self.is_share_right else 1

    def number(self, value: float, sign: str = "", decimals: int = 1) -> str:
        if self.is_share_right:
            return f"{round(100 * value, decimals) + 0.0:{sign}.{decimals}f}"
        return f"{value:{sign}.{decimals + 3}g}"

    def interval(self, ends: Iterable[float], sign: str = "", decimals: int = 0) -> str:
        return " to ".join(self.number(end, sign, decimals) for end in ends)


def verdict(p_value: float | None, prompt_p_value: float | None) -> str:
    if p_value is None or prompt_p_value is None:
        return "untested"
    return "yes" if p_value < ALPHA else "prompt only" if prompt_p_value < ALPHA else "no"


def short_count(count: float) -> str:
    if count < 10_000:
        return f"{count:,.0f}"
    return f"{count / 1e3:.0f}k" if count < 999_500 else f"{count / 1e6:.1f}M"


def pluralize(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def printable(text: str) -> str:
    """With nothing that a terminal would obey, or that XML forbids."""
    return "".join(character if character.isprintable() else " " for character in text)


def escape_markdown(text: str) -> str:
    # An underscore inside a word is no emphasis, and escaping it would make the source unreadable.
    return re.sub(r"[\\`*\[\]<>|&~$]|(?<!\w)_|_(?!\w)", r"\\\g<0>", " ".join(text.split()))


def to_csv(records: Iterable[Mapping[str, object]]) -> str:
    """A key that ends in `interval` becomes two columns."""
    text = io.StringIO()
    writer = csv.writer(text)
    for number, record in enumerate(records):
        cells: dict[str, object] = {}
        for name, value in record.items():
            if name.endswith("interval"):
                ends = value if isinstance(value, tuple) else (None, None)
                cells[f"{name}_low"], cells[f"{name}_high"] = ends
            else:
                cells[name] = _spreadsheet_text(value) if isinstance(value, str) else value
        writer.writerows([cells.values()] if number else [cells, cells.values()])
    return text.getvalue()


def _spreadsheet_text(text: str) -> str:
    is_formula = text.lstrip().startswith(("=", "+", "-", "@")) or text.startswith(("\t", "\r"))
    return f"'{text}" if is_formula else text
