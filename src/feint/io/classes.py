"""The names of a model's classes, and which class each folder of images stands for."""

from __future__ import annotations

import os
import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from pathlib import Path

from feint.core.errors import FeintError, explained, extra
from feint.io.sheets import read_list
from feint.io.source import Source


@dataclass(frozen=True)
class Classes:
    """What a model's classes are called, in the order of its scores."""

    names: Sequence[str] = ()
    #: Other names for the same classes, such as ImageNet's `n01440764`.
    ids: Sequence[str] = ()
    #: Whether a label that is a number is one of the names, as for an estimator, not a position.
    by_value: bool = False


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


def _key(name: str) -> str:
    # macOS stores "é" in file names as two characters.
    return unicodedata.normalize("NFC", name)


def _loose_key(name: str) -> str:
    return unicodedata.normalize("NFKC", name).replace("_", " ").casefold()


def match_folders(folders: Sequence[str], known: Classes, count: int) -> list[int]:
    """Each folder's class: by name, by number, or else by sorted order if all classes are there."""
    for key in (_key, _loose_key):
        for names in (known.ids, known.names):
            keys = [key(name) for name in names]
            uses = Counter(keys)
            if all(uses[key(folder)] == 1 for folder in folders):
                return [keys.index(key(folder)) for folder in folders]
    if all(folder.isdecimal() for folder in folders):
        if (largest := max(map(int, folders))) >= count:
            raise FeintError(
                f"The data has a class {largest}, but the model's classes run from 0 to "
                f"{count - 1}; renumber them, or list them in order with --classes FILE."
            )
        return [int(folder) for folder in folders]
    fix = "list the name of every class, in the model's order, with --classes FILE"
    if known.names:
        uses = Counter(_loose_key(name) for name in [*known.ids, *known.names])
        odd = next((folder for folder in folders if uses[_loose_key(folder)] != 1), folders[0])
        raise FeintError(f"The label {odd} does not name exactly one of the classes; {fix}.")
    if len(folders) != count:
        raise FeintError(
            f"There are {len(folders)} class names in the data but the model has {count} classes, "
            "so their "
            f"order does not say which is which; {fix}."
        )
    return list(range(count))


def find_class(given: object, known: Classes, count: int) -> int:
    """The class that `--target` names, by its name or else by its number."""
    text = str(given).strip()
    # Whole numbers are also written as 2.0, and by `np.savetxt` as 2.000e+00.
    if re.fullmatch(r"\d+(\.\d*)?([eE]\+?\d+)?", text) and text not in known.names:
        text = str(int(float(text))) if not text.isdecimal() and float(text).is_integer() else text
    for key in (_key, _loose_key):
        for names in (known.ids, known.names) if known.by_value or not text.isdecimal() else ():
            found = [at for at, name in enumerate(names) if key(name) == key(text)]
            if len(found) == 1:
                return found[0]
            if found:
                numbers = " and ".join(map(str, found))
                raise FeintError(f"--target {text} names the classes {numbers}; give a number.")
    if text.isdecimal() and int(text) < count and not known.by_value:
        return int(text)
    near = get_close_matches(_loose_key(text), [_loose_key(name) for name in known.names], 3)
    names = f"a name such as {' or '.join(near or known.names[:3])}" if known.names else ""
    choices = filter(None, ["" if known.by_value else f"a number from 0 to {count - 1}", names])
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
    if (
        count == 1000
        and not known.ids
        and folders
        and all(re.fullmatch(r"n\d{8}", f) for f in folders)
    ):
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
