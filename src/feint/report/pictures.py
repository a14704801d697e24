"""Inputs as pictures that can be embedded in a page."""

from __future__ import annotations

import base64
import io
import math

import torch
import torch.nn.functional as F
from torch import Tensor

from feint.data.readers.images import as_picture
from feint.runs.example_files import to_image, wav

_LONGEST_SIDE, _MOST_POINTS = 256, 400
#: In seconds.
_LONGEST_CLIP = 20


def data_uri(kind: str, content: bytes) -> str:
    return f"data:{kind};base64,{base64.b64encode(content).decode()}"


def spectrogram(samples: Tensor, rate: int) -> str:
    """A clip's power over time and pitch, from 100 dB below full scale."""
    size = 2 ** round(math.log2(0.025 * rate))
    window, flat = torch.hann_window(size), samples.flatten()[: _LONGEST_CLIP * rate].float()
    power = torch.stft(
        flat, size, size // 4, window=window, pad_mode="constant", return_complex=True
    )
    levels = (power.abs() * 4 / size).clamp(min=1e-9).log10().flip(0) * 20
    return picture(F.adaptive_max_pool2d(levels[None], (96, 128)).neg(), 10, 100)


def player(samples: Tensor, rate: int) -> str:
    """A clip, or the start of a long one."""
    return data_uri("audio/wav", wav(samples.flatten()[: _LONGEST_CLIP * rate], rate))


def picture(values: Tensor, low: float, high: float) -> str:
    """A data URI: a PNG for an image, and for any other input a line through its values."""
    scaled = ((values.double() - low) / (high - low)).clamp(0, 1).nan_to_num(0.0)
    if (pixels := as_picture(scaled)) is not None:
        image = to_image(pixels.mul(255).round())
        image.thumbnail((_LONGEST_SIDE, _LONGEST_SIDE))
        out = io.BytesIO()
        kind = "jpeg" if min(image.size) > 128 else "png"  # photos would make a page heavy
        image.save(out, kind, quality=85)
        return data_uri(f"image/{kind}", out.getvalue())
    heights = scaled.flatten()[:: 1 + scaled.numel() // _MOST_POINTS].tolist()
    width = 100 / len(heights)
    path = "".join(f"V{96 - 92 * height:.1f}h{width:.3f}" for height in heights)
    svg = (
        '<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 100 100">'
        '<rect width="100" height="100" fill="#f1f2f4"/>'
        f'<path d="M0 {96 - 92 * heights[0]:.1f}{path}" fill="none" stroke="#234" '
        'stroke-width=".7"/></svg>'
    )
    return data_uri("image/svg+xml", svg.encode())
