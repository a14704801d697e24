"""Tells the inputs in a batch from its labels and notes, by what the model takes."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from feint.data import labels, unsupported
from feint.data.shards import is_one_hot
from feint.errors import FeintError

#: What a model's one input is usually called.
INPUT_NAMES = ("x", "image", "images", "img", "pixel_values", "input", "inputs", "data", "features")
#: How a model takes several inputs: as arguments, or as one argument that holds them all.
Style = Literal["positional", "keyword", "tuple", "dict"]


@dataclass(frozen=True)
class Wanted:
    """What the model takes, and what the user has said of a batch."""

    #: The model's parameters, how many of them it needs, and whether it takes `*args` or `**kwargs`
    #: alone, so that they say nothing.
    names: Sequence[str] = ("x",)
    required: int = 1
    any: bool = False
    keyword_only: frozenset[str] = frozenset()
    #: The inputs that may change, and the labels' key or position.
    perturb: Sequence[str] = ()
    label: str | None = None


@dataclass(frozen=True)
class Parts:
    """A batch of several inputs, by name. It is sliced like one array."""

    arrays: Mapping[str, Any]
    style: Style

    def __post_init__(self) -> None:
        if not _same_length(list(self.arrays.values())):
            raise FeintError(
                f"The inputs {', '.join(self.arrays)} are not arrays of one length; give each a "
                "row for every label."
            )

    def __len__(self) -> int:
        return len(next(iter(self.arrays.values())))

    def __getitem__(self, rows: Any) -> Parts:
        return replace(self, arrays={name: one[rows] for name, one in self.arrays.items()})

    @property
    def shape(self) -> tuple[int, int]:
        """The number of rows, and of values in each."""
        return len(self), sum(math.prod(one.shape[1:]) for one in self.arrays.values())


def split_batch(batch: Any, wanted: Wanted) -> tuple[Any, Any]:
    """A batch's input, or its `Parts`, and its labels. Those are None if it has none."""
    if isinstance(batch, Mapping):
        return _split_mapping(batch, wanted)
    if not (isinstance(batch, tuple | list) and batch):
        return batch, None
    if len(batch) == 1:
        return batch[0], None
    first, y = batch[:2]
    if isinstance(first, Mapping):
        x = _from_mapping(_arrays(first), wanted, nested=True)
    elif isinstance(first, tuple | list) and first and all(isinstance(one, str) for one in first):
        raise unsupported.text("The inputs are strings")
    elif isinstance(first, tuple | list) and first and _same_length([*first, y]):
        whole = len(wanted.names) == 1 and not wanted.any
        x = _in_order(first, wanted, "tuple" if whole else "positional")
    else:
        count = _count_inputs(batch, wanted)
        x = _in_order(batch[:count], wanted, "positional")
        y = batch[count] if count < len(batch) else None
    if isinstance(y, Mapping):
        y = y[_label_key(y, wanted)] if wanted.label != "none" else None
    return x, y


def _arrays(batch: Mapping[Any, Any]) -> dict[str, Any]:
    """The entries that hold numbers, unlike a file's name."""
    kinds = {key: getattr(value, "dtype", None) for key, value in batch.items()}
    numeric = (key for key, kind in kinds.items() if kind is not None)
    return {str(key): batch[key] for key in numeric if getattr(kinds[key], "kind", "f") in "biuf"}


def _split_mapping(batch: Mapping[Any, Any], wanted: Wanted) -> tuple[Any, Any]:
    if "input_ids" in batch and not wanted.perturb:
        raise unsupported.text(_gave(batch))
    key = None if wanted.label == "none" else _label_key(batch, wanted)
    rest = {name: one for name, one in batch.items() if name != key}
    return _from_mapping(_arrays(rest), wanted, nested=False), None if key is None else batch[key]


def _gave(batch: Mapping[Any, Any]) -> str:
    return f"The data holds {', '.join(map(str, batch)) or 'no arrays of numbers'}"


def _label_key(batch: Mapping[Any, Any], wanted: Wanted) -> Any:
    named = [wanted.label] if wanted.label else labels.NAMES
    keys = [key for key in batch if key in named or str(key).lower() in named]
    if len(keys) != 1:
        lacks = f", and no {wanted.label}" * bool(wanted.label)
        raise FeintError(
            f"{_gave(batch)}{lacks}; say which holds the labels with --label, or --label none."
        )
    return keys[0]


