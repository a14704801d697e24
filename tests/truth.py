"""Answers worked out without Feint, shared by the tests and the benchmarks."""

import numpy as np
import torch
from scipy.optimize import linprog
from torch import nn


def linear_problem(classes, shape, count, seed, bias=0.1):
    """A random linear classifier, inputs with many values on the bounds, and its own labels."""
    generator = torch.Generator().manual_seed(seed)
    layer = nn.utils.skip_init(nn.Linear, int(np.prod(shape)), classes)
    weight = torch.randn(layer.weight.shape, generator=generator)
    weight *= 0.5 + torch.rand(classes, 1, generator=generator)
    layer.weight.data = weight
    layer.bias.data = bias * torch.randn(classes, generator=generator) - weight.sum(1) / 2
    x = (1.4 * torch.rand(count, *shape, generator=generator) - 0.2).clamp(0, 1)
    model = nn.Sequential(nn.Flatten(), layer)
    return model, x, model(x).argmax(1)


def worst_margins(model, x, y, eps, norm):
    """Each input's lowest margin in the threat, in float64, for a model from `linear_problem`.

    Under L-infinity every value goes to the end of its interval. Under L2 the optimum is the
    gradient, scaled and clipped to the range (by the KKT conditions); bisection finds the scale.
    Under L1 the steepest values go to their ends first, and under L0 those that gain most.
    """
    weight, bias = (p.detach().double().numpy() for p in model[1].parameters())
    worst = []
    for point, label in zip(x.flatten(1).double().numpy(), y.tolist(), strict=True):
        slope = np.delete(weight[label] - weight, label, 0)
        offset = np.delete(bias[label] - bias, label)
        if norm == "linf":
            change = np.clip(-eps * np.sign(slope), -point, 1 - point)
        elif norm == "l0":
            ends = np.where(slope > 0, -point, 1 - point)
            change = ends * ((slope * ends).argsort(1).argsort(1) < eps)
        elif norm == "l1":
            ends, order = np.where(slope > 0, -point, 1 - point), (-abs(slope)).argsort(1)
            room = np.take_along_axis(abs(ends), order, 1)
            used = np.clip(eps - (room.cumsum(1) - room), 0, room)
            change = np.sign(ends) * np.take_along_axis(used, order.argsort(1), 1)
        else:
            low, high = np.full((len(slope), 1), -30.0), np.full((len(slope), 1), 30.0)
            for _ in range(50):
                middle = (low + high) / 2
                change = np.clip(-np.exp(middle) * slope, -point, 1 - point)
                fits = np.linalg.norm(change, axis=1, keepdims=True) <= eps
                low, high = np.where(fits, middle, low), np.where(fits, high, middle)
        worst.append(((slope * (point + change)).sum(1) + offset).min())
    return torch.tensor(worst)


def lowest_together(margins, slopes, point, eps):
    """The least that the largest of these linear margins can be under L-infinity, by a program."""
    room = [*((max(-eps, -v), min(eps, 1 - v)) for v in point.tolist()), (None, None)]
    rows = np.c_[slopes.numpy(), -np.ones(len(slopes))]
    return linprog(np.eye(len(room))[-1], rows, -margins.numpy(), bounds=room).fun


def smallest_changes(model, x, y, norm):
    """The size of each input's smallest fooling change, by bisection on `worst_margins`."""
    sizes = []
    for point, label in zip(x.split(1), y.split(1), strict=True):
        low, high = 0.0, float(point.numel())
        for _ in range(26):
            middle = (low + high) / 2
            eps = int(middle) if norm == "l0" else middle
            fooled = worst_margins(model, point, label, eps, norm) < 0
            low, high = (low, middle) if fooled else (middle, high)
        sizes.append(round(high) if norm == "l0" else high)
    return torch.tensor(sizes).double()
