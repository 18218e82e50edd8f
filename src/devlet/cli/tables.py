"""Prints the tables of `devlet status` and `devlet devices`.

A cell may hold text from a device, a claim or a config. Every cell is therefore escaped, and is never read as markup.
This module imports rich, which is too large for the agent, so `devlet run` must not import it.
"""

import sys
from collections.abc import Iterable, Sequence

from rich.console import Console
from rich.table import Table
from rich.text import Text

from devlet.model.names import printable

# When the output goes to a pipe, each row stays on one line so that grep finds all of it.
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
    # rich pads each line to the width of the table.
    print("".join(f"{line.rstrip()}\n" for line in captured.get().splitlines()))
