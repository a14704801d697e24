"""Tests of whether a gradient predicts what a model does: along chords of the threat."""

from __future__ import annotations

import math
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from feint.engine.engine import Engine
from feint.randomness import seeded
from feint.threats.threat import Threat, per_row

#: A chord is searched for a jump in so many pieces, and the oddest is then halved so often.
_PIECES, _HALVINGS = 12, 7
#: A jump counts from this share of the usual change along a whole chord.
_JUMP = 0.01
#: A chord crosses the threat at random or against the gradient, or runs across to another input.
Chord = Literal["random", "downhill", "across"]


def _chords(engine: Engine, threat: Threat, chord: Chord, x: Tensor, y: Tensor) -> Tensor:
    """For each input, a change in all that may change but a table's categories."""
    direction = noise_like(x)
    if chord == "downhill":
        direction = -engine.gradient(x, y, engine.margins(x, y).argmin(1))[1]
    ends = x.roll(len(x) // 2, 0) if chord == "across" else threat.step(x, x, direction)
    change = threat.apply_mask(ends - x).nan_to_num_(0.0)  # a value may be missing at either end
    change[:, [*threat.discrete.fixed, *threat.discrete.categories]] = 0
    return change


def noise_like(x: Tensor) -> Tensor:
    """The same normal noise at every call."""
    return torch.empty_like(x).normal_(generator=torch.Generator(x.device).manual_seed(0))


def _margins(engine: Engine, points: Tensor, y: Tensor) -> Tensor:
    with seeded(0, points.device):  # a random model draws the same at each point
        return engine.margins(points, y)


def agreement(
    engine: Engine, threat: Threat, chord: Chord, share: float, x: Tensor, y: Tensor
) -> float:
    """The cosine between what the gradient predicts along chords, and what margins do.

    It is taken over the last `share` of each chord, in pieces of at most an eighth of it.
    """
    whole, pieces = _chords(engine, threat, chord, x, y), math.ceil(8 * share)
    change = whole * (share / pieces)
    targets = _margins(engine, x, y).argmin(1)
    end, predicted = x + whole, torch.zeros_like(targets, dtype=torch.float64)
    for piece in range(pieces):
        with seeded(0, x.device):
            gradient = engine.gradient(end - (piece + 0.5) * change, y, targets)[1]
        predicted += (gradient * change).flatten(1).sum(1)
    rise = _margins(engine, end, y) - _margins(engine, end - pieces * change, y)
    actual = rise.gather(1, targets[:, None])[:, 0].double()
    if not change.any():
        return float(chord != "across")
    both = (F.normalize(one, dim=0, eps=1e-300) for one in (predicted, actual))
    return float(torch.dot(*both).nan_to_num(0.0))


def jumps(engine: Engine, threat: Threat, chord: Chord, x: Tensor, y: Tensor) -> bool:
    """Whether the margin jumps on a chord from any of the inputs.

    A change that does not shrink as its piece of the chord is halved is a jump.
    """
    change = _chords(engine, threat, chord, x, y)

    def at(share: Tensor) -> Tensor:
        margins = _margins(engine, x + per_row(share, x) * change, y)
        return margins.amin(1).nan_to_num(0, 1e30, -1e30)

    ones, rows = x.new_ones(len(x)), torch.arange(len(x), device=x.device)
    along = torch.stack([at(ones * piece / _PIECES) for piece in range(_PIECES + 1)], 1)
    steps = along.diff()
    usual = steps.median(1).values
    odd = (steps - usual[:, None]).abs().argmax(1)
    start, length = odd / _PIECES * ones, 1 / _PIECES
    before, after = along[rows, odd], along[rows, odd + 1]
    first = (after - before).abs()
    for _ in range(_HALVINGS):
        length, usual = length / 2, usual / 2
        middle = at(start + length)
        later = (after - middle - usual).abs() > (middle - before - usual).abs()
        start = start + length * later
        before, after = middle.where(later, before), after.where(later, middle)
    rounding = 16 * torch.finfo(engine.model.dtype).eps * along.abs().amax(1)
    least = torch.maximum(_JUMP * steps.abs().sum(1).median(), rounding)
    tied = torch.minimum(before.abs(), after.abs()) <= rounding  # as where a vote breaks a tie
    return bool((((after - before).abs() > torch.maximum(least, first / 8)) & ~tied).any())
