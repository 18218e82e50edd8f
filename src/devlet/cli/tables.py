"""Tables for people at a terminal. Every cell is shown as text, whoever wrote it."""

from collections.abc import Iterable, Sequence

from rich.console import Console
from rich.table import Table
from rich.text import Text

from devlet.model.names import printable

# In a pipe, a row stays one line, for grep.
_UNWRAPPED = 10_000


def print_table(title: str, headings: Sequence[str], rows: Sequence[Sequence[str]], notes: Iterable[str] = ()) -> None:
    console = Console()
    if not console.is_terminal:
        console = Console(width=_UNWRAPPED)
    table = Table(box=None, pad_edge=False)
    for heading in headings:
        table.add_column(heading, overflow="fold")
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    console.print(Text(printable(title), style="bold"))
    for note in notes:
        console.print(Text(printable(f"! {note}"), style="yellow"))
    if console.is_terminal:
        console.print(table if rows else "no devices")
    else:
        with console.capture() as captured:
            console.print(table if rows else "no devices")
        print("\n".join(line.rstrip() for line in captured.get().splitlines()))
    print()
