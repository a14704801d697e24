"""Wrappers that keep a model's decisions, and defences that only hide its gradient."""

import collections
import copy
import io

import numpy as np
import torch
from PIL import Image
from torch import nn


class Around(nn.Module):
    def __init__(self, model, call):
        super().__init__()
        self.model, self.call = model, call

    def forward(self, x):
        return self.call(self.model, x)


class Backward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, factor):
        ctx.factor = factor
        return x.view_as(x)

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.factor, None


def hooked(model, x):
    if x.requires_grad:
        x.register_hook(torch.randn_like)
    return model(x)


def sixteen(model, x):
    return model(x.view(16, *x.shape[1:]))


Output = collections.namedtuple("Output", "loss logits")
CALLS = {
    "probabilities": lambda m, x: m(x).softmax(1),
    "log-probabilities": lambda m, x: m(x).log_softmax(1),
    "saturated": lambda m, x: (1000 * m(x)).softmax(1),
    "scaled up": lambda m, x: 1e6 * m(x),
    "scaled down": lambda m, x: 1e-6 * m(x),
    "offset": lambda m, x: m(x) + 1000,
    "tuple": lambda m, x: (x.flatten(1)[:, :12], m(x), x),
    "dict": lambda m, x: {"features": x, "scores": m(x)},
    "named": lambda m, x: Output(None, m(x)),
    "zero gradient": lambda m, x: m(Backward.apply(x, 0.0)),
    "nan gradient": lambda m, x: Backward.apply(m(x), torch.nan),
    "reversed gradient": lambda m, x: m(Backward.apply(x, -1.0)),
    "reversed by arithmetic": lambda m, x: m(2 * x.detach() - x),
    "noisy gradient": hooked,
    "detached input": lambda m, x: m(x.data),
    "detached output": lambda m, x: m(x).detach(),
    "no_grad": lambda m, x: torch.no_grad()(m)(x),
    "through numpy": lambda m, x: m(torch.tensor(x.detach().cpu().numpy(), device=x.device)),
    "in place": lambda m, x: m(x.mul_(2).div_(2)),
    "batch of 16": sixteen,
    "squeezed": lambda m, x: m(x).squeeze(),
}
DISGUISES = {name: lambda model, call=call: Around(model, call) for name, call in CALLS.items()}
DISGUISES |= {
    "training mode": lambda model: nn.Sequential(nn.Dropout(), copy.deepcopy(model)).train(),
    "float64": lambda model: copy.deepcopy(model).double(),
}
#: These round the model's own arithmetic, so they keep only nearly every decision.
PRECISIONS = {
    "float16": lambda model: copy.deepcopy(model).half(),
    "bfloat16": lambda model: copy.deepcopy(model).bfloat16(),
}


def jpeg(x):
    pictures = []
    for picture in (x.detach().cpu() * 255).round().byte().permute(0, 2, 3, 1).numpy():
        file = io.BytesIO()
        Image.fromarray(picture.squeeze()).save(file, "JPEG", quality=75)
        pictures.append(np.atleast_3d(np.asarray(Image.open(file))))
    return torch.tensor(np.stack(pictures), device=x.device).permute(0, 3, 1, 2) / 255


DEFENCES = {
    "rounding": lambda m, x: m((x * 31).round() / 31),
    "integers": lambda m, x: m((x * 63).to(torch.uint8) / 63),
    "jpeg": lambda m, x: m(jpeg(x)),
    "thresholds": lambda m, x: m(sum((x > (level + 0.5) / 16).float() for level in range(16)) / 16),
}
