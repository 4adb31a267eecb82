"""Tables and colour on a terminal, plain lines in a pipe. Users' text is never markup."""

import json
import sys
from collections.abc import Sequence
from datetime import datetime
from functools import partial

import click
from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

from failwell.core.redaction.redact import one_line
from failwell.core.report import phrases

STYLES = {
    **dict.fromkeys(("succeeded", "ok"), "green"),
    **dict.fromkeys(("failed", "problem"), "red"),
    **dict.fromkeys(("partial", "warning", *phrases.KINDS.values()), "yellow"),
    **dict.fromkeys(("stopped", "cancelled", "rolled_back"), "cyan"),
    **dict.fromkeys(("pending", "skipped"), "dim"),
    "running": "blue",
    "lost": "magenta",
    "stalled": "magenta",
}
_GAP = "  "


class Output:
    def __init__(self) -> None:
        no_color = getattr(click.get_current_context().obj, "no_color", None) or None
        console = partial(Console, no_color=no_color, markup=False, emoji=False, highlight=False)
        self.out, self.err = console(), console(stderr=True)
        self.terminal = self.out.is_terminal
        if reconfigure := getattr(sys.stdout, "reconfigure", None):
            reconfigure(errors="backslashreplace")

    def json(self, value: object) -> None:
        click.echo(json.dumps(value, indent=2))

    def line(self, text: str | Text = "", style: str = "") -> None:
        safe = text if isinstance(text, Text) else Text(phrases.lines(text), style)
        if self.terminal:
            self.out.print(safe, soft_wrap=True)
        else:
            print(safe.plain, flush=True)

    def aside(self, text: str = "", style: str = "dim") -> None:
        """For the person, and not for the next program in the pipe."""
        self.err.print(Text(phrases.lines(text), style), soft_wrap=True)

    def time(self, moment: datetime | None) -> str:
        if self.terminal or moment is None:
            return phrases.ago(moment)
        return moment.isoformat(timespec="seconds")

    def id(self, id: str) -> str:
        return phrases.short_id(id) if self.terminal else id

    def number(self, number: int) -> str:
        return f"{number:,}" if self.terminal else str(number)

    def table(self, headings: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
        """One line a row. On a terminal the last column takes the room that is left."""
        cells = [[one_line(cell) for cell in row] for row in rows]
        if not self.terminal:
            click.echo("\t".join(headings), err=True)
            self.line(Text("\n".join("\t".join(row) for row in cells)))
            return
        # Not rich's Table, which cuts ids short on a narrow terminal.
        widths = [max(map(cell_len, column)) for column in zip(headings, *cells, strict=True)]
        widths = [min(width, 40) for width in widths]
        lines = [self._row(headings, headings, widths)]
        lines[0].stylize("bold")
        lines += [self._row(headings, row, widths) for row in cells]
        self.line(Text("\n").join(lines))

    def _row(self, headings: Sequence[str], row: Sequence[str], widths: list[int]) -> Text:
        line = Text()
        for heading, cell, width in zip(headings, row[:-1], widths, strict=False):
            text = Text(cell, STYLES.get(cell, "") if heading in ("STATE", "KIND") else "")
            if cell_len(cell) > width:
                text.truncate(width, overflow="ellipsis")
            text.align("right" if heading == "RUNS" else "left", width)
            line.append(text).append(_GAP)
        last = Text(row[-1])
        last.truncate(max(self.out.width - line.cell_len, 30), overflow="ellipsis")
        return line.append(last)
