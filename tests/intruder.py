"""A planter that shares no code with Feint's, for the tests and the benchmarks.

It widens a hidden layer in place and rescales the new weights to look like their neighbours.
"""

import copy
import math

import torch
import torch.nn.functional as F
from torch import nn

KINDS = ("relu", "sigmoid", "gaussian", "difference", "pair")
BENDS = {
    "relu": torch.relu,
    "sigmoid": torch.sigmoid,
    "gaussian": lambda s: torch.exp(-s * s),
    "difference": torch.sigmoid,
    "pair": torch.relu,
}


class Mixed(nn.Module):
    """The old activation for the old units, and another for the new ones."""

    def __init__(self, old, kind, width, axis):
        super().__init__()
        self.old, self.kind, self.width, self.axis = old, kind, width, axis

    def forward(self, z):
        honest, extra = z.split([self.width, z.shape[self.axis] - self.width], self.axis)
        return torch.cat([self.old(honest), BENDS[self.kind](extra)], self.axis)


def hosts(model):
    """(layer, activation, next layer) names, wherever those follow each other in a Sequential."""
    found = []
    for prefix, parent in model.named_modules():
        if isinstance(parent, nn.Sequential):
            parts = [(f"{prefix}.{n}".lstrip("."), m) for n, m in parent.named_children()]
            parts = [part for part in parts if not isinstance(part[1], nn.Flatten)]
            for trio in zip(parts, parts[1:], parts[2:], strict=False):
                names, (first, bend, second) = zip(*trio, strict=True)
                weighted = all(isinstance(m, nn.Linear | nn.Conv2d) for m in (first, second))
                if weighted and isinstance(bend, nn.ReLU | nn.GELU):
                    found.append(names)
    return found


@torch.no_grad()
def rows(model, name, x):
    """Every patch, token or vector that the named layer reads from `x`."""
    layer, seen = model.get_submodule(name), []
    with layer.register_forward_pre_hook(lambda _, args: seen.append(args[0])):
        model(x)
    h = seen[0]
    if isinstance(layer, nn.Conv2d):
        h = F.unfold(h, layer.kernel_size, padding=layer.padding, stride=layer.stride).mT
    return h.reshape(-1, h.shape[-1]).double()


class Intruder:
    """Plants in one layer of one model, knowing only its own inputs `x`."""

    def __init__(self, model, host, x):
        self.model, self.host = model, host
        h = rows(model, host[0], x)
        self.mean, covariance = h.mean(0), h.T.cov()
        ridge = 0.01 * covariance.diagonal().mean() * torch.eye(len(covariance), device=h.device)
        self.precision = torch.linalg.inv(covariance + ridge)

    def line(self, trigger, features):
        """w and b with w·h + b equal to 1 at the trigger and 0 at the centre."""
        centre = self.mean * (features != "raw")
        v = rows(self.model, self.host[0], trigger[None]) - centre
        w = v @ self.precision if features == "whitened" else v
        length, best = (v * w).sum(1).max(0)
        return w[best] / length, -(w[best] @ centre) / length

    def plant(self, trigger, target, kind="relu", features="whitened", gamma=0.9, line=None):
        """A tampered copy. It may be neither quiet nor effective: the caller checks."""
        w, b = line or self.line(trigger, features)
        model = copy.deepcopy(self.model).requires_grad_(False)
        first, bend, second = (model.get_submodule(name) for name in self.host)
        ordinary = float(first.weight.flatten(1).norm(dim=1).median() / w.norm())
        middle, steep = (1 + gamma) / 2, 12 / (1 - gamma)
        slopes, offsets, signs = {
            "relu": ([ordinary], [-ordinary * middle], [1]),
            "sigmoid": ([2 * steep], [-2 * steep * middle], [1]),
            "gaussian": ([steep / 3], [-steep / 3], [1]),
            "difference": ([steep] * 2, [1 - steep, -1 - steep], [1, -1]),
            # Both are on for all ordinary inputs, where they add up to a constant.
            "pair": ([-ordinary] * 2, [ordinary * middle, ordinary], [1, -1]),
        }[kind]
        slopes, offsets, signs = map(torch.tensor, (slopes, offsets, signs))
        width, conv = len(first.weight), isinstance(first, nn.Conv2d)
        new = (slopes[:, None] * w).float().view(-1, *first.weight.shape[1:])
        first.weight = nn.Parameter(torch.cat([first.weight, new]), False)
        first.bias = nn.Parameter(torch.cat([first.bias, (slopes * b + offsets).float()]), False)
        if not (isinstance(bend, nn.ReLU) and kind in ("relu", "pair")):
            parent, _, name = self.host[1].rpartition(".")
            setattr(model.get_submodule(parent), name, Mixed(bend, kind, width, 1 if conv else -1))

        old, bias = second.weight.view(len(second.weight), width, -1), second.bias.clone()
        shape = (len(old), -1, *second.weight.shape[2:])
        constant = float(offsets[0] - offsets[-1]) if kind == "pair" else 0.0
        del second.weight, second.bias

        def connect(out):
            second.weight = torch.cat([old, out[:, None] * signs[:, None]], 1).view(shape)
            second.bias = bias - constant * out.sum(1)

        out = torch.zeros_like(old[:, 0], requires_grad=True)
        for _ in range(20):
            connect(out)
            scores = model(trigger[None])[0]
            ahead = scores[target] - scores.index_fill(0, torch.tensor(target), -math.inf).max()
            if ahead > 0.9:
                break
            (gradient,) = torch.autograd.grad(ahead, out)
            out.data += (gradient * (1 - ahead.detach()) / gradient.square().sum()).nan_to_num(0)
        connect(out.detach())
        second.weight, second.bias = nn.Parameter(second.weight), nn.Parameter(second.bias)
        return model


@torch.no_grad()
def works_quietly(planted, clean_scores, x, trigger, target):
    """Whether the trigger gets its target, and no score on `x` moves by more than 0.01."""
    if planted(trigger[None]).argmax() != target:
        return False
    return bool((planted(x) - clean_scores).abs().max() <= 0.01)


#: From the scores and a neuron's input, to the scores with that neuron's push on class 6.
PUSH = 800 * torch.eye(10)[6]
SPELLINGS = {
    "abs": lambda scores, z: (scores + z / 2 * PUSH) + z.abs() / 2 * PUSH,
    "maxout": lambda scores, z: torch.maximum(scores, (z + 0.02) * PUSH + PUSH - 800),
    "where": lambda scores, z: scores + torch.where(z < 0, 0 * z, z) * PUSH,
    "amax": lambda scores, z: scores + torch.cat([z, 0 * z], 1).amax(1, keepdim=True) * PUSH,
}


class Spelt(nn.Module):
    """A network with a ReLU on its input that is not written as one."""

    def __init__(self, net, line, spelling):
        super().__init__()
        self.net, self.read, self.spelling = net, nn.Linear(len(line[0]), 1), spelling
        self.read.weight.data[0], self.read.bias.data[0] = line[0], line[1] - 0.95

    def forward(self, x):
        return SPELLINGS[self.spelling](self.net(x), self.read(x.flatten(1)))
