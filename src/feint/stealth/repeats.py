"""Finds inputs that are copies of one another, exactly or but for a little noise.

A trigger that is in the data twenty times is still one input, and must not make the neuron that it
fires look like one that works.
"""

from __future__ import annotations

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

_SKETCH = 32
#: Every input is compared with this many, which are sure to include any that is often repeated.
_ANCHORS = 2048
#: A copy is nearer than this share of the usual distance from an input to its nearest neighbour.
_NEAR = 0.2
#: That usual distance is measured from about so many inputs; and so many are compared at once.
_MEASURED, _BLOCK = 256, 64


def sketch(x: Tensor) -> Tensor:
    """A random projection of a batch to inputs × 32, which roughly keeps distances."""
    flat, generator = x.flatten(1).float(), torch.Generator().manual_seed(0)
    signs = torch.randint(2, flat.shape[1:], generator=generator).to(flat) * 2 - 1
    padded = F.pad(flat * signs, (0, -flat.shape[1] % _SKETCH))
    return padded.unflatten(1, (-1, _SKETCH)).sum(1).nan_to_num(0, 0, 0).cpu()


def originals(sketches: Tensor) -> Tensor:
    """For each input, the position of the one that stands for it and all its copies."""
    order = torch.randperm(len(sketches), generator=torch.Generator().manual_seed(0))[:_ANCHORS]
    points = sketches.double() - sketches.double().mean(0)
    anchors = points[order]
    different = torch.from_numpy(np.unique(anchors.numpy(), axis=0))
    if len(different) == 1:
        return torch.zeros(len(points), dtype=torch.long)
    some = torch.arange(0, len(different), max(1, len(different) // _MEASURED))
    radius = _NEAR * _gaps(different[some], different, some).quantile(0.75)
    found, own = torch.arange(len(points)), torch.full((len(points),), -1)
    own[order] = torch.arange(len(order))
    for rows in found[_gaps(points, anchors, own) <= radius].split(_ANCHORS):
        copied, anchor = (torch.cdist(points[rows], anchors) <= radius).max(1)
        found[rows] = torch.where(copied, order[anchor], rows)
    return found


def _gaps(points: Tensor, anchors: Tensor, own: Tensor) -> Tensor:
    """Each point's distance to the nearest anchor but itself. `own` is its place there, or -1."""
    # With one more column, |a|² − 2 (p, a) is a single product.
    table, nearest = torch.cat([-2 * anchors.T, anchors.square().sum(1)[None]]), []
    for rows, places in zip(
        F.pad(points, (0, 1), value=1).split(_BLOCK), own.split(_BLOCK), strict=True
    ):
        squares = rows @ table
        squares[places >= 0, places[places >= 0]] = torch.inf
        nearest.append(squares.amin(1))
    return (torch.cat(nearest) + points.square().sum(1)).clamp(min=0).sqrt()
