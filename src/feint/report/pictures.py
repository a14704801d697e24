"""Inputs as pictures that can be embedded in a page."""

from __future__ import annotations

import base64
import io

import torch
from PIL import Image
from torch import Tensor

_LONGEST_SIDE, _MOST_POINTS = 256, 400


def _uri(kind: str, content: bytes) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(content).decode()}"


def _as_image(values: Tensor) -> Tensor | None:
    """Height × width × channels, if the input can be read as a picture."""
    if values.ndim == 2:
        values = values[None]
    if values.ndim == 3 and values.shape[0] in (1, 3):
        values = values.permute(1, 2, 0)
    if values.ndim == 3 and values.shape[2] in (1, 3) and min(values.shape[:2]) > 3:
        return values
    return None


def picture(values: Tensor, low: float, high: float) -> str:
    """A data URI: a PNG for an image, and for any other input a line through its values."""
    scaled = ((values.double() - low) / (high - low)).clamp(0, 1)
    if (pixels := _as_image(scaled)) is not None:
        image = Image.fromarray(pixels.mul(255).round().to(torch.uint8).squeeze(2).numpy())
        image.thumbnail((_LONGEST_SIDE, _LONGEST_SIDE))
        out = io.BytesIO()
        image.save(out, "PNG", compress_level=3)
        return _uri("png", out.getvalue())
    heights = scaled.flatten()[:: 1 + scaled.numel() // _MOST_POINTS].tolist()
    width = 100 / len(heights)
    path = "".join(f"V{96 - 92 * height:.1f}h{width:.3f}" for height in heights)
    svg = (
        '<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 100 100">'
        '<rect width="100" height="100" fill="#f1f2f4"/>'
        f'<path d="M0 {96 - 92 * heights[0]:.1f}{path}" fill="none" stroke="#234" '
        'stroke-width=".7"/></svg>'
    )
    return _uri("svg+xml", svg.encode())
