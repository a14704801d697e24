"""Checks that a model's gradients lead somewhere, and replaces them if they do not."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from feint.core.errors import FeintError
from feint.core.threat import Threat
from feint.search import stand_in
from feint.search.engine import Engine
from feint.search.estimates import Differences, Transfer
from feint.search.runtime import Runtime
from feint.search.unmasking import Unmasked

#: Inputs of up to this many values get gradients by finite differences.
_FEW_VALUES = 256


class _Progress(NamedTuple):
    """Whether there is any gradient, and by how much a few steps along it lower the margins."""

    moves: bool
    drop: float


def _probe(engine: Engine, threat: Threat, x: Tensor, y: Tensor) -> _Progress:
    routes = engine.margins(x, y).argmin(1)
    points = threat.draw(x, torch.Generator(x.device).manual_seed(0))
    seen = []
    for stride in (0.5, 0.25, 0.1):
        seen.append(engine.gradient(points, y, routes))
        points = threat.pushed(x, points, -seen[-1][1], stride)
    drop = (seen[0][0] - engine.margins(points, y)).gather(1, routes[:, None])
    moves = bool(seen[0][1].any())
    return _Progress(moves, moves * float(drop.nan_to_num(0, 0, 0).mean()))


def _unmasked(exact: Engine, bridge: bool) -> Engine:
    model = replace(exact.model, module=Unmasked(exact.model.module, bridge), differentiable=True)
    engine = Engine(model, exact.goal)
    engine.interior = exact.interior
    return engine


def _honest(exact: Engine, x: Tensor, y: Tensor) -> bool:
    """Whether autograd gives a gradient, and the one that the model's arithmetic implies."""
    routes = exact.margins(x, y).argmin(1)
    gradients = []
    for engine in (exact, _unmasked(exact, bridge=False)):
        with torch.random.fork_rng([x.device] if x.is_cuda else []):  # the same draws for both
            try:
                gradient = engine.gradient(x, y, routes)[1]
            except FeintError:
                gradient = torch.zeros_like(x)
        gradients.append(F.normalize(gradient.flatten(1).double(), eps=1e-300))
    own, implied = gradients
    # Nothing is implied where the calls cannot be followed, as in TorchScript.
    return bool(own.any() and (not implied.any() or (own - implied).norm(dim=1).max() < 0.1))


def _restored(runtime: Runtime, threat: Threat, x: Tensor) -> Iterator[tuple[str, Engine]]:
    yield "restored from its arithmetic", _unmasked(runtime.exact, bridge=False)
    yield "restored, with its preprocessing as the identity", _unmasked(runtime.exact, bridge=True)
    model, few = (
        runtime.exact.model,
        x[: min(16, runtime.batches.size)].to(runtime.exact.model.device),
    )
    if model.prepared(few).ndim == 4 and model.most is None:
        engine = _unmasked(runtime.exact, bridge=True)
        assert isinstance(engine.model.module, Unmasked)
        noise = torch.empty_like(few).normal_(generator=torch.Generator(few.device).manual_seed(0))
        moved = threat.pushed(few, few, noise)
        engine.model.module.fit_filter(model.prepared(few), model.prepared(moved))
        yield "restored, with its preprocessing as a filter", engine


def _estimated(runtime: Runtime, threat: Threat, x: Tensor) -> Iterator[tuple[str, Engine]]:
    model, goal = runtime.exact.model, runtime.exact.goal
    if x[0].numel() <= _FEW_VALUES:
        yield "finite differences", Differences(model, goal, threat, runtime.batches)
    copy = stand_in.train(lambda points: runtime.judge(points)[1], threat, x.to(model.device))
    yield "transferred from a stand-in", Transfer(model, goal, copy)


def choose(runtime: Runtime, threat: Threat, x: Tensor, y: Tensor) -> None:
    """Give the runtime the gradients that lower the margins most on a sample of the inputs."""
    exact = runtime.exact
    exact.interior = threat.interior()
    if threat.eps == 0 or runtime.on_sample(x, y, partial(_honest, exact), 4):
        return
    best = runtime.on_sample(x, y, partial(_probe, exact, threat))
    for options in (_restored(runtime, threat, x), _estimated(runtime, threat, x)):
        chosen = None
        for name, engine in options:
            with suppress(
                FeintError
            ):  # a model may fail in a way of calling it that is not its own
                found = runtime.on_sample(x, y, partial(_probe, engine, threat))
                if found.drop > 1.02 * max(best.drop, 0) or (found.moves and not best.moves):
                    best, chosen, runtime.gradients = found, engine, name
        if chosen is not None:
            runtime.exact = runtime.fast = chosen
        if best.drop > 0:
            return
