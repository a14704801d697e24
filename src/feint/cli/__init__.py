"""The command line: arguments in, text out. PyTorch is imported only once a job starts."""

from __future__ import annotations

import atexit
import gc
import sys
from typing import Annotated

import typer

from feint import __version__
from feint.cli import bounds
from feint.cli.commands import COMMANDS, GROUPS
from feint.cli.settings import ProjectCommand

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
_groups = {name: typer.Typer(no_args_is_help=True, help=text) for name, text in GROUPS.items()}
for _words, _command in COMMANDS.items():
    _group, _, _name = _words.rpartition(" ")
    _groups.get(_group, app).command(_name, cls=ProjectCommand)(_command.callback())
for _name, _app in {**_groups, "bounds": bounds.app}.items():
    app.add_typer(_app, name=_name)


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
