"""Training on interval bounds (IBP; Gowal et al., 2018), with a warm-up that follows the loss."""

from __future__ import annotations

from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from feint.data.in_memory import InMemoryData
from feint.defences.bounds import CHECK_DIRECTIONS, Bounds, batch_statistics
from feint.defences.losses import evaluating
from feint.defences.remedies import features_of, scatter
from feint.defences.training import Trainer, TrainingPlan
from feint.errors import FeintError
from feint.goals import Untargeted
from feint.models.model import Model
from feint.search.proofs import Proofs
from feint.search.schedule import EFFORTS
from feint.threats.threat import Threat

#: The share of a run over which the radius rises, and the multiple of `eps` that it rises to.
_WARMUP, _RADIUS_FACTOR = 0.4, 1.1
#: A radius that was held back catches up, and one that is too hard falls, at these multiples of
#: the warm-up's pace.
_CATCH_UP, _BACK_OFF = 2.0, 4.0
#: Batch norms use each batch's statistics for this share of a run, and then keep their own.
_BATCH_STATISTICS = 0.6
#: A layer's peak learning rate is the first over the root of its fan-in. Others take the second.
_LAYER_RATE, _OTHER_RATE = 0.1, 0.01
#: In runs of more steps than this, the rates fall with this power of the length.
_SHORT_RUN, _LENGTH_POWER = 2000, 0.25
#: The gradients grow with the radius, so Adam must forget their sizes soon.
_BETAS = (0.9, 0.95)
#: The weight of the penalty on silent units, and the share of a run over which it fades.
_BALANCE, _BALANCED = 0.5, 0.8
#: The weight of the clean accuracy beside the proved share, in choosing weights.
_CLEAN_WEIGHT = 0.1


def check_norm(threat: Threat) -> None:
    if threat.name not in ("linf", "l2"):
        raise FeintError(
            f"--recipe provable has no bounds for --norm {threat.name}; choose linf or l2, or "
            "another --recipe."
        )


def size_notes(model: Model, threat: Threat, data: InMemoryData) -> list[str]:
    """A warning if the model is too large for any proof but by intervals."""
    given = model, Untargeted(), threat, *data.first(2).whole()
    proofs = Proofs.of(*given, EFFORTS["standard"].proof, threat.eps)
    return [
        f"As it is, nothing can be proved, because {proofs.obstacle}. Training must then narrow "
        "its intervals enough by itself, which works for networks of a few layers; for a deeper "
        "one, choose another --recipe."
    ] * bool(proofs.encoding and proofs.obstacle)


def radius_share(warmth: float) -> float:
    """The radius that is trained on, as a multiple of `eps`. It starts slowly."""
    return _RADIUS_FACTOR * warmth**2


def _silence(middles: Tensor) -> Tensor:
    """How far below zero a ReLU's units (batch × units × places) lie on average, for their size.

    The quickest way to narrow an interval is to switch its unit off, and then it never learns
    again. Shi et al. (2021) likewise keep active and inactive units in balance.
    """
    size = middles.detach().square().mean().sqrt().clamp(min=1e-12)
    return (middles.mean((0, 2)) / size).clamp(max=0).square().mean()


class ProvableTrainer(Trainer):
    """Lowers a bound on the loss over the whole threat, and keeps the weights that prove most."""

    _max_gradient_norm = 1.0

    def __init__(
        self, model: Model, plan: TrainingPlan, data: InMemoryData, held_out: InMemoryData | None
    ) -> None:
        super().__init__(model, plan, data, held_out)
        self._bounds = Bounds(self.model, data.batch(torch.arange(2), model.device)[0])
        self._norms = [
            part
            for part in self.module.modules()
            if isinstance(part, nn.modules.batchnorm._BatchNorm) and part.track_running_stats
        ]
        shares = data.y[data.rows].bincount() / len(data)
        #: Each class's loss for a model that ignores its input.
        self._guessing = -shares.log().to(model.device)
        self._too_hard = False

    def _groups(self) -> list[dict[str, Any]]:
        """A step widens a unit's interval by the sum over its weights, so wide layers go slowly."""
        rates: dict[Tensor, float] = {}
        for part in self.module.modules():
            own = list(part.parameters(recurse=False))
            if fan_in := max((p[0].numel() for p in own if p.ndim > 1), default=0):
                rates |= dict.fromkeys(own, _LAYER_RATE / fan_in**0.5)
        return [
            {**group, "params": [p], "peak": rates.get(p, _OTHER_RATE), "betas": _BETAS}
            for group in super()._groups()
            for p in group["params"]
        ]

    def _peak_rate(self, group: dict[str, Any]) -> float:
        steps = self.course.step / max(self.progress, 1e-9)
        return group["peak"] / max(1.0, steps / _SHORT_RUN) ** _LENGTH_POWER

    def _threat(self) -> Threat:
        threat = self.plan.threat
        return replace(threat, eps=threat.eps * radius_share(self.course.warmth))

    def _step(self) -> None:
        """The radius falls while guessing would do better, or the model would learn to guess."""
        super()._step()
        course = self.course
        scheduled = self.progress / _WARMUP
        pace = (-_BACK_OFF if self._too_hard else _CATCH_UP) * scheduled / course.step
        course.warmth = max(0.0, min(course.warmth + pace, scheduled, 1.0))

    def _loss(self, rows: Tensor) -> Tensor:
        x, y, _ = self._augmented(rows)
        concentrate = self.plan.concentrate
        norms = self._norms if self.progress < _BATCH_STATISTICS and len(x) > 1 else []
        with ExitStack() as stack:
            stack.enter_context(evaluating(self.module))
            seen = stack.enter_context(features_of(self.module)) if concentrate else []
            statistics = stack.enter_context(batch_statistics(norms))
            if norms or concentrate:
                self.model(x)
        network = self._bounds.having(statistics)
        margins, middles = self._bounds.around(network, self._threat(), x, y, self.generator)
        loss = F.pad(-margins, (0, 1)).logsumexp(1).mean()
        self._too_hard = not loss < self._guessing[y].mean()
        if (fading := 1 - self.progress / _BALANCED) > 0:
            loss = loss + _BALANCE * fading * sum(map(_silence, middles))
        return loss + concentrate * scatter(seen[-1], y) if concentrate else loss

    @torch.no_grad()
    def _judged(self, held_out: InMemoryData, clean: float) -> tuple[float, float]:
        """A model with one answer is proved wherever that is right, and is the last to be kept."""
        network, device = self._bounds(), self.model.device
        generator = torch.Generator(device).manual_seed(0)

        def judge(rows: Tensor) -> Tensor:
            x, y = held_out.batch(rows, device)
            margins, _ = self._bounds.around(
                network, self.plan.threat, x, y, generator, CHECK_DIRECTIONS
            )
            return torch.stack([(margins > 0).all(1), self.model.output(x).argmax(1)], 1)

        with evaluating(self.module):
            proved, answers = self.batches.map(torch.arange(len(held_out)), judge).unbind(1)
        share, constant = float(proved.double().mean()), bool((answers == answers[0]).all())
        return share, -0.5 if constant else share + _CLEAN_WEIGHT * clean
