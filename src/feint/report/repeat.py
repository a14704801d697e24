"""The command, or the Python call, that repeats a run."""

from __future__ import annotations

import inspect
import os
from collections.abc import Callable, Mapping
from typing import Any

from feint.report.invocation import COMMAND, FROM_PROJECT


def with_project(record: Mapping[str, Any]) -> dict[str, Any]:
    """The content of a report, with the settings that came from `pyproject.toml` if any did."""
    return {**record, "from_pyproject": FROM_PROJECT.get()} if FROM_PROJECT.get() else dict(record)


def shown_repeat(record: Mapping[str, Any]) -> str:
    """A report's command as its page shows it, under a comment that names those settings."""
    settings = " ".join(record.get("from_pyproject", "").splitlines())
    return f"# Settings: {settings}\n" * bool(settings) + record["repeat"]


def repeat_text(function: Callable[..., Any], given: Mapping[str, Any]) -> str:
    """The command that is running, or else a call with the arguments that are not defaults."""
    parts = []
    for name, parameter in inspect.signature(function).parameters.items():
        value = os.fspath(given[name]) if isinstance(given[name], os.PathLike) else given[name]
        if parameter.kind is not parameter.KEYWORD_ONLY:  # data, which is slow to put in words
            parts.append(repr(value) if isinstance(value, str) else name)
            continue
        plain = (
            isinstance(value, str | int | float | list | tuple | dict)
            and not {"(", "<"} & set(repr(value)[1:])
            and len(repr(value)) < 300
        )
        if not (name == "progress" or value is None or (plain and value == parameter.default)):
            parts.append(f"{name}={repr(value) if plain or isinstance(value, str) else name}")
    package = function.__module__.split(".")[1]
    home = f"feint.{package}" if package in ("stealth", "poisoning") else "feint"
    return COMMAND.get() or f"{home}.{function.__name__}({', '.join(parts)})"


def with_repeat(function: Callable[..., Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """A function's arguments, and under "repeat" the text of that call."""
    return {**given, "repeat": repeat_text(function, given)}
