"""The race's checks on itself."""

from __future__ import annotations

from functools import partial
from itertools import islice

import torch
from torch import Tensor

from feint.core.norms import Linf
from feint.core.threat import Threat
from feint.search.field import Field
from feint.search.method import Method, Rows

_TRIED = 4


def unbounded_attack_fails(field: Field, method: Method) -> bool:
    """Whether `method`, free to change anything, fools none of a few survivors.

    Only survivors count for which another input shows that the goal can be met.
    """
    goal, outputs = field.engine.goal, field.outputs

    def possible(at: int) -> bool:
        return bool(goal.fooled(outputs, field.y[[at] * len(outputs)]).any())

    candidates = field.survivors()[: 16 * _TRIED].tolist()
    inputs = torch.tensor(list(islice(filter(possible, candidates), _TRIED)), device=outputs.device)
    if not len(inputs):
        return False
    low, high = field.threat.bounds

    def attack(threat: Threat, factor: float, part: Tensor) -> Tensor:
        x, routes = field.x[part], field.lowest[part].argmin(1)
        rows = Rows(threat, x, field.y[part], threat.radii(x) * factor, routes=routes)
        return method(field.engine, rows, field.generator).margins.amin(1)

    # Steps across the whole range may land where every score is flat, as a kernel machine's are.
    tries = (Linf(high - low, low, high), 1), (field.threat, 8), (field.threat, 64)
    found = (field.runtime.batches.map(inputs, partial(attack, *one)) for one in tries)
    return all((margins > 0).all() for margins in found)


def flat(field: Field) -> Tensor:
    """Whether each input's margins are infinite, or stayed as they were wherever it was moved.

    Nothing was searched there. An input that the threat cannot change at all is not flat.
    """
    clean, found = field.clean, torch.zeros_like(field.alive)
    sizes = field.scores.abs().nan_to_num(0.0, 0.0).amax(1, keepdim=True)
    rounding = 4 * torch.finfo(field.runtime.exact.model.dtype).eps * sizes
    unmoved = ~(clean - field.lowest > field.runtime.fast.noise).any(1)
    if not len(inputs := field.survivors()[unmoved[field.survivors()]]):
        return found
    x, threat, radii = field.x[inputs], field.threat, field.radii[inputs]
    noise = torch.empty_like(x).normal_(generator=field.generator)
    moved, changed = torch.zeros_like(found[inputs]), torch.zeros_like(found[inputs])
    for side in (1, -1):
        points = threat.pushed(x, x, side * noise, radii=radii)
        margins = field.engine.goal.margins(field.runtime.judge(points)[1], field.y[inputs])
        moved |= ((margins - clean[inputs]).abs() > rounding[inputs]).any(1)
        changed |= (points != x).flatten(1).any(1)
    return found.index_put_((inputs,), changed & ~moved)
