"""What the terminal shows."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import TYPE_CHECKING

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn
from rich.text import Text

if TYPE_CHECKING:
    from feint.jobs import ledger

#: A log has no bar to redraw, so it gets a line after this many seconds.
_LOG_EVERY = 10


@contextmanager
def progress_bar() -> Iterator[Callable[[ledger.Progress], None]]:
    """A bar on stderr, and the function that moves it."""
    console = Console(stderr=True)
    columns = (
        TextColumn("Auditing"),
        BarColumn(),
        TaskProgressColumn(),
        TextColumn("{task.description}"),
    )
    began = logged = 0.0
    with Progress(
        *columns, console=console, transient=True, disable=not console.is_terminal
    ) as bar:
        task = bar.add_task("loading", total=None)

        def move(now: ledger.Progress) -> None:
            nonlocal began, logged
            clock = time.monotonic()
            began, logged = began or clock, logged or clock
            text = f"robust accuracy so far {now.robust_accuracy:.1%}"
            if now.total and now.done and clock - began > 0.5:
                left = (clock - began) * (now.total - now.done) / now.done
                text += f", about {timedelta(seconds=round(left))} left"
            bar.update(task, completed=now.done, total=now.total, description=text)
            if bar.disable and clock - logged >= _LOG_EVERY:
                logged = clock
                console.out(f"Auditing: {text}", highlight=False)

        yield move


def show(lines: list[tuple[str, str]]) -> None:
    """Print headings and their text, which is never read as markup."""
    console = Console(soft_wrap=True, highlight=False)
    for heading, text in lines:
        console.print(Text.assemble((f"{heading:<17}", "bold"), text))
