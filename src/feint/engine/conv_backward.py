"""A convolution with few input channels, whose backward pass is `graph/transposed.py`'s."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from feint.graph.transposed import is_thin, tiled_kernel, transposed

#: With fewer places than this in all of a batch's pictures, PyTorch's own backward pass is quicker.
_FEWEST_PLACES = 6000


def suits(module: nn.Module) -> bool:
    """Whether `FastBackwardConv` can stand in for this module, and gains by it."""
    return (
        type(module) is nn.Conv2d
        and is_thin(module.weight, module.stride)
        and (module.groups, module.dilation, module.padding_mode) == (1, (1, 1), "zeros")
        and not isinstance(module.padding, str)
    )


class FastBackwardConv(nn.Module):
    """A frozen `nn.Conv2d` with the same outputs and the same gradient for its input."""

    kernel: Tensor

    def __init__(self, conv: nn.Conv2d) -> None:
        super().__init__()
        self.conv = conv
        self.register_buffer("kernel", tiled_kernel(conv.weight, conv.stride[0]))

    def forward(self, x: Tensor) -> Tensor:
        if x.requires_grad and x.numel() >= _FEWEST_PLACES * self.conv.in_channels:
            return _Convolve.apply(x, self)
        return self.conv(x)


class _Convolve(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, layer: FastBackwardConv) -> Tensor:
        ctx.layer, ctx.shape = layer, x.shape[1:]
        return layer.conv(x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        conv = ctx.layer.conv
        return transposed(gradient, ctx.layer.kernel, conv.stride[0], conv.padding, ctx.shape), None
