"""Typed records, to and from the plain data of `report.json`."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from typing import Any, TypeVar

import msgspec

from feint.errors import FeintError

T = TypeVar("T")


def _plain(value: Any) -> Any:
    """A value that msgspec cannot write, such as a tensor or a NumPy number, as one that it can."""
    if hasattr(value, "tolist"):
        return value.tolist()
    for base in (str, float, int):
        if isinstance(value, base):
            return base(value)
    if isinstance(value, Mapping):
        return dict(value)
    raise TypeError(f"a {type(value).__name__} cannot be written as JSON")


def as_data(record: object) -> dict[str, Any]:
    """A record as the dictionaries, lists, text and numbers that JSON holds."""
    return msgspec.to_builtins(record, enc_hook=_plain, str_keys=True)


def parse(kind: type[T], data: object, part: str = "") -> T:
    """Check a report's data against a record type. `part` is where it stands, if not at the top."""
    try:
        return msgspec.convert(data, kind, str_keys=True)
    except msgspec.ValidationError as error:
        problem, _, path = str(error).rstrip("`").partition(" - at `$")
        where = f" at {(part + path).lstrip('.')}" if part or path else ""
        problem = problem[0].lower() + problem[1:].replace("`", "")
        raise FeintError(
            f"The run's report.json is damaged{where} ({problem}); restore it, or run it again."
        ) from None


def copy_fields(kind: type[T], source: object, /, **given: Any) -> T:
    """A `kind` with the `given` fields, and for the rest, the attributes of `source`."""
    names = inspect.signature(kind).parameters.keys() - given.keys()
    return kind(**{name: getattr(source, name) for name in names if hasattr(source, name)}, **given)
