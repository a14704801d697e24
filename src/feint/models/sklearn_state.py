"""What an estimator has learnt, as values that do not depend on how it was saved or loaded."""

from __future__ import annotations

import copyreg
import inspect
import pickle
import random
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from scipy import sparse
from torch import Tensor

#: The state of these changes as they are used.
_GENERATORS = (np.random.RandomState, np.random.Generator, random.Random)


def parts(thing: Any, within: tuple[int, ...] = ()) -> Iterator[Any]:
    """All that a pickle of `thing` would hold, as text, tensors, plain arrays and functions.

    A pickle's own bytes will not do: they include the padding between the fields of a tree's
    nodes, which is whatever was in memory, and they show which objects are shared. `within` has
    the ids of the objects that hold this one, so that a cycle ends.
    """
    if isinstance(thing, np.generic):
        thing = thing.item()
    if thing is None or isinstance(thing, int | float | complex | str | bytes | bytearray):
        yield repr(thing)
    elif isinstance(thing, Tensor) or inspect.isfunction(thing):
        yield thing
    elif isinstance(thing, type):
        yield thing.__qualname__
    elif isinstance(thing, _GENERATORS) or id(thing) in within:
        yield type(thing).__name__
    elif type(thing) in (np.ndarray, np.memmap) and thing.dtype.kind not in "OUTV":
        yield thing
    else:
        name, members = _members(thing)
        yield f"{name} of {len(members)}"
        for member in members:
            yield from parts(member, (*within, id(thing)))


def _members(thing: Any) -> tuple[str, list[Any]]:
    """What kind of container this is, and what it holds, in a fixed order."""
    if isinstance(thing, np.ndarray):
        if thing.dtype.names:
            return "record", [(name, thing[name]) for name in thing.dtype.names]
        return "array", [thing.shape, *thing.ravel().tolist()]
    if sparse.issparse(thing):
        entries = sparse.coo_array(thing, copy=True)
        entries.sum_duplicates()
        places = np.array([entries.row, entries.col], dtype=np.int64)
        return "sparse", [thing.shape, places, entries.data]
    if isinstance(thing, Mapping):
        keys = sorted((key for key in thing if key != "_sklearn_version"), key=str)
        return "mapping", [(key, thing[key]) for key in keys]
    if isinstance(thing, set | frozenset):
        return "set", sorted(thing, key=str)
    if isinstance(thing, list | tuple):
        return "sequence", list(thing)
    if type(thing).__name__ in ("KDTree", "BallTree") and hasattr(thing, "get_arrays"):
        return "points", [thing.get_arrays()[0]]  # its state also counts the queries
    reducer: Any = copyreg.dispatch_table.get(type(thing))
    recipe = reducer(thing) if reducer else thing.__reduce_ex__(4)
    if isinstance(recipe, str):
        return recipe, []
    # The first part only makes the empty object, and the last ones iterate over its items.
    return type(thing).__name__, [list(p) if isinstance(p, Iterator) else p for p in recipe[1:]]


def pickle_hash(estimator: Any) -> str:
    """An estimator's fingerprint in runs of format 1. For trees it can differ with every load."""
    import joblib

    return str(joblib.hash(pickle.loads(pickle.dumps(estimator)), "sha1"))


def has_records(estimator: Any) -> bool:
    """Whether it holds structured arrays or neighbour trees, whose `pickle_hash` is unstable."""
    marks = ("record of ", "points of ")
    return any(isinstance(part, str) and part.startswith(marks) for part in parts(estimator))
