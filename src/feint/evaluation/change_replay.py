"""Makes the changed pictures of a stored run again, from their parameters."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from feint.evaluation.result import Result
from feint.search.changed_state import pattern_keys
from feint.threats.threat import per_row

#: Another machine's picture may differ by this share of the range for each pixel of its side, as
#: positions are rounded too. Smaller pictures count as having the least side.
_ROUNDING, _LEAST_SIDE = 1e-6, 64
_LEVEL = 1 / 255
#: JPEG and shot noise may make a step of that rounding: in this share of the pixels or in one of
#: JPEG's blocks with its border, and by so many grey levels on average over the picture.
_STEPPED_SHARE, _BLOCK, _STEPPED_LEVELS = 0.03, 18 * 18, 2


class Rebuilt(NamedTuple):
    """Changed pictures, each moved towards its stored example as far as rounding explains."""

    pictures: Tensor
    #: For each, whether its parameters lie within the limits; and whether it fits its example only
    #: if a step is allowed for.
    allowed: Tensor
    stepped: Tensor


def rebuilt(
    result: Result, x: Tensor, parameters: Tensor, points: Tensor, in_file: bool = False
) -> Rebuilt:
    """What the examples `points` must lie around, from the inputs and their parameters (batch × P).

    An example `in_file` was rounded to 8 bits besides.
    """
    changes, threat = result.transforms, result.threat
    assert changes is not None
    allowed = ((parameters >= changes.low) & (parameters <= changes.high)).all(1)
    parameters = parameters.where(allowed[:, None], changes.identity)
    pictures = changes.apply(x, parameters, keys=pattern_keys(changes, x, result.settings["seed"]))
    span, rounding = threat.high - threat.low, _ROUNDING * max(*x.shape[2:], _LEAST_SIDE)
    reach = span * (rounding + 2 * torch.finfo(x.dtype).eps + in_file * _LEVEL / 2)
    pictures = points.clamp(pictures - reach, pictures + reach)
    stepped = torch.zeros(len(x), dtype=torch.bool, device=x.device)
    if changes.stepped:
        apart = (points - pictures).abs().amax(1).flatten(1)
        count = min(apart.shape[1], max(_BLOCK, int(_STEPPED_SHARE * apart.shape[1])))
        places = torch.zeros_like(apart).scatter_(1, apart.topk(count).indices, 1.0) > 0
        nearest = threat.projection(pictures)(points.clone())
        small = (points - nearest).abs().flatten(1).mean(1) <= _STEPPED_LEVELS * _LEVEL * span
        stepped = small & ~threat.contains(pictures, points)
        pictures = points.where(places.view_as(x[:, :1]) & per_row(stepped, x), pictures)
    return Rebuilt(pictures, allowed.to(x.device), stepped)
