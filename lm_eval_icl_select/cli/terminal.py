"""Tables in which users' data is only ever text."""

from __future__ import annotations

from rich import box
from rich.console import Console
from rich.table import Table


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


def one_line(text: str) -> str:
    """One line, with nothing that a terminal would obey."""
    return "".join(character if character.isprintable() else " " for character in text)
