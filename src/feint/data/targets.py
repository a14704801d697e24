"""The class to aim at: one for all inputs, or one for each."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from feint.data.classes import Classes, find_class
from feint.data.readers.sheets import read_list
from feint.data.shards import count
from feint.data.source import Source
from feint.errors import FeintError, explained

_FILE_SUFFIXES = (".npy", ".txt", ".csv", ".tsv")


class ClassIndices(NamedTuple):
    """Targets that are known to be positions among the model's outputs."""

    values: Tensor


def read_targets(given: Any, source: Source, classes: Classes, total: int) -> Tensor:
    """Target classes, as a scalar or one for each input, from numbers, names or a file of them."""
    if isinstance(given, ClassIndices):
        return given.values
    if isinstance(given, os.PathLike) or str(given).lower().endswith(_FILE_SUFFIXES):
        path = Path(given).expanduser()
        if path.suffix.lower() == ".npy":
            with explained(f"--target {path} cannot be read", "save an array of numbers or text"):
                given = np.load(path).reshape(-1)
        else:
            given = read_list(path, "--target")
    given = given.tolist() if hasattr(given, "tolist") else given
    if isinstance(given, str) or not isinstance(given, Sequence):
        return torch.tensor(find_class(given, classes, total))
    if len(given) != (size := count(source)):
        raise FeintError(
            f"There are {len(given):,} targets for {size:,} inputs; give one for each input, in "
            "the order of the data and with no heading."
        )
    plain = (one.tolist() if hasattr(one, "tolist") else one for one in given)
    given = [one if isinstance(one, int | float) else str(one) for one in plain]
    found = {one: find_class(one, classes, total) for one in dict.fromkeys(given)}
    numerals = [one for one in found if isinstance(one, str) and one.isdecimal()]
    moved = [one for one in numerals if found[one] != int(one)]
    if moved and (unnamed := [one for one in numerals if not classes.named(one)]):
        raise FeintError(
            f"Of the targets, {moved[0]} is a class's name but {unnamed[0]} is only a position; "
            "give names throughout, or positions as numbers in an .npy file."
        )
    return torch.tensor([found[one] for one in given])
