"""Gradients for a model with blind operators, and the evidence that they can be relied on."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from feint.engine.engine import Engine
from feint.engine.gradients import agreement, surrogate
from feint.engine.gradients.bpda import BPDA
from feint.engine.gradients.finite_differences import Differences, Softened, Transfer
from feint.engine.gradients.gates import FEW_GATES, count_gates
from feint.engine.gradients.inner_model import inner_models
from feint.engine.runtime import GradientFault, Runtime
from feint.errors import FeintError
from feint.graph import ops
from feint.models.model import Model
from feint.threats.threat import Threat

#: Inputs of up to so many values are searched by finite differences, or linearised by them.
_FEW_VALUES, _MOST_VALUES = 256, 2**14
#: How much choices are relaxed, as shares of their usual distance from going the other way.
_WIDTHS = (0.05, 0.25)
#: The `agreement` from which a gradient counts as true.
_TRUE = 0.98
#: A short chord, as a share of the way across the threat.
_SHORT = 1 / 32
#: A later source of gradients is preferred only if it lowers the margins so many times as far.
_BETTER = 1.02
_BRIDGED = "restored, with its preprocessing as the identity"
T = TypeVar("T")


class _Guide(NamedTuple):
    """A source of gradients, and by how much a few steps along them lower the margins."""

    name: str
    engine: Engine
    drop: float


def bpda_engine(exact: Engine, bridge: bool = False, width: float = 0.0) -> Engine:
    """An engine with the gradient that the model's arithmetic implies. See `BPDA`."""
    module = BPDA(exact.model.module, bridge, width)
    engine = Engine(replace(exact.model, module=module, differentiable=True), exact.goal)
    engine.interior = exact.interior
    return engine


def _drop(engine: Engine, threat: Threat, x: Tensor, y: Tensor) -> float | None:
    """The mean drop of the margins in three steps, or None if there is no gradient."""
    targets = engine.margins(x, y).argmin(1)
    points = threat.sample(x, torch.Generator(x.device).manual_seed(0))
    before, gradient = engine.gradient(points, y, targets)
    if not gradient.any():
        return None
    for stride in (0.5, 0.25):
        points = threat.step(x, points, -gradient, stride)
        gradient = engine.gradient(points, y, targets)[1]
    after = engine.margins(threat.step(x, points, -gradient, 0.1), y)
    return float((before - after).gather(1, targets[:, None]).nan_to_num(0, 0, 0).mean())


