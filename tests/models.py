"""Small models for the tests."""

import torch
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
