"""`Source`: the one interface that every reader of data returns."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Indices = NDArray[np.int64]
#: Some inputs and their labels, as arrays or tensors, not yet checked.
Chunk = tuple[Any, Any]
#: About how many bytes of inputs a reader holds at a time.
CHUNK_BYTES = 2**22


class Object(NamedTuple):
    """A box as left, top, right and bottom, from 0 to 1, and its category."""

    box: tuple[float, float, float, float]
    number: int
    name: str


@dataclass
class Source:
    """Labelled inputs that can be read a chunk at a time, more than once."""

    name: str
    #: The number of inputs, unless only reading them all can tell.
    size: int | None
    #: Yields the inputs at the given ascending positions, or all of them.
    read: Callable[[Indices | None], Iterator[Chunk]]
    #: Whether reading is cheap enough to check every input before the search begins.
    cheap: bool = False
    #: If false, every label is a placeholder.
    labelled: bool = True
    #: If given, labels are positions in this list of names, not yet the model's classes.
    folders: Sequence[str] | None = None
    files: Sequence[str] | None = None
    class_names: Sequence[str] | None = None
    #: Whether inputs may differ in shape.
    ragged: bool = False
    #: Whether each label is a mask: a class for each pixel, as H × W.
    masks: bool = False
    #: For sound, the samples in a second.
    rate: int | None = None
    #: For a detector, each picture's labelled objects.
    objects: Sequence[Sequence[Object]] | None = None

    #: Whether an input may have several labels, so that a row of them stays as it is. `folders`
    #: then name the row's columns, or else are cells that may each join several names.
    multi_hot: bool = False

    #: Whether rows and series may have missing values, as NaN.
    missing: bool = False
    #: For a table, what messages call its rows and its columns.
    row_names: Sequence[Any] | None = None
    column_names: Sequence[str] | None = None

    def lacks(self, index: int, place: int, shape: Sequence[int]) -> str:
        """Says that an input of this shape has no value at a `place`, which is counted flat."""
        if self.row_names is not None and self.column_names is not None:
            return f"Row {self.row_names[index]} has no value for {self.column_names[place]}"
        return f"Input {index} has a missing value (NaN) {place_text(place, shape)}"

    def unlabelled(self) -> Source:
        """The same inputs, with every label replaced by the placeholder 0."""

        def read(rows: Indices | None) -> Iterator[Chunk]:
            return ((x, np.zeros(len(x), int)) for x, _ in self.read(rows))

        return replace(self, read=read, labelled=False, masks=False, folders=None)


def place_text(place: int, shape: Sequence[int]) -> str:
    """Where a value is in an input of this shape, from its flat position."""
    axes = [int(at) for at in np.unravel_index(place, shape)]
    return f"in column {place}" if len(shape) == 1 else f"at {axes}"


def pick(chunks: Iterator[Chunk], rows: Indices | None) -> Iterator[Chunk]:
    """The inputs at `rows`, from chunks that can only be read in order."""
    start = 0
    for x, y in chunks:
        if rows is None:
            yield x, y
            continue
        begin, end = np.searchsorted(rows, [start, start + len(x)])
        if end > begin:
            yield x[rows[begin:end] - start], y[rows[begin:end] - start]
        start += len(x)
