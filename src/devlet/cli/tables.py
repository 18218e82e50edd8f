"""Prints the tables of `devlet status` and `devlet devices`.

A cell may hold text from a device, a claim or a config. Every cell is therefore escaped, and is never read as markup.
This module imports rich, which is too large for the agent, so `devlet run` must not import it.

rich takes a millisecond or more to lay out a row. So it lays out only a short table on a terminal, where it folds long
cells to fit. Any other table has one line for each row, which also lets grep find all of a row.
"""

from collections.abc import Iterable, Sequence

from rich.cells import cell_len
from rich.console import Console
from rich.table import Table
from rich.text import Text

from devlet.model.names import printable

_FOLDED_ROWS_LIMIT = 200
# A longer cell, such as a list of many holders, pushes the rest of its own row aside and does not widen the others.
_PADDED_WIDTH_LIMIT = 100


def _width(cell: str) -> int:
    return len(cell) if cell.isascii() else cell_len(cell)


def _aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    columns = []
    for cells in zip(*rows, strict=True):
        widths = list(map(_width, cells))
        widest = max((width for width in widths if width <= _PADDED_WIDTH_LIMIT), default=0)
        columns.append([cell + " " * (widest - width) for cell, width in zip(cells, widths, strict=True)])
    return ["  ".join(row).rstrip() for row in zip(*columns, strict=True)]


def _folded(console: Console, headings: Sequence[str], rows: Sequence[Sequence[str]]) -> list[str]:
    table = Table(box=None, pad_edge=False)
    for heading in headings:
        table.add_column(heading, overflow="fold")
    for row in rows:
        table.add_row(*map(Text, row))
    with console.capture() as captured:
        console.print(table)
    return [line.rstrip() for line in captured.get().splitlines()]  # rich pads each line to the width of the table.


def _styled(console: Console, lines: Iterable[str], style: str) -> list[str]:
    """All the lines are styled in one call, as there can be one for each device."""
    text = "\n".join(map(printable, lines))
    if text and console.is_terminal:
        with console.capture() as captured:
            console.out(text, style=style, highlight=False, end="")
        text = captured.get()
    return [text] if text else []


def print_table(
    title: str,
    headings: Sequence[str],
    rows: Sequence[Sequence[str]],
    warnings: Iterable[str] = (),
    notes: Iterable[str] = (),
) -> None:
    console, rows = Console(), [list(map(printable, row)) for row in rows]
    if not rows:
        table = ["no devices"]
    elif console.file.isatty() and len(rows) <= _FOLDED_ROWS_LIMIT:
        table = _folded(console, headings, rows)
    else:
        table = _aligned([headings, *rows])
    warned = _styled(console, (f"! {warning}" for warning in warnings), "yellow")
    print("\n".join([*_styled(console, [title], "bold"), *table, *map(printable, notes), *warned, ""]))
