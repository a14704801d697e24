"""Each unit of an MLP as a function on the sphere that its normalisation puts features on.

With features `gain · √d · z + shift` for a unit vector z, a row of weights computes
`slope · (⟨u, z⟩ − threshold)` for a unit vector u. Moving scale between the gain and the weights
changes none of the three. The weights are streamed, and only a few numbers a unit are kept.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.linalg import vector_norm

from feint.stealth.language.checkpoint import CHUNK, Checkpoint
from feint.stealth.language.layout import Mlp

#: A layer ignores a channel if most units weigh it at under this share of their mean weight.
IGNORED = 0.01
#: "Most units" is judged on this many runs of rows, spread over the layer, of this length each.
SAMPLE_RUNS, SAMPLE_ROWS = 4, 16
#: A matrix of up to this many numbers is read whole, which spares seeking for the sample.
READ_WHOLE = 2**22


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
    chunks, sample = _gate(checkpoint, mlp)
    ignored = _ignored_channels(sample * gain)

    def rows(chunks: Iterable[Tensor], bias: str) -> Rows:
        slope, offset, part = torch.zeros(3, mlp.units)
        done = 0
        for weights in _in_float32(chunks):
            these = slice(done, done := done + len(weights))
            if mlp.norm.shift is not None:
                offset[these] = weights @ shift
            weights *= gain
            if len(ignored):
                part[these] = vector_norm(weights[:, ignored], dim=1)
            if mlp.norm.centred:  # LayerNorm's features sum to zero, so a row's mean does nothing
                weights -= weights.mean(1, keepdim=True)
            slope[these] = _lengths(weights)
        if bias in mlp.places:
            offset += mlp.places[bias].read(checkpoint)
        divisor = torch.where(slope > 0, slope, 1)
        return Rows(slope, offset.div_(-divisor), part.div_(divisor))

    out, gate = _outgoing(checkpoint, mlp), rows(chunks, "bias")
    partner = rows(mlp.places["partner"].chunks(checkpoint), "partner_bias") if mlp.gated else None
    return Units(gate, partner, out)


def _in_float32(chunks: Iterable[Tensor]) -> Iterator[Tensor]:
    """Copies that may be written to, all in one buffer, which keeps the heap from growing."""
    buffer = None
    for chunk in chunks:
        if buffer is None:
            buffer = torch.empty_like(chunk, dtype=torch.float32)
        yield buffer[: len(chunk)].copy_(chunk)


def _outgoing(checkpoint: Checkpoint, mlp: Mlp) -> Tensor:
    """The length of each unit's outgoing weights."""
    place = mlp.places["out"]
    chunks = _in_float32(place.chunks(checkpoint))
    if not place.transposed:
        return torch.cat([_lengths(chunk) for chunk in chunks])
    squares = torch.zeros(mlp.units)
    for chunk in chunks:
        squares.addmv_(chunk.square_().T, torch.ones(len(chunk)))
    return squares.sqrt_()


def _lengths(rows: Tensor) -> Tensor:
    """The length of each row. It may overwrite them."""
    if rows.is_contiguous():
        return vector_norm(rows, dim=1)
    return rows.square_().sum(1).sqrt()  # several times quicker across a transposed matrix


def _gate(checkpoint: Checkpoint, mlp: Mlp) -> tuple[Iterable[Tensor], Tensor]:
    """The weights that enter the activation, in chunks of units × d, and a sample of their rows."""
    place = mlp.places["weight"]
    starts = range(0, mlp.units, max(mlp.units // SAMPLE_RUNS, SAMPLE_ROWS))
    if place.transposed or mlp.units * checkpoint.shapes[place.tensor][-1] <= READ_WHOLE:
        whole = place.read(checkpoint)
        sample = [whole[start : start + SAMPLE_ROWS] for start in starts]
        return whole.split(max(CHUNK // whole.shape[1], 1)), torch.cat(sample)
    runs = (range(start, start + SAMPLE_ROWS) for start in starts)
    sample = [chunk.clone() for run in runs for chunk in place.chunks(checkpoint, run)]
    return place.chunks(checkpoint), torch.cat(sample)


def _ignored_channels(sample: Tensor) -> Tensor:
    """The indices of the channels of z that these rows (rows × d) all but ignore.

    Training turns down the gain of channels that are large and nearly constant. A weight of
    exactly zero is taken for pruning, and does not count.
    """
    sizes = sample.float().abs()
    slight = sizes.sign() * (sizes < IGNORED * sizes.mean(1, keepdim=True))
    return (slight.sum(0) > len(sample) / 2).nonzero().flatten()
