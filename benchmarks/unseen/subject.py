"""What the benchmark needs to know of a model, and the training that the networks share."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

#: How many inputs each model is audited on. The rest of its data trains it.
COUNT = 200


@dataclass
class Subject:
    model: Any
    #: Inputs and labels.
    data: tuple[Any, Any]
    #: The threat and the goal, as keywords of `feint.audit`.
    options: dict[str, Any]
    #: One bool for each input: whether the model is right under every change that was tried.
    truth: Callable[[], Any]
    #: "exact", "grid" or "attack". The last two can only overstate the true share.
    basis: str


def train(
    net: nn.Module,
    x: Tensor,
    y: Tensor,
    epochs: int,
    rate: float = 5e-3,
    loss: Callable[[Tensor, Tensor], Tensor] | None = None,
) -> nn.Module:
    """Fit `net` to all but the audited inputs. `loss` takes a batch of inputs and their labels."""
    loss = loss or (lambda inputs, labels: F.cross_entropy(net(inputs), labels))
    optimiser = torch.optim.Adam(net.parameters(), rate)
    for _ in range(epochs):
        for batch in (COUNT + torch.randperm(len(x) - COUNT)).split(100):
            optimiser.zero_grad()
            loss(x[batch], y[batch]).backward()
            optimiser.step()
    return net.eval().requires_grad_(False)
