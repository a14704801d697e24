"""Linear functions of one layer's values, as a backward pass carries them towards the input."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

Pair = tuple[int, int]


class Places(NamedTuple):
    """Where in a convolution's output each group of rows began."""

    #: The input, and the two coordinates, of each different place.
    inputs: Tensor
    y: Tensor
    x: Tensor
    #: For each group, which of those it has.
    owners: Tensor
    #: The height and width of that output.
    grid: Pair


@dataclass(frozen=True)
class Window:
    """The receptive field, in a layer of this `shape` (channels, height, width), of each place.

    It has this `size`, and its corner is at `place * stride - offset`, perhaps in the padding.
    """

    places: Places
    shape: tuple[int, ...]
    size: Pair = (1, 1)
    stride: Pair = (1, 1)
    offset: Pair = (0, 0)

    def take(self, table: Tensor, inputs: Tensor, outside: float = 0) -> Tensor:
        """From inputs × K × the layer's values, groups × K × the window's."""
        places, edges = self.places, list[int]()
        for axis in (1, 0):
            end = (places.grid[axis] - 1) * self.stride[axis] + self.size[axis] - self.offset[axis]
            edges += [self.offset[axis], max(0, end - self.shape[axis + 1])]
        padded = F.pad(table.reshape(len(table), -1, *self.shape[1:]), edges, value=outside)
        for axis in (0, 1):
            padded = padded.unfold(2 + axis, self.size[axis], self.stride[axis])
        found = padded[inputs, :, places.y, places.x]
        return found.reshape(len(found), table.shape[1], -1).index_select(0, places.owners)

    def cells(self) -> Tensor:
        """Groups × the window's values: their positions in the layer, or one past its end."""
        count = math.prod(self.shape)
        every = torch.arange(count, device=self.places.y.device)
        return self.take(every[None, None], torch.zeros_like(self.places.y), count)[:, 0]


@dataclass(frozen=True)
class Rows:
    """Coefficients as groups × rows × values. All rows of a group are of one input.

    The rows of a convolution's neurons hold only a `window` of the layer, and are zero elsewhere.
    """

    values: Tensor
    #: Each group's input.
    inputs: Tensor
    window: Window | None = None
    #: Whether the window may hold coefficients for the padding, which do not count.
    spills: bool = False

    @classmethod
    def of_neurons(
        cls, shape: Sequence[int], inputs: Tensor, neurons: Tensor, signs: Tensor
    ) -> Rows:
        """A group for each neuron of a layer of pictures, with a row for each of its `signs`.

        It is quickest if neurons of one input and place follow one another.
        """
        channels, height, width = shape
        area = height * width
        keys, owners = (inputs * area + neurons % area).unique_consecutive(return_inverse=True)
        places = Places(keys // area, keys % area // width, keys % width, owners, (height, width))
        values = signs.new_zeros(*signs.shape, channels)
        values.scatter_(
            2, (neurons // area).view(-1, 1, 1).expand(*signs.shape, 1), signs[..., None]
        )
        return cls(values, inputs, Window(places, tuple(shape)))

    def take(self, table: Tensor) -> Tensor:
        """From inputs × K × the layer's values, groups × K × those that the rows hold."""
        if self.window is not None:
            return self.window.take(table, self.window.places.inputs)
        return table if len(table) == 1 else table.index_select(0, self.inputs)

    def holding(self, values: Tensor) -> Rows:
        """These rows with other values, which are zero in the padding."""
        return Rows(values, self.inputs, self.window)

    def pictures(self) -> Tensor:
        """The values in the window, as (groups · rows) × channels × height × width."""
        assert self.window is not None
        values = self.values
        if self.spills:
            ones = values.new_ones(1, 1, math.prod(self.window.shape))
            values = values * self.window.take(ones, torch.zeros_like(self.window.places.y))
        return values.reshape(-1, self.window.shape[0], *self.window.size)

    def dense(self) -> Rows:
        """The same rows with a coefficient for each of the layer's values."""
        if self.window is None:
            return self
        full = self.values.new_zeros(*self.values.shape[:2], math.prod(self.window.shape) + 1)
        full.scatter_(2, self.window.cells()[:, None].expand_as(self.values), self.values)
        return Rows(full[..., :-1], self.inputs)

    def __add__(self, other: Rows) -> Rows:
        ours, theirs = self.window, other.window
        if not ours or not theirs or (ours.shape, ours.stride) != (theirs.shape, theirs.stride):
            return Rows(self.dense().values + other.dense().values, self.inputs)
        top, left = map(max, ours.offset, theirs.offset)
        height = top + max(one.size[0] - one.offset[0] for one in (ours, theirs))
        width = left + max(one.size[1] - one.offset[1] for one in (ours, theirs))
        total = self.values.new_zeros(*self.values.shape[:2], ours.shape[0], height, width)
        for values, one in ((self.values, ours), (other.values, theirs)):
            y, x = top - one.offset[0], left - one.offset[1]
            total[..., y : y + one.size[0], x : x + one.size[1]] += values.unflatten(
                2, (-1, *one.size)
            )
        window = replace(ours, size=(height, width), offset=(top, left))
        return Rows(total.flatten(2), self.inputs, window, self.spills or other.spills)


def dot(values: Tensor, weights: Tensor) -> Tensor:
    """Groups × rows, from groups × rows × values and groups × values."""
    return (weights[:, None] @ values.mT)[:, 0]  # several times as quick as `values @ weights`
