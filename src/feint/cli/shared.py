"""Options and exit statuses that are the same for every command."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import Annotated

import typer

from feint.core.errors import FeintError

ModelName = Annotated[
    str,
    typer.Argument(
        metavar="MODEL", help="file.py:factory, timm:NAME, hf:NAME, or a file such as model.onnx."
    ),
]
DataName = Annotated[
    str,
    typer.Argument(metavar="DATA", help="Arrays, a table, or images in a folder for each class."),
]
Weights = Annotated[
    Path | None, typer.Option(metavar="FILE", help="A state dict to load into the model.")
]
Trust = Annotated[
    bool, typer.Option("--trust", help="Load a model file whose format can run code.")
]
Classes = Annotated[
    Path | None, typer.Option(metavar="FILE", help="Class names in the model's order, one a line.")
]
Size = Annotated[
    int | None, typer.Option(metavar="PIXELS", help="Resize and centre-crop pictures to this side.")
]
Device = Annotated[
    str | None, typer.Option(metavar="cpu|cuda", help="By default a GPU, if there is one.")
]
Limit = Annotated[int | None, typer.Option(metavar="N", help="Use a random sample of N inputs.")]
Label = Annotated[
    str | None,
    typer.Option(metavar="NAME", help="The labels' column, array or .npy file; or none."),
]
Mean = Annotated[str | None, typer.Option(metavar="R,G,B", help="Subtract this inside the model.")]
Std = Annotated[str | None, typer.Option(metavar="R,G,B", help="Then divide by this.")]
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
