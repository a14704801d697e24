"""Small models for the tests."""

import functools

import torch
from sklearn.datasets import load_digits
from torch import nn


def convnet(activation=nn.ReLU, classes=5):
    """A random network with batch norm, a strided convolution and pooling, in evaluation mode."""
    net = nn.Sequential(
        *(nn.Conv2d(3, 6, 4, 2, 1), nn.BatchNorm2d(6), activation(), nn.MaxPool2d(2)),
        *(nn.Conv2d(6, 8, 3, 1, 1, bias=False), nn.BatchNorm2d(8), activation(), nn.Flatten()),
        *(nn.Dropout(), nn.Linear(8 * 9, classes)),
    )
    for _ in range(30):
        net(torch.rand(32, 3, 12, 12))
    return net.eval()


def own_labels(model, count, shape=(3, 12, 12)):
    """Random inputs, labelled by the model."""
    x = torch.rand(count, *shape)
    with torch.no_grad():
        return x, model(x).argmax(1)


class Wrapped(nn.Module):
    """`after(model(before(x)))`."""

    def __init__(self, model, before=lambda x: x, after=lambda out: out):
        super().__init__()
        self.model, self.before, self.after = model, before, after

    def forward(self, x):
        return self.after(self.model(self.before(x)))


def bent(model):
    """The same decisions from a model that is not linear, so that it has to be searched."""
    return nn.Sequential(model, nn.LeakyReLU(0.9))


class Watched(nn.Module):
    """Counts passes, and hands each batch to `watch`, which copies of the model share."""

    def __init__(self, model, watch=lambda x: None):
        super().__init__()
        self.model, self.watch, self.forwards, self.backwards = model, watch, 0, 0

    def forward(self, x):
        self.watch(x)
        out = self.model(x)
        self.forwards += len(x)
        if out.requires_grad:
            out.register_hook(self._backward)
        return out

    def _backward(self, gradient):
        self.backwards += len(gradient)


def digits():
    """scikit-learn's digits, shuffled."""
    data = load_digits()
    order = torch.randperm(len(data.target), generator=torch.Generator().manual_seed(0))
    return torch.tensor(data.images[:, None] / 16).float()[order], torch.tensor(data.target)[order]


class Transformer(nn.Module):
    """Two blocks over the rows of a picture."""

    def __init__(self, side=8, width=32):
        super().__init__()
        self.embed, self.places = nn.Linear(side, width), nn.Parameter(torch.randn(side, width) / 4)
        self.attend = nn.ModuleList(nn.MultiheadAttention(width, 4, batch_first=True) for _ in "ab")
        self.mlps = nn.ModuleList(
            nn.Sequential(
                nn.LayerNorm(width), nn.Linear(width, 64), nn.GELU(), nn.Linear(64, width)
            )
            for _ in "ab"
        )
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 10))

    def forward(self, x):
        h = self.embed(x[:, 0]) + self.places
        for attend, mlp in zip(self.attend, self.mlps, strict=True):
            h = h + attend(h, h, h, need_weights=False)[0]
            h = h + mlp(h)
        return self.head(h.mean(1))


ARCHITECTURES = {
    "mlp": lambda: nn.Sequential(
        nn.Flatten(), nn.Linear(64, 96), nn.ReLU(), nn.Linear(96, 64), nn.ReLU(), nn.Linear(64, 10)
    ),
    "cnn": lambda: nn.Sequential(
        *(nn.Conv2d(1, 16, 3), nn.ReLU(), nn.Conv2d(16, 24, 3), nn.ReLU(), nn.Conv2d(24, 16, 1)),
        *(nn.ReLU(), nn.Flatten(), nn.Linear(256, 64), nn.ReLU(), nn.Linear(64, 10)),
    ),
    "norm": lambda: nn.Sequential(
        *(nn.Conv2d(1, 16, 3, bias=False), nn.BatchNorm2d(16), nn.ReLU(inplace=True)),
        *(nn.Conv2d(16, 32, 3, bias=False), nn.BatchNorm2d(32), nn.ReLU(inplace=True)),
        *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 10)),
    ),
    "transformer": Transformer,
}


@functools.cache
def trained(name):
    """A network trained on the first 700 digits. Shared between tests: do not change it."""
    torch.manual_seed(1)
    net, (x, y) = ARCHITECTURES[name](), digits()
    optimiser = torch.optim.Adam(net.parameters(), 5e-3)
    for _ in range(250):
        batch = torch.randint(700, (64,))
        optimiser.zero_grad()
        nn.functional.cross_entropy(net(x[batch]), y[batch]).backward()
        optimiser.step()
    optimiser.zero_grad()
    return net.eval()
