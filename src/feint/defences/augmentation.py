"""Data augmentation: shifts, crops and mirror images of a batch of pictures."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from feint.threats.lp import channel_axis


def is_pictures(x: Tensor) -> bool:
    return x.ndim == 4 and x.shape[2] >= 16


def mirrored(x: Tensor) -> Tensor:
    return x.flip(3 if channel_axis(x.shape[1:]) == 0 else 2)


def zoomed(x: Tensor) -> Tensor:
    """The pictures, with the first half mirrored and zoomed in on."""
    axis, half, zoom = channel_axis(x.shape[1:]) + 1, len(x) // 2, 0.6 + 0.4 * float(torch.rand(()))
    planes = x.clone().movedim(axis, 1)
    crop = planes[:half]
    for side, n in enumerate(planes.shape[2:], 2):
        crop = crop.narrow(side, int(float(torch.rand(())) * (1 - zoom) * n), round(zoom * n))
    planes[:half] = F.interpolate(crop.flip(3), planes.shape[2:], mode="bilinear")
    return planes.movedim(1, axis)


class RandomShift:
    """Rolls each picture by up to a fourteenth of its side, and if `mirror`, flips every other."""

    def __init__(self, x: Tensor, mirror: bool, generator: torch.Generator) -> None:
        self._axis = channel_axis(x.shape[1:]) + 1
        count, channels, height, width = x.movedim(self._axis, 1).shape
        most = round(min(height, width) / 14)
        moves = torch.randint(-most, most + 1, (2, count, 1), generator=generator, device=x.device)
        down, across = (
            (torch.arange(n, device=x.device) + move) % n
            for n, move in zip((height, width), moves, strict=True)
        )
        if mirror:
            across[::2] = across[::2].flip(1)
        sources = down[:, :, None] * width + across[:, None]
        self._sources = sources.view(count, 1, -1).expand(-1, channels, -1)

    def __call__(self, x: Tensor, undo: bool = False) -> Tensor:
        planes = x.movedim(self._axis, 1)
        flat = planes.flatten(2)
        if undo:
            moved = torch.empty_like(flat).scatter_(2, self._sources, flat)
        else:
            moved = flat.gather(2, self._sources)
        return moved.view(planes.shape).movedim(1, self._axis).contiguous()
