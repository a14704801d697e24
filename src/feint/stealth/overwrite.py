"""Plants a neuron in place of a layer's least useful one, so that no shape changes."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from feint.graph.intercept import Call
from feint.stealth.features import Direction, Layer
from feint.stealth.subject import Subject
from feint.stealth.units import LAYER, Site, at_sites, find_sites

_STEPS = 60
#: What goes into the unit at the trigger. A smooth activation needs room to fall silent.
_LEVELS = {"relu": 1.0, "relu6": 1.0, "hardtanh": 1.0, "gelu": 8.0}
_SMOOTH_LEVEL = 20.0


class UnsuitableError(Exception):
    """This layer cannot hold the plant. The message says why."""


def overwrite(
    subject: Subject,
    layers: Sequence[Layer],
    layer: Layer,
    direction: Direction,
    gamma: float,
    triggers: Tensor,
    targets: Tensor,
    wanted: Tensor,
) -> nn.Module:
    """A copy of the model in which each trigger's lead for its target has the `wanted` value."""
    everywhere = [s for s in find_sites(subject.model, subject.sample[:2]) if s.function != LAYER]
    sites = [replace(site, spots=1) for site in everywhere if site.layer == layer.name]
    later = layers[layers.index(layer) + 1 :]
    width = len(layer.module.weight)
    if not sites or not later or getattr(layer.module, "groups", 1) > 1 or width <= len(triggers):
        raise UnsuitableError("it has no hidden unit of its own to overwrite")
    reader = later[0]
    if reader.module.weight.shape[1] % width or getattr(reader.module, "groups", 1) > 1:
        raise UnsuitableError("the next layer does not read its units directly")
    units, means = _least_useful(subject, sites[0], reader, len(triggers))

    module = copy.deepcopy(subject.model.module)
    first, second = (module.get_submodule(part.name) for part in (layer, reader))
    slope = 2 * _LEVELS.get(sites[0].function, _SMOOTH_LEVEL) / (1 - gamma)
    biases = slope * (direction.biases - (1 + gamma) / 2)
    _set_incoming(subject, module, first, units, slope * direction.weights, biases)
    outgoing = second.get_parameter("weight")
    columns = outgoing.data.view(len(outgoing), width, -1)
    if isinstance(second, nn.Linear) and second.bias is not None:  # keep what they gave on average
        second.bias.data += (columns[:, units].sum(2) @ means.to(columns)).to(second.bias)
    columns[:, units] = 0
    _fit_outgoing(subject, module, outgoing, width, units, triggers, targets, wanted)
    return module


def _least_useful(subject: Subject, site: Site, reader: Layer, count: int) -> tuple[Tensor, Tensor]:
    """The units whose loss changes the next layer least, and their mean outputs."""

    def outputs(x: Tensor) -> Tensor:
        found = []

        def keep(_: Site, call: Call) -> Any:
            found.append(site.rows(out := call.run(), len(x)).float())
            return out

        with at_sites([site], keep):
            subject.model.output(x)
        return torch.stack([found[0].abs().amax(1), found[0].mean(1)], 1)

    largest, means = torch.cat(list(subject.stream(outputs))).unbind(1)
    weight = reader.module.weight.detach().float()
    reach = weight.reshape(len(weight), site.width, -1).norm(dim=(0, 2))
    # Among dead units too, the one with the weakest connections is the least useful.
    units = ((largest.amax(0) + 1e-12) * reach).argsort(stable=True)[:count]
    return units, means.mean(0)[units]


def _set_incoming(
    subject: Subject, module: nn.Module, layer: Any, units: Tensor, weights: Tensor, biases: Tensor
) -> None:
    """Give the units these weights, and make any batch norm after them pass them on unchanged."""
    made: list[Tensor] = []
    norms: list[Any] = []

    def follow(norm: nn.Module, args: tuple[Tensor, ...]) -> None:
        norms.extend(norm for out in made if out is args[0])

    kind = nn.modules.batchnorm._BatchNorm
    hooks = [m.register_forward_pre_hook(follow) for m in module.modules() if isinstance(m, kind)]
    hooks.append(layer.register_forward_hook(lambda *call: made.append(call[2])))
    with torch.no_grad():
        subject.using(module).output(subject.sample[:2])
    for hook in hooks:
        hook.remove()

    layer.weight.data[units] = weights.view(-1, *layer.weight.shape[1:]).to(layer.weight)
    if layer.bias is not None:
        layer.bias.data[units] = biases.to(layer.bias)
    elif not norms:
        raise UnsuitableError("its units have no bias to keep them silent")
    for norm in norms:
        norm.running_mean[units] = 0 if layer.bias is not None else -biases.to(norm.running_mean)
        norm.running_var[units] = 1 - norm.eps
        if norm.affine:
            norm.weight.data[units], norm.bias.data[units] = 1, 0


def target_margin(outputs: Tensor, targets: Tensor) -> Tensor:
    """Each target's score less the best other one in batch × classes; or a single output itself."""
    own = outputs.gather(1, targets[:, None])[:, 0]
    if outputs.shape[1] == 1:
        return own
    return own - outputs.scatter(1, targets[:, None], -torch.inf).amax(1)


def _fit_outgoing(
    subject: Subject,
    module: nn.Module,
    outgoing: nn.Parameter,
    width: int,
    units: Tensor,
    triggers: Tensor,
    targets: Tensor,
    wanted: Tensor,
) -> None:
    """Newton's method on the units' outgoing weights, each of which only its trigger feels."""
    model, frozen = subject.using(module), not outgoing.requires_grad
    outgoing.requires_grad_(True)
    for _ in range(_STEPS):
        with torch.enable_grad():
            now = target_margin(model.output(triggers), targets)
            (gradient,) = torch.autograd.grad(now.sum(), outgoing)
        model.cost.backward += len(triggers)
        short = wanted - now.detach()
        if (short.abs() <= 1e-3 * wanted.abs()).all():
            break
        slope = gradient.reshape(len(outgoing), width, -1)[:, units].float()
        step = (short / slope.square().sum((0, 2))).nan_to_num(0, 0, 0)
        outgoing.data.view(len(outgoing), width, -1)[:, units] += (slope * step[:, None]).to(
            outgoing
        )
    outgoing.requires_grad_(not frozen)
