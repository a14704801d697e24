"""Inputs as pictures that can be embedded in a page."""

from __future__ import annotations

import base64
import io

import torch
from PIL import Image
from torch import Tensor

from feint.io.images import as_picture

_LONGEST_SIDE, _MOST_POINTS = 256, 400


def data_uri(kind: str, content: bytes) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(content).decode()}"


def picture(values: Tensor, low: float, high: float) -> str:
    """A data URI: a PNG for an image, and for any other input a line through its values."""
    scaled = ((values.double() - low) / (high - low)).clamp(0, 1)
    if (pixels := as_picture(scaled)) is not None:
        image = Image.fromarray(pixels.mul(255).round().to(torch.uint8).squeeze(2).numpy())
        image.thumbnail((_LONGEST_SIDE, _LONGEST_SIDE))
        out = io.BytesIO()
        image.save(out, "PNG", compress_level=3)
        return data_uri("png", out.getvalue())
    heights = scaled.flatten()[:: 1 + scaled.numel() // _MOST_POINTS].tolist()
    width = 100 / len(heights)
    path = "".join(f"V{96 - 92 * height:.1f}h{width:.3f}" for height in heights)
    svg = (
        '<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 100 100">'
        '<rect width="100" height="100" fill="#f1f2f4"/>'
        f'<path d="M0 {96 - 92 * heights[0]:.1f}{path}" fill="none" stroke="#234" '
        'stroke-width=".7"/></svg>'
    )
    return data_uri("svg+xml", svg.encode())
