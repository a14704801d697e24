"""The search's checks on itself."""

from __future__ import annotations

from functools import partial
from itertools import islice

import torch
from torch import Tensor

from feint.search.batch import Batch, Method
from feint.search.state import AttackState
from feint.threats.lp import Linf
from feint.threats.threat import Threat, difference

#: The unbounded attack is tried on so many survivors.
_TRIED = 4


def unbounded_attack_fails(state: AttackState, method: Method) -> bool:
    """Whether `method`, free to change anything, fools none of a few survivors.

    Only survivors count for which another input shows that the goal can be met.
    """
    goal, outputs = state.engine.goal, state.outputs

    def possible(at: int) -> bool:
        return bool(goal.fooled(outputs, state.y[[at] * len(outputs)]).any())

    candidates = state.survivors()[: 16 * _TRIED].tolist()
    inputs = torch.tensor(list(islice(filter(possible, candidates), _TRIED)), device=outputs.device)
    if not len(inputs):
        return False
    low, high = state.threat.bounds

    def attack(threat: Threat, factor: float, part: Tensor) -> Tensor:
        x, targets = state.x[part], state.lowest[part].argmin(1)
        batch = Batch(threat, x, state.y[part], threat.radii(x) * factor, targets=targets)
        return method(state.engine, batch, state.generator).margins.amin(1)

    mask, discrete = None, state.threat.discrete
    if (kept := [*discrete.categories, *discrete.fixed]) and not state.engine.backpropagates:
        mask = torch.ones_like(state.x[0], dtype=torch.bool)
        mask[kept] = False  # a pipeline's encoder refuses values that it has not seen
    # Steps across the whole range may land where every score is flat, as a kernel machine's are.
    tries = (Linf(high - low, low, high, mask=mask), 1), (state.threat, 8), (state.threat, 64)
    found = (state.runtime.batches.map(inputs, partial(attack, *one)) for one in tries)
    return all((margins > 0).all() for margins in found)


def flat(state: AttackState) -> Tensor:
    """Whether each input's margins are infinite, or stayed as they were wherever it was moved.

    Nothing was searched there. An input that the threat cannot change at all is not flat.
    """
    clean, found = state.clean, torch.zeros_like(state.alive)
    sizes = state.scores.abs().nan_to_num(0.0, 0.0).amax(1, keepdim=True)
    rounding = 4 * torch.finfo(state.runtime.model.dtype).eps * sizes
    unmoved = ~(clean - state.lowest > state.runtime.fast.noise).any(1)
    if not len(inputs := state.survivors()[unmoved[state.survivors()]]):
        return found
    x, threat, radii = state.x[inputs], state.threat, state.radii[inputs]
    noise = torch.empty_like(x).normal_(generator=state.generator)
    moved, changed = torch.zeros_like(found[inputs]), torch.zeros_like(found[inputs])
    for side in (1, -1):
        points = threat.step(x, x, side * noise, radii=radii)
        margins = state.engine.goal.margins(state.runtime.judge(points)[1], state.y[inputs])
        moved |= ((margins - clean[inputs]).abs() > rounding[inputs]).any(1)
        changed |= (difference(x, points) != 0).flatten(1).any(1)
    return found.index_put_((inputs,), changed & ~moved)
