"""The linear maps between a network's layers. Values are flat: batch × values."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor

from feint.certify.rows import Pair, Rows, Window
from feint.graph import transposed


class Map(ABC):
    """A matrix, which need not be stored as one."""

    @abstractmethod
    def __call__(self, x: Tensor) -> Tensor:
        """Its product with each row of `x`."""

    @property
    @abstractmethod
    def absolute(self) -> Map:
        """The matrix of its entries' sizes, or of larger ones."""

    @abstractmethod
    def pull(self, rows: Rows) -> Rows:
        """Linear functions of its outputs, as functions of its inputs."""


@dataclass(frozen=True)
class Scale(Map):
    """Multiplies by one number, or by one for each value."""

    factor: Tensor | float = 1.0

    def __call__(self, x: Tensor) -> Tensor:
        return x if isinstance(self.factor, float) and self.factor == 1 else x * self.factor

    @cached_property
    def absolute(self) -> Map:
        return Scale(self.factor.abs() if isinstance(self.factor, Tensor) else abs(self.factor))

    def pull(self, rows: Rows) -> Rows:
        if rows.window is None or isinstance(self.factor, float):
            return replace(rows, values=self(rows.values))
        anywhere = torch.zeros_like(rows.window.places.inputs)
        return rows.holding(rows.values * rows.window.take(self.factor[None, None], anywhere))


@dataclass(frozen=True)
class Dense(Map):
    """A linear layer's weight (outputs × inputs), on each run of so many inputs."""

    weight: Tensor

    def __call__(self, x: Tensor) -> Tensor:
        return F.linear(x.reshape(-1, self.weight.shape[1]), self.weight).view(len(x), -1)

    @cached_property
    def absolute(self) -> Map:
        return Dense(self.weight.abs())

    def pull(self, rows: Rows) -> Rows:
        values = rows.dense().values
        pulled = values.reshape(-1, len(self.weight)) @ self.weight
        return Rows(pulled.view(*values.shape[:2], -1), rows.inputs)


@dataclass(frozen=True)
class Convolution(Map):
    """A convolution from pictures of one shape (channels, height, width) to those of another."""

    weight: Tensor
    source: tuple[int, ...]
    shape: tuple[int, ...]
    stride: Pair = (1, 1)
    #: Zeros above and to the left. Those on the other sides follow from the shapes.
    padding: Pair = (0, 0)
    dilation: Pair = (1, 1)
    groups: int = 1

    def _field(self, size: Sequence[int]) -> Pair:
        """The height and width of what outputs of this height and width read."""
        sides = zip(size, self.stride, self.weight.shape[2:], self.dilation, strict=True)
        height, width = ((n - 1) * stride + (k - 1) * gap + 1 for n, stride, k, gap in sides)
        return height, width

    def __call__(self, x: Tensor) -> Tensor:
        x, (top, left) = x.reshape(-1, *self.source), self.padding
        height, width = self._field(self.shape[1:])
        below, right = height - top - self.source[1], width - left - self.source[2]
        padding = self.padding
        if not (0 <= top - below < self.stride[0] and 0 <= left - right < self.stride[1]):
            x, padding = F.pad(x, (left, right, top, below)), (0, 0)
        settings = self.stride, padding, self.dilation, self.groups
        return F.conv2d(x, self.weight, None, *settings).flatten(1)

    @cached_property
    def absolute(self) -> Map:
        return replace(self, weight=self.weight.abs())

    @cached_property
    def _tiled(self) -> Tensor | None:
        plain = self.weight.is_cpu and (self.groups, self.dilation) == (1, (1, 1))
        thin = plain and transposed.is_thin(self.weight, self.stride)
        return transposed.tiled_kernel(self.weight, self.stride[0]) if thin else None

    def _transposed(self, pictures: Tensor, padding: Pair, shape: Sequence[int]) -> Tensor:
        if self._tiled is not None:
            return transposed.transposed(pictures, self._tiled, self.stride[0], padding, shape)
        full = F.conv_transpose2d(
            pictures, self.weight, None, self.stride, groups=self.groups, dilation=self.dilation
        )
        return transposed.cropped(full, padding, shape)

    def pull(self, rows: Rows) -> Rows:
        window, lead = rows.window, rows.values.shape[:2]
        if window is None or window.shape != self.shape:
            pictures = rows.dense().values.reshape(-1, *self.shape)
            pulled = self._transposed(pictures, self.padding, self.source)
            return Rows(pulled.reshape(*lead, -1), rows.inputs)
        size, pictures = self._field(window.size), rows.pictures()
        if (window.size, self.groups, self.dilation) == ((1, 1), 1, (1, 1)):
            pulled = pictures.flatten(1) @ self.weight.flatten(1)
        else:
            pulled = self._transposed(pictures, (0, 0), (self.source[0], *size))
        (down, across), (top, left) = self.stride, self.padding
        stride = window.stride[0] * down, window.stride[1] * across
        offset = window.offset[0] * down + top, window.offset[1] * across + left
        wider = Window(window.places, self.source, size, stride, offset)
        found = Rows(pulled.reshape(*lead, -1), rows.inputs, wider, spills=True)
        return found.dense() if math.prod(size) > math.prod(self.source[1:]) else found


@dataclass(frozen=True)
class Operator(Map):
    """Any other linear function of one input's values, which have this `shape`."""

    function: Callable[[Tensor], Tensor]
    shape: torch.Size
    #: The same with the sizes of its weights, unless none is below zero.
    unsigned: Callable[[Tensor], Tensor] | None = None

    def __call__(self, x: Tensor) -> Tensor:
        return torch.vmap(self.function)(x.reshape(len(x), *self.shape)).reshape(len(x), -1)

    @cached_property
    def absolute(self) -> Map:
        return Operator(self.unsigned or self.function, self.shape)

    def pull(self, rows: Rows) -> Rows:
        values = rows.dense().values
        flat = values.flatten(0, 1)
        with torch.enable_grad():
            x = flat.new_zeros(len(flat), self.shape.numel(), requires_grad=True)
            (pulled,) = torch.autograd.grad(self(x), x, flat, create_graph=flat.requires_grad)
        return Rows(pulled.reshape(*values.shape[:2], -1), rows.inputs)