def _from_mapping(arrays: dict[str, Any], wanted: Wanted, nested: bool) -> Any:
    """The model's inputs among these arrays. If `nested`, they came apart from the labels."""
    if "input_ids" in arrays and not wanted.perturb:
        raise unsupported.text(_gave(arrays))
    if unknown := [name for name in wanted.perturb if name not in arrays]:
        raise FeintError(f"{_gave(arrays)}, and no {unknown[0]}; name one of them with --perturb.")
    taken = {name: arrays[name] for name in wanted.names if name in arrays}
    if wanted.required > 1 or taken.keys() - set(wanted.names[:1]):
        if lacking := [name for name in wanted.names[: wanted.required] if name not in taken]:
            raise FeintError(
                f"{_gave(arrays)}, but the model also takes {', '.join(lacking)}; name the inputs "
                "as the model does, or wrap it in a function that takes these names."
            )
        # An exported program refuses by name what it was given in order.
        in_order = [*taken] == [*wanted.names[: len(taken)]] and not wanted.keyword_only & {*taken}
        return _several(taken, "positional" if in_order else "keyword", wanted)
    if len(arrays) > 1 and wanted.any and wanted.perturb:
        return _several(arrays, "keyword", wanted)
    if len(arrays) > 1 and (nested or [*wanted.names] == ["batch"]) and not taken:
        return _several(arrays, "dict", wanted)
    usual = [name for name in arrays if name.lower() in INPUT_NAMES]
    if len(found := wanted.perturb or [*taken] or usual or [*arrays]) != 1:
        raise FeintError(
            f"{_gave(arrays)}, and the model takes one input; say which with --perturb."
        )
    return arrays[found[0]]


def _count_inputs(batch: Sequence[Any], wanted: Wanted) -> int:
    """How many parts come before the labels. Any after those are notes, such as an index."""
    least, most = max(1, wanted.required), len(batch) - 1
    if wanted.label is not None and wanted.label.isdecimal():
        if not 0 < int(wanted.label) <= most:
            raise FeintError(f"The data has {len(batch)} parts; give --label from 1 to {most}.")
        return int(wanted.label)
    if wanted.label == "none" and wanted.perturb and (wanted.any or len(wanted.names) > most):
        return len(batch)
    if least > most:
        raise FeintError(
            f"The model takes {least} inputs ({', '.join(wanted.names[:least])}), and the data has "
            f"{len(batch)} parts; give them all and then the labels, or --label none and --perturb."
        )
    if most > 1 and least == 1 and _same_length(batch):
        second, last = (math.prod(part.shape[1:]) for part in (batch[1], batch[-1]))
        if second > 1 == last and not is_one_hot(batch[1]):  # the second part is no label
            return most
    if not wanted.perturb or least == most or not (wanted.any or len(wanted.names) > least):
        return least
    if most > 2:
        raise FeintError(
            f"The data has {len(batch)} parts; say which holds the labels, counting from 0, as in "
            f"--label {most}. Those before it are the model's inputs."
        )
    return most


def _in_order(arrays: Sequence[Any], wanted: Wanted, style: Style) -> Any:
    """Inputs that come in order are called as the model's parameters are, or by their positions."""
    if len(arrays) == 1:
        if {*wanted.perturb} - {"0", *wanted.names[:1]}:
            raise FeintError("The data has one input for each label; leave out --perturb.")
        return arrays[0]
    if style == "positional" and not wanted.any and len(arrays) > len(wanted.names):
        raise FeintError(
            f"The data gave several inputs for each label, {len(arrays)} in all, but the model "
            f"takes {len(wanted.names)}; give what it takes and then the labels, or say which "
            "part holds those, counting from 0, as in --label 1."
        )
    named = style == "positional" and not wanted.any
    names = wanted.names[: len(arrays)] if named else [str(at) for at in range(len(arrays))]
    style = "keyword" if wanted.keyword_only & {*names} else style
    return _several(dict(zip(names, arrays, strict=True)), style, wanted)


def _several(arrays: Mapping[str, Any], style: Style, wanted: Wanted) -> Parts:
    if not wanted.perturb:
        raise FeintError(
            f"The data gave several inputs for each label ({', '.join(arrays)}); name those that "
            f"may change, as in --perturb {next(iter(arrays))}."
        )
    return Parts(arrays, style)


def _same_length(parts: Sequence[Any]) -> bool:
    """Whether all of these are batches of one size."""
    shapes: list[Any] = [getattr(part, "shape", ()) for part in parts]
    return all(shapes) and len({shape[0] for shape in shapes}) == 1
