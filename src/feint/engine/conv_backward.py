"""A quicker backward pass for convolutions with few input channels.

CPU kernels vectorise that pass over the input channels, so with 1 or 3 of them most lanes idle,
and a first layer can cost more than the rest of a small network. The same gradient is an ordinary
convolution with an output channel for each place in a small tile, followed by a pixel shuffle.
"""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def suits(module: nn.Module) -> bool:
    """Whether `FastBackwardConv` can stand in for this module, and gains by it."""
    return (
        type(module) is nn.Conv2d
        and module.in_channels <= (16 if module.stride[0] > 1 else 3)
        and module.stride[0] == module.stride[1] <= min(module.kernel_size) > 1
        and (module.groups, module.dilation, module.padding_mode) == (1, (1, 1), "zeros")
        and not isinstance(module.padding, str)
    )


class FastBackwardConv(nn.Module):
    """A frozen `nn.Conv2d` with the same outputs and the same gradient for its input."""

    transposed: Tensor

    def __init__(self, conv: nn.Conv2d) -> None:
        super().__init__()
        self.conv = conv
        stride = conv.stride[0]
        #: How many of the gradient's places a side go into one tile.
        self.step = step = 1 if stride > 1 else 4 if conv.in_channels == 1 else 2
        if stride > 1:  # each place in a tile is reached by its own share of the kernel
            rows, columns = (-k % stride for k in conv.kernel_size)
            phases = F.pixel_unshuffle(F.pad(conv.weight, (0, columns, 0, rows)), stride)
        else:  # each is reached by all of it, shifted
            places = [(i, j) for i in range(step) for j in range(step)]
            shifted = [F.pad(conv.weight, (step - 1 - j, j, step - 1 - i, i)) for i, j in places]
            phases = torch.stack(shifted, 2).flatten(1, 2)
        self.register_buffer("transposed", phases.flip(2, 3).transpose(0, 1).contiguous())

    def forward(self, x: Tensor) -> Tensor:
        return _Convolve.apply(x, self)


class _Convolve(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, layer: FastBackwardConv) -> Tensor:
        ctx.layer, ctx.size = layer, x.shape[2:]
        return layer.conv(x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        conv, weight, step = ctx.layer.conv, ctx.layer.transposed, ctx.layer.step
        phases = F.conv2d(gradient, weight, stride=step, padding=[k - 1 for k in weight.shape[2:]])
        full = F.pixel_shuffle(phases, step * conv.stride[0])
        (top, left), (height, width) = (pad + step - 1 for pad in conv.padding), ctx.size
        # Cuts the padding off, and adds zeros for any last rows that the stride never reached.
        edges = (-left, width + left - full.shape[3], -top, height + top - full.shape[2])
        return F.pad(full, edges), None
