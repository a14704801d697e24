"""Checks inputs and labels, and cuts them into shards: the units of work of an audit."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from feint.data import unsupported
from feint.data.grid import Grid
from feint.data.source import Indices, Source, place_text
from feint.errors import FeintError, explained, shape_text

#: A shard holds this many inputs, or as many as fit in this many values.
_SHARD_INPUTS, _SHARD_VALUES = 1024, 10_000_000
Bounds = tuple[float, float]


class Shard(NamedTuple):
    """Inputs `x` (N × ...) that are attacked together, their labels and positions in the data."""

    indices: Tensor
    x: Tensor
    y: Tensor


def count(source: Source) -> int:
    """The number of inputs, by reading them all if nothing else can tell."""
    return sum(len(x) for x, _ in source.read(None)) if source.size is None else source.size


def shuffled(source: Source, limit: int | None, seed: int) -> Indices:
    """The positions of `limit` of the inputs, or of all, in a seeded random order."""
    return np.random.default_rng(seed).permutation(count(source))[:limit]


def sample(source: Source, limit: int | None, seed: int) -> Indices | None:
    """The ascending positions of `limit` inputs drawn at random, or None for all inputs."""
    return None if limit is None else np.sort(shuffled(source, limit, seed))


def shards(
    source: Source, rows: Indices | None, bounds: Bounds | None, dtype: torch.dtype
) -> Iterator[Shard]:
    """The inputs in shards whose size depends on shapes alone. There is at least one."""
    held: list[Shard] = []
    seen, waiting, shape = 0, 0, None
    for raw_x, raw_y in source.read(rows):
        if not len(raw_x):
            continue
        positions = torch.arange(seen, seen + len(raw_x))
        indices = positions if rows is None else torch.from_numpy(rows)[positions]
        x = as_inputs(as_tensor(raw_x), indices, bounds, dtype, source)
        if source.ragged and x.shape[1:] != shape:
            yield from [_join(held)] if waiting else []
            held, waiting, shape = [], 0, None
        if x.shape[1:] != (shape := shape or x.shape[1:]):
            raise FeintError(
                f"Input {int(indices[0])} has shape {shape_text(x.shape[1:])} but earlier ones "
                f"have {shape_text(shape)}; resize them all to one shape."
            )
        y = as_tensor(raw_y)
        if not source.masks:
            y = _as_rows(y) if source.multi_hot else as_labels(y, indices)
        held.append(Shard(indices, x, y))
        seen, waiting = seen + len(x), waiting + len(x)
        size = max(1, min(_SHARD_INPUTS, _SHARD_VALUES // math.prod(shape)))
        if waiting >= size:
            joined, waiting = _join(held), waiting % size
            whole = len(joined.x) - waiting
            held = [Shard(*(part[whole:].clone() for part in joined))]
            for at in range(0, whole, size):
                yield Shard(*(part[at : at + size] for part in joined))
    if not seen:
        raise FeintError("The data is empty; give at least one labelled input.")
    if waiting:
        yield _join(held)


def _join(parts: list[Shard]) -> Shard:
    return Shard(*(torch.cat(column) for column in zip(*parts, strict=True)))


def as_tensor(values: Any) -> Tensor:
    if isinstance(values, Tensor):
        return values.detach().cpu()
    with explained("The data does not hold plain numbers", "convert inputs and labels to numbers"):
        values = np.asarray(values)
        # A copy, since PyTorch takes neither read-only nor reversed nor big-endian arrays.
        return torch.from_numpy(values.astype(values.dtype.newbyteorder("="), order="C"))


def as_inputs(
    x: Tensor,
    indices: Tensor,
    bounds: Bounds | None,
    dtype: torch.dtype,
    source: Source | None = None,
) -> Tensor:
    """`x` (batch × ...) as floats within `bounds`. Errors name an input by `indices`.

    Values may be missing only if they come from a `source` that allows it.
    """
    if x.ndim < 2 or not x.numel() or x.is_complex():
        raise FeintError(
            f"The inputs are {x.dtype} of shape {tuple(x.shape)}; give real numbers, with one row "
            "of at least one value for each input."
        )
    floor, ceiling = bounds or (0.0, 1.0)
    if x.dtype == torch.uint8:
        return Grid(floor, ceiling, 255).values(x, dtype).contiguous()
    ids = x.ndim == 2 and not x.is_floating_point()
    x = x.to(dtype).contiguous()
    least, most = map(float, x.aminmax())
    if math.isfinite(most - least) and not (bounds and (least < floor or most > ceiling)):
        return x
    flat, shape = x.flatten(1), x.shape[1:]
    allowed = source is not None and source.missing and x.ndim <= 3
    for row, place in (flat.isinf() if allowed else ~flat.isfinite()).nonzero()[:1].tolist():
        index, lacking = int(indices[row]), bool(flat[row, place].isnan())
        if source is not None and lacking:
            raise FeintError(f"{source.lacks(index, place, shape)}; fill it in, or remove the row.")
        raise FeintError(
            f"Input {index} holds {'NaN' if lacking else 'infinity'} {place_text(place, shape)}; "
            "put a number in its place, or remove the input."
        )
    lowest = flat.nan_to_num(torch.inf).amin(1).double()
    highest = flat.nan_to_num(-torch.inf).amax(1).double()
    if bounds and (bad := (lowest < floor) | (highest > ceiling)).any():
        low, high = float(lowest.min()), float(highest.max())
        if ids and low >= 0 and high > 255:
            raise FeintError(
                f"The inputs are whole numbers up to {high:.0f}, like token ids, and Feint lacks "
                "attacks on text; give the embeddings as inputs, or for quantities their range "
                "with --range LOW HIGH."
            )
        if low >= 0 and 2 < high <= 255 and ceiling == 1:
            fix = "divide pixel values by 255" + " (Feint lacks attacks on token ids)" * ids
        elif low < -0.1 and floor == 0:
            fix = "if they are already normalised, say how with --normalised MEAN:STD"
        else:
            fix = "bring them into that range"
        raise FeintError(
            f"The inputs run from {low:.8g} to {high:.8g}, outside the range {floor:g} to "
            f"{ceiling:g} (first at input {int(indices[bad.cpu()][0])}); {fix}, or give the "
            "model's own range with --range LOW HIGH, and then --eps in those units too."
        )
    return x


def is_one_hot(y: Any) -> bool:
    """Whether an array or tensor of labels has a row for each input, with a single 1 among 0s."""
    rows = y.ndim == 2 and y.shape[1] > 1
    return bool(rows and ((y == 0) | (y == 1)).all() and (y.sum(1) == 1).all())


class SeveralLabels(FeintError):
    """An input is marked as of several classes at once."""


def _as_rows(y: Tensor) -> Tensor:
    """Multi-hot labels in one type, however they were stored. Positions of names stay whole."""
    return y.long() if y.ndim == 1 and not y.is_floating_point() else y.float()


def _not_classes(y: Tensor) -> FeintError:
    """The error for labels with several values for each input."""
    shape = shape_text(y.shape[1:])
    if y.squeeze(1).ndim > 2:
        return unsupported.segmentation(f"Each label has shape {shape}, like a mask")
    if ((y == 0) | (y == 1)).all():
        return (SeveralLabels if (y.sum(-1) > 1).any() else FeintError)(
            "Some labels mark several classes at once, or none; give one class for each input, or "
            "audit the model with --task multilabel."
        )
    return FeintError(
        f"Each label holds {shape} numbers and is not one-hot; give one class for each input, or "
        "for quantities give --tolerance, the most that an output may move."
    )


def as_labels(y: Tensor, indices: Tensor) -> Tensor:
    """Class numbers (batch), from numbers, a column of them or one-hot rows (batch × classes)."""
    if is_one_hot(y):
        return y.long().argmax(1)
    if y.numel() != len(y):
        raise _not_classes(y)
    values = y.flatten().double()
    if (bad := values.frac() != 0).any():
        raise FeintError(
            f"Input {int(indices[bad.cpu()][0])} has the label {float(values[bad][0]):g}; give "
            "whole class numbers. For a quantity give --tolerance, the most that it may move."
        )
    return values.long()


def labelled(
    shard: Shard, folder_classes: Sequence[int] | None, classes: int, values: Sequence[str] = ()
) -> Shard:
    """The shard with labels that are known to be among the model's classes.

    If `values` are given, a label is one of those rather than a position.
    """
    if values and folder_classes is None:
        place = {"False": "0", "True": "1"}
        known = {place.get(value, value): at for at, value in enumerate(values)}
        if odd := {str(label) for label in shard.y.tolist()} - known.keys():
            raise FeintError(
                f"The label {min(odd)} is not one of the model's classes, "
                f"{', '.join(values[:12])}; use those."
            )
        return shard._replace(y=torch.tensor([known[str(label)] for label in shard.y.tolist()]))
    y = shard.y if folder_classes is None else torch.tensor(folder_classes)[shard.y]
    if (bad := (y < 0) | (y >= classes)).any():
        raise FeintError(
            f"Input {int(shard.indices[bad][0])} has the label {int(y[bad][0])}, but the model's "
            f"classes run from 0 to {classes - 1}; number the labels as the model does, from 0, "
            "or for a quantity give --tolerance."
        )
    return shard._replace(y=y)
