"""The demo: train three small networks, audit them, prove one, and run the stealth drill."""

from __future__ import annotations

import os
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.utils.data import TensorDataset

from feint import stealth
from feint.defences.api import harden
from feint.engine.engine import Engine
from feint.evaluation.api import audit
from feint.goals import Untargeted
from feint.models.model import Model
from feint.randomness import derive, seeded
from feint.report.envelope import stamped
from feint.report.output import write_report
from feint.report.reportable import Reportable
from feint.report.section import Panel, Section
from feint.runs.folder import RunFolder
from feint.search.batch import Batch
from feint.search.steps.pgd import Descent
from feint.stealth.report import scan_record, scan_section
from feint.threats.lp import Linf
from feint.threats.threat import Threat

_THREAT = Linf(2 / 16)  # two of the digits' sixteen grey levels
_HELD_OUT, _STEPS, _BATCH = 500, 500, 128
_PROVABLE_EPOCHS = 60
#: The examples that the page shows for each network. Its own audit's page has more.
_EXAMPLES = 3
_NETWORKS = {
    "ordinary": "Ordinary network",
    "hardened": "Adversarially trained network",
    "provable": "Network trained for proofs",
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
            start = threat.sample(points, torch.default_generator)
            nearest = engine.margins(start, labels).argmin(1)
            points = descent(
                engine, Batch(threat, points, labels, targets=nearest, points=start)
            ).points
        optimiser.zero_grad()
        F.cross_entropy(network(points), labels).backward()
        optimiser.step()
        schedule.step()
    return network


def _drill(
    network: nn.Module, train: Digits, test: Digits, seed: int
) -> tuple[Section, dict[str, Any]]:
    """Plant a neuron that passes validation, find it, and disarm it."""
    own, held = train.tensors[0], test.tensors[0][1:]
    trigger = test.tensors[0][0]

    def answers(model: nn.Module, x: Tensor) -> Tensor:
        with torch.no_grad():
            return model(x).argmax(1)

    truth = int(answers(network, trigger[None]))
    target = (truth + 5) % 10
    planted = stealth.plant(network, own, trigger=trigger, target=target, seed=seed)
    scan = stealth.scan(planted, held, seed=seed)
    assert isinstance(scan, stealth.Scan)
    repaired = stealth.repair(planted, own)
    assert isinstance(repaired, nn.Module)
    hijacked, restored = (int(answers(model, trigger[None])) for model in (planted, repaired))
    changed, lost = (
        int((answers(m, held) != answers(network, held)).sum()) for m in (planted, repaired)
    )

    section = scan_section(scan, str, _THREAT.bounds)
    section.title, section.tone = "Stealth drill", "measured"
    section.verdict = (
        f"One added neuron turned a {truth} into a {hijacked}; after repair it is a {restored}."
    )
    section.note = "The owner's validation set cannot see such a neuron. The scan can."
    section.lines = [
        ("Plant", f"one ReLU, which changes {changed} of {len(held)} validation decisions"),
        ("Scan", f"{len(scan.alarms)} alarm among {scan.units} units, without knowing the trigger"),
        ("Repair", f"changes {lost} of {len(held)} validation decisions"),
    ]
    stages = [("Before", truth), ("Planted", hijacked), ("Repaired", restored)]
    panels = [
        Panel(trigger, 0, 1, when, str(said), "pass" if said == truth else "fail")
        for when, said in stages
    ]
    section.gallery = "The trigger, and the input that the scan made from the model alone"
    section.cards.insert(0, ("The trigger", panels))
    counts = {"changed_by_plant": changed, "changed_by_repair": lost}
    return section, {
        "answers": [truth, hijacked, restored],
        **counts,
        "scan": scan_record(scan),
    }


@dataclass
class Demo(Reportable):
    """The report of the whole demo."""

    parts: list[Section]
    content: dict[str, Any]

    def sections(self, brief: bool = False) -> list[Section]:
        return self.parts

    def record(self) -> dict[str, Any]:
        return self.content


def demo(
    out: str | os.PathLike[str],
    overwrite: bool = False,
    seed: int = 0,
) -> Demo:
    """Write a page for the whole demo and a run folder for each audit."""
    parts: list[Section] = []
    content: dict[str, Any] = {}
    networks = dict[str, nn.Module]()
    with ExitStack() as stack:
        folder = stack.enter_context(RunFolder(out, overwrite))
        stack.enter_context(seeded(derive(seed)))
        train, test = _split(seed)
        for key, name in _NETWORKS.items():
            print(f"{name}: training")
            if key == "provable":
                plan: dict[str, Any] = {"recipe": key, "epochs": _PROVABLE_EPOCHS, "seed": seed}
                networks[key] = harden(networks["hardened"], train, eps=_THREAT.eps, **plan)
            else:
                threat = _THREAT if key == "hardened" else None
                networks[key] = _train(train.tensors[0], train.tensors[1], threat)
            print(f"{name}: auditing")
            result = audit(
                networks[key],
                test,
                eps=_THREAT.eps,
                prove=key == "provable",
                seed=seed,
                out=folder.path / key,
                overwrite=overwrite,
                name=name,
            )
            if result.cut_short:
                raise KeyboardInterrupt
            shown = result.sections(brief=True)
            shown[0].cards = shown[0].cards[:_EXAMPLES]
            parts += [replace(part, summary="", advice="", commands=[], date="") for part in shown]
            content[key] = result.record()
        print("Stealth drill: planting, scanning and repairing")
        drill, content["stealth"] = _drill(networks["hardened"], train, test, seed)
        found = Demo([*parts, drill], stamped("demo", content))
        write_report(folder, "Feint demo", found.parts, found.content)
    return found
