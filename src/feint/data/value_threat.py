"""The threat for arrays whose channels, sensors or values have their own radius or range."""

from __future__ import annotations

import re
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from feint import parsing
from feint.data import amounts
from feint.data.shards import shards
from feint.data.source import Source
from feint.errors import FeintError, explained, shape_text
from feint.threats.boxes import Values
from feint.threats.lp import make_threat


class Statistics(NamedTuple):
    """For each value of an input, over the inputs in which it is not missing, in float64."""

    lows: Tensor
    highs: Tensor
    counts: Tensor
    means: Tensor
    #: The sum of squared distances from the mean.
    squares: Tensor

    @classmethod
    def of(cls, source: Source) -> Statistics:
        """It reads all of the data once. A value that is always missing counts as 0."""
        lows, highs = torch.tensor(torch.inf), torch.tensor(-torch.inf)
        counts = means = squares = torch.zeros((), dtype=torch.float64)
        for _, x, _ in shards(source, None, None, torch.float64):
            lows = lows.minimum(x.nan_to_num(torch.inf).amin(0))
            highs = highs.maximum(x.nan_to_num(-torch.inf).amax(0))
            counts, before = counts + (x == x).sum(0), x - means
            means = means + before.nansum(0) / counts.clamp(min=1)
            squares = squares + (before * (x - means)).nansum(0)  # Welford's update
        return cls(lows.nan_to_num(0, 0, 0), highs.nan_to_num(0, 0, 0), counts, means, squares)

    def deviations(self, shape: tuple[int, ...]) -> Tensor:
        """Standard deviations in this shape: along an axis of length 1, values are pooled."""
        counts = self.counts.sum_to_size(shape).clamp(min=1)
        means = (self.counts * self.means).sum_to_size(shape) / counts
        squares = self.squares + self.counts * (self.means - means).square()
        return (squares.sum_to_size(shape) / counts).sqrt()


def _cells(option: str, given: Any) -> NDArray[Any]:
    """An array of numbers or text, from nested lists, an `.npy` file or `3x1x1:a,b,c`."""
    if parsing.is_npy(given):
        with explained(f"{option} {given} cannot be read", "give an .npy file of numbers"):
            return np.asarray(np.load(Path(given).expanduser(), allow_pickle=False), float)
    if not isinstance(given, str):
        return np.array(given.tolist() if hasattr(given, "tolist") else given, object)
    axes, _, listed = given.partition(":")
    fix = "give a shape and one entry, or one for each of its places, like 3x1x1:0.1,0.2,0.3"
    with explained(f"{option} {given} cannot be used", fix):
        shape = [int(length) for length in re.split("[x×]", axes)]
        cells = np.array(amounts.split_list(listed), object)
        return np.broadcast_to(cells, shape) if len(cells) == 1 else cells.reshape(shape)


def _require_fit(option: str, own: tuple[int, ...], shape: tuple[int, ...]) -> None:
    if len(own) != len(shape) or any(n not in (1, m) for n, m in zip(own, shape, strict=True)):
        raise FeintError(
            f"{option} has the shape {shape_text(own)}, but each input is {shape_text(shape)}; "
            "give it as many axes, each of the input's length or of length 1."
        )


def _spans(given: Any, shape: tuple[int, ...]) -> tuple[Tensor, Tensor]:
    """The lowest and the highest values, in one shape."""
    fix = "give the lowest and the highest values, like 3x1x1:0..1,0..2,-1..1"
    with explained("--range cannot be used", fix):
        if isinstance(given, str) and not parsing.is_npy(given):
            cells = _cells("--range", given)
            pairs = [amounts.bounds("each", cell) for cell in cells.flat]
            if any(way for _, way in pairs):
                raise FeintError("Only a table's columns can be held to one direction.")
            given = np.array([ends for ends, _ in pairs], float).T.reshape(2, *cells.shape)
        ends = _cells("--range", given) if parsing.is_npy(given) else given
        low, high = (torch.tensor(_cells("--range", end).astype(float)) for end in ends)
    for end in (low, high):
        _require_fit("--range", end.shape or shape, shape)
    if not ((high - low).isfinite() & (low <= high)).all():
        raise FeintError(f"--range is no range in some place; {fix}.")
    # Data that lies on a bound must still lie inside it after rounding to float32.
    low, high = torch.broadcast_tensors(low.minimum(low.float()), high.maximum(high.float()))
    return low.contiguous(), high.contiguous()


def _require_inside(source: Source, low: Tensor, high: Tensor) -> None:
    for indices, x, _ in shards(source, None, None, torch.float64):
        if len(outside := ((x < low) | (x > high)).nonzero()):
            row, *place = outside[0].tolist()
            raise FeintError(
                f"Input {int(indices[row])} has the value {float(x[row, *place]):g} at {place}, "
                "outside its --range; widen that, or correct the input."
            )


def _limits(source: Source, given: Any, shape: tuple[int, ...]) -> Tensor:
    """The radii in the data's units, with as many axes as an input."""
    _require_fit("--eps", (cells := _cells("--eps", given)).shape, shape)
    in_deviations = any(str(cell).endswith("sd") for cell in cells.flat)
    scales = Statistics.of(source).deviations(cells.shape) if in_deviations else None
    each = [1.0] * cells.size if scales is None else scales.flatten().tolist()
    radii = [amounts.radius(cell, scale) for cell, scale in zip(cells.flat, each, strict=True)]
    return torch.tensor(radii, dtype=torch.float64).view(cells.shape)


def value_threat(
    source: Source, shape: tuple[int, ...], given: list[Any], input_range: Any
) -> tuple[Values, list[float]]:
    """The threat and its radii, for inputs of `shape`. With None as `input_range`, it has none."""
    threat, texts = Values(0.0), [str(one) for one in given if not parsing.is_shaped(one)]
    if len(texts) < len(given):
        if len(given) > 1:
            raise FeintError("Radii for channels or values give no curve; give one --eps.")
        threat, radii = replace(threat, limits=_limits(source, given[0], shape)), [1.0]
    elif any(text.endswith("sd") for text in texts):
        if len(shape) > 1 or not all(text.endswith("sd") for text in texts):
            axes = "x".join(["1"] * (len(shape) - 1) + [str(shape[-1])])
            raise FeintError(
                f"Say whose standard deviations are meant, as in --eps {axes}:0.1sd for each place "
                f"on the last axis of inputs of {shape_text(shape)}."
            )
        threat = replace(threat, limits=Statistics.of(source).deviations(shape), unit="sd")
        radii = sorted({parsing.radius(text.removesuffix("sd")) for text in texts})
    else:
        radii = sorted({parsing.radius(one) for one in given})
    threat = replace(threat, eps=max(radii, default=0.0))
    if parsing.is_shaped_range(input_range):
        _require_inside(source, *(spans := _spans(input_range, shape)))
        low, high = float(spans[0].min()), float(spans[1].max())
        return replace(threat, low=low, high=high, spans=spans), radii
    if input_range is not None:
        low, high = make_threat("linf", 0, input_range).bounds
        return replace(threat, low=low, high=high), radii
    assert threat.limits is not None
    found, reach = Statistics.of(source), threat.eps * float(threat.limits.max()) + 1
    low, high = float(found.lows.min()) - reach, float(found.highs.max()) + reach
    return replace(threat, low=low, high=high, bounded=False), radii
