"""How every command ends: its text, its files for CI, its errors and its exit status."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

import typer

from feint.errors import FeintError, explained
from feint.report.invocation import FROM_PROJECT
from feint.runs.format import STAGE

if TYPE_CHECKING:
    from feint.report.reportable import Reportable
    from feint.report.section import Section

_STATUS = {"measured": 0, "pass": 0, "fail": 1, "inconclusive": 3}
_BAD_INPUT = 2


def fresh_folder(name: str, overwrite: bool) -> Path:
    """The first of `name`, `name-2` and so on that holds no finished run."""
    paths = (Path(name if n == 1 else f"{name}-{n}") for n in count(1))
    return next(path for path in paths if overwrite or not path.exists() or (path / STAGE).is_dir())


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
    found: Reportable, sections: Sequence[Section], json: bool, out: Path | None
) -> NoReturn:
    """Show a job's result, and exit."""
    from feint.cli import display
    from feint.report.output import as_json
    from feint.report.repeat import with_project

    if not json:
        display.show(_with_settings(sections), out)
    elif out is None:
        typer.echo(as_json(with_project(found.record())), nl=False)
    else:
        typer.echo((out.expanduser() / "report.json").read_text("utf-8"), nl=False)
    raise typer.Exit(_STATUS[found.verdict])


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
        raise typer.Exit(_STATUS["inconclusive"]) from None
