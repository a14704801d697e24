"""Data that a transform has normalised: finding that transform, and undoing it."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.data import ChainDataset, ConcatDataset, DataLoader, Dataset

from feint import parsing
from feint.data.shards import as_tensor
from feint.errors import FeintError, shape_text

#: torchvision's classes that subtract their `mean` and divide by their `std`.
_NORMALISING = {"Normalize", "ImageClassification", "SemanticSegmentation", "VideoClassification"}
#: Its classes that apply their `transforms` only by chance.
_BY_CHANCE = {"RandomApply", "RandomChoice"}
#: How many roundings of the data's precision a value may be off its 8-bit level.
_ROUNDINGS = 4


class Normalisation(NamedTuple):
    """`(x - mean) / std`, with one value of each for every channel or for all."""

    mean: tuple[float, ...]
    std: tuple[float, ...]

    def __str__(self) -> str:
        mean, std = (", ".join(f"{value:.4g}" for value in values) for values in self)
        return f"mean {mean} and std {std}"

    def then(self, after: Normalisation) -> Normalisation:
        """The one normalisation that does this and then `after`."""
        mean, std, mean2, std2 = (torch.tensor(v, dtype=torch.float64) for v in (*self, *after))
        return Normalisation(tuple((mean + mean2 * std).tolist()), tuple((std * std2).tolist()))

    def undo(self, values: Any) -> Tensor:
        """A batch as it was before. Values that were 8-bit levels become those exactly."""
        x, count = as_tensor(values), max(map(len, self))
        if not x.is_floating_point() or x.ndim < 2 or count not in (1, x.shape[1], x.shape[-1]):
            raise FeintError(
                f"The data is {x.dtype} of shape {shape_text(x.shape[1:])}, so it does not seem "
                f"normalised with {self}; give the right values with --normalised, or none."
            )
        shape = (-1, *[1] * (x.ndim - 2)) if x.shape[1] == count else (-1,)
        mean, std = (torch.tensor(one, dtype=torch.float64).view(shape) for one in self)
        scaled = x.double() * std
        pixels = scaled + mean
        levels = (pixels * 255).round_().div_(255).add_(0.0)  # which turns -0 into 0
        precision = max(torch.finfo(x.dtype).eps, torch.finfo(torch.float32).eps)
        near = (levels - pixels).abs_() <= (scaled.abs_() + mean.abs()) * (_ROUNDINGS * precision)
        return levels.where(near, pixels).to(torch.promote_types(x.dtype, torch.float32))


def find_normalisation(data: Any) -> Normalisation | None:
    """What torchvision's transforms in a Dataset or a DataLoader do. No item is read."""
    return _find(data, frozenset()) if isinstance(data, Dataset | DataLoader) else None


def _find(thing: Any, above: frozenset[int]) -> Normalisation | None:
    if id(thing) in above:
        return None
    above |= {id(thing)}
    kinds = {k.__name__ for k in type(thing).__mro__ if k.__module__.startswith("torchvision.")}
    if kinds & _NORMALISING:
        mean, std = (parsing.numbers("Normalize's", one) for one in (thing.mean, thing.std))
        return Normalisation(tuple(mean), tuple(std))
    if isinstance(thing, ConcatDataset | ChainDataset):
        return _agreed(_find(part, above) for part in thing.datasets)
    if "Compose" in kinds or isinstance(thing, nn.Sequential):
        whole = None
        for step in thing.transforms if "Compose" in kinds else thing:
            if (found := _find(step, above)) is not None:
                whole = found if whole is None else whole.then(found)
        return whole
    found = _agreed(filter(None, (_find(part, above) for part in _parts(thing))))
    if found is not None and kinds & _BY_CHANCE:
        raise FeintError("The data is normalised only by chance; audit it without augmentation.")
    return found


def _parts(thing: Any) -> Iterator[Any]:
    """The data sets and transforms that an object holds, but for those of labels."""
    held = getattr(thing, "__dict__", {})
    held = held | held["_modules"] if isinstance(thing, nn.Module) else held
    for name, value in held.items():
        listed = isinstance(value, list | tuple | nn.ModuleList) and "transform" in name
        for part in value if listed else [value]:
            usable = isinstance(part, Dataset) or (callable(part) and not isinstance(part, type))
            if usable and not name.startswith(("target_", "label_")):
                yield part


def _agreed(found: Iterable[Normalisation | None]) -> Normalisation | None:
    kinds = list(dict.fromkeys(found))
    if len(kinds) > 1:
        listed = "; ".join(str(kind or "not at all") for kind in kinds)
        raise FeintError(
            f"The data is normalised in several ways ({listed}); give all of it one transform, or "
            "say which applies with --normalised MEAN:STD."
        )
    return kinds[0] if kinds else None
