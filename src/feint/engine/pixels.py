"""The goals and the runtime of a model with a class for each pixel.

Scores are batch × (classes · pixels), and exist for one batch at a time. What is kept for a shard
is each pixel's class. A row of `y` is one number, then each pixel's true class or `IGNORED`.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from feint.engine.runtime import Runtime
from feint.goals import Goal, straight_through

IGNORED = -1
#: A wrong pixel's weight fades so many times as fast with its margin as a right one's.
_FADE = 2.0
#: Rivals count as level within this share of the blur.
_RIVALS = 0.3
#: Two scores within this share of the picture's largest are a tie, which rounding may decide.
_TIE = 1e-5


def by_class(scores: Tensor, pixels: int) -> Tensor:
    """Flat scores as batch × classes × pixels."""
    return scores.view(len(scores), -1, pixels)


class LostPixels(Goal):
    """Fewer pixels are right than the first number of `y`. Outputs are each pixel's class."""

    votes, graded = False, True

    def answers(self, outputs: Tensor, y: Tensor) -> Tensor:
        """How many pixels are right."""
        return (outputs == y[:, 1:]).sum(1)

    def margins(self, scores: Tensor, y: Tensor) -> Tensor:
        return (self.answers(scores, y) - y[:, 0] + 0.5)[:, None]

    def right(self, outputs: Tensor, y: Tensor) -> Tensor:
        return self.answers(outputs, y) > 0

    def shown(self, outputs: Tensor, y: Tensor) -> list[Any]:
        masks = outputs.nan_to_num(IGNORED).int().cpu(), y[:, 1:].cpu()
        return [{"mask": mask, "truth": truth} for mask, truth in zip(*masks, strict=True)]


def _pixel_margins(scores: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    """As batch × pixels: the true class's lead, and whether the pixel counts."""
    truth = y[:, 1:].long()
    scores, own = by_class(scores, truth.shape[1]), truth.clamp(min=0)[:, None]
    rival = scores.detach().scatter(1, own, -torch.inf).max(1, keepdim=True).indices
    both = scores.gather(1, torch.cat([own, rival], 1))
    return (both[:, 0] - both[:, 1]).nan_to_num(-1.0, 1e30, -1e30), truth != IGNORED


class MeanMargin(Goal):
    """The mean of the pixels' margins: a plain function, on which gradients can be checked."""

    votes = False

    def margins(self, scores: Tensor, y: Tensor) -> Tensor:
        margins, counted = _pixel_margins(scores, y)
        return (margins * counted).sum(1, keepdim=True) / counted.sum(1, keepdim=True).clamp(min=1)


class SoftCount(Goal):
    """The number of right pixels, with the gradient of a count that is blurred by a sigmoid.

    The first number of `y` is the blur, as a share of the right pixels' mean margin.
    """

    votes = False

    def margins(self, scores: Tensor, y: Tensor) -> Tensor:
        fixed, counted = _pixel_margins(scores.detach(), y)
        right = (fixed >= 0) & counted
        count = right.sum(1, keepdim=True).to(scores.dtype)
        blur = y[:, :1] * (fixed * right).sum(1, keepdim=True) / count.clamp(min=1)
        blur = blur.clamp(min=1e-20)
        distance = (fixed.where(right, -_FADE * fixed) / blur).clamp(max=1e30)
        # The sigmoid's slope, scaled so that it cannot vanish for all of a picture's pixels.
        slopes = (2 * F.logsigmoid(distance) - distance).masked_fill(~counted, -torch.inf)
        # Rivals share the push, since the nearest may not be the one that can overtake.
        scores, own = by_class(scores, fixed.shape[1]), y[:, None, 1:].long().clamp(min=0)
        rivals = (scores.detach() / (_RIVALS * blur[:, None])).scatter_(1, own, -torch.inf)
        weights = rivals.softmax(1).neg_().scatter_(1, own, 1.0).mul_(slopes.softmax(1)[:, None])
        guide = (weights.nan_to_num_(0.0) * scores).nan_to_num(0, 0, 0).sum((1, 2))
        return straight_through(count, guide[:, None])


@dataclass(kw_only=True)
class PixelRuntime(Runtime):
    """Judges by each pixel's class, so that nothing of the size of the scores outlives a batch."""

    #: The same model with its logits as the output, and `MeanMargin` as the goal.
    guide: Runtime
    classes: int

    def _scores(self, points: Tensor) -> Tensor:
        return by_class(self.model.output(points), points.shape[2:].numel())

    @torch.no_grad()
    def judge(self, points: Tensor) -> tuple[Tensor, Tensor]:
        """Each pixel's class (batch × pixels), twice. It is NaN where a score is."""

        def read(part: Tensor) -> Tensor:
            top, classes = self._scores(part).max(1)
            return classes.float().masked_fill_(top.isnan(), torch.nan)

        return (classes := self.batches.map(points, read)), classes

    @torch.no_grad()
    def ties(self, points: Tensor) -> Tensor:
        """How many of each picture's pixels might get another class on another machine."""
        share = max(_TIE, 2 * torch.finfo(self.model.dtype).eps)

        def count(part: Tensor) -> Tensor:
            first, second = self._scores(part).topk(2, 1).values.unbind(1)
            size = first.nan_to_num(0, 0, 0).abs().amax(1, keepdim=True)
            return (first - second <= share * size).sum(1)

        return self.batches.map(points, count)
