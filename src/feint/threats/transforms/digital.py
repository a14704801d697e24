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
#: The side of JPEG's blocks, and the most rows that are put in one file.
_BLOCK, _TALLEST = 8, 8192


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


def _saved_and_read(image: Image.Image, quality: int) -> Image.Image:
    image.save(file := io.BytesIO(), "JPEG", quality=quality)
    file.seek(0)
    return JpegImageFile(file)


def _colour_jpeg(planes: np.ndarray, quality: int) -> None:
    """Save contiguous bytes (3 × H × W) as a JPEG file and read them back in place."""
    image = Image.merge("RGB", [Image.frombuffer("L", planes.shape[:0:-1], p) for p in planes])
    for plane, band in zip(planes, _saved_and_read(image, quality).split(), strict=True):
        plane.data.cast("B")[:] = band.tobytes()


def _grey_jpegs(planes: np.ndarray, quality: int) -> np.ndarray:
    """Bytes (N × H × W), each as if it had been saved as a grey JPEG file and read back.

    Blocks do not affect each other, so one tall file holds many pictures. Each is filled up to
    whole blocks as libjpeg would, with its last row.
    """
    count, height, width = planes.shape
    tall = np.pad(planes, ((0, 0), (0, -height % _BLOCK), (0, 0)), "edge")
    step = max(1, _TALLEST // tall.shape[1])
    files = (
        Image.fromarray(tall[at : at + step].reshape(-1, width)) for at in range(0, count, step)
    )
    read = np.concatenate([np.asarray(_saved_and_read(image, quality)) for image in files])
    return read.reshape(tall.shape)[:, :height]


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
        data, qualities = pictures.numpy(), [min(100, round(q)) for q in values[:, 0].tolist()]
        if x.shape[1] == 3:
            for planes, quality in zip(data, qualities, strict=True):
                _colour_jpeg(planes, quality)
        else:  # each channel is a grey picture
            for quality in set(qualities):
                rows = np.equal(qualities, quality)
                read = _grey_jpegs(data[rows].reshape(-1, *x.shape[2:]), quality)
                data[rows] = read.reshape(-1, *x.shape[1:])
        return with_gradient_of(levels.copy_(pictures.to(x.device)).div_(255), x)
