"""Compares a quantised model with its float original, within the quantisation step."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from feint.stealth.export_diff import Norm, Weights, batch_norms, from_code, likest, views
from feint.stealth.result import Difference
from feint.stealth.weight_diff import Contents, value_differences

if TYPE_CHECKING:
    from feint.models.onnx.contents import Node

#: For each dequantised weight, its step, shaped to broadcast on it, and its bits.
Steps = Mapping[str, tuple[Tensor, int]]
#: What a tensor may have been made from: the original's tensors by name, and the result.
_Origin = tuple[Sequence[str], Tensor]
#: Rounding moves a value by half a step, and float arithmetic by this share of the largest one.
_HALF, _ARITHMETIC = 0.501, 2e-6
#: Batch norm's ε is in no file of weights. These are PyTorch's and TensorFlow's.
_EPSILONS = (1e-5, 1e-3)
#: Operators that a quantiser adds.
_ADDED = {"Clip", "Identity"}


def differences(twin: Contents, steps: Steps, original: Contents) -> list[Difference]:
    """What rounding does not explain in the float `twin` of a quantised model."""
    source = {name: t for name, t in original.weights.items() if t.is_floating_point()}
    ours = {name: t for name, t in twin.weights.items() if t.is_floating_point() and t.numel()}
    norms, expected, used = batch_norms(source, original.nodes), dict[str, Tensor](), set[str]()
    for name, value in ours.items():
        least = 0.5, 0.0
        best: _Origin | None = None
        for names, origin in _origins(value, source, norms):
            gap = (value - origin).abs()
            within = gap <= _room(origin, steps.get(name))
            if within.all():  # an exporter stores equal tensors once
                used.update(names)
            if (misfit := (float((~within).float().mean()), float(gap.nanmean()))) < least:
                least, best = misfit, (names, value.where(within, origin))
        if best is not None:
            used.update(best[0])
            expected[name] = best[1]
        elif from_code(value):
            expected[name] = value
    lost = {n: t for n, t in source.items() if n not in used and t.any() and not from_code(t)}
    found = value_differences(ours, lost | expected)
    if twin.nodes is None or original.nodes is None:
        return found
    more, nowhere = _operators(twin.nodes) - _operators(original.nodes), torch.empty(0, 0).long()
    return found + [Difference(f"{n} × {kind}", "added", nowhere, 0.0) for kind, n in more.items()]


def _room(origin: Tensor, quantised: tuple[Tensor, int] | None) -> Tensor:
    """How far each value may be from its origin."""
    largest = origin.abs().max()
    if quantised is None:
        return _ARITHMETIC * largest
    step, bits = quantised
    if bits <= 16:  # a step that is coarser than any quantiser's could hide an edit
        step = step.clamp(max=largest / max(1, 2 ** (bits - 2) - 1))
    return _HALF * step + _ARITHMETIC * largest


def _origins(value: Tensor, source: Weights, norms: Sequence[Norm]) -> Iterator[_Origin]:
    """The original's tensors in the shape of `value`, alone and with a batch norm folded in."""
    for name, tensor in source.items():
        yield from (([name], view) for view in views(tensor, value))
    layer = likest(value, source, list(source)) if norms and value.ndim > 1 else None
    normed = {name for norm in norms for name in norm}
    for norm in norms:
        mean, variance = source[norm.mean], source[norm.variance]
        for eps in _EPSILONS:
            scale = source.get(norm.gain, 1.0) / (variance.double() + eps).sqrt()
            for axis in (0, 1) if layer else ():
                if layer and value.shape[axis] == len(scale):
                    shape = [-1 if at == axis else 1 for at in range(value.ndim)]
                    yield [layer[0], *norm], (layer[1] * scale.view(shape)).to(value)
            if value.squeeze().shape == mean.shape:
                own = {n: t for n, t in source.items() if t.shape == mean.shape and n not in normed}
                for name, bias in {"": 0 * mean, **own}.items():
                    folded = (bias - mean) * scale + source.get(norm.shift, 0.0)
                    yield [name, *norm], folded.to(value).view_as(value)


def _operators(nodes: Sequence[Node]) -> Counter[str]:
    """How often each operator is used. A quantiser may split a layer's bias off."""
    counts = Counter[str]()
    for node in nodes:
        if node.operator not in _ADDED:
            counts["MatMul" if node.operator == "Gemm" else node.operator] += 1
        counts["Add"] += node.operator in ("Gemm", "Conv") and len(node.inputs) > 2
    return counts
