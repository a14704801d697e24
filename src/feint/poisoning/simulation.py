"""Trains on poisoned copies of the user's data, and measures the damage."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from feint import parsing
from feint.data.classes import Classes, find_class
from feint.data.in_memory import Held
from feint.data.load import open_data
from feint.defences.losses import worst_points
from feint.defences.training import Plan, Trainer
from feint.defences.validation import accuracy
from feint.engine.batching import Batches
from feint.errors import FeintError, explained
from feint.models.load import load_model
from feint.models.model import Model, borrow, pick_device
from feint.poisoning.poisons import POISONS, Change, poison
from feint.poisoning.result import Damage, Drill
from feint.randomness import derive, seeded
from feint.threats.lp import Linf
from feint.training_data import Prepared, prepared

#: From a fresh copy of the model, inputs and labels, to the trained model; or None if in place.
Train = Callable[[nn.Module, Tensor, Tensor], nn.Module | None]
#: By default a model is trained for this many epochs, or until it has seen this many inputs.
_EPOCHS, _SEEN = 3, 60_000
#: The change that makes a clean-label input hard to learn, as a share of the range.
_DISGUISE = 32 / 255


@dataclass(frozen=True)
class DrillOptions:
    """See `drill`."""

    attacks: str | Sequence[str] = POISONS
    shares: str | float | Sequence[float | str] = (0.01, 0.05)
    target: Any = 0
    train: Train | None = None
    epochs: float | None = None
    seed: int = 0


def drill(model: nn.Module, data: Any, **design: Any) -> Drill:
    """Train copies of the model on poisoned copies of the data, beside a clean control.

    Args:
        attacks: Any of `"flip"`, `"patch"`, `"blend"` and `"clean-label"`; by default all.
        shares: The shares of the training inputs to poison; by default 1% and 5%.
        target: The backdoors' class.
        train: Your own `train(model, x, y)`, which gets a fresh copy of the model.
        epochs: For Feint's own training.
        seed: Fixes the split, the poison and the training.
    """
    loaded, plan = load_model(model), DrillOptions(**design)
    device = pick_device(None, loaded.module)
    with (
        torch.inference_mode(False),
        seeded(derive(plan.seed), device),
        borrow(loaded.module, device) as lent,
    ):
        return drill_on(
            prepared(lent, open_data(data, loaded.needs)[0], loaded.classes, None), plan
        )


def drill_on(
    given: Prepared, design: DrillOptions, on_run: Callable[[int, int], None] = lambda *_: None
) -> Drill:
    """`drill`, for a model and data that are already open."""
    kinds = (
        design.attacks.replace(" ", "").split(",")
        if isinstance(design.attacks, str)
        else design.attacks
    )
    shares = sorted({parsing.share("--share", one) for one in parsing.several(design.shares)})
    target = find_class(design.target, Classes(given.names or ()), given.classes)
    if len(given.data) < 50:
        raise FeintError(f"{len(given.data)} inputs are too few to train on; give at least 50.")
    data = given.data.only(torch.randperm(len(given.data)))
    held = min(2000, len(data) // 5)
    test, (x, y) = data.first(held), data.only(slice(held, None)).whole()
    for kind in kinds:  # so that a bad request is refused before any training
        poison(x[:, None].flatten(1)[:, :1], y, kind, shares[-1], target=target)
    others, batches = test.only((test.y[test.rows] != target).nonzero()[:, 0]), Batches(256)
    others = replace(others, y=torch.full_like(others.y, target))
    if not len(others):
        raise FeintError("Every held-out input is of the target class; choose another --target.")

    def trained(x: Tensor, y: Tensor) -> Model:
        with seeded(derive(design.seed, 1), given.model.device):
            return _trained(given.model, design, replace(data, x=x, y=y, rows=torch.arange(len(y))))

    def disguise(x: Tensor, y: Tensor) -> Tensor:
        threat = Linf(_DISGUISE * (high - low), low, high)

        def hidden(at: Tensor) -> Tensor:
            part, labels = x[at].to(control.device), y[at].to(control.device)
            return worst_points(control, "pgd", threat, part, labels, part, 10, 0.15).cpu()

        return batches.map(torch.arange(len(x)), hidden)

    def success(model: Model, trigger: Change | None) -> float | None:
        return trigger and accuracy(model, others, batches, trigger)

    (low, high), total = map(float, x.aminmax()), 1 + len(kinds) * len(shares)
    control = trained(x, y)
    found = Drill(accuracy(control, test, batches), [], target, (len(x), held), given.names)
    for kind in kinds:
        for share in shares:
            on_run(1 + len(found.runs), total)
            bad = poison(x, y, kind, share, target=target, seed=design.seed, disguise=disguise)
            model, at = trained(bad.x, bad.y), int(bad.indices[0])
            rates = success(model, bad.trigger), success(control, bad.trigger)
            sample = x[at].clone(), bad.x[at].clone(), int(y[at]), int(bad.y[at])
            found.runs.append(Damage(kind, share, accuracy(model, test, batches), *rates, sample))
    return found


def _trained(lent: Model, design: DrillOptions, data: Held) -> Model:
    module = copy.deepcopy(lent.module).requires_grad_(True).train()
    if design.train is not None:
        x, y = (part.to(lent.device, copy=True) for part in (data.x, data.y))
        with (
            explained("The training function failed", "it is called as train(model, x, y)"),
            torch.enable_grad(),
        ):
            made = design.train(module, x, y)
        if not isinstance(made, nn.Module | None):
            raise FeintError("The training function must return the trained module, or None.")
        return replace(lent, module=module if made is None else made.to(lent.device))
    epochs = max(_EPOCHS, min(30, _SEEN / len(data))) if design.epochs is None else design.epochs
    plan = Plan(Linf(0), None, parsing.positive("--epochs", epochs), seed=design.seed)
    Trainer(model := replace(lent, module=module), plan, data, None).run()
    return model