class GradientSelection:
    """Tries each kind of gradient on a sample of the inputs `x`, whose labels are `y`."""

    def __init__(self, runtime: Runtime, threat: Threat, x: Tensor, y: Tensor) -> None:
        self.runtime, self.threat, self.x, self.y = runtime, threat, x, y
        self.exact, self.blind = runtime.exact, runtime.diagnosis.blind
        self.discrete = self.blind & (ops.CHOICES | ops.STEPS)
        self.guides: list[_Guide] = []

    def choose(self, deep: bool, estimate: bool = True) -> GradientFault | None:
        """Give the runtime the best gradients. Returns why they cannot be relied on, if so.

        Unless they are `deep`, the blind operators act on the input's values one by one.
        """
        diagnosis = self.runtime.diagnosis
        if self.discrete == self.blind and not deep:
            bridged = bpda_engine(self.exact, bridge=True)
            if self._agreement(bridged, "across", 1, 16) >= _TRUE:  # it only coarsens its input
                self.runtime.use_gradients(_BRIDGED, bridged)
                return None
        if self.blind & ops.CHOICES:
            diagnosis.gated = bpda_engine(self.exact, width=_WIDTHS[0])
            diagnosis.gates = self._tried(partial(count_gates, diagnosis.gated), 2, 0)
        cause = self._restore()
        if cause is not None and estimate:
            cause = self._estimate()
        if self.guides:
            best = self.guides[0]
            for guide in self.guides:
                best = guide if guide.drop > _BETTER * max(best.drop, 0) else best
            self.runtime.use_gradients(best.name, best.engine)
            diagnosis.guides = [guide.engine for guide in self.guides if guide is not best]
        return cause

    def _restore(self) -> GradientFault | None:
        """Blind operators do no harm if some gradient is true and nothing jumps.

        Nor do they if they are a few gates, which are attacked one by one. Many jumps can be
        lined up against the model in ways that no soft gradient shows.
        """
        gates = self.blind <= ops.CHOICES | {ops.BRANCH}
        seen = gates and 0 < self.runtime.diagnosis.gates <= FEW_GATES
        chords: tuple[agreement.Chord, ...] = ("downhill", "across")
        chords = () if self.blind == {ops.ALTERED} else chords
        for name, engine in self._inside():
            if not self._add(name, engine) or seen:
                continue
            seen = self._agreement(engine, "random", _SHORT, 16) >= _TRUE and not any(
                self._jumps(engine, chord, 8) for chord in chords
            )
            if seen and not self.discrete:
                del self.guides[:-1]
                break
        return None if seen and self.guides else "blind"

    def _estimate(self) -> GradientFault | None:
        """For a closed function: finite differences count if they are true and nothing jumps."""
        runtime, threat, exact, values = self.runtime, self.threat, self.exact, self.x[0].numel()
        differences = partial(Differences, exact.model, exact.goal, threat, runtime.batches)
        cause: GradientFault | None = None
        if self.discrete:
            cause = "blind"
        elif exact.model.returns_labels:
            cause = "labels"
        elif self._jumps(exact, "random", 64) or self._jumps(exact, "across", 32):
            cause = "jumps"
        elif values > _MOST_VALUES:
            cause = "closed"
        elif values <= _FEW_VALUES and self._jumps(differences(narrow=True), "downhill", 16):
            cause = "jumps"
        elif self._agreement(differences(narrow=True), "random", _SHORT, 8) < _TRUE:
            cause = "blind"
        if values > _FEW_VALUES:
            runtime.diagnosis.differences = None if cause else differences(narrow=True)
        elif not cause:
            self.guides.clear()
            self._add("finite differences", differences(narrow=True))
            return None
        elif not self.guides:
            self._add("finite differences", differences(narrow=False))
        device = exact.model.device
        copy = surrogate.train(lambda points: runtime.judge(points)[1], threat, self.x.to(device))
        guide = Transfer(exact.model, exact.goal, Model(copy, device, torch.float32))
        self._add("transferred from a stand-in", guide)
        return cause

    def _inside(self) -> Iterator[tuple[str, Engine]]:
        """Gradients that come from the model's own insides."""
        exact, model = self.exact, self.exact.model
        few = self.x[: min(16, self.runtime.batches.size)].to(model.device)
        yield "the model's own", exact
        yield "restored from its arithmetic", bpda_engine(exact)
        for width in _WIDTHS if self.blind & ops.CHOICES else ():
            yield "restored, with its choices relaxed", bpda_engine(exact, width=width)
            yield "the model's, with its choices made soft", Softened(model, exact.goal, 2 * width)
        yield _BRIDGED, bpda_engine(exact, bridge=True)
        with suppress(FeintError, RuntimeError):
            if model.prepared(few).ndim == 4 and model.most is None:
                engine = bpda_engine(exact, bridge=True)
                assert isinstance(engine.model.module, BPDA)
                moved = self.threat.step(few, few, agreement.noise_like(few))
                engine.model.module.fit_filter(model.prepared(few), model.prepared(moved))
                yield "restored, with its preprocessing as a filter", engine
        for name, guide in inner_models(model, few):
            yield name, Transfer(model, exact.goal, guide)

    def _add(self, name: str, engine: Engine) -> bool:
        """Keep a gradient that is not zero, unless an earlier one does just the same."""
        drop = self._tried(partial(_drop, engine, self.threat), 16, None)
        if drop is None or any(abs(drop - old.drop) <= 1e-4 * abs(drop) for old in self.guides):
            return False
        self.guides.append(_Guide(name, engine, drop))
        return True

    def _agreement(self, engine: Engine, chord: agreement.Chord, share: float, count: int) -> float:
        work = partial(agreement.agreement, engine, self.threat, chord, share)
        return self._tried(work, count, 0.0)

    def _jumps(self, engine: Engine, chord: agreement.Chord, count: int) -> bool:
        return self._tried(partial(agreement.jumps, engine, self.threat, chord), count, True)

    def _tried(self, work: Callable[[Tensor, Tensor], T], count: int, otherwise: T) -> T:
        with suppress(FeintError):  # a model may fail in a way of calling it that is not its own
            return self.runtime.on_sample(self.x, self.y, work, count)
        return otherwise
