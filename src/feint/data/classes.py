"""The names of a model's classes, and which class each folder of images stands for."""

from __future__ import annotations

import os
import re
import unicodedata
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from functools import cached_property
from pathlib import Path

from feint.data.readers.sheets import read_list
from feint.data.source import Source
from feint.errors import FeintError, explained, extra

_IMAGENET_CLASSES = 1000


@dataclass(frozen=True)
class Classes:
    """What a model's classes are called, in the order of its scores."""

    names: Sequence[str] = ()
    #: Other names for the same classes, such as ImageNet's `n01440764`.
    ids: Sequence[str] = ()
    #: Whether a label that is a number is one of the names, as for an estimator, not a position.
    by_value: bool = False

    @property
    def numerals(self) -> list[str]:
        """The names that are whole numbers, if any of them could be taken for another position."""
        numbers = {at: name for at, name in enumerate(self.names) if name.isdecimal()}
        misleading = any(int(name) != at for at, name in numbers.items())
        return list(numbers.values()) if misleading and not self.by_value else []

    def named(self, text: str) -> list[int]:
        """The classes that fit this name best: none, one, or several that share it."""
        return next((found[key(text)] for key, found in self._indexes if key(text) in found), [])

    @cached_property
    def _indexes(self) -> list[tuple[Callable[[str], str], dict[str, list[int]]]]:
        """Ways to find a class by name, strictest first. "tench, Tinca tinca" answers to both."""
        whole = [list(enumerate(names)) for names in (self.ids, self.names)]
        parts = [
            (at, place, part.strip())
            for at, name in enumerate(self.names)
            for place, part in enumerate(name.split(","))
            if "," in name and _whole_number(part.strip()) is None
        ]
        first, later = ([(at, p) for at, n, p in parts if bool(n) == late] for late in (0, 1))
        ways = [(key, pairs) for key in (_exact_key, _loose_key) for pairs in (*whole, first)]
        indexes: list[tuple[Callable[[str], str], dict[str, list[int]]]] = []
        for key, pairs in [*ways, (_loose_key, later)]:
            found: dict[str, list[int]] = {}
            for name, at in dict.fromkeys((key(name), at) for at, name in pairs):
                found.setdefault(name, []).append(at)
            indexes.append((key, found))
        return indexes


def imagenet_classes(subset: str = "imagenet-1k") -> Classes:
    """ImageNet's names and ids, as timm ships them."""
    info = extra("timm.data", "timm").ImageNetInfo(subset)
    return Classes([text.split(",")[0] for text in info.label_descriptions()], info.label_names())


def read_classes(given: str | os.PathLike[str] | Sequence[str]) -> Classes:
    """Class names from a list, or from a text file with one name on each line."""
    if not isinstance(given, str | os.PathLike):
        with explained(f"classes={given!r} cannot be used", "give a list of names or a file"):
            return Classes([str(name) for name in given])
    if not (names := read_list(Path(given).expanduser(), "--classes")):
        raise FeintError(f"--classes {given} is empty; list one class name on each line.")
    return Classes(names)


def _exact_key(name: str) -> str:
    # macOS stores "é" in file names as two characters.
    return unicodedata.normalize("NFC", name)


def _whole_number(text: str) -> int | None:
    """The whole number that the text spells, such as 2, 02, 2.0 or 2.000e+00, or else None."""
    if text.isdecimal():
        return int(text)
    numeric = re.fullmatch(r"\d+(\.\d*)?([eE]\+?\d+)?", text)
    return int(float(text)) if numeric and float(text).is_integer() else None


def _loose_key(name: str) -> str:
    if (number := _whole_number(name)) is not None:
        return str(number)
    return unicodedata.normalize("NFKC", name).replace("_", " ").casefold()


def match_folders(folders: Sequence[str], known: Classes, count: int) -> list[int]:
    """Each folder's class: by name, by number, or else by sorted order if all classes are there."""
    found = [known.named(folder) for folder in folders]
    if all(len(classes) == 1 for classes in found):
        return [classes[0] for classes in found]
    if all(folder.isdecimal() for folder in folders):
        if (largest := max(map(int, folders))) >= count:
            raise FeintError(
                f"The data has a class {largest}, but the model's classes run from 0 to "
                f"{count - 1}; renumber them, or list them in order with --classes FILE."
            )
        return [int(folder) for folder in folders]
    fix = "list the name of every class, in the model's order, with --classes FILE"
    if known.names:
        odd = next(f for f, classes in zip(folders, found, strict=True) if len(classes) != 1)
        raise FeintError(f"The label {odd} does not name exactly one of the classes; {fix}.")
    if len(folders) != count:
        raise FeintError(
            f"There are {len(folders)} class names in the data but the model has {count} classes, "
            f"so their order does not say which is which; {fix}."
        )
    return list(range(count))


def find_class(given: object, known: Classes, count: int) -> int:
    """The class that `--target` names. Text is a name before it is a position.

    A Python number is a position, as a label is, unless the classes go `by_value`.
    """
    text = str(given).strip()
    by_name, number = isinstance(given, str) or known.by_value, _whole_number(text)
    if found := known.named(text) if by_name or number is None else []:
        if len(found) > 1:
            numbers = " and ".join(map(str, found))
            raise FeintError(f"--target {text} names the classes {numbers}; give a number.")
        return found[0]
    # Where every name is a number, a number that is no name is more likely a slip than a position.
    names_only = known.by_value or (by_name and 0 < len(known.numerals) == len(known.names))
    if number is not None and number < count and not names_only:
        return number
    near = get_close_matches(_loose_key(text), [_loose_key(name) for name in known.names], 3)
    names = f"a name such as {' or '.join(near or known.names[:3])}" if known.names else ""
    choices = filter(None, ["" if names_only else f"a number from 0 to {count - 1}", names])
    raise FeintError(
        f"--target {text} is not one of the model's classes; give {', or '.join(choices)}."
    )


def check_names(names: Sequence[str], count: int) -> None:
    """Refuse a list that could put the names on the wrong classes."""
    if names and len(names) != count:
        raise FeintError(
            f"There are {len(names)} class names but the model has {count} classes; list one name "
            "for each class."
        )


def name_classes(
    known: Classes, source: Source, count: int
) -> tuple[Sequence[str] | None, list[int] | None]:
    """The names of a model's `count` classes, and the class of each folder if there are folders."""
    folders = source.folders
    synsets = folders and all(re.fullmatch(r"n\d{8}", folder) for folder in folders)
    if synsets and count == _IMAGENET_CLASSES and not known.ids:
        imagenet = imagenet_classes()
        known = Classes(known.names or imagenet.names, imagenet.ids)
    names = known.names
    check_names(names, count)
    if not names and len(source.class_names or ()) == count:
        names = [str(name) for name in source.class_names or ()]
    matched = None if folders is None else match_folders(folders, known, count)
    if not names and folders and matched:
        found = dict(zip(matched, folders, strict=True))
        names = [found.get(label, str(label)) for label in range(count)]
    return names or None, matched
