"""Labels as users store them: numbers, a column, one-hot rows or names."""

from __future__ import annotations

from typing import Any

import numpy as np

from feint.core.errors import explained

#: What arrays, files and columns of labels are usually called.
NAMES = ("y", "label", "labels", "target", "targets", "class", "classes")


def read_labels(y: Any) -> tuple[Any, list[str] | None]:
    """Labels with names replaced by their positions in a sorted list of names, and that list."""
    if not hasattr(y, "shape") or hasattr(y, "to_numpy"):
        with explained("The labels are not an array", "give one label for each input"):
            y = np.asarray(y)
    if not isinstance(y, np.ndarray) or y.dtype.kind not in "USO":
        return y, None
    texts = [value.decode() if isinstance(value, bytes) else str(value) for value in y.flat]
    names, positions = np.unique([text.strip() for text in texts], return_inverse=True)
    return positions.reshape(y.shape), names.tolist()
