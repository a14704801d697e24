"""Rotation, shift and scale, which together are one resampling about the picture's centre.

A pose is batch × 4: degrees anticlockwise, pixels to the right, pixels down, and the share by
which the picture grows. As in torchvision's `affine`, the shift is neither turned nor scaled.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from feint.threats.transforms.change import (
    FINEST_MOVE,
    Change,
    Parameter,
    signs,
    with_gradient_of,
)

POSE = ("rotate", "shift_x", "shift_y", "scale")
#: What comes in at the borders: a grey from 0 to 1, and `grid_sample`'s padding.
FILLS = {
    "black": (0.0, "zeros"),
    "white": (1.0, "zeros"),
    "grey": (0.5, "zeros"),
    "edge": (0.0, "border"),
    "reflect": (0.0, "reflection"),
}
#: Pixels added to a mask's shift, so that all its labels round one way at half a pixel.
_TIE_BREAK = 1e-3


class _BothWays(Change):
    geometric = True

    def parameters(self, limit: float) -> tuple[Parameter, ...]:
        return tuple(Parameter(name, -limit, limit) for name in POSE if name.startswith(self.name))

    def at_limit(self, limit: float, draws: Tensor) -> Tensor:
        return limit * signs(draws[:, :1])


class Rotate(_BothWays):
    name, title, unit = "rotate", "Rotation", "degrees"
    aliases = ("rot", "angle", "tilt", "turn")
    wording = "rotation by up to {}"
    levels = (5.0, 10.0, 20.0, 30.0, 45.0)
    most = 180.0

    def finest(self, limit: float, height: int, width: int) -> tuple[float, ...]:
        return (math.degrees(FINEST_MOVE / (math.hypot(height, width) / 2)),)

    def values_text(self, values: Sequence[float]) -> str:
        way = "anticlockwise" if values[0] > 0 else "clockwise"
        return f"rotation {self.text(abs(values[0]))} {way}"


class Shift(_BothWays):
    name, title, unit = "shift", "Shift", "pixels"
    aliases = ("translate", "translation", "move")
    wording = "a shift of up to {} on each axis"
    levels = (8.0, 16.0, 24.0, 32.0, 48.0)

    def strengths(self, height: int, width: int) -> tuple[float, ...]:
        """Whole pixels, which blur nothing, unless the picture is too small for five of them."""
        exact = super().strengths(height, width)
        whole = tuple(float(round(amount)) for amount in exact)
        return whole if len({0.0, *whole}) > len(whole) else exact

    def finest(self, limit: float, height: int, width: int) -> tuple[float, ...]:
        return FINEST_MOVE, FINEST_MOVE

    def at_limit(self, limit: float, draws: Tensor) -> Tensor:
        """Left, right, up or down."""
        return super().at_limit(limit, draws) * F.one_hot((2 * draws[:, 1]).long(), 2)

    def values_text(self, values: Sequence[float]) -> str:
        ways = zip(values, [("left", "right"), ("up", "down")], strict=True)
        moves = [f"{self.text(abs(by))} {way[by > 0]}" for by, way in ways if by]
        return f"shift {' and '.join(moves)}"


class Scale(_BothWays):
    name, title = "scale", "Scale"
    aliases = ("zoom", "scaling")
    wording = "a change of scale by up to {}"
    levels = (0.1, 0.2, 0.3, 0.4, 0.5)
    reaches_most = False

    def finest(self, limit: float, height: int, width: int) -> tuple[float, ...]:
        return (FINEST_MOVE / (math.hypot(height, width) / 2),)

    def values_text(self, values: Sequence[float]) -> str:
        return f"{self.text(abs(values[0]))} {'larger' if values[0] > 0 else 'smaller'}"


def matrices(pose: Tensor, height: int, width: int) -> Tensor:
    """Where each pose takes a point (x, y, 1): batch × 2 × 3.

    The picture reaches from (0, 0) at its top left corner to (width, height), as boxes do.
    """
    degrees, right, down, growth = pose.unbind(1)
    cos, sin = degrees.deg2rad().cos() * (1 + growth), degrees.deg2rad().sin() * (1 + growth)
    x, y = width / 2, height / 2
    rows = cos, sin, x - cos * x - sin * y + right, -sin, cos, y + sin * x - cos * y + down
    return torch.stack(rows, 1).view(-1, 2, 3)


def _sources(pose: Tensor, height: int, width: int) -> Tensor:
    """Where each pixel comes from, as `grid_sample` wants it: batch × H × W × 2."""
    degrees, right, down, growth = pose.T[..., None]
    cos, sin = degrees.deg2rad().cos() / (1 + growth), degrees.deg2rad().sin() / (1 + growth)
    x, y = (
        torch.arange(n, dtype=pose.dtype, device=pose.device) - (n - 1) / 2 - shift
        for n, shift in ((width, right), (height, down))
    )
    across = torch.stack([cos * (2 / width), sin * (2 / height)], 1) * x[:, None]
    along = torch.stack([sin * (-2 / width), cos * (2 / height)], 1) * y[:, None]
    return (across[:, :, None] + along[..., None]).permute(0, 2, 3, 1)


def _sampled(x: Tensor, pose: Tensor, mode: str, fill: float, padding: str) -> Tensor:
    grid = _sources(pose, *x.shape[2:])
    if padding != "zeros" or fill == 0:
        return F.grid_sample(x, grid, mode, padding, align_corners=False)
    with_outline = F.pad(x, (0, 0, 0, 0, 0, 1), value=1.0)
    seen = F.grid_sample(with_outline, grid, mode, padding, align_corners=False)
    return seen[:, :-1] + fill * (1 - seen[:, -1:])


def warp(x: Tensor, pose: Tensor, fill: float, padding: str) -> Tensor:
    """Pictures in these poses, resampled bilinearly. Shifts by whole pixels copy values exactly."""
    moved = _sampled(x, pose, "bilinear", fill, padding)
    plain = (pose[:, 0] == 0) & (pose[:, 3] == 0) & (pose == pose.round()).all(1)
    if len(rows := plain.nonzero()[:, 0]):
        copied = _sampled(x[rows], pose[rows], "nearest", fill, padding)
        moved[rows] = with_gradient_of(copied, moved[rows])
    return moved


def warp_labels(masks: Tensor, pose: Tensor, fill: int) -> Tensor:
    """Labels (batch × H × W) in these poses, by nearest neighbour, with `fill` where none lands."""
    pose = pose.detach().to(masks.device, torch.float32)
    pose = pose + pose.new_tensor([0, _TIE_BREAK, _TIE_BREAK, 0])
    return _sampled(masks[:, None].float(), pose, "nearest", fill, "zeros")[:, 0].to(masks.dtype)
