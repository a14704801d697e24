"""Options and exit statuses that are the same for every command."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import Annotated

import typer

from feint.core.errors import FeintError

Seed = Annotated[int, typer.Option(min=0, metavar="N", help="Fixes every random choice.")]
Out = Annotated[
    Path | None, typer.Option(metavar="DIR", help="Write the report and examples here.")
]
Overwrite = Annotated[
    bool,
    typer.Option("--overwrite", help="Replace Feint's own files in a folder that is not empty."),
]
Json = Annotated[bool, typer.Option("--json", help="Print the result as JSON, and nothing else.")]

_STATUS = {"measured": 0, "pass": 0, "fail": 1, "inconclusive": 3}
_BAD_INPUT = 2


def leave(verdicts: Iterable[str]) -> typer.Exit:
    """The exit for these verdicts."""
    return typer.Exit(max(_STATUS[verdict] for verdict in verdicts))


@contextmanager
def job() -> Iterator[None]:
    """Run a job: bad input is one sentence, and what the user's code prints stays off stdout."""
    try:
        with redirect_stdout(sys.stderr):
            yield
    except FeintError as error:
        print(f"Error: {error}", file=sys.stderr)
        raise typer.Exit(_BAD_INPUT) from None
    except KeyboardInterrupt:
        print("Inconclusive: the run was cut short before it had a result.", file=sys.stderr)
        raise leave(["inconclusive"]) from None
