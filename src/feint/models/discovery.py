"""Finds the modules that a model can call, by reading what it holds and what its code names."""

from __future__ import annotations

import gc
import sys
from collections import OrderedDict, deque
from collections.abc import Iterable, Iterator
from itertools import islice
from types import CodeType, FrameType, FunctionType, ModuleType, TracebackType
from typing import Any

import numpy as np
from torch import Tensor, nn

#: Packages whose code names none of the user's modules.
_LIBRARIES = {"torch", "numpy", "pandas", "scipy", "sklearn", "feint", *sys.stdlib_module_names}
_LIBRARIES = (_LIBRARIES | {"jax", "jaxlib", "keras", "xgboost", "lightgbm", "catboost"}) - {
    "__main__"
}
_LEAF_TYPES = (str, bytes, int, float, type(None), Tensor, np.ndarray, np.generic)
#: What every module holds, hooks aside. Its children are found as children.
_MODULE_INTERNALS = set(vars(nn.Module())) - {"_forward_hooks", "_forward_pre_hooks"}
#: A model may hold a whole data set, so only so many objects are read, and items of each.
_MAX_OBJECTS, _MAX_ITEMS = 20_000, 1024


def reachable(model: Any) -> list[nn.Module]:
    """Every module behind `model`, nearest first. None of the user's code is run to find them."""
    seen, waiting, found, left = {id(model)}, deque([model]), [], _MAX_OBJECTS
    while waiting:
        thing = waiting.popleft()
        if issubclass(type(thing), nn.Module):
            found.append(thing)
        elif (left := left - 1) < 0:
            continue
        for part in _referents(thing):
            if id(part) not in seen and not issubclass(type(part), _LEAF_TYPES):
                seen.add(id(part))
                waiting.append(part)
    return found


def _referents(thing: Any) -> Iterable[Any]:
    """The objects that `thing` refers to directly."""
    kind = type(thing)
    if issubclass(kind, nn.Module):
        rest = (value for name, value in vars(thing).items() if name not in _MODULE_INTERNALS)
        return *thing._modules.values(), *(v for v in rest if type(v) is not OrderedDict or v), kind
    if issubclass(kind, dict):
        return islice(dict.values(thing), _MAX_ITEMS)
    for container in (list, tuple, set, frozenset, deque):
        if issubclass(kind, container):
            return islice(container.__iter__(thing), _MAX_ITEMS)
    if kind is FunctionType:
        return _named_by(thing)
    if issubclass(kind, type):
        return (*vars(thing).values(), *thing.__bases__) if _is_user_code(thing.__module__) else ()
    if issubclass(kind, ModuleType | FrameType | TracebackType):
        return ()  # these lead to the whole program; `_named_by` follows what a function names
    return *gc.get_referents(thing), kind  # of a bound method, a partial, a cell or any instance


def _is_user_code(package: object) -> bool:
    return str(package).partition(".")[0] not in _LIBRARIES


def _named_by(function: FunctionType) -> Iterator[Any]:
    """A function's closure and defaults, and the globals that its code names."""
    yield from (function.__closure__, function.__defaults__, function.__kwdefaults__)
    if _is_user_code(function.__globals__.get("__name__")):
        names = list(_names(function.__code__))
        for value in map(function.__globals__.get, names):
            yield value
            if type(value) is ModuleType and _is_user_code(value.__name__):  # as in `serving.model`
                yield from map(vars(value).get, names)


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _names(inner)
