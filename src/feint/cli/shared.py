"""Options and exit statuses that are the same for every command."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NoReturn

import typer

from feint.errors import FeintError, explained
from feint.report.invocation import FROM_PROJECT
from feint.runs.format import STAGE

if TYPE_CHECKING:
    from feint.report.section import Section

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
NORMS = "linf|l2|l1|l0|l0-pixel"
PICTURES = (".png", ".jpg", ".jpeg", ".bmp", ".tif", ".tiff", ".webp")
Radii = Annotated[
    list[str] | None,
    typer.Option(
        "--eps",
        metavar="RADIUS",
        help="The largest change, like 8/255, 0.03 or 0.5sd. Several, or none, give a curve.",
    ),
]
Target = Annotated[
    str | None,
    typer.Option(metavar="CLASS", help="The class to reach, or a file with one for each input."),
]
TopK = Annotated[int, typer.Option(metavar="K", help="Judge by the K highest classes.")]
Tolerance = Annotated[
    str | None, typer.Option(metavar="AMOUNT", help="For a quantity: the most that it may move.")
]
Logit = Annotated[bool, typer.Option("--logit", help="A single output is a logit or probability.")]
Mask = Annotated[
    Path | None, typer.Option(metavar="FILE", help="A picture or .npy: white may change.")
]
Queries = Annotated[
    int | None, typer.Option(metavar="N", help="An outside attacker's budget for each input.")
]
Surrogates = Annotated[
    list[str] | None, typer.Option(metavar="MODEL", help="A model to transfer from. Repeatable.")
]
Task = Annotated[
    str | None,
    typer.Option(metavar="detect|embed|transcribe", help="For a model that does not show it."),
]
Goal = Annotated[
    str | None,
    typer.Option(metavar="NAME", help="Detectors: vanish, relabel. Pairs: dodge, impersonate."),
]
Threshold = Annotated[
    float | None, typer.Option(metavar="T", help="A detector's least score, or a pair's cosine.")
]
Snr = Annotated[
    str | None, typer.Option(metavar="DB", help="For sound: how much quieter the change must be.")
]
Rate = Annotated[int | None, typer.Option(metavar="HZ", help="Resample clips to this rate.")]
Seconds = Annotated[
    float | None, typer.Option(metavar="S", help="Cut or pad clips to this length.")
]
Markdown = Annotated[Path | None, typer.Option(metavar="FILE", help="Add a summary to this file.")]
Junit = Annotated[Path | None, typer.Option(metavar="FILE", help="Write the verdict as JUnit XML.")]
Range = Annotated[
    tuple[float, float] | None,
    typer.Option("--range", metavar="LOW HIGH", help="The values of inputs; for pixels 0 1."),
]
Fixed = Annotated[str, typer.Option(metavar="A,B", help="Columns that may not change.")]
Integer = Annotated[str, typer.Option(metavar="A,B", help="Columns that stay whole numbers.")]
Categorical = Annotated[str, typer.Option(metavar="A,B", help="Columns that take any value seen.")]
BatchSize = Annotated[
    int | None, typer.Option(metavar="N", help="By default chosen for the model.")
]

_STATUS = {"measured": 0, "pass": 0, "fail": 1, "inconclusive": 3}
_BAD_INPUT = 2


def fresh_folder(name: str, overwrite: bool) -> Path:
    """The first of `name`, `name-2` and so on that holds no finished run."""
    paths = (Path(name if n == 1 else f"{name}-{n}") for n in count(1))
    return next(path for path in paths if overwrite or not path.exists() or (path / STAGE).is_dir())


def leave(verdicts: Iterable[str]) -> typer.Exit:
    """The exit for these verdicts."""
    return typer.Exit(max(_STATUS[verdict] for verdict in verdicts))


def begin_for_ci(title: str, markdown: Path | None, junit: Path | None) -> None:
    """Refuse a file of another kind, which writing would spoil, and take back an earlier pass."""
    with explained("--markdown or --junit cannot be read", "choose another file"):
        if markdown and markdown.is_file() and b"\0" in markdown.read_bytes():
            raise FeintError(f"{markdown} is not text and would be spoilt; name a .md file.")
        if junit and junit.is_file() and (old := junit.read_bytes()) and b"<testsuite" not in old:
            raise FeintError(f"{junit} is not JUnit XML and would be replaced; choose another.")
    for file, kinds in ((markdown, (".md", ".markdown", "")), (junit, (".xml",))):
        if file and (file.is_dir() or file.suffix.lower() not in kinds):
            raise FeintError(f"{file} cannot hold that; name a {kinds[0]} file.")
    if junit is not None and junit.is_file():
        from feint.report.section import Section

        unfinished = Section(title, "inconclusive", "The command ended without a result.")
        write_for_ci(title, [unfinished], None, junit)


def _with_settings(sections: Sequence[Section]) -> Sequence[Section]:
    """The first section also names the settings that came from `pyproject.toml`."""
    if not (settings := FROM_PROJECT.get()):
        return sections
    return [replace(sections[0], lines=[*sections[0].lines, ("Settings", settings)]), *sections[1:]]


def write_for_ci(
    title: str, sections: Sequence[Section], markdown: Path | None, junit: Path | None
) -> None:
    """Markdown is appended, since a job's summary may hold other steps' too."""
    from feint.report import ci

    sections = _with_settings(sections)
    for file, mode, text in (
        (markdown, "a", ci.markdown(sections)),
        (junit, "w", ci.junit(title, sections)),
    ):
        if file is not None:
            with explained(f"{file} cannot be written", "choose another file"):
                file.parent.mkdir(parents=True, exist_ok=True)
                with file.open(mode, encoding="utf-8", errors="replace") as out:
                    out.write(text)


def finish(
    verdict: str, sections: Sequence[Section], record: dict[str, Any], json: bool, out: Path | None
) -> NoReturn:
    """Show a job's result, and exit."""
    from feint.cli import display
    from feint.report.output import as_json
    from feint.report.repeat import with_project

    if json:
        typer.echo(
            as_json(with_project(record))
            if out is None
            else (out.expanduser() / "report.json").read_text("utf-8"),
            nl=False,
        )
    else:
        display.show(_with_settings(sections), out)
    raise leave([verdict])


@contextmanager
def job() -> Iterator[None]:
    """Run a job: bad input is one sentence, and what the user's code prints stays off stdout."""
    try:
        with redirect_stdout(sys.stderr):
            yield
    except FeintError as error:
        print(f"Error: {error}", file=sys.stderr)
        if settings := FROM_PROJECT.get():
            print(f"Settings: {settings}", file=sys.stderr)
        raise typer.Exit(_BAD_INPUT) from None
    except KeyboardInterrupt as stop:
        print(
            f"Inconclusive: the run was cut short before it had a result. {stop}".strip(),
            file=sys.stderr,
        )
        raise leave(["inconclusive"]) from None
