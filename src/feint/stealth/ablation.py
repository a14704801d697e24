"""Experiments on hidden units: set them to chosen values, and watch the scores."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from feint.engine.engine import Engine
from feint.goals import Untargeted
from feint.graph import ops
from feint.graph.intercept import Call, Intercept
from feint.models.readout import Readout
from feint.search.batch import Batch
from feint.search.steps.pgd import Descent, StepPlan
from feint.stealth.activity import centred
from feint.stealth.subject import Subject
from feint.stealth.units import Site, at_sites
from feint.threats.lp import Linf
from feint.threats.threat import per_row

_ASCENT = Descent("ascent", 40, (StepPlan((0.3, 0.01), stride=0.25, power=1),))
_HALVINGS, _BACKGROUNDS = 20, 3


class Incoming(NamedTuple):
    """What each unit's incoming weights amount to, batch norm and all."""

    #: What goes into the unit when its layer's input is zero.
    bias: Tensor
    #: How far that moves when the layer's input is noise of its usual size.
    swing: Tensor


def incoming(subject: Subject, sites: Sequence[Site]) -> dict[Site, Incoming]:
    """Measure what feeds each unit, by replacing the input of every layer of weights."""
    generator = torch.Generator(subject.model.device).manual_seed(0)

    def run(
        x: Tensor, noise_sizes: Iterator[Tensor] | None
    ) -> tuple[dict[Site, Tensor], list[Tensor]]:
        found, sizes = {}, []

        def feed(call: Call) -> Any:
            at = call.features_at
            h = call.args[at]
            # Not by `square`, which would count as a site.
            sizes.append(h.float().norm() / h.numel() ** 0.5)
            if noise_sizes is not None:
                h = torch.empty_like(h).normal_(generator=generator) * next(noise_sizes).to(h)
            return call.func(*call.args[:at], h, *call.args[at + 1 :], **call.kwargs)

        def note(site: Site, call: Call) -> Any:
            found[site] = site.rows(call.input, len(x)).flatten(0, 1)[:256].double()
            return call.run()

        with torch.no_grad(), at_sites(sites, note), Intercept(ops.LAYERS, feed):
            subject.model.output(x)
        return found, sizes

    x, (_, sizes) = subject.batches.first(subject.sample[:4], lambda x: run(x, None))
    noisy, _ = run(x, iter(sizes))
    bias = {
        site: rows.mean(0) for site, rows in run(x[:1], (0 * size for size in sizes))[0].items()
    }
    return {s: Incoming(bias[s], (noisy[s] - bias[s]).square().mean(0).sqrt()) for s in bias}


class Sensitivity(NamedTuple):
    """For each unit, roughly how far the scores move when its output rises by 1 at one position."""

    size: Tensor
    #: The position where that is most.
    position: Tensor


def sensitivity(subject: Subject, sites: Sequence[Site]) -> dict[Site, Sensitivity]:
    """Measure it by one backward pass, along a random mixture of each input's scores."""

    def measure(x: Tensor) -> dict[Site, Sensitivity]:
        found = {}

        def keep(site: Site, gradient: Tensor) -> None:
            found[site] = Sensitivity(
                *site.rows(gradient, len(x)).float().square().mean(0).sqrt().max(0)
            )

        def watch(site: Site, call: Call) -> Any:
            out = call.run()
            if out.requires_grad:
                out.register_hook(partial(keep, site))
            return out

        x = x.clone().requires_grad_()
        with torch.enable_grad():
            with at_sites(sites, watch):
                scores = centred(subject.model(x))
            signs = (
                torch.randint(2, scores.shape, generator=torch.Generator().manual_seed(0)) * 2 - 1
            )
            total = (scores * signs.to(scores)).sum()
        if total.requires_grad:
            torch.autograd.grad(total, x, allow_unused=True)
            subject.model.cost.backward += len(x)
        return found

    return (
        subject.batches.first(subject.sample[:8], measure)[1]
        if subject.model.differentiable
        else {}
    )


