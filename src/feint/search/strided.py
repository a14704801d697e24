"""A quicker backward pass for strided convolutions with few input channels.

CPU kernels vectorise that pass over the input channels, so with 1 or 3 of them most lanes idle,
and a first layer can cost more than the rest of a small network. The same gradient is an ordinary
convolution with stride² times as many output channels, followed by a pixel shuffle (Shi et al.,
"Is the deconvolution layer the same as a convolutional layer?", 2016).
"""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_FEW_CHANNELS = 16


def suits(module: nn.Module) -> bool:
    """Whether `StridedConv` can stand in for this module, and gains by it."""
    return (
        type(module) is nn.Conv2d
        and module.in_channels <= _FEW_CHANNELS
        and 1 < module.stride[0] == module.stride[1] <= min(module.kernel_size)
        and (module.groups, module.dilation, module.padding_mode) == (1, (1, 1), "zeros")
    )


class StridedConv(nn.Module):
    """A frozen `nn.Conv2d` with the same outputs and the same gradient for its input."""

    transposed: Tensor

    def __init__(self, conv: nn.Conv2d) -> None:
        super().__init__()
        self.conv = conv
        stride = conv.stride[0]
        rows, columns = (-k % stride for k in conv.kernel_size)
        phases = F.pixel_unshuffle(F.pad(conv.weight, (0, columns, 0, rows)), stride)
        self.register_buffer("transposed", phases.flip(2, 3).transpose(0, 1).contiguous())

    def forward(self, x: Tensor) -> Tensor:
        return _Pass.apply(x, self)


class _Pass(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, layer: StridedConv) -> Tensor:
        ctx.layer, ctx.size = layer, x.shape[2:]
        return layer.conv(x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        conv, weight = ctx.layer.conv, ctx.layer.transposed
        phases = F.conv2d(gradient, weight, padding=[k - 1 for k in weight.shape[2:]])
        full = F.pixel_shuffle(phases, conv.stride[0])
        (top, left), (height, width) = conv.padding, ctx.size
        # Cuts the padding off, and adds zeros for any last rows that the stride never reached.
        edges = (-left, width + left - full.shape[3], -top, height + top - full.shape[2])
        return F.pad(full, edges), None
