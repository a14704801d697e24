"""Sizes past which a file is refused before it is read, and under which data cannot train."""

from __future__ import annotations

import zipfile
from pathlib import Path

from feint.errors import FeintError

#: Pixels in one image, and values in one input of an array.
PIXELS, VALUES = 150_000_000, 2**28
#: Samples in one clip, over all of its channels.
SAMPLES = 2**26
#: Bytes, unpacked, of anything that is held in memory whole: a table, labels, a model file.
TABLE_BYTES, MODEL_BYTES = 2**31, 2**34
#: Bytes of inputs that are held for training.
IN_MEMORY_BYTES = 2**34
#: Bytes, unpacked, of arrays that stream.
STREAM_BYTES = 2**38
#: The fewest inputs that a model is hardened on: in all, and for each class.
FEWEST_TO_TRAIN, FEWEST_PER_CLASS = 30, 3


def require(what: object, amount: int, limit: int, unit: str = "bytes") -> None:
    """Refuse more than the limit."""
    if amount > limit:
        raise FeintError(
            f"{what} has {amount:,} {unit}, past the limit of {limit:,}; make it smaller."
        )


def require_file(path: Path, limit: int) -> None:
    """Refuse a file that is too large, as it is or once unpacked."""
    require(path, path.stat().st_size, limit)
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            unpacked = sum(item.file_size for item in archive.infolist())
        require(path, unpacked, limit, "bytes unpacked")


def too_few_to_train(inputs: int, classes: int) -> str | None:
    """Why hardening refuses so many inputs of so many classes, as a clause; or None."""
    if inputs >= (needed := max(FEWEST_TO_TRAIN, FEWEST_PER_CLASS * classes)):
        return None
    return (
        f"{inputs:,} inputs are too few to train {classes:,} classes, which takes at least "
        f"{needed:,} and usually hundreds for each class"
    )
