"""Makes a command from a Python function and the groups of options that it takes."""

from __future__ import annotations

import gc
import inspect
import sys
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import MISSING, dataclass, field, fields
from pkgutil import resolve_name
from typing import Annotated, Any

import typer

from feint.cli import output
from feint.options import Options


@dataclass(frozen=True)
class Command:
    """A command that calls one function, and shows the `Reportable` that it returns."""

    #: As `module:name`. It is imported, and PyTorch with it, only once the options are checked.
    function: str
    help: str
    groups: Sequence[type[Options]]
    #: The options of those groups that it lacks, and those that must be given.
    omit: Collection[str] = ()
    require: Collection[str] = ()
    #: Options that mean something else in other commands, so that only its own table in
    #: `pyproject.toml` sets them.
    unshared: Collection[str] = ()
    #: The title of its progress bar, if it has one.
    doing: str | None = None
    #: Without `--out` it writes to a new folder of this name, if it has one.
    folder: str | None = None
    #: Turns the command's arguments into the function's, where they differ.
    adapt: Callable[[dict[str, Any]], dict[str, Any]] = field(default=dict)

    def callback(self) -> Callable[..., None]:
        """A function with the signature from which Typer makes the command."""

        def call(context: typer.Context, **given: Any) -> None:
            self._run(f"feint {context.info_name}", given)

        context = inspect.Parameter("context", _NAMED, annotation=typer.Context)
        parameters = [context, *self._parameters()]
        call.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        call.__annotations__ = {one.name: one.annotation for one in parameters}
        call.__doc__ = self.help
        return call

    def _parameters(self) -> Iterator[inspect.Parameter]:
        """An option that two groups have is the first one's."""
        seen = {*self.omit}
        for group in self.groups:
            defaults = {one.name: one.default for one in fields(group)}  # type: ignore[arg-type]
            for name, spec in group.specs().items():
                if spec.help is None or name in seen:
                    continue
                seen.add(name)
                default, flag = None if defaults[name] == () else defaults[name], str(spec.flag)
                if default is MISSING or name in self.require:
                    default = inspect.Parameter.empty
                kind = bool if isinstance(default, bool) else spec.type
                if name in self._lists:
                    kind, default = list[str], default and [default]
                if flag.startswith("--"):
                    flag += f"/--no-{flag[2:]}" * (default is True)
                    info = typer.Option(flag, metavar=spec.metavar, help=spec.help)
                else:
                    info = typer.Argument(metavar=flag, help=spec.help)
                annotation: Any = Annotated[kind, info]  # type: ignore[valid-type]
                yield inspect.Parameter(name, _NAMED, default=default, annotation=annotation)

    @property
    def _lists(self) -> set[str]:
        """The options that take names with commas between them. Repeating one adds to its list."""
        specs = (pair for group in self.groups for pair in group.specs().items())
        return {name for name, spec in specs if spec.metavar == "A,B"}

    def typed_only(self) -> set[str]:
        """The options that `pyproject.toml` may not set."""
        specs = (spec for group in self.groups for spec in group.specs().values())
        return {str(spec.flag)[2:] for spec in specs if spec.typed_only}

    def _check(self, given: Mapping[str, Any]) -> None:
        """Answer a typing mistake at once. An `unshared` option is only its first group's."""
        for group in self.groups:
            group.of(given)
            taken = group.specs().keys() & self.unshared
            given = {name: value for name, value in given.items() if name not in taken}

    def _run(self, title: str, typed: Mapping[str, Any]) -> None:
        given = {name: value for name, value in typed.items() if value is not None}
        given |= {name: ",".join(given[name]) for name in self._lists & given.keys()}
        if self.folder and "out" not in given:
            given["out"] = output.fresh_folder(self.folder, given["overwrite"])
        with output.job():
            for_ci = given.pop("markdown", None), given.pop("junit", None)
            output.begin_for_ci(title, *for_ci)
            self._check(given)
            given = self.adapt(given)
            json = given.pop("json")
            with _uncollected():
                from feint.cli import display

                function = resolve_name(self.function)
            with display.progress_bar(self.doing) if self.doing else nullcontext() as progress:
                found = function(**given, **({"progress": progress} if progress else {}))
            sections = found.sections(brief=True)
            output.write_for_ci(title, sections, *for_ci)
        output.finish(found, sections, json, given.get("out"))


@contextmanager
def _uncollected() -> Iterator[None]:
    """Spare the garbage collector what the block imports: PyTorch alone costs it 0.3 seconds."""
    if "torch" in sys.modules or not gc.isenabled():  # the process is not the command's own
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


_NAMED = inspect.Parameter.KEYWORD_ONLY
