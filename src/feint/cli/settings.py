"""Defaults from `[tool.feint]` in `pyproject.toml`, and the command line that they add up to."""

from __future__ import annotations

import os
import shlex
import tomllib
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from typer.core import TyperCommand

from feint.cli.commands import COMMANDS
from feint.errors import FeintError, explained
from feint.report.invocation import COMMAND, FROM_PROJECT

_TYPED_ONLY = {name for command in COMMANDS.values() for name in command.typed_only()}


def _table() -> tuple[Path, dict[str, Any]]:
    here = Path.cwd()
    file = next(
        (f for f in (d / "pyproject.toml" for d in (here, *here.parents)) if f.is_file()), None
    )
    if file is None:
        return here, {}
    with explained(f"{file} cannot be read", "mend its TOML"):
        content = tomllib.loads(file.read_text("utf-8-sig"))
        return file, _as_typed(dict(content.get("tool", {}).get("feint", {})))


def _as_typed(table: dict[str, Any]) -> dict[str, Any]:
    """The table with `change = { rotate = 10 }` as it is typed, since a table names a command."""
    typed = dict(table)
    for key, value in table.items():
        if isinstance(value, dict):
            pairs = [f"{name}={limit}" for name, limit in value.items()]
            typed[key] = pairs if key == "change" else _as_typed(value)
    return typed


def _options(command: Any) -> dict[str, Any]:
    """By the name that is typed, without its dashes."""
    return {p.opts[0][2:]: p for p in command.params if p.opts[0].startswith("--")}


def _commands(group: Any) -> list[Any]:
    parts = getattr(group, "commands", None)
    return [group] if parts is None else [one for part in parts.values() for one in _commands(part)]


def _check(file: Path, title: str, table: dict[str, Any], command: Any) -> None:
    """Refuse a key or a table that nothing would read, which could turn a gate off unseen."""
    parts = getattr(command, "commands", {})
    options = {name for one in _commands(command) for name in _options(one)}
    for key, value in table.items():
        name, is_table = key.replace("_", "-"), isinstance(value, dict)
        if name in _TYPED_ONLY:
            raise FeintError(f"{file} sets {key}, which must be typed; remove it there.")
        if name not in (known := parts if is_table else options):
            fix = [f"write {near}" for near in get_close_matches(name, known, 1)] or ["remove it"]
            kind = "command" if is_table else "option"
            raise FeintError(f"{file} has {key} in [{title}], which is no {kind} there; {fix[0]}.")
        if is_table:
            _check(file, f"{title}.{key}", value, parts[name])


def defaults(context: Any, command: Any) -> dict[str, Any]:
    """Keys at the top serve every command that has that option; `[tool.feint.audit]` serves one."""
    (file, table), options, found = _table(), _options(command), {}
    _check(file, "tool.feint", table, context.find_root().command)
    words = context.command_path.split()[1:]
    unshared = COMMANDS[" ".join(words)].unshared if " ".join(words) in COMMANDS else ()
    tables = [{key: value for key, value in table.items() if key not in unshared}]
    for name in words:
        tables.append(tables[-1].get(name) if isinstance(tables[-1].get(name), dict) else {})  # type: ignore[arg-type]
    for level in tables:
        for key, value in level.items():
            name = key.replace("_", "-")
            if (option := options.get(name)) is not None and not isinstance(value, dict):
                values = value if isinstance(value, list) else [value]
                texts = [one if isinstance(one, bool) else str(one) for one in values]
                if option.metavar in ("FILE", "DIR", "RUN"):
                    texts = [str(file.parent / str(one)) for one in texts]
                joined = texts[0] if len(texts) == 1 else ",".join(map(str, texts))
                found[option.name] = texts if option.multiple or option.nargs > 1 else joined
    return found


def _words(parameter: Any, value: Any) -> list[str]:
    """An argument or an option as it would be typed."""
    flag, values = parameter.opts[0], list(value) if isinstance(value, list | tuple) else [value]
    if not flag.startswith("--"):
        return [*map(str, values)]
    if isinstance(value, bool):
        return [flag] if value else parameter.secondary_opts[:1]
    if flag == "--range" and all(map(_is_number, ends := value.replace(",", " ").split())):
        return [flag, *ends]
    if parameter.multiple:
        return [word for one in values for word in (flag, str(one))]
    return [flag, *map(str, values)]


def typed(context: Any) -> str:
    """The command with every setting that is not a default, wherever that came from."""
    words = ["feint", *context.command_path.split()[1:]]
    for parameter in context.command.params:
        value = context.params.get(parameter.name)
        if (list(value) if isinstance(value, tuple) else value) not in (None, parameter.default):
            words += _words(parameter, value)
    return shlex.join(words)


def from_project(context: Any) -> str:
    """The settings that were not typed but read from `pyproject.toml`, if there are any."""
    words = [
        word
        for parameter in context.command.params
        if context.get_parameter_source(parameter.name).name == "DEFAULT_MAP"
        for word in _words(parameter, context.params[parameter.name])
    ]
    return f"{shlex.join(words)} from {os.path.relpath(_table()[0])}" if words else ""


def _is_number(word: str) -> bool:
    try:
        float(word)
    except ValueError:
        return False
    return True


def _with_one_range(args: list[str]) -> list[str]:
    """`--range LOW HIGH` with its two numbers as one word, as its other forms are."""
    words: list[str] = []
    for word in args:
        follows = words[-2:-1] == ["--range"] or (words and words[-1].startswith("--range="))
        if follows and _is_number(word) and _is_number(words[-1].removeprefix("--range=")):
            word = f"{words.pop()} {word}"
        words.append(word)
    return words


class ProjectCommand(TyperCommand):
    """A command that reads the project's settings, and lets its report say how it was called."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        if self.name != "verify" and not {"-h", "--help"} & set(args):
            try:
                ctx.default_map = defaults(ctx, self)
            except FeintError as error:
                ctx.fail(str(error))
        return super().parse_args(ctx, _with_one_range(args))

    def invoke(self, ctx: Any) -> Any:
        command, settings = COMMAND.set(typed(ctx)), FROM_PROJECT.set(from_project(ctx))
        try:
            return super().invoke(ctx)
        finally:
            COMMAND.reset(command)
            FROM_PROJECT.reset(settings)
