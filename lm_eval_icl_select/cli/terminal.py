"""Tables in which users' data is only ever text."""

from __future__ import annotations

import textwrap
from collections.abc import Iterable

from rich import box
from rich.console import Console
from rich.table import Table

from lm_eval_icl_select.analysis.text import TextTable, printable


def new_table(*headers: str) -> Table:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for header in headers:
        table.add_column(header, no_wrap=True)
    return table


def show_table(table: Table) -> None:
    # The cells hold users' data, where `[red]` and `:smile:` are only text.
    console = Console(markup=False, emoji=False, highlight=False)
    console.width = console.width if console.is_terminal else 100
    console.print(table)


def show_text_table(text: TextTable) -> None:
    if text.title:
        print(f"\n{printable(text.title)}")
    table = new_table(*map(printable, text.headers))
    for column in table.columns[text.text_columns :]:
        column.justify = "right"
    for column in table.columns[: text.text_columns]:
        column.no_wrap, column.overflow = False, "fold"
    for row in text.rows:
        table.add_row(*map(printable, row))
    show_table(table)


def show_notes(notes: Iterable[str]) -> None:
    for note in notes:
        print(textwrap.fill(printable(note), 100, subsequent_indent="  "))
