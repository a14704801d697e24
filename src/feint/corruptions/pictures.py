"""Pictures in the order of axes that the changes need, whatever the data's own."""

from __future__ import annotations

from torch import Tensor

from feint.errors import FeintError, shape_text

_CHANNELS = range(1, 5)
#: Anything with a shorter side is a row or a series.
_SHORTEST_SIDE = 5


def _channels_last(x: Tensor) -> bool:
    return x.ndim == 4 and x.shape[1] not in _CHANNELS and x.shape[3] in _CHANNELS


def channels_first(x: Tensor) -> Tensor:
    """A batch of pictures as batch × C × H × W."""
    return x[:, None] if x.ndim == 3 else x.permute(0, 3, 1, 2) if _channels_last(x) else x


def laid_out_like(x: Tensor, pictures: Tensor) -> Tensor:
    """The inverse of `channels_first`, for `pictures` that were made from `x`."""
    if x.ndim == 3:
        return pictures[:, 0]
    return pictures.permute(0, 2, 3, 1) if _channels_last(x) else pictures


def are_pictures(x: Tensor) -> bool:
    """Whether a batch has the shape of pictures."""
    shape = channels_first(x).shape[1:]
    return len(shape) == 3 and shape[0] in _CHANNELS and min(shape[1:]) >= _SHORTEST_SIDE


def picture_size(x: Tensor) -> tuple[int, int]:
    """The height and width of a batch of pictures. Other inputs are refused."""
    if not are_pictures(x):
        raise FeintError(
            f"The inputs have shape {shape_text(x.shape[1:])}, and feint stress changes pictures; "
            "give them as height × width, with up to 4 channels before or after, or run feint "
            "audit."
        )
    height, width = channels_first(x).shape[2:]
    return height, width
