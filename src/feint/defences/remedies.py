"""The remedies of Tyukin, Higham and Gorban (2020): few dimensions, tight classes, low slopes."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from feint import parsing
from feint.errors import FeintError

_WEIGHTED = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)
_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)


def last_linear(model: nn.Module) -> tuple[str, nn.Linear]:
    found = [(name, part) for name, part in model.named_modules() if isinstance(part, nn.Linear)]
    if not found:
        raise FeintError("The model has no nn.Linear to read its features from; end it with one.")
    return found[-1]


def replaced(model: nn.Module, name: str, part: nn.Module) -> nn.Module:
    """The model, changed in place to have `part` under this name."""
    if not name:
        return part
    model.set_submodule(name, part)
    return model


def with_bottleneck(model: nn.Module, width: int) -> nn.Module:
    """A copy whose last linear layer is two, with `width` features between them.

    They start as the old layer's best approximation of that rank, so they need training.
    """
    model, width = copy.deepcopy(model), parsing.whole("--bottleneck", width, 1)
    name, old = last_linear(model)
    if width >= old.in_features:
        raise FeintError(f"--bottleneck {width} is no narrower than {old.in_features}; lower it.")
    into = nn.Linear(old.in_features, width, device=old.weight.device, dtype=old.weight.dtype)
    out = nn.Linear(width, old.out_features, device=old.weight.device, dtype=old.weight.dtype)
    with torch.no_grad():
        left, sizes, right = torch.linalg.svd(old.weight.float(), full_matrices=False)
        rank = min(width, len(sizes))
        into.weight[:rank] = (sizes.sqrt()[:, None] * right)[:rank]
        out.weight.zero_()[:, :rank] = (left * sizes.sqrt())[:, :rank]
        into.bias.zero_(), out.bias.copy_(old.bias if old.bias is not None else 0 * out.bias)
    return replaced(model, name, nn.Sequential(into, out))


@contextmanager
def features_of(model: nn.Module) -> Iterator[list[Tensor]]:
    """Collects what the last linear layer reads."""
    seen: list[Tensor] = []
    with last_linear(model)[1].register_forward_pre_hook(lambda _, args: seen.append(args[0])):
        yield seen


def scatter(features: Tensor, y: Tensor) -> Tensor:
    """The share of the variance of `features` (batch × D) that lies within the classes `y`."""
    features = features[-len(y) :].flatten(1).float()
    members = F.one_hot(y.unique(return_inverse=True)[1]).float()
    centres = members @ (members.T @ features / members.sum(0)[:, None])
    total = (features - features.mean(0)).square().sum().clamp(min=1e-12)
    return (features - centres).square().sum() / total


class Lipschitz:
    """Holds each layer's Lipschitz constant in L2 to a bound, by power iteration and rescaling."""

    def __init__(self, model: nn.Module, bound: float) -> None:
        self._model, self._bound = model, bound
        self._vectors: dict[nn.Module, Tensor] = {}

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Learns the layers' input shapes from a forward pass."""

        def note(part: nn.Module, args: tuple[Tensor, ...]) -> None:
            self._vectors[part] = torch.randn_like(args[0][:1], dtype=torch.float32)

        parts = [part for part in self._model.modules() if isinstance(part, _WEIGHTED)]
        with ExitStack() as hooks:
            for part in parts:
                hooks.enter_context(part.register_forward_pre_hook(note))
            yield

    @torch.no_grad()
    def enforce(self, rounds: int = 1) -> None:
        for part, vector in self._vectors.items():
            assert isinstance(part, _WEIGHTED)
            for _ in range(rounds):
                with torch.enable_grad():
                    unit = (vector / vector.norm().clamp(min=1e-30)).requires_grad_()
                    stretch = (part.forward(unit) - part.forward(torch.zeros_like(unit))).norm()
                    (vector,) = torch.autograd.grad(stretch, unit)
            self._vectors[part] = vector if vector.any() else torch.randn_like(vector)
            part.weight /= (vector.norm() / self._bound).clamp(min=1)
        for part in self._model.modules():
            if not isinstance(part, _NORMS):
                continue
            if part.weight is not None and part.running_var is not None:
                most = self._bound * (part.running_var + part.eps).sqrt()
                part.weight.clamp_(-most, most)
