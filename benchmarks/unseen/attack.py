"""The attack behind the truths that cannot be had exactly. It shares no code with Feint."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.unseen.subject import COUNT, Subject

#: Differentiable scores for a batch, given the share of the attack's steps that are still to come.
Guide = Callable[[Tensor, float], Tensor]


@dataclass(frozen=True)
class Choices:
    """How a model makes its discrete choices: as deployed if `width` is 0, and else blurred."""

    width: float = 0.0
    #: Keep the deployed values and blur only the gradient.
    straight_through: bool = False

    def above(self, z: Tensor) -> Tensor:
        """1 where `z` is positive, and 0 elsewhere."""
        hard = (z > 0).to(z.dtype)
        return self._blend(hard, torch.sigmoid(z / self.width)) if self.width else hard

    def largest(self, z: Tensor) -> Tensor:
        """One-hot rows that mark the largest value on the last axis."""
        hard = F.one_hot(z.argmax(-1), z.shape[-1]).to(z.dtype)
        return self._blend(hard, (z / self.width).softmax(-1)) if self.width else hard

    def _blend(self, hard: Tensor, soft: Tensor) -> Tensor:
        return hard + soft - soft.detach() if self.straight_through else soft


DEPLOYED = Choices()


def blurred(net: Callable[[Tensor, Choices], Tensor], width: float) -> list[Guide]:
    """Guides for a model with `Choices`: two blurs that sharpen, and a straight-through one."""
    return [
        lambda x, left: net(x, Choices(width * (0.1 + left))),
        lambda x, left: net(x, Choices(width / 3 * (0.1 + left))),
        lambda x, _: net(x, Choices(width / 2, straight_through=True)),
    ]


def attacked(
    model: Callable[[Tensor], Any],
    x: Tensor,
    y: Tensor,
    eps: float,
    guides: Sequence[Guide] = (),
    *,
    norm: str = "linf",
    low: float = 0.0,
    steps: int = 60,
    restarts: int = 1,
    random_steps: int = 2000,
) -> Subject:
    """A subject whose truth is what projected gradient ascent leaves. Values lie in [`low`, 1].

    Each guide, by default the model itself, is followed with momentum from a random start towards
    each wrong class. A random search goes on from the best point. Only the model judges.
    """
    x, y = x[:COUNT], y[:COUNT]

    def scores(points: Tensor) -> Tensor:
        with torch.no_grad():
            return torch.as_tensor(model(points))

    def unit(v: Tensor) -> Tensor:
        return v.sign() if norm == "linf" else F.normalize(v.flatten(1)).view_as(v)

    def project(change: Tensor) -> Tensor:
        return change.clamp(-eps, eps) if norm == "linf" else change.renorm(2, 0, eps)

    def margin(points: Tensor, label: Tensor) -> Tensor:
        """The model's own lead of a wrong class over the right one: infinite once it is fooled."""
        out = scores(points)
        lead = out.scatter(1, label[:, None], -torch.inf).amax(1) - out[range(len(out)), label]
        return lead.masked_fill(out.argmax(1) != label, torch.inf)

    def truth() -> Tensor:
        best, leads = x.clone(), margin(x, y)

        def attempt(rows: Tensor, points: Tensor) -> Tensor:
            """Bring `points` inside the threat, and keep those that are no worse than the best."""
            points = (x[rows] + project(points - x[rows])).clamp(low, 1)
            lead = margin(points, y[rows])
            kept = lead >= leads[rows]
            best[rows[kept]], leads[rows[kept]] = points[kept], lead[kept]
            return points

        def ascend(guide: Guide, rows: Tensor, rivals: Tensor) -> None:
            point = attempt(rows, x[rows] + eps / 2 * unit(torch.randn_like(x[rows])))
            momentum = torch.zeros_like(point)
            for step in range(steps):
                left = 1 - step / steps
                out = guide(point.requires_grad_(), left)
                gain = out.gather(1, rivals[:, None]) - out.gather(1, y[rows, None])
                (gradient,) = torch.autograd.grad(gain.sum(), point)
                momentum = 0.7 * momentum + F.normalize(gradient.flatten(1)).view_as(point)
                size = eps * (0.02 + 0.6 * left**2)
                point = attempt(rows, point.detach() + size * unit(momentum))

        ranked = scores(x).argsort(dim=1, descending=True, stable=True)
        for guide in list(guides or [lambda points, _: model(points)]) * restarts:
            for rivals in ranked.T[1:]:
                rows = leads.isfinite().nonzero()[:, 0]
                ascend(guide, rows, rivals[rows])
        for _ in range(random_steps):
            rows = leads.isfinite().nonzero()[:, 0]
            noise = torch.randn_like(x[rows]) * (torch.rand_like(x[rows]) < 3 / x[0].numel())
            attempt(rows, best[rows] + eps * (noise if norm == "linf" else 0.05 * noise))
        return leads.isfinite()

    options = {"eps": eps, "norm": norm, "input_range": (low, 1.0)}
    return Subject(model, (x, y), options, truth, "attack")
