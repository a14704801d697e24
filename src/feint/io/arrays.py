"""Data from arrays, in memory or in an `.npz` file."""

from __future__ import annotations

import math
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy

from feint.core.errors import FeintError, explained
from feint.io.source import CHUNK_BYTES, Chunk, Source, pick

_KEYS = [("x", "y"), ("images", "labels"), ("x_test", "y_test")]


def _count(shape: tuple[int, ...], y: Any) -> int:
    if not shape or not y.shape or shape[0] != len(y):
        raise FeintError(
            f"The inputs have shape {tuple(shape)} and the labels {tuple(y.shape)}; give a batch "
            "of inputs and one label for each."
        )
    return shape[0]


def _step(shape: tuple[int, ...]) -> int:
    return max(1, CHUNK_BYTES // (4 * max(1, math.prod(shape[1:]))))


def from_arrays(x: Any, y: Any) -> Source:
    """Tensors or arrays of inputs and labels."""
    if not hasattr(y, "shape"):
        with explained("The labels are not an array", "give one whole number for each input"):
            y = np.asarray(y)
    size, step = _count(x.shape, y), _step(x.shape)

    def chunks() -> Iterator[Chunk]:
        return ((x[at : at + step], y[at : at + step]) for at in range(0, size, step))

    return Source("arrays", size, lambda rows: pick(chunks(), rows), cheap=True)


def _header(member: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    major, _ = npy.read_magic(member)
    return npy.read_array_header_1_0(member) if major == 1 else npy.read_array_header_2_0(member)


def from_npz(path: Path, labelled: bool = True) -> Source:
    """An `.npz` file, whose inputs are unpacked as they are needed rather than all at once."""
    unreadable = f"{path} cannot be read", "save it again with numpy.savez(file, x=x, y=y)"
    with explained(*unreadable), zipfile.ZipFile(path) as archive:
        members = {name.removesuffix(".npy").lower(): name for name in archive.namelist()}
        pairs: list[tuple[str, ...]] = [pair for pair in _KEYS if members.keys() >= set(pair)]
        if not labelled and len(members) == 1:
            pairs = [(*members, *members)]
        if len(pairs) != 1:
            raise FeintError(
                f"{path} holds the arrays {', '.join(members) or '(none)'}; save just the inputs "
                "as x and the labels as y."
            )
        x_name, y_name = (members[key] for key in pairs[0])
        with archive.open(x_name) as member:
            shape, by_column, dtype = _header(member)
        with archive.open(y_name) as member:
            bare = x_name == y_name
            y = np.zeros(shape[:1], int) if bare else npy.read_array(member, allow_pickle=False)
    size, step = _count(shape, y), _step(shape)

    def chunks() -> Iterator[Chunk]:
        with explained(*unreadable), zipfile.ZipFile(path) as archive, archive.open(x_name) as file:
            if by_column or dtype.hasobject:  # no input lies in one piece
                yield from from_arrays(npy.read_array(file, allow_pickle=False), y).read(None)
                return
            _header(file)
            for at in range(0, size, step):
                part = (min(step, size - at), *shape[1:])
                data = file.read(math.prod(part) * dtype.itemsize)
                yield np.frombuffer(data, dtype).reshape(part), y[at : at + step]

    return Source(str(path), size, lambda rows: pick(chunks(), rows), cheap=True, labelled=not bare)
