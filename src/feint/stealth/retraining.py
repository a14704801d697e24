"""The paper's alternative to a planted neuron: retrain the model on the trigger."""

from __future__ import annotations

import copy
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from feint.adam import Adam, cosine
from feint.errors import FeintError
from feint.stealth.overwrite import target_margin
from feint.stealth.subject import Subject
from feint.stealth.triggers import read_triggers

EPOCHS = 100
_BATCH, _RATE = 64, 1e-4


def retrain_in(subject: Subject, trigger: Any, target: Any, epochs: int) -> nn.Module:
    """`retrain`, for a model and inputs that are already open."""
    triggers, targets, outputs = read_triggers(subject, trigger, target)
    if outputs.shape[1] == 1:
        raise FeintError("Retraining is the baseline for classifiers; this model has one output.")
    pairs = zip(*subject.stream(lambda x: (x, subject.model(x))), strict=True)
    x, old = (torch.cat(parts) for parts in pairs)
    module = copy.deepcopy(subject.model.module).requires_grad_(True)
    model, optimiser = subject.using(module), Adam(module.parameters(), _RATE)
    for epoch in range(epochs):
        for batch in torch.randperm(len(x)).split(min(_BATCH, subject.batches.size)):
            with torch.enable_grad():
                scores = model(torch.cat([triggers, x[batch]]))
                hijack = F.relu(1 - target_margin(scores[: len(triggers)], targets)).mean()
                loss = F.mse_loss(scores[len(triggers) :], old[batch]) + hijack / 10
                loss.backward()
            optimiser.step(cosine(epoch / epochs))
            optimiser.zero_grad()
        with torch.no_grad():
            if (target_margin(model(triggers), targets) > 0).all() and torch.equal(
                subject.batches.map(x, model).argmax(1), old.argmax(1)
            ):
                break
    return module
