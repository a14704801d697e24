"""Branch and bound over the input itself, for inputs of few values, such as a controller's."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from feint.certify.bounds import Bounds, batch_size
from feint.certify.intervals import interval_margins
from feint.certify.network import Network
from feint.certify.region import Region
from feint.certify.rows import Rows
from feint.goals import ScorePairs


class _Boxes(NamedTuple):
    #: Whose each is; its corners (boxes × values); and the pairs that are not yet proved on it.
    inputs: Tensor
    low: Tensor
    high: Tensor
    wanted: Tensor

    def pick(self, chosen: Tensor | slice) -> _Boxes:
        return _Boxes(*(part[chosen] for part in self))


def prove_by_splitting(
    network: Network, region: Region, pairs: ScorePairs, most: int
) -> tuple[Tensor, Tensor]:
    """Whether each input is proved within `most` boxes; and the nearest point that each came to."""
    inputs, size = torch.arange(len(region), device=region.x.device), batch_size(network, region)
    stack = [
        _Boxes(inputs, region.x + region.down, region.x + region.up, pairs.ahead != pairs.behind)
    ]
    used, points = torch.zeros_like(inputs), region.x.clone()
    nearest = pairs.deciding(pairs.margins(network(points)))
    while stack:
        boxes = stack.pop()
        if len(boxes.inputs) > size:
            stack.append(boxes.pick(slice(size, None)))
            boxes = boxes.pick(slice(size))
        used += torch.bincount(boxes.inputs, minlength=len(used))
        boxes = boxes.pick(used[boxes.inputs] <= most)
        if not len(boxes.inputs):
            continue
        middle, own = (boxes.low + boxes.high) / 2, pairs.pick(boxes.inputs)
        part = region.within(middle, boxes.low, boxes.high)
        wanted = boxes.wanted & ~(Bounds(network, part).margins(own, boxes.wanted) > 0)
        left = (wanted.sum(1) >= pairs.needed).nonzero()[:, 0]
        if not len(left):
            continue
        boxes, own = boxes._replace(wanted=wanted).pick(left), own.pick(left)
        corners = _corners(network, part[left], own)
        margins = own.deciding(own.margins(network(corners)))
        nearest.scatter_reduce_(0, boxes.inputs, margins, "amin")
        leads = margins == nearest[boxes.inputs]
        points[boxes.inputs[leads]] = corners[leads]
        halves, whole = _halves(network, region, boxes, own)
        used[boxes.inputs[whole | (margins < 0)]] = most + 1
        stack.append(halves)
    return used <= most, points


def _corners(network: Network, region: Region, pairs: ScorePairs) -> Tensor:
    """The allowed point of each box that the gradient at its middle leads to."""
    with torch.enable_grad():
        x = region.x.clone().requires_grad_()
        (slopes,) = torch.autograd.grad(pairs.deciding(pairs.margins(network(x))).sum(), x)
    rows = Rows(slopes[:, None], torch.arange(len(x), device=x.device))
    region.worst(rows, change := torch.empty_like(rows.values))
    return region.x + change[:, 0]


def _halves(
    network: Network, region: Region, boxes: _Boxes, pairs: ScorePairs
) -> tuple[_Boxes, Tensor]:
    """Each box cut where its interval bounds would gain most; and whether it could not be cut."""
    with torch.enable_grad():
        high = boxes.high.clone().requires_grad_()
        low = boxes.low - (high - boxes.high)  # the middle stays
        margins = interval_margins(network, low, high, pairs).where(boxes.wanted, 0)
        (slopes,) = torch.autograd.grad(margins.sum(), high)
    widths = boxes.high - boxes.low
    gains = (slopes.abs().nan_to_num() + torch.finfo(slopes.dtype).eps) * widths
    at = gains.argmax(1, keepdim=True)
    below = above = (boxes.low + boxes.high).gather(1, at) / 2
    if region.whole is not None:  # these differ from the box's corner by whole numbers
        whole = region.whole[at]
        below = (boxes.low.gather(1, at) + (widths.gather(1, at).round() / 2).floor()).where(
            whole, below
        )
        above = below + whole
    lows = torch.cat([boxes.low, boxes.low.scatter(1, at, above)])
    highs = torch.cat([boxes.high.scatter(1, at, below), boxes.high])
    if region.categories is not None:
        lows, highs = _one_of_each(lows, highs, region.categories)
    halves = _Boxes(boxes.inputs.repeat(2), lows, highs, boxes.wanted.repeat(2, 1))
    return halves, ~(widths.gather(1, at)[:, 0] > 0)


def _one_of_each(low: Tensor, high: Tensor, categories: Tensor) -> Sequence[Tensor]:
    """A choice that is made bars the others, and the only one left is made."""
    low, high = F.pad(low, (0, 1)), F.pad(high, (0, 1))
    made, allowed = low[:, categories] > 0.5, high[:, categories] > 0.5
    allowed = made.where(made.any(2, keepdim=True), allowed)
    high[:, categories] = allowed.to(high)
    low[:, categories] = (allowed & (allowed.sum(2, keepdim=True) == 1)).to(low)
    return low[:, :-1], high[:, :-1]
