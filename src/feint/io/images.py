"""Data from a folder of images, with one folder for each class."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image, ImageOps
from torch import Tensor

from feint.core.errors import FeintError, explained, shape_text
from feint.io import limits
from feint.io.labels import read_labels
from feint.io.source import Chunk, Rows, Source

SUFFIXES = {".png", ".jpg", ".jpeg", ".jfif", ".bmp", ".tif", ".tiff", ".webp", ".gif"}
SUFFIXES |= {".ppm", ".pgm", ".avif", ".heic"}
_IMAGES_AT_ONCE = 32
#: The note in a picture that is a model's input as it stands, which resizing would spoil.
PREPARED = ("Software", "Feint")

Resize = Callable[[Image.Image], Image.Image]


@dataclass(frozen=True)
class ImageNeeds:
    """What a model is known to want of a picture."""

    channels: int | None = None
    resize: Resize | None = None
    #: The height and width that `resize` gives.
    size: tuple[int, ...] | None = None


def centre_crop(height: int, width: int) -> Resize:
    """Scale a picture until it covers this size, and keep the centre."""
    return lambda image: ImageOps.fit(image, (width, height), Image.Resampling.BILINEAR)


def to_array(image: Image.Image, needs: ImageNeeds) -> NDArray[np.uint8]:
    """A picture as the model wants it: upright, resized, channels first."""
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I;16"):  # `convert` would clip these to 255, not scale them
        image = Image.fromarray(np.rint(np.asarray(image) / 257).astype(np.uint8))
    elif image.mode in ("I", "F"):
        raise ValueError("its 32-bit values have no fixed range")
    image = image.convert("L" if needs.channels == 1 else "RGB")
    prepared = image.info.get(PREPARED[0]) == PREPARED[1] and image.size[::-1] == needs.size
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


def _hidden(name: str) -> bool:
    return name.startswith(".") or name in ("__MACOSX", "__pycache__", "@eaDir")


def _images_under(folder: Path) -> list[Path]:
    def refuse(error: OSError) -> None:
        raise error

    found = []
    for parent, folders, names in os.walk(folder, onerror=refuse, followlinks=True):
        folders[:] = [name for name in folders if not _hidden(name)]
        found += [Path(parent, name) for name in names if not _hidden(name)]
    return sorted(path for path in found if path.suffix.lower() in SUFFIXES)


def opened(name: object, file: Any, use: Callable[[Image.Image], Any]) -> Any:
    """Use the image in a file, once its header shows that it is not too large."""
    with explained(f"{name} cannot be read", "replace or remove it"), Image.open(file) as image:
        limits.require(name, image.width * image.height, limits.PIXELS, "pixels")
        return use(image)


def decoded(
    files: Callable[[], Iterator[tuple[str, Any]]], labels: Any, needs: ImageNeeds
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


def from_files(root: Path, files: list[str], y: Any, needs: ImageNeeds, name: str) -> Source:
    """The images at these paths under `root`, and their labels if there are any."""
    labels, names = read_labels(np.zeros(len(files), int) if y is None else y)

    def read(rows: Rows | None) -> Iterator[Chunk]:
        rows = np.arange(len(files)) if rows is None else rows
        paths = [root / files[row] for row in rows]
        return decoded(lambda: ((str(path), path) for path in paths), labels[rows], needs)

    return Source(name, len(files), read, labelled=y is not None, folders=names, files=files)


def from_folder(root: Path, needs: ImageNeeds) -> Source:
    """Every image under `root`, labelled by the first folder on its path if all are in one."""
    with explained(f"{root} cannot be listed", "check its permissions"):
        files = [path.relative_to(root) for path in _images_under(root)]
        entries = sorted(entry for entry in root.iterdir() if not _hidden(entry.name))
    folders, names = [e.name for e in entries if e.is_dir()], [file.as_posix() for file in files]
    layout = "put each image in a folder named after its class"
    if not files:
        raise FeintError(f"{root} holds no images; {layout}.")
    loose = [file for file in files if len(file.parts) == 1]
    if len(loose) == len(files):
        if lists := [entry for entry in entries if entry.suffix.lower() in (".csv", ".tsv")]:
            raise FeintError(
                f"{lists[0]} might hold the images' labels; give that file as the data."
            )
        return from_files(root, names, None, needs, str(root))
    if loose:
        raise FeintError(f"{root / loose[0]} has no class; {layout}.")
    position = {name: at for at, name in enumerate(folders)}
    labels = np.array([position[file.parts[0]] for file in files])
    return replace(from_files(root, names, labels, needs, str(root)), folders=folders)
