"""The peer libraries, each behind one plain call. `docs/figures.md` says how to get them."""

from __future__ import annotations

import importlib
import logging
import sys
import types
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from benchmarks.reference import MissingError

Call = Callable[[nn.Module, Tensor, Tensor], Tensor]
ORDER = {"l0": 0, "l1": 1, "l2": 2, "linf": np.inf}


def library(name: str) -> Any:
    """A peer's module, or a skipped case."""
    # adversarial-library imports a plotting client that no attack needs and that no longer builds.
    sys.modules.setdefault("visdom", types.ModuleType("visdom"))
    warnings.simplefilter("ignore")
    logging.getLogger("art").setLevel(logging.ERROR)
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise MissingError(f"{name} is not installed") from error


def torchattacks(name: str, target: bool = False, **settings: Any) -> Call:
    kind = getattr(library("torchattacks"), name)

    def call(model: nn.Module, x: Tensor, y: Tensor) -> Tensor:
        attack = kind(model, **settings)
        if target:
            attack.set_mode_targeted_by_label(quiet=True)
        return attack(x, y)

    return call


def foolbox(name: str, eps: float | None = None, **settings: Any) -> Call:
    peer = library("foolbox")

    def call(model: nn.Module, x: Tensor, y: Tensor) -> Tensor:
        wrapped = peer.PyTorchModel(model, (0, 1), device=x.device)
        attack = getattr(peer.attacks, name)(**settings)
        return attack.run(wrapped, x, y, **({} if eps is None else {"epsilon": eps}))

    return call


def adv_lib(name: str, **settings: Any) -> Call:
    attack = getattr(library("adv_lib.attacks"), name)
    return lambda model, x, y: attack(model, x, y, **settings)


def art_classifier(model: nn.Module, x: Tensor, classes: int = 10, **more: Any) -> Any:
    return library("art.estimators.classification").PyTorchClassifier(
        model,
        nn.CrossEntropyLoss(),
        tuple(x.shape[1:]),
        classes,
        clip_values=(0, 1),
        device_type="gpu" if x.is_cuda else "cpu",
        **more,
    )


def art(name: str, **settings: Any) -> Call:
    kind = getattr(library("art.attacks.evasion"), name)
    quiet = {} if name == "FastGradientMethod" else {"verbose": False}

    def call(model: nn.Module, x: Tensor, y: Tensor) -> Tensor:
        attack = kind(art_classifier(model, x), batch_size=len(x), **quiet, **settings)
        found = attack.generate(x.cpu().numpy(), np.eye(10, dtype=np.float32)[y.cpu()])
        return torch.tensor(found).to(x)

    return call


@torch.no_grad()
def sizes(model: nn.Module, x: Tensor, y: Tensor, points: Tensor, norm: str) -> Tensor:
    """The size of each change, or infinity where it does not fool the model."""
    size = torch.linalg.vector_norm((points - x).flatten(1), ORDER[norm], dim=1)
    return size.masked_fill(model(points).argmax(1) == y, torch.inf)
