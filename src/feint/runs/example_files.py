"""Single examples, as files that other programs open."""

from __future__ import annotations

import io
import wave
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from PIL import Image, PngImagePlugin
from torch import Tensor

from feint.data.grid import Grid
from feint.data.readers.images import PREPARED, as_picture


@dataclass(frozen=True)
class Format:
    """A kind of file, and the values that it can hold."""

    suffix: str
    grid: Grid
    #: From an input on the grid to a file's content.
    encode: Callable[[Tensor], bytes]


def to_image(levels: Tensor) -> Image.Image:
    """A picture from whole levels between 0 and 255 (height × width × channels)."""
    return Image.fromarray(levels.to(torch.uint8).squeeze(2).numpy())


def png_format(example: Tensor, low: float, high: float) -> Format | None:
    """The format for inputs like this one, if they are pictures. Files say not to resize them."""
    grid, notes = Grid(low, high, 255), PngImagePlugin.PngInfo()
    notes.add_text(*PREPARED)

    def encode(x: Tensor) -> bytes:
        pixels, out = as_picture(grid.levels(x)), io.BytesIO()
        assert pixels is not None
        to_image(pixels).save(out, "PNG", pnginfo=notes, compress_level=1)
        return out.getvalue()

    return None if as_picture(example) is None else Format(".png", grid, encode)


def npy(values: Tensor) -> bytes:
    out = io.BytesIO()
    np.save(out, values.numpy())
    return out.getvalue()


def wav(samples: Tensor, rate: int) -> bytes:
    """A clip as a 16-bit file."""
    out, levels = io.BytesIO(), (samples.flatten() * 2**15).round().clamp(-(2**15), 2**15 - 1)
    with wave.open(out, "wb") as file:
        file.setparams((1, 2, rate, 0, "NONE", ""))
        file.writeframes(levels.short().numpy().tobytes())
    return out.getvalue()


def wav_format(rate: int) -> Format:
    return Format(".wav", Grid(-1, 1 - 2**-15, 2**16 - 1), lambda samples: wav(samples, rate))
