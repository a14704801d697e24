"""Segmentation, against the attacks of Croce, Singh and Hein (2024) on a robust U-Net.

The search was tuned on seed 0 and the first pictures of the test set. The cases use neither.
"""

from __future__ import annotations

import math
import sys
from collections.abc import Callable
from functools import partial
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import feint
from benchmarks import cases, reference
from benchmarks.networks import CACHE
from benchmarks.reference import Data

EPS, IGNORED, CLASSES = 0.1, 255, 11
_TRAINING_STEPS, _BATCH = 800, 16
_PICTURES, _PUBLISHED_STEPS = 40, 300
#: Radius reduction: multiples of the radius, each with its share of the steps.
_RADII = ((2.0, 0.3), (1.5, 0.3), (1.0, 0.4))
#: From logits (batch × classes × H × W) and classes (batch × H × W), each pixel's loss.
PixelLoss = Callable[[Tensor, Tensor], Tensor]


def pictures(name: str, count: int, start: int = 0) -> Data:
    """Pictures of four digits on a mottled ground, 32 × 32. A stroke's faint edge is ignored."""
    digits, labels = (part[4 * start :] for part in reference.arrays(name, 4 * (start + count)))
    ink = F.interpolate(digits.view(-1, 1, 28, 28)[..., 3:25, 3:25], 16, mode="area")
    classes = (labels.view(-1, 1, 1, 1) + 1) * (ink > 0.3)
    classes[(ink > 0.15) & (ink <= 0.3)] = IGNORED
    ink, classes = (
        part.view(count, 2, 2, 16, 16).transpose(2, 3).reshape(count, 32, 32)
        for part in (ink, classes)
    )
    mottle = torch.rand(count, 1, 8, 8, generator=torch.Generator().manual_seed(start))
    return 0.1 + 0.15 * F.interpolate(mottle, 32, mode="bilinear") + 0.7 * ink[:, None], classes


def _block(*widths: int) -> nn.Module:
    return nn.Sequential(
        *(
            nn.Sequential(nn.Conv2d(a, b, 3, padding=1, bias=False), nn.BatchNorm2d(b), nn.ReLU())
            for a, b in pairwise(widths)
        )
    )


class UNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.down = nn.ModuleList([_block(1, 8), _block(8, 16), _block(16, 32, 32, 16)])
        self.up = nn.ModuleList([_block(32, 16), _block(24, 12)])
        self.head = nn.Conv2d(12, CLASSES, 1)

    def forward(self, x: Tensor) -> Tensor:
        skips = [self.down[0](x)]
        for block in self.down[1:]:
            skips.append(block(F.max_pool2d(skips[-1], 2)))
        x = skips.pop()
        for block in self.up:
            x = block(torch.cat([F.interpolate(x, scale_factor=2), skips.pop()], 1))
        return self.head(x)


def robust_unet(seed: int) -> nn.Module:
    """A U-Net trained on one-step examples from a random start. It is cached."""
    torch.manual_seed(seed)
    model = UNet().to(memory_format=torch.channels_last)
    file = CACHE / f"unet-{seed}.pt"
    if not file.exists():
        x, y = pictures("mnist_train.npz", 2500)
        optimiser = torch.optim.AdamW(model.parameters())
        rates = torch.optim.lr_scheduler.OneCycleLR(optimiser, 0.02, _TRAINING_STEPS)
        loss = partial(F.cross_entropy, ignore_index=IGNORED)
        for rows in torch.randint(len(x), (_TRAINING_STEPS, _BATCH)):
            change = torch.empty_like(x[rows]).uniform_(-EPS, EPS).requires_grad_()
            [slope] = torch.autograd.grad(loss(model(x[rows] + change), y[rows]), change)
            change = (change.detach() + 1.25 * EPS * slope.sign()).clamp(-EPS, EPS)
            optimiser.zero_grad()
            loss(model((x[rows] + change).clamp(0, 1)), y[rows]).backward()
            optimiser.step()
            rates.step()
        CACHE.mkdir(parents=True, exist_ok=True)
        torch.save(model.state_dict(), file)
    model.load_state_dict(torch.load(file, weights_only=True))
    return model.eval().requires_grad_(False)


def _masked_cross_entropy(logits: Tensor, y: Tensor) -> Tensor:
    return F.cross_entropy(logits, y, reduction="none") * (logits.max(1).indices == y)


