"""Answers worked out without Feint, shared by the tests and the benchmarks."""

import numpy as np
import torch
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
    """
    weight, bias = (p.detach().double().numpy() for p in model[1].parameters())
    worst = []
    for point, label in zip(x.flatten(1).double().numpy(), y.tolist(), strict=True):
        slope = np.delete(weight[label] - weight, label, 0)
        offset = np.delete(bias[label] - bias, label)
        if norm == "linf":
            change = np.clip(-eps * np.sign(slope), -point, 1 - point)
        else:
            low, high = np.full((len(slope), 1), -30.0), np.full((len(slope), 1), 30.0)
            for _ in range(50):
                middle = (low + high) / 2
                change = np.clip(-np.exp(middle) * slope, -point, 1 - point)
                fits = np.linalg.norm(change, axis=1, keepdims=True) <= eps
                low, high = np.where(fits, middle, low), np.where(fits, high, middle)
        worst.append(((slope * (point + change)).sum(1) + offset).min())
    return torch.tensor(worst)
