"""Pictures and their objects, from a COCO file."""

from __future__ import annotations

import json
import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from feint import limits
from feint.data.readers import images
from feint.data.readers.folders import listed_file
from feint.data.source import Chunk, Indices, Object, Source
from feint.errors import FeintError, explained


def _image_folder(path: Path, file: str) -> Path:
    """The folder that the file names are relative to."""
    split = path.stem.rpartition("_")[2]
    bases = path.parent, path.absolute().parent.parent
    roots = [base / name for base in bases for name in ("", "images", split)]
    if root := next((root for root in roots if (root / listed_file(root, file)).is_file()), None):
        return root
    raise FeintError(
        f"{file}, which {path} names, was not found; keep the pictures beside that file, or in a "
        f"folder called images or {split}."
    )


def _by_id(path: Path, content: Any, kind: str) -> dict[Any, Any]:
    uses = Counter(entry["id"] for entry in content[kind])
    if repeated := [key for key, count in uses.items() if count > 1]:
        raise FeintError(f"{path} has two {kind} with the id {repeated[0]}; renumber them.")
    return {entry["id"]: entry for entry in content[kind]}


def _object(annotation: Any, picture: Any, category: Any) -> Object:
    left, top, width, height = map(float, annotation["bbox"])
    across, down = float(picture["width"]), float(picture["height"])
    box = left / across, top / down, (left + width) / across, (top + height) / down
    if not all(map(math.isfinite, box)) or min(width, height) < 0:
        raise ValueError(f"its bbox is {annotation['bbox']}")
    return Object(box, int(category["id"]), str(category["name"]).strip())


def from_coco(path: Path, input_spec: images.InputSpec) -> Source:
    """A COCO file's pictures, with boxes scaled to run from 0 to 1. Crowds are left out."""
    with explained(f"{path} is not a COCO file", "it needs images, annotations and categories"):
        limits.require_file(path, limits.TABLE_BYTES)
        content = json.loads(path.read_bytes())
        pictures, categories = (_by_id(path, content, kind) for kind in ("images", "categories"))
        annotations = list(content["annotations"])
        files = [str(picture["file_name"]) for picture in pictures.values()]
    if not files:
        raise FeintError(f"{path} lists no images; give at least one.")
    objects: dict[object, list[Object]] = {key: [] for key in pictures}
    fix = (
        "it needs a bbox of left, top, width and height, the id of a category with a name, and the "
        "id of an image with a width and a height"
    )
    for at, annotation in enumerate(annotations, 1):
        with explained(f"Annotation {at} of {path} cannot be used", fix):
            if not int(annotation.get("iscrowd") or 0):
                key, category = annotation["image_id"], annotation["category_id"]
                objects[key].append(_object(annotation, pictures[key], categories[category]))
    root = _image_folder(path, files[0])
    files, entries = [listed_file(root, file) for file in files], list(pictures.values())
    source = images.from_files(root, files, None, input_spec, str(path), paged=False)

    def read(rows: Indices | None) -> Iterator[Chunk]:
        for row in range(len(files)) if rows is None else rows:
            if objects[entries[row]["id"]]:
                _check_size(path, entries[row], root / files[row])
        return source.read(rows)

    return replace(source, read=read, objects=list(objects.values()))


def _check_size(path: Path, picture: Any, file: Path) -> None:
    """Refuse boxes that were drawn on a picture of another size, or on one that lay on its side."""
    listed = float(picture["width"]), float(picture["height"])
    if (size := images.opened(file, file, images.upright_size)) != listed:
        turned = " once it is turned upright" * (size[::-1] == listed)
        raise FeintError(
            f"{path} gives {file.name} a width of {listed[0]:g} and a height of {listed[1]:g}, but "
            f"it is {size[0]} wide and {size[1]} high{turned}; give its size and its boxes as they "
            "are in the upright picture."
        )
