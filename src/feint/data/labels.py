"""Labels as users store them: numbers, a column, one-hot rows or names."""

from __future__ import annotations

import unicodedata
from typing import Any, NamedTuple

import numpy as np

from feint.errors import FeintError, explained

#: What arrays, files and columns of labels are usually called.
NAMES = ("y", "label", "labels", "target", "targets", "class", "classes")


class LabelColumns(NamedTuple):
    """A column of 0 and 1 for each label (inputs × labels), and the columns' names."""

    values: Any
    names: list[str]


def _name(at: int, value: object) -> str:
    if not isinstance(value, str | bytes) and str(value) in ("None", "nan", "<NA>"):
        raise FeintError(f"Input {at} has no label; fill it in, or remove the input.")
    text = value.decode() if isinstance(value, bytes) else str(value)
    return unicodedata.normalize("NFC", text.strip())


def read_labels(y: Any, count: int = 0) -> tuple[Any, list[str] | None]:
    """Labels with names replaced by their positions in a sorted list of names, and that list.

    If `y` is None, there are `count` placeholders.
    """
    if y is None:
        return np.zeros(count, int), None
    if isinstance(y, LabelColumns):
        return y.values, y.names
    if not hasattr(y, "shape") or hasattr(y, "to_numpy"):
        with explained("The labels are not an array", "give one label for each input"):
            y = np.asarray(y)
    y = y.toarray() if hasattr(y, "toarray") else y  # as `MultiLabelBinarizer` may give them
    if not isinstance(y, np.ndarray) or y.dtype.kind not in "USO":
        return y, None
    names, positions = np.unique([_name(*one) for one in enumerate(y.flat)], return_inverse=True)
    return positions.reshape(y.shape), names.tolist()
