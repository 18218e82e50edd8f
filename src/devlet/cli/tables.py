"""Tables for people at a terminal. Every cell is shown as text, whoever wrote it."""

import sys
from collections.abc import Iterable, Sequence

from rich.console import Console
from rich.table import Table
from rich.text import Text

from devlet.model.names import printable

# In a pipe, a row stays one line, for grep.
_UNWRAPPED = 10_000


def print_table(
    title: str,
    headings: Sequence[str],
    rows: Sequence[Sequence[str]],
    warnings: Iterable[str] = (),
    notes: Iterable[str] = (),
) -> None:
    console = Console() if sys.stdout.isatty() else Console(width=_UNWRAPPED)
    table = Table(box=None, pad_edge=False)
    for heading in headings:
        table.add_column(heading, overflow="fold")
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    with console.capture() as captured:
        console.print(Text(printable(title), style="bold"))
        console.print(table if rows else "no devices")
        for note in notes:
            console.print(Text(printable(note)))
        for warning in warnings:
            console.print(Text(printable(f"! {warning}"), style="yellow"))
    print("".join(f"{line.rstrip()}\n" for line in captured.get().splitlines()))
