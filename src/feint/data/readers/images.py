"""Data from image files."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain, groupby, islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image, ImageOps, ImageSequence
from PIL.ExifTags import Base as Tag
from torch import Tensor

from feint import limits
from feint.data.labels import read_labels
from feint.data.readers.sounds import AudioSpec
from feint.data.source import Chunk, Indices, Source
from feint.errors import FeintError, explained, shape_text

SUFFIXES = {".png", ".jpg", ".jpeg", ".jfif", ".bmp", ".tif", ".tiff", ".webp", ".gif"}
SUFFIXES |= {".ppm", ".pgm", ".avif", ".heic"}
_IMAGES_AT_ONCE = 32
#: The metadata entry that marks a saved adversarial example, which must not be resized again.
PREPARED = ("Software", "Feint")

Resize = Callable[[Image.Image], Image.Image]
#: The memory for pictures that are kept once decoded, and what each takes besides its pixels.
_KEPT_BYTES, _ENTRY_BYTES = 2**26, 2**10


@dataclass(frozen=True)
class InputSpec:
    """The preprocessing that a model is known to need for a picture or a clip."""

    channels: int | None = None
    resize: Resize | None = None
    #: The height and width that `resize` gives.
    size: tuple[int, ...] | None = None
    #: Whether it takes pictures of different sizes.
    ragged: bool = False
    #: Whether folders stand for its classes.
    labels: bool = True
    #: Whether each picture's label is a mask, which `resize` gets as an image of mode "I".
    masks: bool = False
    sound: AudioSpec = field(default_factory=AudioSpec)
    #: If it gives several labels at once, their names as far as they are known.
    several_labels: Sequence[str] | None = None


class Page(NamedTuple):
    """One picture: what messages call it, its path or stream, and its page if there are several."""

    name: object
    file: Any
    number: int | None = None


def _resampling(image: Image.Image) -> Image.Resampling:
    """A mask's classes cannot be averaged."""
    return Image.Resampling.NEAREST if image.mode == "I" else Image.Resampling.BILINEAR


def shorter_side(side: int) -> Resize:
    """Scale a picture, whole, until its shorter side is this long."""
    return lambda image: ImageOps.cover(image, (side, side), _resampling(image))


def centre_crop(height: int, width: int) -> Resize:
    """Scale a picture until it covers this size, and keep the centre."""
    return lambda image: ImageOps.fit(image, (width, height), _resampling(image))


def _to_8_bits(image: Image.Image) -> Image.Image:
    """A 16-bit grey picture as 8-bit, upright. `convert` would clip its values, not scale them."""
    if not (image.mode.startswith("I;16") or (image.mode, image.format) == ("I", "PPM")):
        raise ValueError("its signed or 32-bit values have no fixed range")
    tags = getattr(image, "tag_v2", {})  # Pillow applies these only to shallow TIFFs
    top = 2 ** tags.get(Tag.BitsPerSample, (16,))[0] - 1
    white_is_zero = tags.get(Tag.PhotometricInterpretation) == 0
    values = np.rint(np.asarray(ImageOps.exif_transpose(image)) / (top / 255)).astype(np.uint8)
    return Image.fromarray(255 - values if white_is_zero else values)


def to_array(image: Image.Image, input_spec: InputSpec) -> NDArray[np.uint8]:
    """A picture as channels × height × width, upright and resized as the model needs."""
    image = _to_8_bits(image) if image.mode[0] in "IF" else ImageOps.exif_transpose(image)
    image = image.convert("L" if input_spec.channels == 1 else "RGB")
    prepared = image.info.get(PREPARED[0]) == PREPARED[1] and input_spec.size in (
        None,
        image.size[::-1],
    )
    if input_spec.resize and not prepared:
        image = input_spec.resize(image)
    return np.atleast_3d(np.asarray(image)).transpose(2, 0, 1)


def resized(x: Tensor, input_spec: InputSpec) -> Iterator[NDArray[np.uint8]]:
    """Each of the pictures (batch × channels × height × width) at the size that the model takes."""
    if x.dtype != torch.uint8 or x.ndim != 4 or x.shape[1] not in (1, 3):
        raise FeintError(
            f"The inputs have shape {shape_text(x.shape[1:])} but the model takes pictures of "
            f"{shape_text(input_spec.size or ())}; resize them, or give them as uint8 and "
            "Feint will."
        )
    wanted = replace(input_spec, channels=input_spec.channels or x.shape[1])
    for picture in x:
        yield to_array(Image.fromarray(picture.permute(1, 2, 0).squeeze(2).numpy()), wanted)


def as_picture(values: Tensor) -> Tensor | None:
    """Height × width × channels, if the input can be read as a picture."""
    if values.ndim == 2:
        values = values[None]
    if values.ndim == 3 and values.shape[0] in (1, 3):
        values = values.permute(1, 2, 0)
    if values.ndim == 3 and values.shape[2] in (1, 3) and min(values.shape[:2]) > 3:
        return values
    return None


@contextmanager
def _open(name: object, file: Any) -> Iterator[Image.Image]:
    with (
        explained(f"{name} cannot be read", "replace or remove it"),
        # Given a path, Pillow maps the file, which scrambles a TIFF that is stored on its side.
        file.open("rb") if isinstance(file, Path) else nullcontext(file) as stream,
        Image.open(stream) as image,
    ):
        yield image


