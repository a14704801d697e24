"""The search for the one change to each picture that leaves the fewest of its pixels right."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from feint.certify.linear_maps import LinearMaps
from feint.engine.gradients.selection import bpda_engine
from feint.engine.pixels import PixelRuntime, SoftCount, by_class
from feint.engine.runtime import Runtime, fit_smoothing, quicken
from feint.graph.tracing import Form
from feint.models.maps import ScoreMaps
from feint.search.batch import Batch
from feint.search.causes import UNSETTLED_SHARE
from feint.search.diagnosis import examine, look
from feint.search.schedule import Effort
from feint.search.scheduler import SearchStats
from feint.search.state import AttackState
from feint.threats.threat import Threat, per_row, unit_length


class _Run(NamedTuple):
    """A descent from each picture's best point. It skips this share of the schedules below."""

    steps: int
    skipped: float


#: An effort buys one more of these than its `runs`. A picture takes the next while it gains.
_RUNS = (_Run(32, 0), _Run(14, 0.3), _Run(24, 0.15), _Run(80, 0), _Run(250, 0), _Run(800, 0))
#: The runs that a picture takes even if it does not gain: usually; and if the effort buys all, or
#: under L1 and L0, where one run says little of the next.
_LEAST_RUNS, _LEAST_OF_ALL = 2, 5
#: From the first step to the last: the blur of the count, the smoothing of the model's kinks, and
#: the step in radii.
_BLUR, _SMOOTHING, _LENGTH = (0.5, 0.01), (0.3, 0.002), (1.0, 0.03)
_MOMENTUM = 0.3
#: Under L1 and L0, the first and the last step, as shares of the threat's own stride.
_SPARSE_STRIDE = (0.1, 0.002)
#: The pictures on which gradients are checked.
_SAMPLE = 4
#: Gradients mislead if a step of this many radii gains under this share of what they predict.
_SHORT_STEP, _LEAST_GAIN = 1 / 32, 0.1


def _mislead(guide: Runtime, threat: Threat, x: Tensor, y: Tensor) -> bool:
    """Whether the gradient changes so fast that it says nothing even of a short step."""
    before, gradient = guide.exact.gradient(x, y, _first(y))
    moved = threat.unprojected_step(x, -gradient, _SHORT_STEP * threat.radii(x))
    moved = threat.projection(x)(moved)
    gained = (before - guide.exact.margins(moved, y)).sum()
    return bool(gained < _LEAST_GAIN * (gradient * (x - moved)).sum())


@dataclass
class ExactPixels:
    """Decides pixels in closed form, if the model is linear and the threat is a box."""

    runtime: PixelRuntime
    threat: Threat
    #: The form for the last shape of picture, which is None if there is none.
    _last: tuple[torch.Size, LinearMaps | None] | None = None
    _affine: bool | None = None

    def __post_init__(self) -> None:
        #: The model's own logits, before the search wraps it for other gradients.
        self._engine = self.runtime.guide.exact

    def _is_affine(self, x: Tensor) -> bool:
        maps = self._engine.model.module
        assert isinstance(maps, ScoreMaps)
        affine = look(self._engine.model, x[:1])[0].form == Form.AFFINE
        # Scaling mixes probabilities, and several sigmoids tie once they round to 1.
        reordered = maps.scaled or (maps.squash == "sigmoid" and maps.maps > 1)
        return affine and not (maps.squash and reordered)

    def _form(self, x: Tensor) -> LinearMaps | None:
        if self._affine is None:
            self._affine = self.threat.box and self._is_affine(x)
        if self._affine and (self._last is None or self._last[0] != x.shape[1:]):
            model, point = bpda_engine(self._engine).model, x[:1].clone()
            with torch.enable_grad():
                scores = model(point.requires_grad_())

            def pullback(weights: Tensor) -> Tensor:
                model.cost.backward += 1
                weights = weights.view_as(scores)
                return torch.autograd.grad(scores, point, weights, retain_graph=True)[0][0]

            form = LinearMaps.of(pullback, self.runtime.classes, x[0]) if scores.grad_fn else None
            self._last = x.shape[1:], form if form and form.slopes.any() else None
        return self._last and self._last[1]

    def decide(self, x: Tensor, y: Tensor, checking: bool = False) -> tuple[Tensor, Tensor | None]:
        """How many pixels of each picture are proved to stay right, and any worst points.

        In `checking` a stored proof, less room is left for rounding, as machines differ in that.
        """
        if self.threat.eps == 0:
            return y[:, 0].long(), None
        proved, points = y.new_zeros(len(y), dtype=torch.long), x.clone()
        if (form := self._form(x)) is None:
            return proved, None
        for row, picture in enumerate(x):
            with torch.no_grad():
                scores = by_class(self._engine.model(picture[None]), y.shape[1] - 1)[0]
            low, high = (end.view_as(picture) for end in self.threat.ends(picture[None]))
            safe, worst = form.worst(picture, scores, y[row, 1:], low, high, 0.5 if checking else 1)
            proved[row], points[row] = safe.sum(), picture if worst is None else worst
        return proved, None if form.reach else points


