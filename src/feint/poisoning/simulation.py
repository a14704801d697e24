"""Trains on poisoned copies of the user's data, and measures the damage."""

from __future__ import annotations

import copy
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor, nn

from feint import parsing
from feint.data.classes import Classes, find_class
from feint.data.in_memory import InMemoryData
from feint.defences.losses import worst_points
from feint.defences.training import Trainer, TrainingPlan
from feint.defences.validation import accuracy
from feint.engine.batching import Batches
from feint.errors import FeintError, explained
from feint.models.model import Model
from feint.options import DrillOptions, Progress
from feint.poisoning.poisons import Change, poison
from feint.poisoning.result import Damage, Drill
from feint.randomness import derive, seeded
from feint.threats.lp import Linf
from feint.training_data import Prepared

#: From a fresh copy of the model, inputs and labels, to the trained model; or None if in place.
Train = Callable[[nn.Module, Tensor, Tensor], nn.Module | None]
#: By default a model is trained for this many epochs, or until it has seen this many inputs.
_EPOCHS, _SEEN = 3, 60_000
#: The change that makes a clean-label input hard to learn, as a share of the range.
_DISGUISE = 32 / 255


def drill_on(
    given: Prepared, options: DrillOptions, seed: int, progress: Callable[[Progress], None]
) -> Drill:
    """`feint.poisoning.drill`, for a model and data that are already open."""
    kinds = parsing.several(options.attacks)
    shares = sorted({parsing.share("--share", one) for one in parsing.several(options.shares)})
    if not (kinds and shares):
        raise FeintError("The drill has nothing to try; give at least one attack and one share.")
    target = find_class(
        0 if options.target is None else options.target, Classes(given.names or ()), given.classes
    )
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
        with seeded(derive(seed, 1), given.model.device):
            mixed = replace(data, x=x, y=y, rows=torch.arange(len(y)))
            return _trained(given.model, options, mixed, seed)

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
            progress(Progress(1 + len(found.runs), total))
            bad = poison(x, y, kind, share, target=target, seed=seed, disguise=disguise)
            model, at = trained(bad.x, bad.y), int(bad.indices[0])
            rates = success(model, bad.trigger), success(control, bad.trigger)
            sample = x[at].clone(), bad.x[at].clone(), int(y[at]), int(bad.y[at])
            found.runs.append(Damage(kind, share, accuracy(model, test, batches), *rates, sample))
    return found


def _trained(wrapped: Model, options: DrillOptions, data: InMemoryData, seed: int) -> Model:
    module = copy.deepcopy(wrapped.module).requires_grad_(True).train()
    if options.train is not None:
        x, y = (part.to(wrapped.device, copy=True) for part in (data.x, data.y))
        with (
            explained("The training function failed", "it is called as train(model, x, y)"),
            torch.enable_grad(),
        ):
            made = options.train(module, x, y)
        if not isinstance(made, nn.Module | None):
            raise FeintError("The training function must return the trained module, or None.")
        return replace(wrapped, module=module if made is None else made.to(wrapped.device))
    epochs = max(_EPOCHS, min(30, _SEEN / len(data))) if options.epochs is None else options.epochs
    plan = TrainingPlan(Linf(0), None, parsing.positive("--epochs", epochs), seed=seed)
    Trainer(model := replace(wrapped, module=module), plan, data, None).run()
    return model
