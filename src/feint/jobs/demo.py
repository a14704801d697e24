"""The demo: train two small networks on handwritten digits, and audit both."""

from __future__ import annotations

import os
from collections.abc import Callable
from contextlib import ExitStack
from itertools import count
from pathlib import Path

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.utils.data import TensorDataset

from feint.core.goal import Untargeted
from feint.core.model import Model
from feint.core.randomness import derive, seeded
from feint.core.result import Result
from feint.core.threat import Linf, Threat
from feint.io.run_folder import RunFolder
from feint.jobs.audit import audit
from feint.report.page import page
from feint.search.descent import Descent
from feint.search.engine import Engine
from feint.search.method import Contenders

_THREAT = Linf(2 / 16)  # two of the digits' sixteen grey levels
_HELD_OUT, _STEPS, _BATCH = 500, 500, 128
_NETWORKS = {
    "ordinary": ("Ordinary network", None),
    "hardened": ("Adversarially trained network", _THREAT),
}


class Digits(TensorDataset):
    """Some of scikit-learn's 8 × 8 digits (Alpaydin and Kaynak, 1998)."""


def _split(seed: int) -> tuple[Digits, Digits]:
    digits = load_digits()
    x = torch.tensor(digits.images[:, None] / 16, dtype=torch.float32)
    y = torch.tensor(digits.target, dtype=torch.long)
    order = torch.randperm(len(x), generator=torch.Generator().manual_seed(seed))
    train, test = order[_HELD_OUT:], order[:_HELD_OUT]
    return Digits(x[train], y[train]), Digits(x[test], y[test])


def _train(x: Tensor, y: Tensor, threat: Threat | None) -> nn.Module:
    """Train on the inputs as they are or, given a threat, on the worst that descent finds."""
    network = nn.Sequential(
        nn.Flatten(),
        nn.Linear(64, 192),
        nn.ReLU(),
        nn.Linear(192, 96),
        nn.ReLU(),
        nn.Linear(96, 10),
    )
    optimiser = torch.optim.SGD(network.parameters(), 0.2, momentum=0.9, weight_decay=1e-4)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 0.2, total_steps=_STEPS)
    engine = Engine(Model(network, x.device, x.dtype), Untargeted())
    engine.noise = torch.inf  # never stop early: the worst point is wanted, not the first
    descent = Descent("training", steps=2)
    for _ in range(_STEPS):
        batch = torch.randint(len(x), (_BATCH,))
        points, labels = x[batch], y[batch]
        if threat is not None:
            start = threat.draw(points, torch.default_generator)
            nearest = engine.margins(start, labels).argmin(1)
            rows = Contenders(points, labels, nearest, runs=torch.zeros_like(labels))
            points = descent(engine, threat, rows, start, torch.default_generator).points
        optimiser.zero_grad()
        F.cross_entropy(network(points), labels).backward()
        optimiser.step()
        schedule.step()
    return network


def demo(
    out: str | os.PathLike[str] | None = None,
    overwrite: bool = False,
    seed: int = 0,
    announce: Callable[[str], None] = lambda _: None,
) -> tuple[Path, dict[str, Result]]:
    """Write a page for both networks and a run folder for each. Returns the page and results."""
    if out is None:
        names = ("feint-demo" if n == 1 else f"feint-demo-{n}" for n in count(1))
        out = next(name for name in names if overwrite or not Path(name).exists())
    results = {}
    with ExitStack() as stack:
        folder = stack.enter_context(RunFolder(out, overwrite))
        stack.enter_context(seeded(derive(seed)))
        train, test = _split(seed)
        for key, (name, threat) in _NETWORKS.items():
            announce(f"{name}: training")
            network = _train(train.tensors[0], train.tensors[1], threat)
            announce(f"{name}: auditing")
            results[key] = audit(
                network,
                test,
                eps=_THREAT.eps,
                seed=seed,
                out=folder.path / key,
                overwrite=overwrite,
                name=name,
            )
            if results[key].cut_short:
                break
        folder.write("report.html", page("Feint demo", list(results.values())))
    return folder.path / "report.html", results
