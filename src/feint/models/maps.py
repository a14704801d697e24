"""Reads a segmentation model's output as scores for each pixel of the picture."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from feint.errors import shape_text
from feint.graph.intercept import Call, Intercept
from feint.models.model import unknown_label
from feint.models.refusals import WrongTask

#: Where torchvision and Hugging Face put the main head's scores.
_KEYS = ("out", "logits")
_SQUASHES = {"softmax", "log_softmax", "sigmoid"}


def _main_output(out: Any) -> Any:
    """The main head's output: the one with the usual name, or else the first."""
    if isinstance(out, Mapping):
        return _main_output(next((out[key] for key in _KEYS if key in out), list(out.values())))
    if isinstance(out, list | tuple) and out:
        return _main_output(out[0])
    return getattr(out, "logits", out)


class ScoreMaps(nn.Module):
    """A segmentation model with one row for each picture: classes × H × W, flattened.

    A map of another size is scaled to the picture's, bilinearly. A single map becomes two
    classes: the second is ahead where the map is above 0, or above 0.5 if it is of `shares`.
    """

    def __init__(
        self,
        network: nn.Module,
        shares: bool = False,
        logits: bool = False,
        label_count: Callable[[], int] | None = None,
    ) -> None:
        """With `logits`, a last softmax or sigmoid is left out, since it flattens margins.

        With a `label_count`, the network may give each pixel's class, which becomes one-hot.
        """
        super().__init__()
        self.network, self.shares, self.logits = network, shares, logits
        self.label_count = label_count
        #: Whether to take logarithms, of probabilities whose logits cannot be had.
        self.log = False
        #: Of the last call: how many maps there were, whether they were scaled, and the function
        #: that was left out.
        self.maps, self.scaled, self.squash = 0, False, ""

    def _unsquashed(self, x: Tensor) -> Any:
        last: list[tuple[Call, Tensor]] = []

        def keep(call: Call) -> Any:
            out = call.run()
            if not call.writes:
                last[:] = [(call, out)]
            return out

        with Intercept(_SQUASHES, keep):
            out = _main_output(self.network(x))
        self.squash = ""
        for call, squashed in last:
            if squashed is out and not out._version:  # and nothing was written to it since
                axis = call.kwargs.get("dim", (*call.args[1:], None)[0])
                if call.name == "sigmoid" or axis in _class_axes(out, x):
                    self.squash = call.name
                    return call.input
        return out

    def forward(self, x: Tensor) -> Tensor:
        out = self._unsquashed(x) if self.logits else _main_output(self.network(x))
        if not isinstance(out, Tensor) or out.ndim not in (3, 4) or len(out) != len(x):
            what = shape_text(out.shape) if isinstance(out, Tensor) else f"a {type(out).__name__}"
            raise WrongTask(
                f"The model returned {what} for {len(x)} pictures; for masks it must return "
                "batch × classes × height × width."
            )
        if not out.is_floating_point() and self.label_count is not None:
            out = _one_hot(out, x, self.label_count())
        if not out.is_floating_point():
            raise WrongTask(
                "The model returns each pixel's class, which gives the search nothing to follow; "
                "return the scores from before the argmax."
            )
        out = out[:, None] if out.ndim == 3 else out.movedim(_class_axes(out, x)[0], 1)
        out, size = out.to(torch.promote_types(out.dtype, torch.float32)), _size(x)
        self.maps, self.scaled = out.shape[1], out.shape[2:] != size
        if self.scaled:
            out = F.interpolate(out, size, mode="bilinear", align_corners=False)
        if self.maps == 1:
            first = 1 - out if self.shares or self.log else torch.zeros_like(out)
            out = torch.cat([first, out], 1)
        if self.log:
            out = (out + torch.finfo(out.dtype).tiny).log()
        return out.flatten(1)


def _one_hot(labels: Tensor, x: Tensor, count: int) -> Tensor:
    """Each pixel's class as maps of 0 and 1, with the classes where `x` has its channels."""
    labels = labels.long() if labels.ndim == 3 else labels.long().squeeze((1, 3))
    if labels.ndim != 3:
        raise WrongTask("The model returns several maps of whole numbers; return one, or scores.")
    if (odd := (labels < 0) | (labels >= count)).any():
        raise unknown_label(int(labels[odd][0]))
    return F.one_hot(labels, count).float().movedim(3, 3 if _channels_last(x) else 1)


def _channels_last(x: Tensor) -> bool:
    return x.ndim == 4 and x.shape[3] <= 4 < x.shape[1]


def _size(x: Tensor) -> torch.Size:
    """The height and width of pictures as the module gets them."""
    return x.shape[1:3] if _channels_last(x) else x.shape[-2:]


def _class_axes(out: Tensor, x: Tensor) -> tuple[int, ...]:
    """The axis of `out` that holds the classes, counted from either end."""
    if out.ndim != 4:
        return ()
    first, last = out.shape[2:] == _size(x), out.shape[1:3] == _size(x)
    return (3, -1) if (last if first != last else _channels_last(x)) else (1, -3)
