"""Terminal tables and notes. They never interpret users' data as markup or control codes."""

from __future__ import annotations

import textwrap
from collections.abc import Iterable

from rich import box
from rich.console import Console
from rich.table import Table

from lm_eval_icl_select.analysis.text import TextTable, printable


def new_table(*headers: str, wrapped_columns: int = 0) -> Table:
    """Return an empty table in which only the first `wrapped_columns` columns wrap."""
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for header in headers[:wrapped_columns]:
        table.add_column(header, overflow="fold")
    for header in headers[wrapped_columns:]:
        table.add_column(header, no_wrap=True)
    return table


def show_table(table: Table, min_width: int = 0) -> None:
    """Print a table at the width of the terminal, or at 100 columns if there is none."""
    # The cells hold users' data, where `[red]` and `:smile:` are only text.
    console = Console(markup=False, emoji=False, highlight=False)
    console.width = max(console.width if console.is_terminal else 100, min_width)
    console.print(table)


def show_text_table(text: TextTable) -> None:
    """Print a titled table. Text columns wrap, and numbers are right-aligned."""
    if text.title:
        print(f"\n{printable(text.title)}")
    table = new_table(*map(printable, text.headers), wrapped_columns=text.text_columns)
    for column in table.columns[text.text_columns :]:
        column.justify = "right"
    for row in text.rows:
        table.add_row(*map(printable, row))
    # A table that is too wide for the terminal is better than one with its numbers cut off.
    columns = zip(text.headers, *text.rows, strict=True)
    show_table(table, min_width=sum(min(max(map(len, cells)), 20) + 2 for cells in columns))


def show_notes(notes: Iterable[str]) -> None:
    """Print each note as a paragraph with a hanging indent."""
    for note in notes:
        print(textwrap.fill(printable(note), 100, subsequent_indent="  "))
