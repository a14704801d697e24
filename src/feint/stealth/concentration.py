"""Measures a model's Lipschitz constants, and how its features concentrate (Theorem 1)."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from feint import theory
from feint.goals import Untargeted
from feint.stealth.features import Geometry, Layer, reading
from feint.stealth.result import Concentration
from feint.stealth.subject import Subject
from feint.threats.threat import Threat

#: The share of a class that its ball holds, and the fewest inputs from which a class is measured.
_NU, _FEWEST = 0.95, 10


def _gradients(subject: Subject, x: Tensor, layers: Sequence[Layer]) -> list[Tensor]:
    """Of each input's margin: with respect to the input, then to each layer's features."""
    x = x.clone().requires_grad_()
    wanted = [x]
    with torch.enable_grad():
        with reading(layers, lambda _, h: wanted.append(h)):
            scores = subject.model(x if subject.model.differentiable else x.detach())
        margins = Untargeted().margins(scores, scores.argmax(1)) if scores.shape[1] > 1 else scores
        total, live = margins.amin(1).sum(), [h for h in wanted if h.requires_grad]
    if not total.requires_grad:
        return [torch.zeros_like(h) for h in wanted]
    subject.model.cost.backward += len(x)
    found = iter(torch.autograd.grad(total, live, materialize_grads=True))
    return [next(found).nan_to_num() if h.requires_grad else torch.zeros_like(h) for h in wanted]


def lipschitz(subject: Subject, layers: Sequence[Layer]) -> dict[Layer, float]:
    """For each layer, the steepest slope of a margin along its features, on a few inputs."""
    _, gradients = subject.batches.first(subject.sample, lambda x: _gradients(subject, x, layers))
    slopes = (float(g.flatten(1).float().norm(dim=1).max()) for g in gradients[1:])
    return dict(zip(layers, slopes, strict=True))


def _feature_shift(subject: Subject, layer: Layer, threat: Threat) -> float:
    """How far one step across the threat moves the layer's features, typically."""

    def measure(x: Tensor) -> float:
        (gradient,) = _gradients(subject, x, [])
        moved = threat.step(x, x, -gradient)
        seen: list[Tensor] = []
        with (
            torch.no_grad(),
            reading([layer], lambda _, h: seen.append(h.flatten(1).float().clone())),
        ):
            subject.model.output(x), subject.model.output(moved)
        return float((seen[1] - seen[0]).norm(dim=1).median())

    return subject.batches.first(subject.sample, measure)[1]


def concentration(
    subject: Subject, layer: Layer, geometry: Geometry, outputs: Tensor, threat: Threat | None
) -> Concentration | None:
    """Fit Assumption 1 to each predicted class, in its effective dimension, and apply Theorem 1.

    The prediction takes Δ = 0, as if another class began at the surface of each ball. It is the
    theorem's picture of the model, and no bound on it.
    """
    if layer.positions > 1:
        return None
    features, classes = geometry.rows * geometry.scale, outputs.argmax(1)
    balls, sizes = [], []
    for label in classes.unique():
        rows = features[classes == label]
        lengths = (rows - rows.mean(0)).norm(dim=1).double().sort().values
        if len(rows) < _FEWEST or not (radius := float(lengths.quantile(_NU))) > 0:
            continue
        n = Geometry(rows).effective_dimension
        # A density of at most C times the uniform one puts at most C (t / r)ⁿ within t. The
        # innermost tenth is too few points to judge by.
        within = torch.arange(1, len(rows) + 1, device=rows.device) / len(rows)
        ratios = (within / (lengths / radius) ** n)[len(rows) // 10 :]
        c = min(1e300, max(_NU, float(ratios.max())))
        balls.append((n, radius, c))
        sizes.append(len(rows))
    if not balls:
        return None
    shift, table = None if threat is None else _feature_shift(subject, layer, threat), []
    for n, radius, c in balls:
        reach = min(shift or 0.0, radius * (1 - 1e-9))
        table.append(
            [n, radius, c, theory.adversarial_bound(n, reach, radius, _NU, c) if reach else 0]
        )
    weights = torch.tensor(sizes, dtype=torch.float64) / sum(sizes)
    n, radius, c, predicted = (weights @ torch.tensor(table, dtype=torch.float64)).tolist()
    return Concentration(n, radius, c, shift, None if threat is None else predicted)
