"""What storing a picture loses: resolution, and the detail that JPEG drops."""

from __future__ import annotations

import io
from collections.abc import Sequence

import numpy as np
import torch
from PIL import Image
from PIL.JpegImagePlugin import JpegImageFile
from torch import Tensor

from feint.threats.transforms.change import Appearance, Parameter, Setting, with_gradient_of

#: The quality that stands for no compression, since even 100 loses something.
_UNCOMPRESSED = 101
#: Added to a number of pixels before it is rounded down, so that 60% of 30 is 18 in any precision.
_SLACK = 1e-3
#: Added to a grey level before it is rounded down. Averages often lie at exactly half a level, and
#: must round one way on every device, since JPEG makes much of one level.
_OVER_HALF = 0.513


def _cells(length: int, count: int, device: torch.device) -> Tensor:
    """For each of `length` pixels, which of `count` equal cells holds its centre."""
    return (2 * torch.arange(length, device=device) + 1) * count // (2 * length)


def _cell_means(x: Tensor, cells: Tensor, count: int) -> Tensor:
    """The mean of the rows in each cell: batch × C × count × W."""
    sizes = cells.bincount(minlength=count)[:, None]
    return x.new_zeros(*x.shape[:2], count, x.shape[3]).index_add_(2, cells, x).div_(sizes)


def _pixelated(x: Tensor, height: int, width: int) -> Tensor:
    """Pictures averaged down to this size, and blown up again by repeating pixels."""
    rows, columns = _cells(x.shape[2], height, x.device), _cells(x.shape[3], width, x.device)
    small = _cell_means(_cell_means(x, rows, height).mT.contiguous(), columns, width)
    return small.index_select(2, columns).mT.contiguous().index_select(2, rows)


class Resolution(Appearance):
    """The limit is the lowest share of the pixels that is kept on each axis."""

    name, title = "resolution", "Low resolution"
    aliases = ("pixelate", "pixelation", "downsample", "downscale", "lowres")
    wording = "resolution down to {}"
    levels = (0.6, 0.5, 0.4, 0.3, 0.25)
    reaches_most = False

    def parameters(self, limit: float) -> tuple[Parameter, ...]:
        return (Parameter(self.name, limit, 1.0, 1.0),)

    def finest(self, limit: float, height: int, width: int) -> tuple[float, ...]:
        return (1 / max(height, width),)

    def values_text(self, values: Sequence[float]) -> str:
        return f"resolution {self.text(values[0])}"

    def apply(self, x: Tensor, values: Tensor, setting: Setting) -> Tensor:
        sizes = (values.detach().cpu().double() * torch.tensor(x.shape[2:]) + _SLACK).long()
        distinct, groups = sizes.clamp(min=1).unique(dim=0, return_inverse=True)
        if len(distinct) == 1:
            return _pixelated(x, *distinct[0].tolist())
        changed = torch.empty_like(x)
        for group, size in enumerate(distinct.tolist()):
            rows = (groups == group).nonzero()[:, 0].to(x.device)
            changed[rows] = _pixelated(x[rows], *size)
        return changed


def _through_jpeg(planes: np.ndarray, quality: int) -> None:
    """Save contiguous bytes (C × H × W) as a JPEG file and read them back in place.

    Three channels are a colour picture; any others are each a grey one.
    """
    size = planes.shape[:0:-1]
    for part in [planes] if len(planes) == 3 else planes[:, None]:
        file, bands = io.BytesIO(), [Image.frombuffer("L", size, plane) for plane in part]
        Image.merge("RGB" if len(part) == 3 else "L", bands).save(file, "JPEG", quality=quality)
        file.seek(0)
        for plane, band in zip(part, JpegImageFile(file).split(), strict=True):
            plane.data.cast("B")[:] = band.tobytes()


class Jpeg(Appearance):
    """The limit is the lowest quality of libjpeg's. Gradients pass as if nothing had changed."""

    name, title, unit = "jpeg", "JPEG", "quality"
    aliases = ("jpg", "jpeg compression", "jpeg quality", "compression")
    wording = "JPEG down to {}"
    levels = (25.0, 18.0, 15.0, 10.0, 7.0)

    def _allows(self, limit: float) -> bool:
        return limit.is_integer() and limit < _UNCOMPRESSED

    def _range_text(self) -> str:
        return "the lowest quality, a whole number from 1 to 100"

    def parameters(self, limit: float) -> tuple[Parameter, ...]:
        return (Parameter(self.name, limit, _UNCOMPRESSED, _UNCOMPRESSED),)

    def finest(self, limit: float, height: int, width: int) -> tuple[float, ...]:
        return (1.0,)

    def values_text(self, values: Sequence[float]) -> str:
        return f"JPEG {self.text(min(100, round(values[0])))}"

    def apply(self, x: Tensor, values: Tensor, setting: Setting) -> Tensor:
        levels = (x.detach() * 255).add_(_OVER_HALF)
        pictures = levels.to(torch.uint8).contiguous().cpu()
        for planes, quality in zip(pictures.numpy(), values[:, 0].tolist(), strict=True):
            _through_jpeg(planes, min(100, round(quality)))
        return with_gradient_of(levels.copy_(pictures.to(x.device)).div_(255), x)
