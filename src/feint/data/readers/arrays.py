"""Data from arrays: in memory, in an `.npz` file or in `.npy` files."""

from __future__ import annotations

import math
import re
import zipfile
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy

from feint import limits
from feint.data import unsupported
from feint.data.labels import NAMES, read_labels
from feint.data.readers.batches import INPUT_NAMES, Wanted, split_batch
from feint.data.source import CHUNK_BYTES, Chunk, Source, pick
from feint.errors import FeintError, explained, shape_text

Opener = Callable[[], AbstractContextManager[IO[bytes]]]


def _source(
    name: str, shape: tuple[int, ...], y: Any, rows: Callable[[int], Iterator[Any]]
) -> Source:
    """A source of inputs of `shape` (N × ...), which `rows(step)` yields `step` at a time."""
    labels, names = read_labels(y, math.prod(shape[:1]))
    if len(shape) > 1 and (not labels.shape or (len(shape) == 3 and len(labels) == 1 < shape[0])):
        raise unsupported.batch_axis(shape_text(shape))
    if not shape or not labels.shape or shape[0] != len(labels):
        raise FeintError(
            f"The inputs have shape {tuple(shape)} and the labels {tuple(labels.shape)}; give a "
            "batch of inputs and one label for each."
        )
    limits.require("Each input", math.prod(shape[1:]), limits.VALUES, "values")
    step = max(1, CHUNK_BYTES // (4 * max(1, math.prod(shape[1:]))))

    def chunks() -> Iterator[Chunk]:
        return ((x, labels[at * step : (at + 1) * step]) for at, x in enumerate(rows(step)))

    source = Source(name, shape[0], lambda at: pick(chunks(), at), True, y is not None, names)
    if hasattr(y, "columns") and len(y.columns) > 1:
        source.class_names = list(map(str, y.columns))
    return source


def from_arrays(x: Any, y: Any = None) -> Source:
    """Tensors or arrays of inputs, and their labels if there are any."""
    return _source("arrays", x.shape, y, partial(_slices, x))


def _slices(x: Any, step: int) -> Iterator[Any]:
    return (x[at : at + step] for at in range(0, len(x), step))


def _header(file: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    major, _ = npy.read_magic(file)
    return npy.read_array_header_1_0(file) if major == 1 else npy.read_array_header_2_0(file)


def _read_array(name: object, opener: Opener) -> Any:
    with opener() as file:
        shape, _, dtype = _header(file)
        limits.require(name, math.prod(shape) * dtype.itemsize, limits.TABLE_BYTES)
    with opener() as file:
        return npy.read_array(file, allow_pickle=False)


def _streamed(path: Path, inputs: Opener, labels: Opener | None) -> Source:
    """Inputs that are unpacked as they are needed, rather than all at once."""
    fix = "save it again with NumPy, as plain numbers"
    reading = partial(explained, f"{path} cannot be read", fix)
    with reading(), inputs() as file:
        shape, by_column, dtype = _header(file)
        limits.require(path, math.prod(shape) * dtype.itemsize, limits.STREAM_BYTES)
        limits.require(path, 8 * math.prod(shape[:1]), limits.TABLE_BYTES, "bytes of labels")
        y = None if labels is None else _read_array("The array of labels", labels)

    def rows(step: int) -> Iterator[Any]:
        with reading(), inputs() as file:
            if by_column or dtype.hasobject:  # no input lies in one piece
                yield from _slices(_read_array(path, inputs), step)
                return
            _header(file)
            for at in range(0, shape[0], step):
                part = (min(step, shape[0] - at), *shape[1:])
                content = file.read(math.prod(part) * dtype.itemsize)
                yield np.frombuffer(content, dtype).reshape(part)

    return _source(str(path), shape, y, rows)


def _choose_arrays(where: Path, names: list[str], label: str | None) -> tuple[str, str | None]:
    """Which of these arrays are the inputs, and which the labels."""
    words = {name: set(re.split(r"[\W_]+", name.lower())) for name in names}
    if any("test" in parts for parts in words.values()):
        words = {name: own for name, own in words.items() if not own & {"train", "val", "valid"}}
    listed = f"{where} holds the arrays {', '.join(names) or '(none)'}"
    if label not in (None, "none", *names):
        raise FeintError(f"{listed}, and no {label}; name one of them with --label.")
    ys = [label] if label in names else [name for name in words if words[name] & set(NAMES)]
    ys = ys or [name for name in words if words[name] & {"mask", "masks"}]
    rest = [name for name in words if name not in ys]
    xs = [name for name in rest if words[name] & set(INPUT_NAMES)] or rest
    if "input_ids" in rest:
        raise unsupported.text(listed)
    if len(xs) > 1 and len(ys) == 1:
        raise FeintError(
            f"{listed}, which may be several inputs; name those that may change with --perturb, "
            "or save just the inputs as x and the labels as y."
        )
    if len(xs) != 1:
        raise FeintError(f"{listed}; save just the inputs as x and the labels as y.")
    if label == "none" or len(words) == 1:
        return xs[0], None
    if len(ys) != 1:
        raise FeintError(f"{listed}; say which holds the labels with --label, or --label none.")
    return xs[0], ys[0]


def from_npz(path: Path, wanted: Wanted) -> Source:
    """An `.npz` file. It streams, unless it holds several inputs."""

    @contextmanager
    def member(name: str) -> Iterator[IO[bytes]]:
        with zipfile.ZipFile(path) as archive, archive.open(f"{name}.npy") as file:
            yield file

    with explained(f"{path} cannot be read", "save it again with numpy.savez(file, x=x, y=y)"):
        limits.require_file(path, limits.STREAM_BYTES)
        with zipfile.ZipFile(path) as archive:
            names = [name.removesuffix(".npy") for name in archive.namelist()]
        taken = {*names} & {*wanted.names} - {*NAMES, wanted.label}
        if wanted.perturb or len(taken) > 1:
            arrays = {name: _read_array(name, partial(member, name)) for name in names}
            return replace(from_arrays(*split_batch(arrays, wanted)), name=str(path))
    x, y = _choose_arrays(path, names, wanted.label)
    return _streamed(path, partial(member, x), None if y is None else partial(member, y))


def from_npy(path: Path, label: str | None) -> Source:
    """An `.npy` file with the labels that are named or lie beside it, or a folder of the two."""
    labels = None if label in (None, "none") else Path(str(label))
    if path.is_dir():
        x, y = _choose_arrays(path, [file.stem for file in sorted(path.glob("*.npy"))], label)
        path, labels = path / f"{x}.npy", None if y is None else path / f"{y}.npy"
    elif label is None:
        others = [file for file in sorted(path.parent.glob("*.npy")) if file != path]
        word = rf"(?<![a-z])({'|'.join(INPUT_NAMES)})(?![a-z])"
        twins = {re.sub(word, name, path.stem.lower(), count=1) for name in NAMES}
        found = [file for file in others if file.stem.lower() in twins]
        if others and len(found) != 1:
            raise FeintError(
                f"{(found or others)[0]} might hold the labels of {path}; name their file with "
                "--label, or --label none."
            )
        labels = found[0] if found else None
    return _streamed(path, lambda: path.open("rb"), (lambda: labels.open("rb")) if labels else None)
