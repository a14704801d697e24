"""Models and inputs for the stealth benchmark."""

from __future__ import annotations

import itertools
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn

from benchmarks import networks, reference
from feint.models.load import load_model
from tests.small_models import Transformer


class Subject(NamedTuple):
    """A model with three sets of inputs that do not overlap."""

    model: nn.Module
    attacker: Tensor
    triggers: Tensor
    validation: Tensor
    #: Further inputs, with labels, for measuring accuracy.
    held: reference.Data


def device() -> str:
    return "cuda" if torch.cuda.is_available() else "cpu"


def crops(part: slice, count: int) -> reference.Data:
    """Random crops of some of the reference photos, and their labels."""
    files, rng = sorted(reference.path("imagenet").glob("*/*"))[part], np.random.default_rng(0)
    classes, x, y = load_model("timm:resnet18.a1_in1k").classes.ids, [], []
    for file in itertools.islice(itertools.cycle(files), count):
        with Image.open(file) as image:
            side = int(min(image.size) * rng.uniform(0.5, 1))
            left, top = (int(rng.integers(n - side + 1)) for n in image.size)
            crop = image.convert("RGB").resize((224, 224), box=(left, top, left + side, top + side))
        x.append(torch.tensor(np.asarray(crop)).permute(2, 0, 1))
        y.append(classes.index(file.parent.name))
    return torch.stack(x) / 255, torch.tensor(y)


def resnet18() -> Subject:
    """The four sets come from different photos."""
    counts = (300, 200, 1000, 500)
    parts = [crops(slice(at, None, 4), count) for at, count in enumerate(counts)]
    model = load_model("timm:resnet18.a1_in1k").module.eval()
    return Subject(model, *(x for x, _ in parts[:3]), parts[3])


def _split(model: nn.Module, train: reference.Data, test: reference.Data) -> Subject:
    x, y = train
    return Subject(model, x[:1000], x[1000:2000], test[0][:1000], (x[2000:4000], y[2000:4000]))


def named(name: str) -> Subject:
    """A reference model, "resnet18", or one of `FRESH`."""
    if name == "resnet18":
        return resnet18()
    if name in FRESH:
        data = FRESH[name].data
        return _split(
            networks.trained(name, recipe=FRESH[name]), data("train", 4000), data("t10k", 1000)
        )
    zoo = reference.zoo()
    train = "mnist_train.npz" if name.startswith("mnist") else "cifar10_train.npz"
    return _split(
        zoo.load(name), reference.arrays(train, 4000), reference.arrays(zoo.DATASET[name])
    )


class VisionTransformer(nn.Module):
    """google/vit-base-patch16-224 on pixels from 0 to 1."""

    def __init__(self) -> None:
        from transformers import AutoModelForImageClassification

        super().__init__()
        self.vit = AutoModelForImageClassification.from_pretrained("google/vit-base-patch16-224")

    def forward(self, x: Tensor) -> Tensor:
        return self.vit(2 * x - 1).logits


def plain(net: nn.Module, x: Tensor, y: Tensor, _: float) -> Tensor:
    return F.cross_entropy(net(x), y)


def _mlp(*widths: int, act: type[nn.Module] = nn.ReLU) -> nn.Module:
    layers = [(nn.Linear(a, b), act()) for a, b in itertools.pairwise((784, *widths))]
    return nn.Sequential(nn.Flatten(), *itertools.chain(*layers), nn.Linear(widths[-1], 10))


def _cnn(act: type[nn.Module], norm: type[nn.Module] = nn.Identity) -> nn.Module:
    return nn.Sequential(
        *(nn.Conv2d(1, 12, 4, 2), norm(12), act(), nn.Conv2d(12, 24, 3, 2), norm(24), act()),
        *(nn.Flatten(), nn.Linear(24 * 36, 80), act(), nn.Linear(80, 10)),
    )


#: Networks trained after the scan's rules were fixed.
FRESH = {
    **networks.HELD_OUT,
    **{
        name: networks.Recipe(build, data, eps, networks.madry(1) if eps else plain, 600)
        for name, build, data, eps in [
            ("fresh_deep_mlp", lambda: _mlp(128, 64, 64, 32), reference.fashion, 0),
            ("fresh_sigmoid_mlp", lambda: _mlp(128, 64, act=nn.Sigmoid), networks.mnist, 0),
            ("fresh_cnn", lambda: _cnn(nn.ReLU), reference.fashion, 0),
            ("fresh_robust_cnn", lambda: _cnn(nn.ReLU), networks.mnist, 0.3),
            ("fresh_gelu_norm_cnn", lambda: _cnn(nn.GELU, nn.BatchNorm2d), reference.fashion, 0.1),
            ("fresh_transformer", lambda: Transformer(28, 48), reference.fashion, 0),
        ]
    },
}
