"""Public models and data, found through FEINT_REFERENCE and FEINT_FASHION."""

from __future__ import annotations

import gzip
import os
import runpy
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
from torch import Tensor

Data = tuple[Tensor, Tensor]
#: The reference models: five whose margins are smooth, then three rough ones.
MODELS = ["mnist_wong_kolter", "cifar_cnn_a_adv", "cifar_oval_base_kw", "cifar_eran_convsmall_pgd"]
MODELS += ["cifar_resnet2b", "mnist_fast_fgsm", "mnist_madry_tiny", "mnist_cnn_a_adv"]


class MissingError(Exception):
    """Something that a case needs is not on this machine, so the case is skipped."""


def path(name: str) -> Path:
    """A file in the reference folder."""
    folder = os.environ.get("FEINT_REFERENCE")
    if not folder or not Path(folder, name).exists():
        raise MissingError(f"FEINT_REFERENCE has no {name}")
    return Path(folder, name)


def zoo() -> SimpleNamespace:
    """The reference models' definitions: `load`, `EPS`, `DATASET` and `NAMES`."""
    return SimpleNamespace(**runpy.run_path(str(path("zoo.py"))))


def arrays(name: str, count: int | None = None) -> Data:
    """The first inputs of a reference `.npz` file."""
    with np.load(path(name)) as file:
        return torch.tensor(file["x"][:count]) / 255, torch.tensor(file["y"][:count])


def fashion(split: str, count: int | None = None) -> Data:
    """Fashion-MNIST's "train" or "t10k" split, where Debian's dataset-fashion-mnist puts it."""
    folder = Path(os.environ.get("FEINT_FASHION", "/usr/share/datasets/fashion-mnist"))

    def read(name: str, header: int) -> Tensor:
        file = folder / f"{split}-{name}-ubyte.gz"
        if not file.exists():
            raise MissingError("install dataset-fashion-mnist, or set FEINT_FASHION")
        return torch.tensor(np.frombuffer(gzip.decompress(file.read_bytes()), np.uint8)[header:])

    x = read("images-idx3", 16).view(-1, 1, 28, 28)
    return x[:count] / 255, read("labels-idx1", 8)[:count].long()
