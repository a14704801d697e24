"""Hardening beside published figures and ART's trainers, and what each remedy buys."""

from __future__ import annotations

import itertools
import math
import os
import sys
import time
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from tempfile import TemporaryDirectory
from unittest import mock

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

import feint
from benchmarks import cases, networks, peers, reference
from benchmarks.cases import Outcome
from benchmarks.reference import Data
from benchmarks.rivals import autoattack
from benchmarks.versus import Counted, timed

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
#: The target allows 20 minutes on two cores, or 3 on a GPU.
MINUTES = float(os.environ.get("FEINT_MINUTES", 3 if DEVICE == "cuda" else 20))
SETS = {
    "mnist": (networks.mnist, 0.3),
    "fashion": (reference.fashion, 0.1),
    "cifar": (networks.cifar, 4 / 255),
}


def network(data: Data, width: int = 16, hidden: int = 100) -> nn.Module:
    torch.manual_seed(0)
    channels, side = data[0].shape[1:3]
    return nn.Sequential(
        *(
            nn.Conv2d(channels, width, 5, 2, 2),
            nn.ReLU(),
            nn.Conv2d(width, 2 * width, 5, 2, 2),
            nn.ReLU(),
        ),
        *(nn.Flatten(), nn.Linear(width * side**2 // 8, hidden), nn.ReLU(), nn.Linear(hidden, 10)),
    ).to(DEVICE)


def _audit(model: nn.Module, test: Data, eps: float, **more: str) -> tuple[float, float]:
    result = feint.audit(model, test, eps=eps, skip=["tampering"], **more)
    return result.clean_accuracy, result.robust_accuracy


def four_convolutions() -> nn.Module:
    """For MNIST. The first layer sees each pixel at full size, and each later one halves it."""
    torch.manual_seed(0)
    layers: list[nn.Module] = []
    for shape in (1, 16, 3, 1), (16, 32, 4, 2), (32, 64, 4, 2), (64, 64, 3, 2):
        layers += [nn.Conv2d(*shape, padding=1, bias=False), nn.BatchNorm2d(shape[1]), nn.ReLU()]
    head = nn.Flatten(), nn.Linear(1024, 128), nn.ReLU(), nn.Linear(128, 10)
    return nn.Sequential(*layers, *head).to(DEVICE)


def _by_process_time() -> AbstractContextManager[object]:
    """Hardening counts the process's own time, so that other work on the machine costs nothing."""
    return mock.patch("time.perf_counter", time.process_time)


def mnist() -> Outcome:
    """Beside the 92.8% that is published for TRADES, on the whole test set.

    A CPU gets its minutes in process time. AutoAttack is slow, so it checks every twentieth input.
    """
    train, test = networks.mnist("train"), networks.mnist("test")
    with _by_process_time() if DEVICE == "cpu" else nullcontext():
        model = feint.harden(four_convolutions(), train, eps=0.3, minutes=MINUTES)
    result = feint.audit(model, test, eps=0.3, effort="thorough", skip=["tampering"])
    some = tuple(part[::20].to(DEVICE) for part in test)
    peer = autoattack(model.requires_grad_(False), some, 0.3, "linf")[0].float().mean()
    text = (
        f"{result.clean_accuracy:.2%} clean and {result.robust_accuracy:.2%} under Feint's "
        f"thorough audit, after {MINUTES:g} minutes; on every twentieth input, "
        f"{result.robust[::20].float().mean():.1%} under Feint and {peer:.1%} under AutoAttack"
    )
    agreed = result.robust[::20].float().mean() <= peer
    return result.clean_accuracy >= 0.98 and result.robust_accuracy > 0.928 and bool(agreed), text


def _on_grid(model: nn.Module, test: Data, degrees: float, pixels: float) -> float:
    """The share that is right at all 31 × 5 × 5 rotations and shifts (Engstrom et al., 2019).

    It shares no code with Feint's changes. The pictures are square.
    """
    x, y = (part.to(DEVICE) for part in test)
    shifts = np.linspace(-1, 1, 5) * 2 * pixels / x.shape[-1]
    angles = np.linspace(-1, 1, 31) * math.radians(degrees)
    for angle, across, down in itertools.product(angles, shifts, shifts):
        cos, sin = math.cos(angle), math.sin(angle)
        back = [[cos, -sin, sin * down - cos * across], [sin, cos, -sin * across - cos * down]]
        grid = F.affine_grid(x.new_tensor([back]), [1, *x.shape[1:]], align_corners=False)
        moved = F.grid_sample(x, grid.expand(len(x), -1, -1, -1), align_corners=False)
        with torch.no_grad():
            right = torch.cat([model(part) for part in moved.split(128)]).argmax(1) == y
        if not right.all():
            x, y = x[right], y[right]
        if not len(x):
            break
    return len(x) / len(test[0])


def rotations_and_shifts() -> Outcome:
    """Five minutes of process time."""
    train, test = networks.mnist("train"), networks.mnist("test")
    change = {"rotate": 30, "shift": 3}
    torch.manual_seed(0)
    layers: list[nn.Module] = []
    for first, *rest in (
        (nn.Conv2d(1, 32, 5, 1, 2), nn.MaxPool2d(2)),
        (nn.Conv2d(32, 64, 3, 1, 1, bias=False), nn.MaxPool2d(2)),
        (nn.Conv2d(64, 96, 3, 2, 1, bias=False),),
        (nn.Conv2d(96, 96, 3, 1, 1, bias=False),),
    ):
        layers += [first, *rest, nn.BatchNorm2d(first.out_channels), nn.ReLU()]
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(96, 10)
    fresh = nn.Sequential(*layers, *head).to(DEVICE, memory_format=torch.channels_last)
    with _by_process_time():
        model = feint.harden(fresh, train, change=change, minutes=5)
    result = feint.audit(model, test, change=change, skip=["tampering"])
    tenth = test[0][::10], test[1][::10]
    own, grid = result.robust_accuracy, _on_grid(model, tenth, *change.values())
    text = (
        f"{result.clean_accuracy:.2%} clean and {own:.2%} under Feint; on every tenth input, "
        f"{result.robust[::10].float().mean():.1%} under Feint and {grid:.1%} on the grid"
    )
    return min(own, grid) >= 0.95, text


def beside_art(name: str) -> Outcome:
    """Each of ART's trainers, and then Feint with half of that one's time."""
    (read, eps), trainers = SETS[name], peers.library("art.defences.trainer")
    train, test, parts, met = read("train", 20_000), read("t10k", 1000), [], True
    x, y = train[0].numpy(), np.eye(10, dtype=np.float32)[train[1]]

    def trades(model: object) -> None:
        given = {
            "eps": eps,
            "eps_step": eps / 4,
            "max_iter": 7,
            "batch_size": 128,
            "verbose": False,
        }
        attack = peers.library("art.attacks.evasion").ProjectedGradientDescent(model, **given)
        trainers.AdversarialTrainerTRADESPyTorch(model, attack, 3.0).fit(x, y, nb_epochs=3)

    rivals = {
        "fast": lambda m: trainers.AdversarialTrainerFBFPyTorch(m, eps).fit(x, y, nb_epochs=10),
        "Madry": lambda m: trainers.AdversarialTrainerMadryPGD(m, 3, 128, eps, eps / 4).fit(x, y),
        "TRADES": trades,
    }
    for kind, fit in rivals.items():
        theirs = network(train)
        rule = partial(torch.optim.SGD, momentum=0.9) if kind == "fast" else torch.optim.Adam
        # Wrapped, since ART's fast trainer fails on a bare nn.Sequential.
        wrapped = peers.art_classifier(
            Counted(theirs), train[0].to(DEVICE), optimizer=rule(theirs.parameters(), 2e-3)
        )
        _, seconds = timed(partial(fit, wrapped))
        ours, spent = timed(
            partial(feint.harden, network(train), train, eps=eps, minutes=0.45 * seconds / 60)
        )
        mine, peer = (_audit(model, test, eps)[1] for model in (ours, theirs))
        met &= mine >= peer and 2 * spent <= seconds
        parts.append(f"{mine:.1%} in {spent:.0f} s against {kind} {peer:.1%} in {seconds:.0f} s")
    return met, "; ".join(parts)


def small_budget(name: str) -> Outcome:
    read, eps = SETS[name]
    train, test = read("train", 2500), read("t10k", 1000)
    plain, hard = (
        _audit(feint.harden(network(train), train, eps=radius, **budget), test, eps)
        for radius, budget in ((0, {"epochs": 15}), (eps, {"minutes": 0.5}))
    )
    text = "{:.1%} clean and {:.1%} robust; plain training {:.1%} and {:.1%}".format(*hard, *plain)
    return hard[1] > plain[1] + 0.05, text


def budget(large: bool, minutes: float, **threat: object) -> Outcome:
    """The whole job with its report, by the process's own clock.

    The large model is a ResNet-18 with ten classes, on CIFAR-10 enlarged to 224 pixels.
    """
    if large:
        x, y = networks.cifar("train", 1000)
        train = F.interpolate(x, 224, mode="bilinear").mul_(255).round_().byte(), y
        torch.manual_seed(0)
        model = peers.library("timm").create_model("resnet18", num_classes=10).to(DEVICE)
    else:
        model = network(train := reference.fashion("train", 20_000))
    notes: list[str] = []
    with TemporaryDirectory() as out, _by_process_time():
        given = {"minutes": minutes, "out": out, "progress": lambda now: notes.append(now.note)}
        began = time.process_time()
        found = feint.hardening(model, train, **threat, **given)
        spent = time.process_time() - began
    text = (
        f"{spent:.1f} s of {60 * minutes:g}, of which {found.kept.course['seconds']:.0f} trained "
        f"{found.epochs:.2f} epochs; {len(found.kept.audit or ())} inputs audited after and "
        f"{len(found.before or ())} before, and {len(found.stress_after or ())} stressed; "
        f"{sum(map(bool, notes))} warnings; {found.outcome}"
    )
    return spent <= 1.1 * 60 * minutes, text


def bottleneck() -> Outcome:
    train = networks.mnist("train")
    found = feint.hardening(network(train), train, eps=0, epochs=3, bottleneck="2,4,8")
    layers, parts = {one.width: one.exposure.layers for one in found.tried}, []
    accuracy = {one.width: one.audit.clean_accuracy for one in found.tried}
    for width, (*earlier, last) in layers.items():
        most = max(layer.share for layer in earlier)
        parts.append(
            f"{last.dimension}: {accuracy[width]:.1%}, exposure {last.share:.1%} (earlier "
            f"{most:.0%})"
        )
    kept = found.kept.width
    met = (
        layers[kept][-1].share <= layers[None][-1].share / 10
        and accuracy[kept] >= accuracy[None] - 0.01
    )
    return met, f"kept {kept}; " + "; ".join(parts)


def front_end() -> Outcome:
    train, test, eps = reference.fashion("train", 20_000), reference.fashion("t10k", 200), 0.05
    kinds = {
        "plain": {"eps": 0},
        "VOneBlock without noise": {"eps": 0, "front_end": "vone-quiet"},
        "VOneBlock": {"eps": 0, "front_end": "vone"},
        "adversarial training": {"eps": eps},
    }
    models = {
        name: feint.harden(network(train), train, epochs=4, **how) for name, how in kinds.items()
    }
    scores = {name: _audit(model, test, eps, effort="quick") for name, model in models.items()}
    return True, "; ".join(
        f"{name} {clean:.1%} clean, {robust:.1%} robust" for name, (clean, robust) in scores.items()
    )


CASES = {
    **{f"30 seconds, {name}": partial(small_budget, name) for name in SETS},
    "budget, large, noise": partial(budget, True, 0.7, eps="4/255"),
    "budget, large, changes": partial(budget, True, 0.7, change="rotate=10"),
    "budget, small, noise": partial(budget, False, 0.3, eps=0.1),
    "budget, small, changes": partial(budget, False, 0.3, change="rotate=15,shift=2"),
    "budget, small, proofs": partial(budget, False, 0.3, eps=0.1, recipe="provable"),
    "bottleneck": bottleneck,
    "front end": front_end,
    **{f"beside ART, {name}": partial(beside_art, name) for name in ("mnist", "fashion")},
    "mnist at 0.3": mnist,
    "rotations and shifts": rotations_and_shifts,
}

if __name__ == "__main__":
    sys.exit(cases.main(CASES))
