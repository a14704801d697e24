"""Moves masks and boxes along with the pictures that they belong to."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

if TYPE_CHECKING:
    from feint.threats.transforms import Changes


class Movement(NamedTuple):
    """A geometric change to a batch of pictures of one size, with `parameters` (batch × P)."""

    changes: Changes
    parameters: Tensor
    height: int
    width: int

    def masks(self, masks: Tensor, outside: int) -> Tensor:
        """Labels (batch × pixels), moved. Pixels that come in at the borders get `outside`."""
        shaped = masks.reshape(-1, self.height, self.width)
        return self.changes.moved(shaped, self.parameters, outside).flatten(1).to(masks)

    def boxes(self, boxes: Tensor) -> tuple[Tensor, Tensor]:
        """Boxes (batch × objects × 4), moved and cut to the frame; and the share of each inside it.

        A box is its left, top, right and bottom, from 0 to 1. A turned object's true box depends on
        its shape. This one is halfway between a rectangle's and an ellipse's, so that it overlaps
        either by more than two thirds at any angle.
        """
        matrices = self.changes.matrices(self.parameters, self.height, self.width).to(boxes)
        linear, offset = matrices[:, None, :, :2], matrices[:, None, :, 2]
        sides = boxes.new_tensor([self.width, self.height])
        first, last = boxes[..., :2] * sides, boxes[..., 2:] * sides
        centres = (linear * ((first + last) / 2)[:, :, None]).sum(3) + offset
        axes = linear * ((last - first) / 2)[:, :, None]
        reach = (axes.abs().sum(3) + axes.norm(dim=3)) / 2
        moved = torch.cat([(centres - reach) / sides, (centres + reach) / sides], 2)
        cut = moved.clamp(0, 1)
        whole, left = ((one[..., 2:] - one[..., :2]).prod(2) for one in (moved, cut))
        return cut, left / whole.clamp(min=1e-12)