def _frames(image: Image.Image) -> list[int]:
    """The numbers of the frames that are pictures of their own, and not previews or masks."""
    if image.format == "MPO" or not getattr(image, "is_animated", False):
        return [0]
    if image.format != "TIFF":
        return list(range(getattr(image, "n_frames", 1)))
    # Bit 0 marks a smaller copy of another page, and bit 2 a mask of transparency.
    kinds = (page.getexif().get(Tag.NewSubfileType, 0) for page in ImageSequence.Iterator(image))
    return [at for at, kind in enumerate(kinds) if not kind & 0b101] or [0]


def _by_file(pages: Iterable[Page]) -> Iterator[list[Page]]:
    """Runs of consecutive pages from one file, so that it is opened once for them all."""
    return (list(same) for _, same in groupby(pages, lambda page: page.file))


def _map_pages(pages: list[Page], use: Callable[[Image.Image], Any]) -> list[Any]:
    """`use(image)` for these pages of one file, each checked for size before it is decoded."""
    results = []
    with _open(pages[0].name, pages[0].file) as image:
        for name, _, number in pages:
            frames = _frames(image) if number is None else [number]
            if len(frames) > 1:
                raise FeintError(
                    f"{name} holds {len(frames)} frames where one picture is expected; save each "
                    "as a file of its own."
                )
            image.seek(frames[0])
            limits.require(name, image.width * image.height, limits.PIXELS, "pixels")
            results.append(use(image))
    return results


def opened(name: object, file: Any, use: Callable[[Image.Image], Any]) -> Any:
    """`use(image)` for the one picture in a file. `name` is what messages call it."""
    return _map_pages([Page(name, file)], use)[0]


def upright_size(image: Image.Image) -> tuple[int, int]:
    """The width and height that a picture has once it is decoded and turned upright."""
    turned = image.getexif().get(Tag.Orientation, 1) > 4
    return (ImageOps.exif_transpose(image) if turned else image).size


class Kept:
    """The first pictures that a source decodes, so that a small folder is decoded only once."""

    def __init__(self) -> None:
        self._arrays: dict[tuple[Page, bool], Any] = {}
        self._room = _KEPT_BYTES

    def get(self, page: Page, grey: bool) -> Any:
        return self._arrays.get((page, grey))

    def add(self, page: Page, grey: bool, array: Any) -> Any:
        """Keep the picture if there is room, and return it."""
        if (size := array.nbytes + _ENTRY_BYTES) <= self._room:
            self._arrays[page, grey], self._room = array, self._room - size
        return array


def decoded(
    pages: Callable[[], Iterator[Page]],
    labels: Any,
    input_spec: InputSpec,
    kept: Kept | None = None,
) -> Iterator[Chunk]:
    """Chunks of pictures (batch × channels × height × width, uint8) with their labels."""
    # Headers are cheap, and a file that is no image is better found now than in an hour.
    modes = {
        mode for same in _by_file(pages()) for mode in _map_pages(same, lambda image: image.mode)
    }
    grey = all(Image.getmodebase(mode) == "L" and mode != "P" for mode in modes)
    convert = partial(
        to_array, input_spec=replace(input_spec, channels=input_spec.channels or (1 if grey else 3))
    )
    stream, first, done = pages(), None, 0
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        while part := list(islice(stream, _IMAGES_AT_ONCE)):
            held = {page: kept.get(page, grey) if kept else None for page in part}
            new = [page for page, array in held.items() if array is None]
            files = pool.map(partial(_map_pages, use=convert), _by_file(new))
            for page, array in zip(new, chain.from_iterable(files), strict=True):
                held[page] = kept.add(page, grey, array) if kept else array
            arrays: list[Any] = [held[page] for page in part]
            y, done = labels[done : done + len(part)], done + len(part)
            if input_spec.ragged:
                yield from ((one[None], y[at : at + 1]) for at, one in enumerate(arrays))
                continue
            first = first or (part[0].name, arrays[0].shape)
            for page, array in zip(part, arrays, strict=True):
                if array.shape != first[1]:
                    raise FeintError(
                        f"{page.name} is {shape_text(array.shape[1:])} pixels but {first[0]} is "
                        f"{shape_text(first[1][1:])}; give --size to resize all images to the size "
                        "that the model takes."
                    )
            yield np.stack(arrays), y


def _pages(root: Path, file: str) -> list[tuple[str, int | None]]:
    """The name and the page number of each input in a file. Only a TIFF holds several."""
    if not file.lower().endswith((".tif", ".tiff")):
        return [(file, None)]
    with _open(root / file, root / file) as image:
        frames = _frames(image) if image.format == "TIFF" else []
    return [(f"{file}, page {n + 1}", n) for n in frames] if len(frames) > 1 else [(file, None)]


def from_files(
    root: Path, files: list[str], y: Any, input_spec: InputSpec, name: str, paged: bool = True
) -> Source:
    """The images at these paths under `root`, and their labels if there are any.

    Each page of a TIFF is an input, with its file's label, unless `paged` is false.
    """
    labels, names = read_labels(y, len(files))
    inputs = [
        (at, title, number)
        for at, file in enumerate(files)
        for title, number in (_pages(root, file) if paged else [(file, None)])
    ]
    labels, kept = labels[[at for at, _, _ in inputs]], Kept()

    def read(rows: Indices | None) -> Iterator[Chunk]:
        rows = np.arange(len(inputs)) if rows is None else rows
        wanted = (inputs[row] for row in rows)
        pages = [Page(root / title, root / files[at], number) for at, title, number in wanted]
        return decoded(lambda: iter(pages), labels[rows], input_spec, kept)

    source = Source(name, len(inputs), read, labelled=y is not None, folders=names)
    return replace(source, files=[title for _, title, _ in inputs], ragged=input_spec.ragged)
