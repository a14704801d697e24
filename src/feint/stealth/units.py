"""A model's hidden units, found by watching a forward pass.

A *site* is one call of a nonlinear function on values that come from a layer of weights, and a unit
is one channel of its input. So a unit is found whether it sits in an ordinary layer or in a branch
of its own, and whatever its activation. Where values get round that function, the layer's own
output is a site too.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from feint.graph import ops
from feint.graph.intercept import Call, Intercept
from feint.models.model import Model
from feint.stealth.bypasses import Bypasses

_NONLINEAR = ops.UNIT_FUNCTIONS | {"mul"}
#: The `function` of a site that is a layer's output.
LAYER = "layer"


@dataclass(frozen=True)
class Site:
    """One call of a nonlinear function in the forward pass."""

    #: Its position among the pass's nonlinear calls; or, counting down from -1, among its layers.
    number: int
    function: str
    #: The layer whose weights feed it, and which of that layer's units its first channel is.
    layer: str
    offset: int
    axis: int
    channels: int
    #: The positions or tokens in a channel.
    area: int
    #: Whether a clamp comes just before, so that its input cannot go further than the clamp's.
    clamped: bool
    #: The units in a channel. Where a linear layer reads a flattened map, each position has its
    #: own outgoing weights and so is a unit of its own.
    spots: int = 1
    #: Its part in a squeeze-and-excitation block: the gates, each of which scales a whole map of
    #: features, or the narrow layer that feeds them.
    excitation: Literal["gates", "squeeze"] | None = None

    @property
    def width(self) -> int:
        return self.channels * self.spots

    def channel(self, unit: int) -> int:
        """The unit's place in its layer's weights."""
        return self.offset + unit // self.spots

    def rows(self, z: Tensor, inputs: int) -> Tensor:
        """The site's input as inputs × positions × units."""
        if self.spots > 1 or z.ndim == 1:
            return z.reshape(len(z), 1, -1)
        first = inputs if len(z) % inputs == 0 else 1
        return z.movedim(self.axis, -1).reshape(first, -1, self.width)

    def unrows(self, rows: Tensor, z: Tensor) -> Tensor:
        """The inverse of `rows`."""
        if self.spots > 1 or z.ndim == 1:
            return rows.reshape(z.shape)
        return rows.reshape(z.movedim(self.axis, -1).shape).movedim(-1, self.axis)

    def along(self, values: Tensor, z: Tensor) -> Tensor:
        """A value for each unit, shaped to broadcast against `z`."""
        if self.spots > 1:
            return values.view(z.shape[1:])
        return values.view(-1, *[1] * (z.ndim - 1 - self.axis))


def _is_activation(call: Call) -> bool:
    """Whether this is a nonlinear function that hidden units could have."""
    if not call.plain:
        return False
    if call.name == "mul":  # only as a way to write a square
        return len(call.args) > 1 and call.args[0] is call.args[1]
    return call.name in _NONLINEAR and call.input.is_floating_point() and call.input.ndim > 0


def at_sites(sites: Sequence[Site], visit: Callable[[Site, Call], Any]) -> Intercept:
    """A context for one forward pass, in which `visit` makes the call at each of these sites."""
    wanted = {site.number: site for site in sites}
    numbers, layers = itertools.count(), itertools.count(-1, -1)

    def route(call: Call) -> Any:
        if call.name in ops.LAYERS:
            site, out = wanted.get(next(layers)), call.run()
            return out if site is None else visit(site, Call(LAYER, lambda z: z, (out,), {}))
        site = wanted.get(next(numbers)) if _is_activation(call) else None
        return call.run() if site is None else visit(site, call)

    return Intercept(_NONLINEAR | ops.LAYERS if min(wanted, default=0) < 0 else _NONLINEAR, route)


class _Origin(NamedTuple):
    """The most recent layer of weights that a tensor depends on."""

    step: int
    layer: str
    convolution: bool
    #: Where the tensor holds that layer's channels, and which of them comes first.
    axis: int
    offset: int = 0

    def carried(self, before: Tensor, after: Tensor) -> _Origin:
        """The origin of `after`, made from `before`, perhaps by a slice or a transpose."""
        if before.ndim < 2 or after.ndim < 2:
            return self._replace(axis=max(0, after.ndim - 1))
        size, stride = before.shape[self.axis], max(1, before.stride(self.axis))
        if _address(after) != _address(before):
            last = self.axis == before.ndim - 1 or after.ndim == 2
            return self._replace(axis=after.ndim - 1 if last else min(self.axis, after.ndim - 1))
        axes = [
            a for a in range(1, after.ndim) if after.stride(a) == stride and after.shape[a] <= size
        ]
        shift = int(after.storage_offset() - before.storage_offset()) // stride % size
        axis = self.axis if self.axis in axes else (axes or [after.ndim - 1])[-1]
        return self._replace(axis=axis, offset=self.offset + shift)


def _address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr() if tensor.layout == torch.strided else id(tensor)


