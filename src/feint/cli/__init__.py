"""The command line: arguments in, text out. PyTorch is imported only once a job starts."""

from __future__ import annotations

import atexit
import gc
import sys
from typing import Annotated

import typer

from feint import __version__
from feint.cli import bounds, evidence, poison, stealth
from feint.cli.attack import attack
from feint.cli.audit import audit
from feint.cli.demo import demo
from feint.cli.harden import harden
from feint.cli.patch import patch
from feint.cli.settings import Command

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command()(audit)
app.command()(attack)
app.command()(patch)
app.command()(harden)
app.command()(evidence.verify)
app.command()(evidence.compare)
app.command()(demo)
app.add_typer(stealth.app, name="stealth")
app.add_typer(poison.app, name="poison")
app.add_typer(bounds.app, name="bounds")
for group in (app, stealth.app, poison.app):
    for command in group.registered_commands:
        command.cls = Command


def _show_version(asked: bool) -> None:
    if asked:
        print(f"feint {__version__}")
        raise typer.Exit


@app.callback()
def _feint(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version and exit.")
    ] = False,
) -> None:
    """Feint shows how a machine-learning model can be fooled.

    Exit status: 0 pass or measured, 1 fail, 2 bad input, 3 inconclusive.
    """


def main() -> None:
    """The `feint` command."""
    sys.stdout.reconfigure(errors="replace")  # type: ignore[union-attr]  # not every pipe takes "∞"
    atexit.register(gc.freeze)  # collecting PyTorch's objects on the way out takes half a second
    app(prog_name="feint")
