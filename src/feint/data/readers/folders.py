"""Data from a folder of pictures or of clips, with one folder for each class."""

from __future__ import annotations

import os
from dataclasses import replace
from pathlib import Path
from typing import Any
from unicodedata import normalize

import numpy as np

from feint.data import unsupported
from feint.data.readers import images, segmentation, sounds
from feint.data.source import Source
from feint.errors import FeintError, explained

SUFFIXES = images.SUFFIXES | sounds.SUFFIXES


def _hidden(name: str) -> bool:
    return name.startswith(".") or name in ("__MACOSX", "__pycache__", "@eaDir")


def _files_under(folder: Path) -> list[Path]:
    def refuse(error: OSError) -> None:
        raise error

    found = []
    for parent, folders, names in os.walk(folder, onerror=refuse, followlinks=True):
        folders[:] = [name for name in folders if not _hidden(name)]
        found += [Path(parent, name) for name in names if not _hidden(name)]
    return sorted(path for path in found if path.suffix.lower() in SUFFIXES)


def listed_file(root: Path, name: str) -> str:
    """A listed path as it is spelt under `root`. macOS stores "é" as two characters."""
    name = name.replace("\\", "/")
    forms = () if name.isascii() else (name, normalize("NFC", name), normalize("NFD", name))
    # Unlike `Path.exists`, this never raises on a name that is too long.
    return next((form for form in forms if os.path.exists(root / form)), name)  # noqa: PTH110


def from_files(
    root: Path, files: list[str], y: Any, input_spec: images.InputSpec, name: str
) -> Source:
    """The pictures, or the clips, at these paths under `root`."""
    kinds = {Path(file).suffix.lower() in sounds.SUFFIXES: file for file in files}
    if len(kinds) > 1:
        raise FeintError(
            f"{name} holds both clips and pictures, such as {kinds[True]} and {kinds[False]}; keep "
            "one kind."
        )
    if True in kinds:
        return sounds.from_files(root, files, y, input_spec.sound, name)
    return images.from_files(root, files, y, input_spec, name)


def from_folder(root: Path, input_spec: images.InputSpec, label: str | None = None) -> Source:
    """Every file under `root`, labelled by the first folder on its path if all are in one.

    For segmentation, one folder holds the pictures and another, which `label` may name, the masks.
    """
    with explained(f"{root} cannot be listed", "check its permissions"):
        files = [path.relative_to(root) for path in _files_under(root)]
        entries = sorted(entry for entry in root.iterdir() if not _hidden(entry.name))
    folders, names = [e.name for e in entries if e.is_dir()], [file.as_posix() for file in files]
    layout = "put each file in a folder named after its class"
    if not files:
        raise FeintError(f"{root} holds no images or clips; {layout}.")
    loose = [file for file in files if len(file.parts) == 1]
    if input_spec.masks and (source := segmentation.from_folder(root, files, label, input_spec)):
        return source
    if len(loose) == len(files) or not input_spec.labels:
        lists = [entry for entry in entries if entry.suffix.lower() in (".csv", ".tsv")]
        if lists and input_spec.labels:
            raise FeintError(f"{lists[0]} might hold the labels; give that file as the data.")
        return from_files(root, names, None, input_spec, str(root))
    if loose:
        raise FeintError(f"{root / loose[0]} has no class; {layout}.")
    if segmentation.has_masks(files):
        raise unsupported.segmentation(f"{root} holds a folder of pictures and one of their masks")
    position = {name: at for at, name in enumerate(folders)}
    labels = np.array([position[file.parts[0]] for file in files])
    return replace(from_files(root, names, labels, input_spec, str(root)), folders=folders)
