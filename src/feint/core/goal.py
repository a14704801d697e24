"""Goals: what counts as fooling the model."""

from __future__ import annotations

from typing import Protocol

import torch
from torch import Tensor


class Goal(Protocol):
    """A goal can be reached by several *routes*, such as one for each wrong class."""

    def margins(self, scores: Tensor, y: Tensor) -> Tensor:
        """Per input and route, a margin: below zero when fooled, infinite if there is no route."""

    def fooled(self, scores: Tensor, y: Tensor) -> Tensor:
        """The exact test of success, per input."""


class Untargeted:
    """Any class but the true one."""

    def margins(self, scores: Tensor, y: Tensor) -> Tensor:
        true = y[:, None]
        return (scores.gather(1, true) - scores).scatter(1, true, torch.inf)

    def fooled(self, scores: Tensor, y: Tensor) -> Tensor:
        # A model that answers NaN has not given the right answer, wherever argmax points.
        return (scores.argmax(1) != y) | scores.isnan().any(1)
