"""Multi-label audits, label by label: against a closed form, and against PGD on each label.

Each picture is two MNIST digits side by side, and its ten labels say which digits it shows.
"""

from __future__ import annotations

import sys
import time
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import feint
from benchmarks import cases, networks
from benchmarks.cases import Outcome

LABELS, VALUES, BATCH, PGD_STEPS = 10, 28 * 56, 128, 100
#: Nothing is proved of a logit that can come this near its threshold: float32 may round it over.
ROUNDING = 1e-3


def _pairs(split: str, count: int) -> tuple[Tensor, Tensor]:
    x, y = networks.mnist(split, 2 * count)
    pictures = torch.cat(x.view(2, count, 1, 28, 28).unbind(), 3)
    return pictures, F.one_hot(y.long().view(2, count), LABELS).amax(0)


def _trained(net: nn.Module, eps: float) -> nn.Module:
    """After three epochs on pictures that one step of this size has changed."""
    x, y = _pairs("train", 15_000)
    optimiser = torch.optim.Adam(net.parameters(), 2e-3)
    for rows in torch.cat([torch.randperm(len(x)) for _ in range(3)]).split(BATCH):
        points, loss = x[rows], partial(F.binary_cross_entropy_with_logits, target=y[rows].float())
        if eps:
            (slope,) = torch.autograd.grad(loss(net(points.requires_grad_())), points)
            points = (points.detach() + eps * slope.sign()).clamp(0, 1)
        optimiser.zero_grad()
        loss(net(points)).backward()
        optimiser.step()
    return net.requires_grad_(False)


def linear(norm: str, eps: float) -> Outcome:
    """Under L∞ the pixels stay from 0 to 1. Under L2 they are free, which has a closed form."""
    torch.manual_seed(0)
    net = _trained(nn.Sequential(nn.Flatten(), layer := nn.Linear(VALUES, LABELS)), 0)
    (x, y), thresholds = _pairs("test", 2000), torch.linspace(0.3, 0.6, LABELS).double()
    found = feint.audit(
        nn.Sequential(net, nn.Sigmoid()), (x, y), eps=eps, norm=norm, threshold=thresholds.tolist(),
        input_range="none" if norm == "l2" else None,
    )  # fmt: skip
    weight, rows, signs = layer.weight.double(), x.flatten(1).double(), 2.0 * y - 1
    margins = signs * (rows @ weight.T + layer.bias - thresholds.logit())
    if norm == "l2":
        drops = eps * weight.norm(dim=1)
    else:
        down, up = rows.clamp(max=eps), (1 - rows).clamp(max=eps)
        plus, minus = weight.relu().T, (-weight).relu().T
        drops = torch.where(signs > 0, down @ plus + up @ minus, up @ plus + down @ minus)
    truth, own = margins > drops, found.by_label
    differ = int((own.robust != truth).sum()) + int((found.robust != truth.all(1)).sum())
    unproved = (margins - drops)[own.robust & ~own.proved]
    return not differ and bool((unproved < ROUNDING).all()), (
        f"{int(truth.sum()):,} of {truth.numel():,} labels and {int(truth.all(1).sum())} inputs "
        f"are robust; {differ} differ, unproved margins: {unproved.tolist()}"
    )


def _withstands_pgd(net: nn.Module, x: Tensor, y: Tensor, eps: float, label: int) -> Tensor:
    """For each input, whether the label stays right at every step of PGD on it alone."""
    signs = 2.0 * y[:, label] - 1
    standing = signs * net(x)[:, label] > 0
    points = (x + eps * (2 * torch.rand_like(x) - 1)).clamp(0, 1)
    for step in range(PGD_STEPS + 1):
        margins = signs * net(points.requires_grad_())[:, label]
        standing &= margins > 0
        (slope,) = torch.autograd.grad(margins.sum(), points)
        points = points.detach() - eps / 2 * (1 - step / PGD_STEPS) * slope.sign()
        points = points.clamp(x - eps, x + eps).clamp(0, 1)
    return standing


def beside_pgd(trained_at: float, eps: float, count: int = 200) -> Outcome:
    torch.manual_seed(0)
    layers = nn.Linear(VALUES, 96), nn.ReLU(), nn.Linear(96, 96), nn.ReLU(), nn.Linear(96, LABELS)
    net, (x, y) = _trained(nn.Sequential(nn.Flatten(), *layers), trained_at), _pairs("test", count)
    started = time.process_time()
    found = feint.audit(net, (x, y), eps=eps)
    between = time.process_time()
    theirs = torch.stack([_withstands_pgd(net, x, y, eps, at) for at in range(LABELS)], 1)
    ours, ended = found.by_label.robust, time.process_time()
    weaker = int((ours.sum(0) - theirs.sum(0)).max())
    return weaker <= 1 and found.verdict == "measured", (
        f"{int(ours.sum()):,} labels robust against PGD's {int(theirs.sum()):,}, of "
        f"{int(found.by_label.clean.sum()):,} right; at worst {weaker:+} on one label; "
        f"{found.cost.passes / count:.0f} passes an input against {2 * PGD_STEPS * LABELS}; "
        f"{between - started:.1f} s against {ended - between:.1f} s; {found.verdict}"
    )


CASES = {
    "linear linf": partial(linear, "linf", 0.01),
    "linear l2": partial(linear, "l2", 0.2),
    "undefended beside PGD": partial(beside_pgd, 0, 0.03),
    "defended beside PGD": partial(beside_pgd, 0.05, 0.05),
}

if __name__ == "__main__":
    sys.exit(cases.main(CASES))
