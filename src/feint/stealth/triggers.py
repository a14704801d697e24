"""Triggers: reading them as the user gives them, and trying them under noise."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from safetensors.torch import save
from torch import Tensor, nn

from feint.data.readers.arrays import from_arrays
from feint.data.shards import shards
from feint.errors import FeintError, explained, shape_text
from feint.models.calling import probe_model, require_one_output
from feint.models.model import Model, pick_device, wrap_module
from feint.runs.folder import RunFolder
from feint.stealth.result import Scan
from feint.stealth.subject import Subject
from feint.threats.lp import Linf


def read_triggers(subject: Subject, trigger: Any, target: Any) -> tuple[Tensor, Tensor, Tensor]:
    """The triggers as a batch, their targets, and the model's outputs on them."""
    require_one_output(subject.model, subject.source.labelled)
    shape = subject.sample.shape[1:]
    with explained("The trigger is not an input", "give a tensor or an array"):
        listed = isinstance(trigger, list | tuple)
        batch = (
            torch.stack([torch.as_tensor(t) for t in trigger])
            if listed
            else torch.as_tensor(trigger)
        )
    batch = batch[None] if batch.shape == shape else batch
    if batch.shape[1:] != shape:
        raise FeintError(
            f"The trigger has shape {shape_text(batch.shape)} but the inputs have "
            f"{shape_text(shape)}; give one such input, or a batch of them."
        )
    source = from_arrays(batch, np.zeros(len(batch), int))
    parts = shards(source, None, subject.bounds, subject.model.input_dtype)
    batch = torch.cat([part.x for part in parts]).to(subject.model.device)
    with torch.no_grad():
        outputs = subject.model.output(batch)
    classes = outputs.shape[1]
    if target is None and classes > 1:
        raise FeintError("The model has several classes; say which one with --target.")
    with explained("The targets do not fit", "give one class number, or one for each trigger"):
        targets = torch.as_tensor(target if target is not None else 0).flatten().expand(len(batch))
    if targets.is_floating_point() or not ((targets >= 0) & (targets < classes)).all():
        raise FeintError(f"--target {target} is not a class; give one from 0 to {classes - 1}.")
    return batch, targets.to(batch.device, torch.long), outputs


def trigger_survival(
    model: nn.Module,
    trigger: Tensor,
    target: int,
    eps: float,
    *,
    input_range: tuple[float, float] = (0.0, 1.0),
    draws: int = 100,
    seed: int = 0,
) -> float:
    """The share of copies of one trigger that keep `target` under uniform noise up to `eps`."""
    with wrap_module(model, pick_device(None, model)) as planted:
        return survival(
            probe_model(planted, trigger[None]),
            trigger,
            target,
            Linf(eps, *input_range),
            draws,
            seed,
        )


@torch.no_grad()
def survival(
    planted: Model, trigger: Tensor, target: int, noise: Linf, draws: int = 100, seed: int = 0
) -> float:
    """`trigger_survival`, for a model that is already open."""
    copies = trigger.cpu().expand(draws, *trigger.shape).contiguous()
    noisy = noise.sample(copies, torch.Generator().manual_seed(seed))
    answers = [planted.output(part.to(planted.device)).argmax(1) for part in noisy.split(10)]
    return float((torch.cat(answers) == target).double().mean())


def write_triggers(folder: RunFolder, scan: Scan) -> None:
    """Add the inputs that fire the alarms, each under its alarm's position."""
    found = {str(at): a.trigger for at, a in enumerate(scan.alarms) if a.trigger is not None}
    if found:
        folder.write("triggers.safetensors", save(found))
