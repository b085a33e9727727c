"""Text for people. A terminal gets colour, wrapping and tables that fit. A pipe gets whole plain lines.

Everything that is shown passes through `styled`, so stored text is never markup and never drives the terminal.
"""

import io
import os
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TextIO, TypeAlias

from rich.console import Console, RenderableType
from rich.padding import Padding
from rich.table import Column
from rich.table import Table as RichTable
from rich.text import Text

from scheduler.cli.stdout import is_terminal
from scheduler.observe.logs import printable

OK, WARNING, ERROR, FAINT = "green", "yellow", "bold red", "dim"
LEVEL_STYLES = {"ok": OK, "warning": WARNING, "error": ERROR}
_UNBOUNDED = 1_000_000  # columns
_GAP = 2  # columns between two cells

Cell: TypeAlias = Text | str | int | None


@dataclass(frozen=True)
class Table:
    """Rows of cells. Without a header, the first columns are labels for the last."""

    header: Sequence[str] | None
    rows: Sequence[Sequence[Cell]]
    wrapping: Sequence[int] = (-1,)  # the columns that give way when the terminal is narrow
    notes: Mapping[int, Text] = field(default_factory=dict)  # by row; shown under it, or after it in a pipe


@dataclass(frozen=True)
class Verbatim:
    """A line that is meant to be copied, so it is never wrapped."""

    line: str


Block: TypeAlias = Table | Verbatim | Text | str


def styled(value: Cell, style: str = "") -> Text:
    if isinstance(value, Text):
        return value
    return Text(f"{value:,}" if isinstance(value, int) else "-" if value is None else printable(value), style)


def joined(separator: str, *values: Cell) -> Text:
    """Empty values are left out."""
    return Text(separator).join(styled(value) for value in values if value)


def console_for(stream: TextIO) -> Console:
    has_screen = is_terminal(stream)
    return Console(
        file=stream,
        force_terminal=has_screen,
        color_system="auto" if has_screen and not os.environ.get("NO_COLOR") else None,
        width=None if has_screen else _UNBOUNDED,
        markup=False,
        emoji=False,
        highlight=False,
    )


def render(blocks: Iterable[Block], stream: TextIO) -> Iterator[str]:
    """The lines for `stream`, each with its line end."""
    console = console_for(stream)
    console.file = io.StringIO()  # Rich flushes its file even while it captures, and exits if a pipe is broken.
    for block in blocks:
        if isinstance(block, Verbatim):
            yield f"{printable(block.line)}\n"
        elif isinstance(block, Table):
            yield from _table_lines(console, block)
        else:
            yield from _lines(console, styled(block))


def has_screen() -> bool:
    return is_terminal(sys.stdout)


def _table_lines(console: Console, table: Table) -> Iterator[str]:
    """Rich has no cell that spans a row. So each note ends a grid, and the next grid has the same widths."""
    if not table.rows:
        return
    columns = _columns(console, table)

    def grid(rows: Sequence[Sequence[Cell]], style: str | None = None) -> list[str]:
        drawn = RichTable(*(column.copy() for column in columns), box=None, show_header=False, pad_edge=False)
        for row in rows:
            drawn.add_row(*map(styled, row), style=style)
        return _lines(console, drawn) if rows else []

    if table.header:
        yield from grid([table.header], "bold")
    start = 0
    for number in sorted(number for number, note in table.notes.items() if note):
        lines, note = grid(table.rows[start : number + 1]), table.notes[number]
        if console.is_terminal:
            yield from (*lines, *_lines(console, Padding(note, (0, 0, 0, 2), expand=False)))
        else:
            yield from (*lines[:-1], f"{lines[-1].rstrip()}  {note.plain}\n")
        start = number + 1
    yield from grid(table.rows[start:])


def _columns(console: Console, table: Table) -> list[Column]:
    cells = list(zip(*filter(None, (table.header, *table.rows)), strict=True))
    widths = [max(console.measure(styled(cell)).maximum for cell in column) for column in cells]
    for _ in range(sum(widths) + _GAP * (len(widths) - 1) - console.width):
        widest = max(table.wrapping, key=lambda place: widths[place])
        widths[widest] = max(1, widths[widest] - 1)
    return [
        Column(width=width, overflow="fold", justify="right" if int in map(type, column) else "left")
        for column, width in zip(cells, widths, strict=True)
    ]


def _lines(console: Console, content: RenderableType) -> list[str]:
    with console.capture() as capture:
        console.print(content)
    return [f"{line.rstrip(' ')}\n" for line in capture.get().removesuffix("\n").split("\n")]
