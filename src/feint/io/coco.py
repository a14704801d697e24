"""Pictures and their objects, from a COCO file."""

from __future__ import annotations

import json
from dataclasses import replace
from pathlib import Path

from feint.core.errors import FeintError, explained
from feint.io import images, limits
from feint.io.source import Object, Source


def _home(path: Path, file: str) -> Path:
    """The folder that the file names are relative to."""
    split = path.stem.rpartition("_")[2]
    homes = [
        base / name
        for base in (path.parent, path.absolute().parent.parent)
        for name in ("", "images", split)
    ]
    if home := next((home for home in homes if (home / file).is_file()), None):
        return home
    raise FeintError(
        f"{file}, which {path} names, was not found; keep the pictures beside that file, or in a "
        f"folder called images or {split}."
    )


def from_coco(path: Path, needs: images.Needs) -> Source:
    """Boxes are kept as shares of their picture's width and height. Crowds are left out."""
    with explained(f"{path} is not a COCO file", "it needs images, annotations and categories"):
        limits.require_file(path, limits.TABLE_BYTES)
        content = json.loads(path.read_bytes())
        pictures = {picture["id"]: picture for picture in content["images"]}
        names = {category["id"]: str(category["name"]) for category in content["categories"]}
        objects: dict[object, list[Object]] = {key: [] for key in pictures}
        for note in content["annotations"]:
            if not note.get("iscrowd"):
                left, top, width, height = map(float, note["bbox"])
                across, down = (pictures[note["image_id"]][key] for key in ("width", "height"))
                box = left / across, top / down, (left + width) / across, (top + height) / down
                number = note["category_id"]
                objects[note["image_id"]].append(Object(box, int(number), names[number]))
        files = [str(picture["file_name"]).replace("\\", "/") for picture in pictures.values()]
    if not files:
        raise FeintError(f"{path} lists no images; give at least one.")
    source = images.from_files(_home(path, files[0]), files, None, needs, str(path))
    return replace(source, objects=list(objects.values()))
