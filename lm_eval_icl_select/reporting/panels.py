"""The building blocks of the report. Their text is plain, and the template escapes it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from lm_eval_icl_select.analysis.text import TextTable
from lm_eval_icl_select.reporting.charts import Chart


@dataclass(frozen=True)
class Panel:
    """A titled box with paragraphs and, optionally, a chart, tables, a command and a prompt."""

    title: str
    text: Sequence[str] = ()
    chart: Chart | None = None
    tables: Sequence[TextTable] = ()
    details: Sequence[TextTable] = ()
    """Tables that stay folded until the reader clicks their title."""
    below: TextTable | None = None
    """A table that is too wide to fit beside the chart."""
    prompt: str | None = None
    command: str | None = None
    is_wide: bool = False


@dataclass(frozen=True)
class Section:
    """A heading with paragraphs, a grid of panels and footnotes."""

    title: str
    text: Sequence[str] = ()
    panels: Sequence[Panel] = ()
    notes: Sequence[str] = ()
    examples: dict[str, Any] | None = None
    """The data from which page.js builds the table of examples."""