def _jensen_shannon(logits: Tensor, y: Tensor) -> Tensor:
    """The divergence from a one-hot label, which depends on that class's probability alone."""
    p = logits.softmax(1).gather(1, y[:, None])[:, 0].clamp(min=1e-30)
    return math.log(2) + (p * p.log() - (1 + p) * p.log1p()) / 2


def _masked_spherical(logits: Tensor, y: Tensor) -> Tensor:
    own = logits.gather(1, y[:, None])[:, 0] / logits.square().sum(1).sqrt()
    return -own * (logits.max(1).indices == y)


LOSSES = {
    "masked cross-entropy": _masked_cross_entropy,
    "Jensen-Shannon": _jensen_shannon,
    "masked spherical": _masked_spherical,
}


def _apgd(
    model: nn.Module, x: Tensor, y: Tensor, start: Tensor, eps: float, steps: int, loss: PixelLoss
) -> tuple[Tensor, Tensor]:
    """Each picture's point with the fewest right pixels, and their count.

    As in the authors' code, steps follow `loss` and their length follows the cross-entropy.
    """
    counted, low, high = y != IGNORED, (x - eps).clamp(min=0), (x + eps).clamp(max=1)

    def look(points: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        logits = model(points := points.clone().requires_grad_())
        [slope] = torch.autograd.grad((loss(logits, y * counted) * counted).sum(), points)
        value = F.cross_entropy(logits.detach(), y, ignore_index=IGNORED, reduction="none")
        return value.sum((1, 2)), slope, (logits.max(1).indices == y).sum((1, 2))

    points = start.clamp(low, high)
    value, slope, fewest = look(points)
    previous, worst, top, top_slope, top_value = (
        part.clone() for part in (points, points, points, slope, value)
    )
    length, checked = torch.full((len(x), 1, 1, 1), 2 * eps), value.clone()
    halved, rises = torch.ones(len(x), dtype=torch.bool), torch.zeros(len(x))
    window = due = int(0.22 * steps)
    for step in range(1, steps + 1):
        share, ahead = 0.75 if step > 1 else 1.0, (points + length * slope.sign()).clamp(low, high)
        moved = points.lerp(ahead, share) + (1 - share) * (points - previous)
        previous, points, last = points, moved.clamp(low, high), value
        value, slope, right = look(points)
        rises += value > last
        fewer, higher = right <= fewest, value > top_value
        worst[fewer], fewest[fewer] = points[fewer], right[fewer]
        top[higher], top_slope[higher] = points[higher], slope[higher]
        top_value[higher] = value[higher]
        if step == due:
            halved = (rises <= 0.75 * window) | (~halved & (top_value <= checked))
            length[halved] /= 2
            points[halved], slope[halved] = top[halved], top_slope[halved]
            window = max(window - int(0.03 * steps), int(0.06 * steps))
            due, checked, rises = step + window, top_value.clone(), torch.zeros(len(x))
    return worst, fewest


def published(model: nn.Module, x: Tensor, y: Tensor, eps: float, loss: PixelLoss) -> Tensor:
    """Each picture's right pixels after APGD with radius reduction."""
    points = x + 2 * eps * torch.empty_like(x).uniform_(-1, 1)
    for factor, share in _RADII:
        steps = round(share * _PUBLISHED_STEPS)
        points, right = _apgd(model, x, y, points, factor * eps, steps, loss)
    return right


def unet(eps: float) -> cases.Outcome:
    model, (x, y) = robust_unet(seed=1), pictures("mnist_test.npz", _PICTURES, start=1000)
    result = feint.audit(model, (x, y), eps=eps, task="segment")
    right = {name: published(model, x, y, eps, loss) for name, loss in LOSSES.items()}
    right["each picture's worst"] = torch.stack(list(right.values())).amin(0)
    left = {name: int(count.sum()) / int((y != IGNORED).sum()) for name, count in right.items()}
    passes, allowed = result.cost.passes / len(x), 2 * _PUBLISHED_STEPS / 5
    met = result.robust_accuracy <= min(left[name] for name in LOSSES) and passes <= allowed
    theirs = ", ".join(f"{name} {share:.2%}" for name, share in left.items())
    ours = f"{result.robust_accuracy:.2%} in {passes:.0f} passes, {result.verdict}"
    return met, f"clean {result.clean_accuracy:.2%}; Feint {ours}; {theirs}"


CASES = {f"U-Net at {eps:g}": partial(unet, eps) for eps in (EPS, 1.5 * EPS)}

if __name__ == "__main__":
    sys.exit(cases.main(CASES))
