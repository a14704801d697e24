"""Pictures with a class for each pixel: from arrays, or from two folders of image files.

A source from here gives pictures as batch × channels × H × W, and masks as batch × H × W.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image, ImageOps
from torch import Tensor

from feint.data.readers import images
from feint.data.readers.images import InputSpec
from feint.data.shards import as_tensor
from feint.data.source import Chunk, Indices, Source
from feint.errors import FeintError, shape_text

#: What the two folders are usually called.
_PICTURES = {"image", "images", "img", "imgs", "jpegimages"}
_MASKS = {"mask", "masks", "labels", "annotations", "segmentationclass"}
#: Pascal VOC has masks for only some of its pictures.
_PARTIAL = "segmentationclass"
#: What a mask's name may add to its picture's.
_ENDING = re.compile(r"[_.-](mask|label|labels|seg|segmentation|gt)$", re.IGNORECASE)
_LOSSY = {".jpg", ".jpeg", ".jfif", ".avif", ".heic"}
_CHANNELS = (1, 3, 4)


def _classes(image: Image.Image) -> NDArray[np.int32]:
    """A mask's numbers (H × W): its palette's indices, or its grey levels."""
    values = np.asarray(ImageOps.exif_transpose(image))
    if values.ndim == 3:
        values = values[..., : 1 if len(image.getbands()) == 2 else 3]  # without transparency
        if (values != values[..., :1]).any():
            raise ValueError("it is in colour, and a mask has a palette or grey levels")
        values = values[..., 0]
    if values.dtype.kind == "f" and (values % 1 != 0).any():
        raise ValueError("its values are not whole numbers")
    return values.astype(np.int32)


def _fitted(mask: NDArray[np.int32], spec: InputSpec) -> NDArray[np.int32]:
    """The mask, scaled and cropped as its picture is."""
    return mask if spec.resize is None else np.asarray(spec.resize(Image.fromarray(mask)))


def _require_same_size(what: str, picture: Sequence[int], mask: Sequence[int]) -> None:
    if tuple(picture) != tuple(mask):
        raise FeintError(
            f"{what} has a mask of {shape_text(mask)} for {shape_text(picture)} pixels; give each "
            "picture a mask of its own size, with one class number for each pixel."
        )


def _folders(files: Sequence[Path]) -> list[str]:
    return sorted({file.parts[0] for file in files if len(file.parts) > 1})


def has_masks(files: Sequence[Path]) -> bool:
    """Whether these relative paths lie in the usual folders of pictures and of masks."""
    names = {name.lower() for name in _folders(files)}
    return bool(names & _PICTURES and names & _MASKS)


def _pairs(root: Path, files: Sequence[Path], pictures: str, masks: str) -> dict[Path, Path]:
    """From each picture to the mask of the same name. `files` are relative to `root`."""

    def name(file: Path) -> str:
        return Path(*file.parts[1:]).with_suffix("").as_posix()

    own = [file for file in files if file.parts[0] == pictures]
    names, found = {name(file) for file in own}, dict[str, Path]()
    for file in (file for file in files if file.parts[0] == masks):
        key = name(file) if name(file) in names else _ENDING.sub("", name(file))
        if file.suffix.lower() in _LOSSY:
            raise FeintError(f"{root / file} is lossy, which blurs classes; save masks as PNG.")
        if key not in names:
            raise FeintError(f"{root / file} has no picture; add one of that name, or remove it.")
        if found.setdefault(key, file) != file:
            raise FeintError(f"{root / file} and {found[key]} are for one picture; remove one.")
    lacking = [file for file in own if name(file) not in found]
    if lacking and masks.lower() != _PARTIAL:
        raise FeintError(
            f"{root / lacking[0]} has no mask in {masks}; add one of that name, or remove it."
        )
    return {file: found[name(file)] for file in own if name(file) in found}


def from_folder(
    root: Path, files: Sequence[Path], label: str | None, spec: InputSpec
) -> Source | None:
    """The `files` in the folder of pictures, with those in the folder of masks as their labels.

    `label` names that folder, or is "none". Returns None if all of the files are just pictures.
    """
    folders, named = _folders(files), label not in (None, "none")
    masks = [name for name in folders if (name == label if named else name.lower() in _MASKS)]
    rest = [name for name in folders if name not in masks]
    usual = [name for name in rest if name.lower() in _PICTURES]
    if not (masks or named or (usual and len(folders) > 1)):
        return None
    if len(pictures := usual or rest) != 1 or (len(masks) != 1 and label != "none"):
        raise FeintError(
            f"{root} has the folders {', '.join(folders) or '(none)'}; put the pictures in one "
            "called images, and the masks in one called masks or named by --label."
        )
    if label == "none":
        names = [file.as_posix() for file in files if file.parts[0] == pictures[0]]
        return images.from_files(root, names, None, spec, str(root))
    pairs = list(_pairs(root, files, pictures[0], masks[0]).items())
    names = [picture.as_posix() for picture, _ in pairs]
    source = images.from_files(root, names, np.arange(len(pairs)), spec, str(root), paged=False)

    def read(rows: Indices | None) -> Iterator[Chunk]:
        for x, places in source.read(rows):
            for one, at in zip(x, places, strict=True):
                picture, file = (root / part for part in pairs[at])
                mask = images.opened(file, file, _classes)
                size = images.opened(picture, picture, images.upright_size)[::-1]
                _require_same_size(str(picture), size, mask.shape)
                mask = _fitted(mask, spec)
                _require_same_size(f"{picture}, once resized,", one.shape[1:], mask.shape)
                yield one[None], mask[None]

    return replace(source, read=read, masks=True)


def _channels_first(x: Tensor, y: Tensor) -> Tensor:
    """Pictures as batch × channels × H × W. Their masks `y` show which axes are H and W."""
    if x.ndim not in (3, 4):
        raise FeintError(
            f"Each input has shape {shape_text(x.shape[1:])}, and segmentation takes pictures; "
            "give them as channels × height × width, and a volume slice by slice."
        )
    if x.ndim == 3:
        return x[:, None]
    if y.ndim == 3 and x.shape[2:] != x.shape[1:3]:
        last = y.shape[1:] == x.shape[1:3]
    else:
        last = x.shape[3] in _CHANNELS and x.shape[1] not in _CHANNELS
    return x.permute(0, 3, 1, 2) if last else x


def _as_masks(y: Tensor, size: Sequence[int]) -> Tensor:
    """Class numbers (batch × H × W), from those, with or without a channel axis, or one-hot."""
    if y.ndim == 4:
        y = y if y.shape[2:] == tuple(size) else y.permute(0, 3, 1, 2)
        if y.shape[1] > 1 and not (((y == 0) | (y == 1)).all() and (y.sum(1) == 1).all()):
            raise FeintError(
                "The masks have several channels and are not one-hot; give one class number for "
                "each pixel."
            )
        y = y[:, 0] if y.shape[1] == 1 else y.byte().argmax(1)
    if y.ndim != 3:
        raise FeintError(
            "The labels are not masks; give a class number for each pixel, or --label none."
        )
    _require_same_size("The data", size, y.shape[1:])
    if y.is_complex() or (y.is_floating_point() and (y.frac() != 0).any()):
        raise FeintError(
            "The masks hold fractions; give whole class numbers. ToTensor divides them by 255, so "
            "use PILToTensor, and resize masks by nearest neighbour."
        )
    return y.double().clamp(-(2**31), 2**31 - 1).int()


def from_arrays(source: Source, spec: InputSpec) -> Source:
    """A source of arrays whose labels are masks, brought to the size that the model asks for."""

    def fit(x: Tensor, y: Tensor) -> Iterator[Chunk]:
        x = _channels_first(x, y)
        y = _as_masks(y, x.shape[2:]) if source.labelled else y
        if spec.size in (None, x.shape[2:]):
            yield x, y
            return
        for at, picture in enumerate(images.resized(x, spec)):
            mask = _fitted(y[at].numpy(), spec) if source.labelled else y[at].numpy()
            yield picture[None], torch.tensor(mask)[None]

    def read(rows: Indices | None) -> Iterator[Chunk]:
        return (part for x, y in source.read(rows) for part in fit(as_tensor(x), as_tensor(y)))

    cheap = source.cheap and spec.size is None
    return replace(source, read=read, masks=source.labelled, ragged=True, cheap=cheap)
