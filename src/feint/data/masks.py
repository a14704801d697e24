"""Masks of what may change: arrays, or pictures in which white is free."""

from __future__ import annotations

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from feint.data.readers import images
from feint.data.shards import as_tensor
from feint.errors import FeintError, explained, shape_text
from feint.threats.lp import channel_axis
from feint.threats.threat import Threat


def _free_pixels(image: Image.Image) -> Any:
    """Height × width: what is opaque if the picture has transparency, otherwise what is light."""
    if image.has_transparency_data:
        opaque = np.asarray(ImageOps.exif_transpose(image).convert("RGBA"))[..., 3] > 127
        if not opaque.all():
            return opaque
    grey = images.to_array(image, images.InputSpec(1))[0]
    return grey > grey.max() / 2


def read_mask(given: Any) -> Tensor:
    """True where changes are allowed, from an array, an `.npy` file or a picture."""
    if isinstance(given, str | os.PathLike):
        path = Path(given).expanduser()
        with explained(f"--mask {path} cannot be read", "give a picture or an .npy file"):
            is_array = path.suffix.lower() == ".npy"
            given = np.load(path) if is_array else images.opened(path, path, _free_pixels)
    values = as_tensor(given).double()
    if not values.any():
        raise FeintError("The mask is empty; make it white, or true, where changes are allowed.")
    if not ((values == 0) | (values == values.max())).all() or values.max() <= 0:
        raise FeintError("The mask has more than two values; give 0 or 1 for each place.")
    return values > 0


def with_mask(threat: Threat, given: Any, shape: tuple[int, ...]) -> Threat:
    """The threat, restricted to the mask if one is given. `shape` is that of one input."""
    if given is None:
        return threat
    mask = read_mask(given)
    if mask.ndim == 2 and len(shape) == 3:
        mask = mask.unsqueeze(channel_axis(shape))
    try:
        mask = torch.broadcast_to(mask, (1, *shape))[0].contiguous()
    except RuntimeError:
        raise FeintError(
            f"The mask is {shape_text(mask.squeeze().shape)} but each input, as the model gets it, "
            f"is {shape_text(shape)}; give one mask of that size."
        ) from None
    return replace(threat, mask=mask if threat.mask is None else mask & threat.mask)
