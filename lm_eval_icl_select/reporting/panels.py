"""What the page is made of. Every text in these is plain, and is escaped where it is shown."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from lm_eval_icl_select.analysis.text import TextTable
from lm_eval_icl_select.reporting.charts import Chart


@dataclass(frozen=True)
class Panel:
    title: str
    text: Sequence[str] = ()
    chart: Chart | None = None
    tables: Sequence[TextTable] = ()
    details: Sequence[TextTable] = ()
    """Each folded away under its title."""
    below: TextTable | None = None
    """Too wide to stand beside the chart."""
    prompt: str | None = None
    command: str | None = None
    is_wide: bool = False


@dataclass(frozen=True)
class Section:
    title: str
    text: Sequence[str] = ()
    panels: Sequence[Panel] = ()
    notes: Sequence[str] = ()
    examples: dict[str, Any] | None = None
    """What the page's script builds the table of examples from."""