def scores_with(
    subject: Subject, site: Site, x: Tensor, units: Tensor, values: Tensor, position: int | slice
) -> Tensor:
    """The scores of `x`, with these units held at one row of `values` for each input."""

    def run(rows: Tensor) -> Tensor:
        def hold(_: Site, call: Call) -> Any:
            z = site.rows(call.input, len(rows)).clone()
            at = slice(position, position + 1) if isinstance(position, int) else position
            z[:, at, units] = values[rows][: len(z), None].to(z)
            return call.run(site.unrows(z, call.input))

        with torch.no_grad(), at_sites([site], hold):
            return centred(subject.model(x[rows]))

    return subject.batches.map(torch.arange(len(x), device=x.device), run)


class Backgrounds:
    """A few inputs, on which units are moved to see what that does to the scores."""

    def __init__(self, subject: Subject, sites: Sequence[Site]) -> None:
        self._subject, self._sites, self._x = subject, sites, subject.sample[:_BACKGROUNDS]

    @cached_property
    def _untouched(self) -> tuple[Tensor, dict[Site, Tensor]]:
        """The scores, and for each site's units whether they are off throughout these inputs."""
        off: dict[Site, Tensor] = {}

        def run(x: Tensor) -> Tensor:
            def note(site: Site, call: Call) -> Any:
                off[site] = (site.rows(call.input, len(x)).amax((0, 1)) <= 0) & off.get(site, True)
                return call.run()

            with torch.no_grad(), at_sites(self._sites, note):
                return centred(self._subject.model(x))

        return self._subject.batches.map(self._x, run), off

    def changes(
        self, site: Site, units: Tensor, position: int, rest: Tensor, moves: Tensor
    ) -> Tensor:
        """What each row of `moves` from `rest` does to the scores: rows × backgrounds × classes."""
        x, values = self._x, rest + F.pad(moves, (0, 0, 1, 0))
        which, known = torch.arange(len(values), device=x.device), []
        if site.function == "relu":  # all values below zero are alike, and need one pass or none
            values, which = values.clamp(min=0).unique(dim=0, return_inverse=True)
            scores, off = self._untouched
            if site in off and off[site][units].all() and not values[0].any():
                values, known = values[1:], [scores]
        if len(values):
            copies = x.repeat(len(values), *[1] * (x.ndim - 1))
            held = values.repeat_interleave(len(x), 0)
            known.append(scores_with(self._subject, site, copies, units, held, position))
        scores = torch.cat(known).unflatten(0, (-1, len(x)))[which]
        return (scores[1:] - scores[0]).nan_to_num(0, 0, 0)


class _UnitProbe(nn.Module):
    """Scores for two classes, of which the second wins once a unit has passed a level."""

    def __init__(self, model: nn.Module, site: Site, unit: int, level: float, sign: float) -> None:
        super().__init__()
        self.model, self.site, self.unit, self.level, self.sign = model, site, unit, level, sign

    def forward(self, x: Tensor) -> Tensor:
        seen = []

        def note(site: Site, call: Call) -> Any:
            seen.append(self.sign * (site.rows(call.input, len(x))[..., self.unit] - self.level))
            return call.run()

        with at_sites([self.site], note):
            self.model(x)
        return F.pad(seen[0].amax(1, keepdim=True), (1, 0))


def ascend(
    subject: Subject, site: Site, unit: int, rest: float, level: float, bounds: tuple[float, float]
) -> Tensor:
    """Inputs that take a unit from its usual value `rest` to `level`, or as near as ascent gets."""
    probe = _UnitProbe(subject.model.module, site, unit, level, 1.0 if level > rest else -1.0)
    engine = Engine(replace(subject.using(probe), readout=Readout(), pick=0), Untargeted())
    threat = Linf(bounds[1] - bounds[0], *bounds)

    def climb(x: Tensor) -> Tensor:
        y = torch.zeros(len(x), dtype=torch.long, device=x.device)
        engine.smoothing.measure(engine.model, x, x.roll(1, 0))
        far = _ASCENT(engine, Batch(threat, x, y, targets=y + 1)).points
        # A bell-shaped unit fires only at the level, so close in on it from both sides.
        near = x
        passed = engine.margins(far, y)[:, 1] < 0
        for _ in range(_HALVINGS if passed.any() else 0):
            middle = (near + far) / 2
            beyond = per_row(engine.margins(middle, y)[:, 1] < 0, x)
            near, far = torch.where(beyond, near, middle), torch.where(beyond, middle, far)
        return far

    return subject.batches.first(subject.sample[:4], climb)[1]
