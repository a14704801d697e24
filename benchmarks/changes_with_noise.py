"""Crafted noise on top of rotation and shift, beside brute force: PGD from every point of a grid.

The grid is made with torchvision, and shares no code with Feint. The target is no more robust
inputs than brute force leaves, and none that the audit of either threat alone fools.
"""

from __future__ import annotations

import itertools
import sys
from functools import partial

import torch
from torch import Tensor, nn

import feint
from benchmarks import cases, networks, reference
from benchmarks.changes import moved

#: The inputs. The search's constants were chosen on earlier ones, and at other limits.
FIRST, INPUTS = 500, 200
ANGLES, SHIFTS, STEPS = 7, 5, 10
#: Degrees, pixels and the L∞ radius.
LIMITS = {
    "mnist_wong_kolter": (15, 1, 0.05),
    "mnist_cnn_a_adv": (8, 1, 0.15),
    "cifar_eran_convsmall_pgd": (4, 1, 1 / 255),
    "cifar_oval_base_kw": (6, 0.5, 2 / 255),
}


def withstands_pgd(net: nn.Module, x: Tensor, y: Tensor, eps: float) -> Tensor:
    """Whether each input is right at every step of PGD on the margin, from a random start."""
    points = (x + eps * (2 * torch.rand_like(x) - 1)).clamp(0, 1)
    right = torch.ones_like(y, dtype=torch.bool)
    for _ in range(STEPS + 1):
        scores = net(points.requires_grad_())
        right &= scores.argmax(1) == y
        margins = scores.gather(1, y[:, None])[:, 0] - scores.scatter(1, y[:, None], -1e9).amax(1)
        step = 2.5 * eps / STEPS * torch.autograd.grad(margins.sum(), points)[0].sign()
        points = (points.detach() - step).clamp(x - eps, x + eps).clamp(0, 1)
    return right


def beside_brute_force(name: str) -> cases.Outcome:
    degrees, pixels, eps = LIMITS[name]
    data = networks.mnist if name.startswith("mnist") else networks.cifar
    x, y = (part[FIRST:] for part in data("test", FIRST + INPUTS))
    net, change = reference.zoo().load(name), {"rotate": degrees, "shift": pixels}
    audit = partial(feint.audit, net, (x, y), skip=["tampering"])
    changed, noisy, both = audit(change=change), audit(eps=eps), audit(change=change, eps=eps)

    torch.manual_seed(0)
    left, passes = net(x).argmax(1) == y, 0
    angles = torch.linspace(-degrees, degrees, ANGLES).tolist()
    shifts = torch.linspace(-pixels, pixels, SHIFTS).tolist()
    for point in itertools.product(angles, shifts, shifts):
        if left.any():
            passes += 2 * (STEPS + 1) * int(left.sum())
            left[left.clone()] = withstands_pgd(net, moved(x[left], *point), y[left], eps)
    counts = (int(flags.sum()) for flags in (changed.robust, noisy.robust, both.robust, left))
    text = "changes {}, noise {}, both {}, brute force {}".format(*counts) + (
        f"; {int((both.robust & ~left).sum())} that only brute force breaks; "
        f"{both.cost.passes // len(x)} passes an input against {passes // len(x)}; {both.verdict}"
    )
    within = not (both.robust & ~(changed.robust & noisy.robust)).any()
    return within and bool(both.robust.sum() <= left.sum()), text


CASES = {name: partial(beside_brute_force, name) for name in LIMITS}

if __name__ == "__main__":
    sys.exit(cases.main(CASES))
