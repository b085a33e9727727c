"""Draws the README's picture from the real output of recrawl, on a simulated crawl and 80 columns.

Run `python -m benchmarks.screenshot`. It needs the `test` and `bench` extras.
"""

import tempfile
from contextlib import closing
from pathlib import Path

import matplotlib
from PIL import Image, ImageDraw, ImageFont
from rich.console import Console
from rich.terminal_theme import DIMMED_MONOKAI as THEME
from rich.text import Text

from tests.support.processes import ROOT
from tests.support.transcript import Shell

PREPARATION = [
    "cp examples/walkthrough/* . && python3 practice.py create",
    "export RECRAWL_DATABASE_URL=sqlite:///$PWD/crawl.db RECRAWL_RETRY_BACKOFF=2d,4d,8d",
    "unset TZ && recrawl run reset && python3 practice.py crawl",
    "recrawl run reset",
    "recrawl serve 2> daemon.log &",
]
SHOWN = ["recrawl status", "recrawl explain https://gone.example/1"]
COLUMNS, FONT_SIZE, LINE_HEIGHT, MARGIN = 80, 22, 28, 20


def real_lines() -> list[Text]:
    lines = []
    with tempfile.TemporaryDirectory() as folder, closing(Shell(Path(folder))) as shell:
        for command in PREPARATION:
            assert (step := shell.run(command)).exit_status == 0, step
        for command in SHOWN:
            lines.append(Text(f"$ {command}", style="bold"))
            lines += [Text.from_ansi(line) for line in shell.run(command).raw.split("\r\n")]
    return lines[:-1]


def draw(lines: list[Text]) -> Image.Image:
    fonts = Path(matplotlib.get_data_path()) / "fonts" / "ttf"
    plain, bold = (ImageFont.truetype(fonts / f"DejaVuSansMono{name}.ttf", FONT_SIZE) for name in ("", "-Bold"))
    cell = plain.getlength("x")
    size = (round(COLUMNS * cell) + 2 * MARGIN, len(lines) * LINE_HEIGHT + 2 * MARGIN)
    image = Image.new("RGB", size, THEME.background_color)
    pen, console = ImageDraw.Draw(image), Console()
    for row, line in enumerate(lines):
        for column, character in enumerate(line.plain):
            style = line.get_style_at_offset(console, column)
            colour = style.color.get_truecolor(THEME) if style.color else THEME.foreground_color
            fill = tuple(int(part * (0.7 if style.dim else 1)) for part in colour)
            place = (MARGIN + column * cell, MARGIN + row * LINE_HEIGHT)
            pen.text(place, character, font=bold if style.bold else plain, fill=fill)
    return image.quantize(64)


if __name__ == "__main__":
    draw(real_lines()).save(ROOT / "docs" / "terminal.png", optimize=True)
