"""Data from a folder of images, with one folder for each class."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image, ImageOps

from feint.core.errors import FeintError, explained, shape_text
from feint.io.source import Chunk, Rows, Source

_SUFFIXES = {".png", ".jpg", ".jpeg", ".jfif", ".bmp", ".tif", ".tiff", ".webp", ".gif"}
_SUFFIXES |= {".ppm", ".pgm", ".avif", ".heic"}
_IMAGES_AT_ONCE = 32

Resize = Callable[[Image.Image], Image.Image]


@dataclass(frozen=True)
class ImageNeeds:
    """What a model is known to want of a picture."""

    channels: int | None = None
    resize: Resize | None = None
    #: The height and width that `resize` gives.
    size: tuple[int, ...] | None = None


def centre_crop(side: int) -> Resize:
    """Scale the shorter side to `side` pixels and keep the central square."""
    return lambda image: ImageOps.fit(image, (side, side), Image.Resampling.BILINEAR)


def to_array(image: Image.Image, needs: ImageNeeds) -> NDArray[np.uint8]:
    """A picture as the model wants it: upright, resized, channels first."""
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I;16"):  # `convert` would clip these to 255, not scale them
        image = Image.fromarray(np.rint(np.asarray(image) / 257).astype(np.uint8))
    elif image.mode in ("I", "F"):
        raise ValueError("its 32-bit values have no fixed range")
    image = image.convert("L" if needs.channels == 1 else "RGB")
    if needs.resize:
        image = needs.resize(image)
    return np.atleast_3d(np.asarray(image)).transpose(2, 0, 1)


def _hidden(name: str) -> bool:
    return name.startswith(".") or name in ("__MACOSX", "__pycache__", "@eaDir")


def _images_under(folder: Path) -> list[Path]:
    def refuse(error: OSError) -> None:
        raise error

    found = []
    for parent, folders, names in os.walk(folder, onerror=refuse, followlinks=True):
        folders[:] = [name for name in folders if not _hidden(name)]
        found += [Path(parent, name) for name in names if not _hidden(name)]
    return sorted(path for path in found if path.suffix.lower() in _SUFFIXES)


def _opened(path: Path, use: Callable[[Image.Image], Any]) -> Any:
    with explained(f"{path} cannot be read", "replace or remove it"), Image.open(path) as image:
        return use(image)


def from_folder(root: Path, needs: ImageNeeds) -> Source:
    """Every image under `root`, labelled by the first folder on its path."""
    with explained(f"{root} cannot be listed", "check its permissions"):
        files = [path.relative_to(root) for path in _images_under(root)]
        folders = sorted(p.name for p in root.iterdir() if p.is_dir() and not _hidden(p.name))
    layout = "put each image in a folder named after its class"
    if not files:
        raise FeintError(f"{root} holds no images; {layout}.")
    if loose := [file for file in files if len(file.parts) == 1]:
        raise FeintError(f"{root / loose[0]} has no class; {layout}.")
    position = {name: at for at, name in enumerate(folders)}
    labels = np.array([position[file.parts[0]] for file in files])

    def read(rows: Rows | None) -> Iterator[Chunk]:
        rows = np.arange(len(files)) if rows is None else rows
        # Headers are cheap, and a file that is no image is better found now than in an hour.
        modes = {_opened(root / files[row], lambda image: image.mode) for row in rows}
        grey = all(Image.getmodebase(mode) == "L" and mode != "P" for mode in modes)
        wanted = ImageNeeds(needs.channels or (1 if grey else 3), needs.resize)

        def decode(row: int) -> NDArray[np.uint8]:
            return _opened(root / files[row], lambda image: to_array(image, wanted))

        shape = decode(rows[0]).shape
        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            for part in np.split(rows, range(_IMAGES_AT_ONCE, len(rows), _IMAGES_AT_ONCE)):
                arrays = list(pool.map(decode, part))
                for row, array in zip(part, arrays, strict=True):
                    if array.shape != shape:
                        raise FeintError(
                            f"{files[row]} is {shape_text(array.shape[1:])} pixels but "
                            f"{files[rows[0]]} is {shape_text(shape[1:])}; give --size to resize "
                            "all images to the size that the model takes."
                        )
                yield np.stack(arrays), labels[part]

    names = [file.as_posix() for file in files]
    return Source(str(root), len(files), read, folders=folders, files=names)
