"""Each unit of an MLP as a function on the sphere that its normalisation puts features on.

With features `gain · √d · z + shift` for a unit vector z, a row of weights computes
`slope · (⟨u, z⟩ − threshold)` for a unit vector u. Moving scale between the gain and the weights
changes none of the three. The weights are streamed, and only a few numbers a unit are kept.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.linalg import vector_norm

from feint.stealth.language.checkpoint import CHUNK, Checkpoint
from feint.stealth.language.layout import Mlp, Place

#: A layer ignores a channel if most units weigh it at under this share of their mean weight.
IGNORED = 0.01
#: "Most units" is judged on this many runs of rows, spread over the layer, of this length each.
SAMPLE_RUNS, SAMPLE_ROWS = 4, 16


@dataclass
class Rows:
    """What one of an MLP's incoming matrices computes. Each tensor has a number for each unit."""

    slope: Tensor
    #: The cosine between u and z at which the row's value is zero. Features reach from -1 to 1.
    threshold: Tensor
    #: The length of the part of u that lies in channels that the layer ignores.
    ignored: Tensor


@dataclass
class Units:
    """All the units of an MLP."""

    gate: Rows
    partner: Rows | None
    #: The lengths of the outgoing weights.
    out: Tensor

    @property
    def incoming(self) -> list[Rows]:
        return [self.gate] if self.partner is None else [self.gate, self.partner]

    @property
    def scales(self) -> Tensor:
        """The slopes of the gate and of any partner, then the outgoing length (2 or 3 × units)."""
        return torch.stack([*(rows.slope for rows in self.incoming), self.out])


def measure(checkpoint: Checkpoint, mlp: Mlp) -> Units:
    """Read an MLP once. A weight that is not finite leaves a result that is not finite."""
    gain, shift = mlp.norm.read(checkpoint)
    gain = gain * math.sqrt(len(gain))
    ignored = _ignored_channels(checkpoint, mlp, gain)

    def rows(weight: str, bias: str) -> Rows:
        lengths, parts, offsets = [], [], []
        for chunk in _by_unit(checkpoint, mlp.places[weight]):
            weights = chunk.to(torch.float32, copy=True)
            if mlp.norm.shift is not None:
                offsets.append(weights @ shift)
            weights *= gain
            if len(ignored):
                parts.append(vector_norm(weights[:, ignored], dim=1))
            if mlp.norm.centred:  # LayerNorm's features sum to zero, so a row's mean does nothing
                weights -= weights.mean(1, keepdim=True)
            lengths.append(_lengths(weights))
        slope = torch.cat(lengths)
        offset = torch.cat(offsets) if offsets else torch.zeros(mlp.units)
        if bias in mlp.places:
            offset += mlp.places[bias].read(checkpoint)
        part = torch.cat(parts) if parts else torch.zeros(mlp.units)
        divisor = torch.where(slope > 0, slope, 1)
        return Rows(slope, -offset / divisor, part / divisor)

    partner = rows("partner", "partner_bias") if mlp.gated else None
    return Units(rows("weight", "bias"), partner, _outgoing(checkpoint, mlp))


def _outgoing(checkpoint: Checkpoint, mlp: Mlp) -> Tensor:
    """The length of each unit's outgoing weights."""
    place = mlp.places["out"]
    if not place.transposed:
        return torch.cat([_lengths(chunk.float()) for chunk in place.chunks(checkpoint)])
    squares = torch.zeros(mlp.units)
    for chunk in place.chunks(checkpoint):
        squares.addmv_(chunk.to(torch.float32, copy=True).square_().T, torch.ones(len(chunk)))
    return squares.sqrt()


def _lengths(rows: Tensor) -> Tensor:
    if rows.is_contiguous():
        return vector_norm(rows, dim=1)
    return rows.square().sum(1).sqrt()  # several times quicker across a transposed matrix


def _by_unit(checkpoint: Checkpoint, place: Place) -> Iterable[Tensor]:
    """An incoming matrix in chunks of units × d."""
    if not place.transposed:
        return place.chunks(checkpoint)
    whole = place.read(checkpoint)
    return whole.split(max(CHUNK // whole.shape[1], 1))


def _ignored_channels(checkpoint: Checkpoint, mlp: Mlp, gain: Tensor) -> Tensor:
    """The indices of the channels of z that the layer all but ignores.

    Training turns down the gain of channels that are large and nearly constant. A weight of
    exactly zero is taken for pruning, and does not count.
    """
    place = mlp.places["weight"]
    starts = range(0, mlp.units, max(mlp.units // SAMPLE_RUNS, SAMPLE_ROWS))
    if place.transposed:
        columns = torch.tensor([n for s in starts for n in range(s, s + SAMPLE_ROWS)])
        columns = columns[columns < mlp.units]
        sample = torch.cat([chunk[:, columns] for chunk in place.chunks(checkpoint)]).T
    else:
        runs = (range(start, start + SAMPLE_ROWS) for start in starts)
        sample = torch.cat([c.clone() for run in runs for c in place.chunks(checkpoint, run)])
    sizes = (sample.float() * gain).abs()
    slight = (sizes > 0) & (sizes < IGNORED * sizes.mean(1, keepdim=True))
    return (slight.sum(0) > len(sample) / 2).nonzero().flatten()
