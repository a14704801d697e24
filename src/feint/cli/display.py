"""What the terminal shows."""

from __future__ import annotations

import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING

from rich.box import SIMPLE_HEAD
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn
from rich.table import Table
from rich.text import Text

if TYPE_CHECKING:
    from feint import options
    from feint.report.section import Section

#: A log has no bar to redraw, so it gets a line after this many seconds.
_LOG_EVERY = 10


@contextmanager
def progress_bar(doing: str) -> Iterator[Callable[[options.Progress], None]]:
    """A bar on stderr, and the function that moves it."""
    console = Console(stderr=True)
    columns = (
        TextColumn(doing),
        BarColumn(),
        TaskProgressColumn(),
        TextColumn("{task.description}"),
    )
    began = logged = 0.0
    with Progress(
        *columns, console=console, transient=True, disable=not console.is_terminal
    ) as bar:
        task = bar.add_task("loading", total=None)

        def move(now: options.Progress) -> None:
            nonlocal began, logged
            if now.note:
                console.out(now.note, highlight=False)
            clock = time.monotonic()
            began, logged = began or clock, logged or clock
            text = f"{now.done / (now.total or 1):.0%} done"
            if now.robust_accuracy is not None:
                text = f"robust accuracy so far {now.robust_accuracy:.1%}"
            if now.total and now.done and clock - began > 0.5:
                left = (clock - began) * (now.total - now.done) / now.done
                text += f", about {timedelta(seconds=round(left))} left"
            bar.update(task, completed=now.done, total=now.total, description=text)
            if bar.disable and clock - logged >= _LOG_EVERY:
                logged = clock
                console.out(f"{doing}: {text}", highlight=False)

        yield move


def lines(pairs: Sequence[tuple[str, str]]) -> None:
    """Print headings and their text, which is never read as markup."""
    console = Console(soft_wrap=True, highlight=False)
    for heading, text in pairs:
        console.print(Text.assemble((f"{heading:<22} ", "bold"), text))


def show(sections: Sequence[Section], out: Path | None = None) -> None:
    """Print sections without their pictures, and where the page with the pictures is."""
    console = Console(highlight=False, width=None if sys.stdout.isatty() else 160)
    for section in sections:
        console.print(Text(section.title, "bold underline"), soft_wrap=True)
        figures = [(name, f"{figure} ({detail})") for name, figure, detail in section.figures]
        lines([*figures, *section.lines, *[("Date", section.date)] * bool(section.date)])
        if section.table:
            table = Table(box=SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
            for heading in section.table[0]:
                table.add_column(Text(heading), overflow="fold")
            for row in section.table[1:]:
                table.add_row(*map(Text, row))
            console.print(table)
        ending = {"Verdict": section.verdict, "": section.context, "Next": section.advice}
        lines([(heading, text) for heading, text in ending.items() if text])
        for purpose, command in section.commands:
            lines([("", purpose), ("", f"  {command}")])
        console.print(Text(f"{section.note}\n" if section.note else "", "dim"), soft_wrap=True)
    if out is not None:
        lines([("Report", str(out / "report.html"))])
