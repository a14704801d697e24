"""Data with several inputs for each label, of which some may change and the rest are held."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from feint import limits
from feint.data.readers.batches import Parts, Style
from feint.data.shards import as_tensor
from feint.data.source import Chunk, Indices, Source
from feint.errors import FeintError, shape_text

#: An input with so many axes is taken for a picture.
_PICTURE_AXES = 3


def separate(x: Tensor, shapes: Mapping[str, Sequence[int]]) -> dict[str, Tensor]:
    """The inputs (each batch × its shape) that are joined in `x`, by name."""
    parts = x.flatten(1).split([math.prod(shape) for shape in shapes.values()], 1)
    return {
        name: part.reshape(len(x), *shapes[name]) for name, part in zip(shapes, parts, strict=True)
    }


def _joined(parts: Sequence[Tensor]) -> Tensor:
    if len(parts) == 1 and parts[0].ndim > 1:
        return parts[0]
    if len(parts) > 1 and any(part.dtype == torch.uint8 for part in parts):
        raise FeintError("Inputs that change together cannot be uint8; give them as floats.")
    return torch.cat([part.reshape(len(part), -1) for part in parts], 1)


@dataclass(frozen=True)
class Layout:
    """A model's inputs. The search sees those that may change as one: alone, or flat and joined."""

    #: The shape of one row of each input, in the order in which the model takes them.
    shapes: Mapping[str, tuple[int, ...]]
    free: Mapping[str, tuple[int, ...]]
    style: Style

    @property
    def held(self) -> list[str]:
        return [name for name in self.shapes if name not in self.free]

    @property
    def pictures(self) -> list[str]:
        """The free inputs that a normalisation is meant for: pictures, or all if none is one."""
        found = [name for name, shape in self.shapes.items() if len(shape) >= _PICTURE_AXES]
        return [name for name in self.free if name in found or not found]

    def on_pictures(self, step: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        """The joined inputs `x` (batch × ...), with `step` done to the `pictures` among them."""
        parts = separate(x, self.free).items()
        return _joined([step(part) if name in self.pictures else part for name, part in parts])

    def __str__(self) -> str:
        return ", ".join(
            f"{name} ({shape_text(shape) or 1})" for name, shape in self.shapes.items()
        )


@dataclass
class SeveralInputs:
    """A source whose chunks are `Parts`, as one of the free inputs and a table of the held ones."""

    parts: Source
    layout: Layout
    #: After `hold`: the ascending positions that are audited, and the held inputs of each.
    rows: Tensor | None = None
    table: Mapping[str, Tensor] | None = None

    @classmethod
    def of(cls, source: Source, perturb: Sequence[str]) -> SeveralInputs | None:
        """None if the source has one input. `perturb` holds names, or positions from 0."""
        first = next(iter(source.read(None)), (None,))[0]
        if not isinstance(first, Parts):
            return None
        shapes = {name: tuple(one.shape[1:]) for name, one in first.arrays.items()}
        known = {str(at): name for at, name in enumerate(shapes)} | {name: name for name in shapes}
        if unknown := [name for name in perturb if name not in known]:
            raise FeintError(
                f"The model's inputs are {', '.join(shapes)}, and not {unknown[0]}; name some of "
                "them with --perturb."
            )
        free = {name: shapes[name] for name in shapes if name in map(known.get, perturb)}
        for name in free:
            values = as_tensor(first.arrays[name])
            if not values.is_floating_point() and values.dtype != torch.uint8:
                raise FeintError(
                    f"The input {name} holds whole numbers, which can only be held; leave it out "
                    "of --perturb, or if it is a quantity, give it as floats."
                )
        return cls(source, Layout(shapes, free, first.style))

    def free(self) -> Source:
        """The inputs that may change, and their labels."""

        def read(rows: Indices | None) -> Iterator[Chunk]:
            done = 0
            for arrays, y in self._read(rows):
                positions = torch.arange(done, done := done + len(y))
                self._check(
                    arrays, positions if rows is None else torch.from_numpy(rows)[positions]
                )
                yield _joined([arrays[name] for name in self.layout.free]), y

        return replace(self.parts, read=read)

    def hold(self, rows: Indices | None) -> None:
        """Read the held inputs at these ascending positions, or at all, into memory."""
        columns: dict[str, list[Tensor]] = {name: [] for name in self.layout.held}
        count = size = 0
        for arrays, y in self._read(rows) if columns else ():
            for name, column in columns.items():
                column.append(arrays[name].clone())
                size += column[-1].nbytes
            count += len(y)
            limits.require("The held inputs", size, limits.IN_MEMORY_BYTES)
        self.table = {name: torch.cat(column) for name, column in columns.items()}
        self.rows = torch.arange(count) if rows is None else torch.from_numpy(rows)

    def _read(self, rows: Indices | None) -> Iterator[tuple[dict[str, Tensor], Tensor]]:
        for parts, y in self.parts.read(rows):
            arrays = {name: as_tensor(one) for name, one in getattr(parts, "arrays", {}).items()}
            if {name: one.shape[1:] for name, one in arrays.items()} != self.layout.shapes:
                raise FeintError(
                    f"The first inputs are {self.layout}, but later ones differ; pad each input to "
                    "one shape."
                )
            yield arrays, y

    def _check(self, arrays: Mapping[str, Tensor], positions: Tensor) -> None:
        """An input must never meet the held inputs of another row."""
        if self.rows is None or not self.table:
            return
        places = torch.searchsorted(self.rows, positions).clamp_(max=len(self.rows) - 1)
        known = self.rows[places] == positions
        for name, column in self.table.items():
            if not torch.allclose(column[places[known]], arrays[name][known], 0, 0, equal_nan=True):
                raise FeintError(
                    f"The input {name} differs each time that the data is read; turn off any "
                    "shuffling and augmentation inside the data set."
                )