class PixelDescent:
    """Descents on a blurred count of the right pixels, for as long as they gain."""

    def __init__(
        self, runtime: PixelRuntime, threat: Threat, x: Tensor, y: Tensor, fast: bool
    ) -> None:
        """Choose the gradients and check them, on a few of the pictures `x` with labels `y`."""
        guide, self.exact, self.masked = runtime.guide, ExactPixels(runtime, threat), False
        rows = y[:, 0].argsort(descending=True, stable=True)[:_SAMPLE]
        x, y, diagnosis = x[rows], y[rows], runtime.diagnosis
        examine(guide, threat, x, y, estimate=False)
        if diagnosis.gated is not None:  # no choice is attacked by itself here
            diagnosis.cause = diagnosis.cause or "blind"
        if threat.eps:
            guide.on_sample(x, y, lambda x, y: fit_smoothing(guide.exact, threat, x, y, _first(y)))
            check = partial(_mislead, guide, threat)
            self.masked = not diagnosis.blind and guide.on_sample(x, y, check)
            if fast:  # half precision would blur the pixels that are only just wrong
                quicken(guide, x, y, half=False)
        runtime.path, runtime.gradients = guide.path, guide.gradients
        self.engine = guide.fast.pursuing(SoftCount())

    def _descend(
        self, threat: Threat, run: _Run, x: Tensor, y: Tensor, points: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Each picture's point with the fewest right pixels, and whether it had any gradient."""
        batch, y, targets = Batch(threat, x, y, points=points), y.to(x), _first(y)
        best, fewest = points.clone(), x.new_full((len(x),), torch.inf)
        direction, sloped = torch.zeros_like(x), torch.zeros_like(fewest, dtype=torch.bool)
        for step in range(run.steps):
            done = run.skipped + (1 - run.skipped) * step / (run.steps - 1)
            y[:, 0], width = (first * (last / first) ** done for first, last in (_BLUR, _SMOOTHING))
            right, gradient = self.engine.gradient(
                points, y, targets, torch.full_like(fewest, width)
            )
            if step:  # the caller has the starting point already
                fewer = right[:, 0] < fewest
                best, fewest = points.where(per_row(fewer, x), best), fewest.minimum(right[:, 0])
            sloped |= gradient.flatten(1).any(1)
            if not fewest.any():
                break
            direction = unit_length(gradient).lerp_(direction, _MOMENTUM)
            share = (_LENGTH[0] + (_LENGTH[1] - _LENGTH[0]) * done) / threat.stride
            if threat.memory:
                share = _SPARSE_STRIDE[0] * (_SPARSE_STRIDE[1] / _SPARSE_STRIDE[0]) ** done
            lengths = threat.strides(batch.radii, share)
            points = batch.points = batch.descended(direction.clone(), lengths)
        return best, sloped

    def __call__(self, state: AttackState, effort: Effort) -> SearchStats:
        runtime, threat, goal = state.runtime, state.threat, state.runtime.goal
        right, sloped = goal.answers(state.after, state.y), torch.zeros_like(state.alive)
        proved, worst = self.exact.decide(state.x, state.y)

        def keep(inputs: Tensor, points: Tensor, name: str) -> Tensor:
            """Let the user's own model count the pixels at these points. Returns the gains."""
            x = state.x[inputs]
            outputs = runtime.judge(points := threat.round_inside(x, points))[0]
            gains = (right[inputs] - goal.answers(outputs, state.y[inputs])).clamp(min=0)
            better = (gains := gains * threat.contains(x, points)) > 0
            kept = inputs[better]
            right[inputs] -= gains
            state.mark_fooled(kept, points[better], outputs[better], name)
            state.on_batch(state)
            return gains

        def attack(run: _Run, inputs: Tensor) -> Tensor:
            given = threat, run, state.x[inputs], state.y[inputs], state.points[inputs]
            points, moved = runtime.once(inputs, state.generator, partial(self._descend, *given))
            sloped[inputs] |= moved
            return keep(inputs, points, "descent")

        def noise(inputs: Tensor) -> Tensor:
            x = state.x[inputs]
            direction = torch.empty_like(x).normal_(generator=state.generator)
            return keep(inputs, threat.step(x, x, direction), "random noise")

        def undecided(among: Tensor) -> Tensor:
            return (among & (right != proved)).nonzero()[:, 0]

        if worst is not None and len(inputs := undecided(state.correct)):
            runtime.batches.map(inputs, lambda part: keep(part, worst[part], "closed form"))
        slack = float(UNSETTLED_SHARE) * (state.y[:, 1:] >= 0).sum(1)
        gaining, masked = state.correct.clone(), torch.full_like(sloped, self.masked)
        runs = _RUNS[: effort.runs + 1]
        least = _LEAST_OF_ALL if runs == _RUNS or threat.memory else _LEAST_RUNS
        for number, run in enumerate(runs, 1):
            if len(inputs := undecided(gaining)):
                gains = runtime.batches.map(inputs, partial(attack, run))
                gaining[inputs] = (gains > slack[inputs]) | (number < min(least, len(runs)))
        if len(inputs := undecided(state.correct)):
            masked[inputs] |= runtime.batches.map(inputs, noise) > slack[inputs]
        if (right < proved).any():  # the model is not what it seemed
            proved.zero_()
        exact = right == proved
        state.proved_parts = proved
        state.prove(exact.nonzero()[:, 0])
        state.withstood |= exact
        flat, gaining, masked = (flags & state.unsettled for flags in (~sloped, gaining, masked))
        cause = runtime.diagnosis.cause
        state.conclude({cause: True, "flat": flat, "masked": masked, "gaining": gaining})
        return SearchStats(
            masked=bool(masked.any()), flat=int(flat.sum()), still_falling=bool(gaining.any())
        )


def _first(y: Tensor) -> Tensor:
    """Each picture's only target."""
    return y.new_zeros(len(y), dtype=torch.long)
