"""A digest of a user's callable, which tells whether a run was made with the very same one."""

from __future__ import annotations

import sys
import uuid
from collections.abc import Iterator, Mapping
from contextlib import suppress
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from torch import Tensor

from feint.runs.fingerprints import INSTALLED, digest

_PLAIN = (bool, int, float, complex, str, type(None))


def of_callable(function: Any) -> str:
    """Covers its code and all that it holds or names. One that cannot be read equals no other."""
    try:
        return digest(_parts(function, {}))
    except Exception:  # any object may refuse to be taken apart, in any way
        return digest([uuid.uuid4().hex])


def _installed(module: str | None) -> bool:
    """Whether a module is a library's, so that its name stands for its code."""
    file = getattr(sys.modules.get(module or ""), "__file__", None)
    return module in sys.builtin_module_names or str(file).startswith(INSTALLED)


def _names(code: CodeType) -> set[str]:
    inner = (_names(part) for part in code.co_consts if isinstance(part, CodeType))
    return set(code.co_names).union(*inner)


def _held(thing: Any) -> list[Any]:
    """The objects that determine this one's behaviour: its code, constants, closure and state."""
    if isinstance(thing, CodeType):
        return [thing.co_code, thing.co_names, thing.co_consts]
    if isinstance(thing, FunctionType):
        cells = []
        for cell in thing.__closure__ or ():
            with suppress(ValueError):  # not yet assigned
                cells.append(cell.cell_contents)
        if _installed(thing.__globals__.get("__name__")):
            return [thing.__module__, thing.__qualname__, cells]
        named = sorted(_names(thing.__code__) & thing.__globals__.keys())
        defaults = thing.__defaults__, thing.__kwdefaults__
        return [thing.__code__, defaults, cells, [thing.__globals__[name] for name in named]]
    if isinstance(thing, MethodType):
        return [thing.__func__, thing.__self__]
    if isinstance(thing, staticmethod | classmethod):
        return [thing.__func__]
    if isinstance(thing, property):
        return [thing.fget]
    if isinstance(thing, ModuleType | type):
        module = thing.__name__ if isinstance(thing, ModuleType) else thing.__module__
        if _installed(module):
            return [module, thing.__name__]
        own = {k: v for k, v in vars(thing).items() if k[:2] != "__" or k == "__call__"}
        return [own, getattr(thing, "__bases__", ())]
    if isinstance(thing, Mapping):
        return list(thing.items())
    if isinstance(thing, set | frozenset):
        return sorted(map(of_callable, thing))
    if isinstance(thing, list | tuple):
        return list(thing)
    return [thing.__reduce_ex__(4)]


def _parts(thing: Any, seen: dict[int, tuple[int, Any]]) -> Iterator[Tensor | bytes | str]:
    if isinstance(thing, Tensor | bytes):
        yield thing
    elif isinstance(thing, _PLAIN):
        yield repr(thing)
    elif id(thing) in seen:
        yield f"again {seen[id(thing)][0]}"
    else:
        if not isinstance(thing, tuple):  # whether equal tuples are one object is an accident
            seen[id(thing)] = len(seen), thing  # held, so that its address is not used again
        parts = _held(thing)
        yield f"{type(thing).__name__} of {len(parts)}"
        for part in parts:
            yield from _parts(part, seen)
