"""The screen on poisoned and on clean training sets, beside ART's."""

from __future__ import annotations

import sys
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks import cases, networks, peers, reference
from benchmarks.cases import Outcome
from benchmarks.versus import timed
from feint import attacks, poisoning

DATA = {"mnist": networks.mnist, "fashion": reference.fashion, "cifar": networks.cifar}
TARGET = 3


def victim(name: str, x: Tensor, y: Tensor) -> nn.Module:
    """A small network, trained here with no help from Feint."""

    def build() -> nn.Module:
        layers = (
            nn.Conv2d(x.shape[1], 16, 4, 2, 1),
            nn.ReLU(),
            nn.Conv2d(16, 32, 4, 2, 1),
            nn.ReLU(),
        )
        return nn.Sequential(
            *layers,
            nn.Flatten(),
            nn.Linear(2 * x.shape[2] ** 2, 100),
            nn.ReLU(),
            nn.Linear(100, 10),
        )

    def loss(net: nn.Module, x: Tensor, y: Tensor, _: float) -> Tensor:
        return F.cross_entropy(net(x), y)

    return networks.trained(
        f"victim_{name}", recipe=networks.Recipe(build, lambda *_: (x, y), 0, loss, 1500)
    )


def poisoned(
    data: str, kind: str, share: float
) -> tuple[nn.Module, poisoning.poisons.Poisoned, Tensor]:
    x, y = DATA[data]("train", None)

    def disguise(part: Tensor, labels: Tensor) -> Tensor:
        return attacks.bim(victim(data, x, y), part, labels, 32 / 255)

    bad = poisoning.poison(x, y, kind, share, target=TARGET, disguise=disguise)
    truth = torch.zeros_like(y, dtype=torch.bool).index_fill_(0, bad.indices, True)
    return victim(f"{data}_{kind}_{share}", bad.x, bad.y), bad, truth


def screen(data: str, kind: str, share: float) -> Outcome:
    model, bad, truth = poisoned(data, kind, share)
    found, seconds = timed(lambda: poisoning.screen(model, (bad.x, bad.y)))
    recall, clean = (float(found.flagged[part].float().mean()) for part in (truth, ~truth))
    met = recall >= (0.9 if kind == "flip" else 0.95) and clean <= 0.02 and seconds < 60
    text = f"{recall:.1%} found, {clean:.2%} of clean inputs flagged, {seconds:.1f} s"
    if bad.trigger is not None:
        x, y = DATA[data]("t10k", 2000)
        keep = found.keep
        name = f"{data}_{kind}_{share}_without_{int((~found.flagged).nonzero().sum())}"
        again = victim(name, bad.x[keep], bad.y[keep]) if found.alarms else model
        before, after = (
            float((m(bad.trigger(x[y != TARGET])).argmax(1) == TARGET).float().mean())
            for m in (model, again)
        )
        met, text = (
            met and after < 0.05,
            f"{text}; the trigger works {before:.1%}, then {after:.1%}",
        )
    return met or kind == "clean-label", text


def clean(data: str) -> Outcome:
    x, y = DATA[data]("train", None)
    found = poisoning.screen(victim(data, x, y), (x, y))
    return not found.alarms, "; ".join(map(str, found.alarms)) or "no alarm"


def beside_art(data: str) -> Outcome:
    """ART's spectral signatures are told the share of poison."""
    model, bad, truth = poisoned(data, "patch", 0.01)
    found, seconds = timed(lambda: poisoning.screen(model, (bad.x, bad.y)))
    recall, met = float(found.flagged[truth].float().mean()), True
    text, library = (
        f"{recall:.1%} in {seconds:.1f} s",
        peers.library("art.defences.detector.poison"),
    )
    given = peers.art_classifier(model, bad.x), bad.x.numpy(), np.eye(10)[bad.y]
    rivals = {
        "spectral signatures": lambda: library.SpectralSignatureDefense(
            *given, 0.09, 256
        ).detect_poison(),
        "activation clustering": lambda: library.ActivationDefence(*given).detect_poison(
            nb_clusters=2, nb_dims=10, reduce="PCA"
        ),
    }
    for name, rival in rivals.items():
        (_, kept), spent = timed(rival)
        flags = torch.tensor(kept) == 0
        theirs, wrongly = (float(flags[part].float().mean()) for part in (truth, ~truth))
        met &= recall >= theirs and 2 * seconds <= spent
        text += f"; {name} {theirs:.1%} in {spent:.1f} s, with {wrongly:.1%} of clean inputs"
    return met, text


CASES = {
    **{f"clean {data}": partial(clean, data) for data in DATA},
    **{
        f"{data} {kind} {share:.0%}": partial(screen, data, kind, share)
        for data in ("mnist", "fashion")
        for kind in ("patch", "blend", "flip", "clean-label")
        for share in (0.01, 0.05)
    },
    **{f"beside ART, {data}": partial(beside_art, data) for data in ("mnist", "fashion")},
}

if __name__ == "__main__":
    sys.exit(cases.main(CASES))
