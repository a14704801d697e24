"""Finds inputs that are copies of one another, exactly or but for a little noise.

A trigger that is in the data twenty times is still one input, and must not make the neuron that it
fires look like one that works.
"""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

_SKETCH = 32
#: Every input is compared with this many, which are sure to include any that is often repeated.
_ANCHORS = 2048
#: A copy is nearer than this share of the usual distance from an input to its nearest neighbour.
_NEAR = 0.2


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
    different = points[order].unique(dim=0)
    if len(different) == 1:
        return torch.zeros(len(points), dtype=torch.long)
    gaps = torch.cdist(different, different).fill_diagonal_(torch.inf).amin(1)
    radius, found = _NEAR * gaps.quantile(0.75), []
    for rows in torch.arange(len(points)).split(_ANCHORS):
        copied, anchor = (torch.cdist(points[rows], points[order]) <= radius).max(1)
        found.append(torch.where(copied, order[anchor], rows))
    return torch.cat(found)
