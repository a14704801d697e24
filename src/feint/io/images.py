"""Data from image files."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image, ImageOps
from PIL.ExifTags import Base as Tag
from torch import Tensor

from feint.core.errors import FeintError, explained, shape_text
from feint.io import limits
from feint.io.labels import read_labels
from feint.io.sounds import SoundNeeds
from feint.io.source import Chunk, Rows, Source

SUFFIXES = {".png", ".jpg", ".jpeg", ".jfif", ".bmp", ".tif", ".tiff", ".webp", ".gif"}
SUFFIXES |= {".ppm", ".pgm", ".avif", ".heic"}
_IMAGES_AT_ONCE = 32
#: The note in a picture that is a model's input as it stands, which resizing would spoil.
PREPARED = ("Software", "Feint")

Resize = Callable[[Image.Image], Image.Image]


@dataclass(frozen=True)
class Needs:
    """What a model is known to want of a picture, or of a clip."""

    channels: int | None = None
    resize: Resize | None = None
    #: The height and width that `resize` gives.
    size: tuple[int, ...] | None = None
    #: Whether it takes pictures of different sizes.
    ragged: bool = False
    #: Whether folders stand for its classes.
    labels: bool = True
    sound: SoundNeeds = field(default_factory=SoundNeeds)


def shorter_side(side: int) -> Resize:
    """Scale a picture, whole, until its shorter side is this long."""
    return lambda image: ImageOps.cover(image, (side, side), Image.Resampling.BILINEAR)


def centre_crop(height: int, width: int) -> Resize:
    """Scale a picture until it covers this size, and keep the centre."""
    return lambda image: ImageOps.fit(image, (width, height), Image.Resampling.BILINEAR)


def _eight_bits(image: Image.Image) -> Image.Image:
    """A deep grey picture, upright. `convert` would clip its values to 255, not scale them."""
    if not (image.mode.startswith("I;16") or (image.mode, image.format) == ("I", "PPM")):
        raise ValueError("its signed or 32-bit values have no fixed range")
    tags = getattr(image, "tag_v2", {})  # Pillow applies these only to shallow TIFFs
    top = 2 ** tags.get(Tag.BitsPerSample, (16,))[0] - 1
    white_is_zero = tags.get(Tag.PhotometricInterpretation) == 0
    values = np.rint(np.asarray(ImageOps.exif_transpose(image)) / (top / 255)).astype(np.uint8)
    return Image.fromarray(255 - values if white_is_zero else values)


def to_array(image: Image.Image, needs: Needs) -> NDArray[np.uint8]:
    """A picture as the model wants it: upright, resized, channels first."""
    image = _eight_bits(image) if image.mode[0] in "IF" else ImageOps.exif_transpose(image)
    image = image.convert("L" if needs.channels == 1 else "RGB")
    prepared = image.info.get(PREPARED[0]) == PREPARED[1] and needs.size in (None, image.size[::-1])
    if needs.resize and not prepared:
        image = needs.resize(image)
    return np.atleast_3d(np.asarray(image)).transpose(2, 0, 1)


def as_picture(values: Tensor) -> Tensor | None:
    """Height × width × channels, if the input can be read as a picture."""
    if values.ndim == 2:
        values = values[None]
    if values.ndim == 3 and values.shape[0] in (1, 3):
        values = values.permute(1, 2, 0)
    if values.ndim == 3 and values.shape[2] in (1, 3) and min(values.shape[:2]) > 3:
        return values
    return None


def opened(name: object, file: Any, use: Callable[[Image.Image], Any]) -> Any:
    """Use the image in a file, once its header shows that it is not too large."""
    with (
        explained(f"{name} cannot be read", "replace or remove it"),
        # Given a path, Pillow maps the file, which scrambles a TIFF that is stored on its side.
        file.open("rb") if isinstance(file, Path) else nullcontext(file) as stream,
        Image.open(stream) as image,
    ):
        limits.require(name, image.width * image.height, limits.PIXELS, "pixels")
        return use(image)


def decoded(
    files: Callable[[], Iterator[tuple[str, Any]]], labels: Any, needs: Needs
) -> Iterator[Chunk]:
    """The pictures in these named files, with their labels."""
    # Headers are cheap, and a file that is no image is better found now than in an hour.
    modes = {opened(*file, lambda image: image.mode) for file in files()}
    grey = all(Image.getmodebase(mode) == "L" and mode != "P" for mode in modes)
    convert = partial(to_array, needs=replace(needs, channels=needs.channels or (1 if grey else 3)))
    stream, first, at = files(), None, 0
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        while part := list(islice(stream, _IMAGES_AT_ONCE)):
            arrays = list(pool.map(lambda file: opened(file[0], file[1], convert), part))
            if needs.ragged:
                yield from (
                    (one[None], labels[at + n : at + n + 1]) for n, one in enumerate(arrays)
                )
                at += len(part)
                continue
            first = first or (part[0][0], arrays[0].shape)
            for (name, _), array in zip(part, arrays, strict=True):
                if array.shape != first[1]:
                    raise FeintError(
                        f"{name} is {shape_text(array.shape[1:])} pixels but {first[0]} is "
                        f"{shape_text(first[1][1:])}; give --size to resize all images to the size "
                        "that the model takes."
                    )
            yield np.stack(arrays), labels[at : at + len(part)]
            at += len(part)


def from_files(root: Path, files: list[str], y: Any, needs: Needs, name: str) -> Source:
    """The images at these paths under `root`, and their labels if there are any."""
    labels, names = read_labels(np.zeros(len(files), int) if y is None else y)

    def read(rows: Rows | None) -> Iterator[Chunk]:
        rows = np.arange(len(files)) if rows is None else rows
        paths = [root / files[row] for row in rows]
        return decoded(lambda: ((str(path), path) for path in paths), labels[rows], needs)

    return Source(
        name,
        len(files),
        read,
        labelled=y is not None,
        folders=names,
        files=files,
        ragged=needs.ragged,
    )