def _split_positions(found: list[tuple[Site, Tensor]], layer: str, read: Tensor) -> None:
    """Make each position a unit at this convolution's sites, if `read` is their flattened map."""
    for at, (site, out) in enumerate(found):
        if site.layer == layer and site.axis == 1 and read.ndim == 2:
            whole = sum(other.channels for other, _ in found if other.layer == layer)
            if read.shape[1] > whole:
                found[at] = replace(site, spots=site.area), out


def _mark_gates(found: list[tuple[Site, Tensor]], factors: Sequence[Tensor]) -> None:
    """Note a sigmoid's site if, of these factors of a product, its output scales a larger one."""
    addresses, largest = set(map(_address, factors)), max(map(Tensor.numel, factors))
    for at, (site, out) in enumerate(found):
        single = site.area == 1 and site.function.endswith("sigmoid")
        if single and _address(out) in addresses and out.numel() < largest:
            found[at] = replace(site, excitation="gates"), out
            before, its_output = found[at - 1]
            if at and before.area == 1 and before.channels < site.channels:
                found[at - 1] = replace(before, excitation="squeeze"), its_output


def by_spot(sites: Sequence[Site]) -> list[Site]:
    """With each position of every small map as a unit, if the model has one input size anyway."""
    fixed = any(site.spots > 1 for site in sites)
    return [
        replace(s, spots=s.area) if fixed and s.axis == 1 and s.channels * s.area <= 2**16 else s
        for s in sites
    ]


def _site(
    number: int, function: str, z: Tensor, origin: _Origin, inputs: int, clamped: bool
) -> Site:
    channels = z.shape[origin.axis] if z.ndim > 1 else 1
    area = max(1, z.numel() // (channels * inputs))
    return Site(number, function, origin.layer, origin.offset, origin.axis, channels, area, clamped)


def find_sites(model: Model, x: Tensor, every: bool = False) -> list[Site]:
    """The sites of a forward pass on `x`: those of functions in order, and then those of layers.

    With `every`, also those that the scan could not judge but a repair can hold: working layers
    that get round their function, and functions of a summary of the input itself.
    """
    module = model.module
    named = itertools.chain(module.named_parameters(), module.named_buffers())
    names = {_address(tensor): name for name, tensor in named}
    origins, steps, numbers = WeakTensorKeyDictionary(), itertools.count(), itertools.count()
    found: list[tuple[Site, Tensor]] = []
    last_clamp: list[Tensor | None] = [None]
    # For each layer's output: its site, and whether all of its values have one sign.
    layers: list[tuple[Site, bool]] = []
    bypasses, origins[x] = Bypasses(), _Origin(-1, "the input", False, 1)

    def weights(call: Call) -> str:
        held = [a for a in call.tensors if _address(a) in names]
        # Weights that are computed, or held as plain attributes, have no name.
        name = names[_address(max(held, key=Tensor.numel))] if held else f"unnamed {call.name}"
        return name.removesuffix(".weight")

    def follow(call: Call) -> Any:
        known = [tensor for tensor in call.tensors if tensor in origins]
        newest = max(known, key=lambda tensor: origins[tensor].step, default=None)
        origin, site = None if newest is None else origins[newest], None
        if activation := _is_activation(call):
            number, z = next(numbers), call.input
            summary = every and z.ndim <= 2 and 4 * z.numel() <= x.numel()
            if z in origins and (origins[z].step >= 0 or summary):
                site = _site(number, call.name, z, origins[z], len(x), z is last_clamp[0])
        out = call.run()
        if site is not None and isinstance(out, Tensor):
            found.append((site, out))
            last_clamp[0] = out if call.name == "clamp" else None
        if call.name == "mul" and len(known) == 2:
            _mark_gates(found, known)
        if call.name in ops.LAYERS:
            conv = call.name in ops.CONVOLUTIONS
            if not conv and origin is not None and origin.convolution:
                _split_positions(found, origin.layer, call.tensors[call.features_at])
            origins[out] = _Origin(next(steps), weights(call), conv, 1 if conv else out.ndim - 1)
        elif origin is not None:
            for part in out if isinstance(out, tuple | list) else [out]:
                if isinstance(part, Tensor):
                    origins[part] = origin.carried(newest, part)
        layer = -1 - len(layers) if call.name in ops.LAYERS and call.plain else None
        if layer is not None:
            one_sign = origin is not None and bool((out < 0).all() | (out > 0).all())
            layers.append((_site(layer, LAYER, out, origins[out], len(x), False), one_sign))
        bypasses.see(call, out, activation, layer)
        return out

    with torch.no_grad(), Intercept(None, follow):
        output = model.output(x)
    bypasses.end(output)
    # A squash of the scores themselves is not a hidden unit, and nor is the layer that makes them.
    hidden = [
        site
        for site, out in found
        if out.numel() != output.numel()
        or not torch.equal(out.flatten().to(output), output.flatten())
    ]
    last = origins[output].layer if output in origins else None
    return hidden + [
        site
        for site, one_sign in layers
        if site.number in bypasses.bypassing
        and (
            site.layer != last
            or site.channels < output.shape[1]
            or site.number in bypasses.activated
        )
        and (one_sign or (every and site.number in bypasses.activated))
    ]
