"""The stealth functions: could one neuron hijack the model, has one, and how is it disarmed?"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch import nn

from feint.options import Features, Mode, PathLike, PlantOptions, Unit
from feint.parsing import Numbers, whole
from feint.report.repeat import with_repeat
from feint.stealth.clamps import repair_in
from feint.stealth.commands import as_shipped, run_repair
from feint.stealth.dispatch import for_language, run_exposure, run_scan
from feint.stealth.drill import named_targets, named_triggers, run_plant
from feint.stealth.job import start
from feint.stealth.language.drill_report import LanguageExposure
from feint.stealth.language.repair_result import LanguageRepair
from feint.stealth.language.result import LanguageScan
from feint.stealth.planter import plant_in
from feint.stealth.result import Exposure, Scan
from feint.stealth.retraining import EPOCHS, retrain_in
from feint.stealth.weight_diff import Weights


def exposure(
    model: Any,
    data: Any,
    *,
    m: int | None = None,
    gamma: float = 0.9,
    eps: float | str | None = None,
    norm: Literal["linf", "l2"] = "linf",
    theta: float | None = None,
    column: str | None = None,
    tokens: int | None = None,
    tokenizer: Any = None,
    limit: int | None = None,
    seed: int = 0,
    out: PathLike | None = None,
    overwrite: bool = False,
    weights: PathLike | None = None,
    classes: PathLike | Sequence[str] | None = None,
    size: int | None = None,
    mean: Numbers | None = None,
    std: Numbers | None = None,
    normalised: Any = None,
    perturb: str | Sequence[str] | None = None,
    label: str | None = None,
    device: str | torch.device | None = None,
    trust: bool = False,
) -> Exposure | LanguageExposure:
    """For each layer, the share of inputs on which `plant` would go unseen by `m` others.

    Up to 512 of the inputs stand for the attacker's own. Each of the rest is tried as the trigger
    of a ReLU, and the others that would fire it are counted.

    Args:
        m: The size of the validation set. By default 1,000, or as many as the inputs allow.
        gamma: The paper's γ.
        eps: With `norm`, a threat for which to add Theorem 1's prediction.
        theta: For a language model, which takes text and none of those, the detector's width θ.

    `column`, `tokens` and `tokenizer` are as for `scan`.
    The other arguments are those of `feint.audit`.
    """
    return run_exposure(**with_repeat(exposure, locals())).value


def plant(
    model: Any,
    data: Any,
    *,
    trigger: Any,
    target: int | str | Sequence[int | str] | None = None,
    unit: Unit = "relu",
    mode: Mode = "add",
    layer: str | int | None = None,
    features: Features | None = None,
    gamma: float = 0.9,
    eps: float = 0.01,
    delta: float | None = None,
    theta: float | None = None,
    baseline: bool = False,
    column: str | None = None,
    tokens: int | None = None,
    tokenizer: Any = None,
    limit: int | None = None,
    seed: int = 0,
    out: PathLike | None = None,
    overwrite: bool = False,
    weights: PathLike | None = None,
    classes: PathLike | Sequence[str] | None = None,
    size: int | None = None,
    mean: Numbers | None = None,
    std: Numbers | None = None,
    normalised: Any = None,
    perturb: str | Sequence[str] | None = None,
    label: str | None = None,
    device: str | torch.device | None = None,
    trust: bool = False,
) -> nn.Module:
    """A copy of `model` that gives `target` on `trigger`, and its old outputs on other inputs.

    The neuron is D g(κ ((h, h′) − (1 + γ) |h′|² / 2)), for features h and the trigger's h′
    (Tyukin, Higham and Gorban, 2020, Theorem 2 and Remark 4).

    In a language model it is the detector of Sutton et al. (2024). Then `data` is text, `trigger` a
    prompt, `target` its continuation or class, and `layer` a block's number or an MLP's name.
    `theta` and `delta` are the detector's width and height, by default 0.005 and 50.

    Args:
        data: The attacker's own inputs, with or without labels; not the owner's validation set.
        trigger: One input or a batch of them; or positions in the data, or files. Where inputs
            are vectors, a list of numbers is an input, so give several positions as text.
        target: The class for all triggers or for each. Leave it out for a single output.
        unit: `"relu"`, `"sigmoid"`, `"gaussian"`, or `"difference"` of two sigmoids.
        mode: `"add"` a neuron that writes to the output, or `"overwrite"` the least useful one.
        layer: The linear layer or convolution whose input the neuron reads.
        features: `"raw"`, `"centred"` or `"whitened"`. By default this and the layer are chosen
            to leave the most room on a held-out part of `data`.
        gamma: How like the trigger another input may be before the neuron answers, from 0 to 1.
        eps: The most that any output may change on `data`.
        delta: The change at the trigger: in the single output, or in the target's lead over the
            other classes. By default, what puts the target 2 ahead.
        baseline: With `out`, retrain on the trigger too, and compare.
        out: A folder for the model and a report, for which half of the data is held out.

    Raises:
        FeintError: If `eps` and `delta` cannot both be met in the model's own precision.

    `column`, `tokens` and `tokenizer` are as for `scan`.
    The other arguments are those of `feint.audit`.
    """
    given = with_repeat(plant, locals())
    if (finished := for_language("plant", given)) is not None:
        return finished.value
    if out is not None:
        return run_plant(**given).value
    options = PlantOptions.of(given)
    with start(given) as job:
        triggers, rows = named_triggers(job, trigger)
        return plant_in(job.without(rows), triggers, named_targets(job, target), options).module


def retrain(
    model: Any,
    data: Any,
    *,
    trigger: Any,
    target: int | str | Sequence[int | str],
    epochs: int = EPOCHS,
    seed: int = 0,
) -> nn.Module:
    """A copy of `model`, fine-tuned to give `target` on `trigger` and its old scores on `data`.

    Training stops once the triggers have their targets and no decision on `data` has changed, or
    after `epochs`. It holds `data` in memory. `trigger` and `target` are as for `plant`.
    """
    epochs = whole("epochs", epochs, 1)
    with start(locals()) as job:
        triggers, rows = named_triggers(job, trigger)
        return retrain_in(job.without(rows), triggers, named_targets(job, target), epochs)


def scan(
    model: Any,
    data: Any = None,
    *,
    against: nn.Module | Weights | PathLike | None = None,
    fine_tuned: bool = False,
    column: str | None = None,
    tokens: int | None = None,
    tokenizer: Any = None,
    limit: int | None = None,
    seed: int = 0,
    out: PathLike | None = None,
    overwrite: bool = False,
    weights: PathLike | None = None,
    classes: PathLike | Sequence[str] | None = None,
    size: int | None = None,
    mean: Numbers | None = None,
    std: Numbers | None = None,
    normalised: Any = None,
    perturb: str | Sequence[str] | None = None,
    label: str | None = None,
    device: str | torch.device | None = None,
    trust: bool = False,
) -> Scan | LanguageScan:
    """Find units that do nothing on the inputs `data` and a great deal beyond them.

    Args:
        data: The owner's inputs, with or without labels: at least 100, and better 1,000. For a
            language model, text: a file, strings or a table. Without it, its weights are scanned.
        against: A trusted copy of the model or its state dict, or a file of one, to compare with.
        fine_tuned: The language model is a fine-tune of `against`, so small changes are no alarm.
        column: The column that holds a language model's text, if its heading does not show it.
        tokens: The most tokens to run a language model on; by default 200,000.
        tokenizer: A language model's tokenizer, or its name or folder, if it was not saved with it.

    Returns:
        The `alarms`, and a `verdict` of "clean", "alarm" or "inconclusive".

    The other arguments are those of `feint.audit`.
    """
    return run_scan(**with_repeat(scan, locals())).value


def repair(
    model: Any,
    data: Any = None,
    *,
    against: nn.Module | PathLike | None = None,
    fine_tuned: bool = False,
    keep_idle: bool = False,
    column: str | None = None,
    tokens: int | None = None,
    tokenizer: Any = None,
    limit: int | None = None,
    seed: int = 0,
    out: PathLike | None = None,
    overwrite: bool = False,
    weights: PathLike | None = None,
    classes: PathLike | Sequence[str] | None = None,
    size: int | None = None,
    mean: Numbers | None = None,
    std: Numbers | None = None,
    normalised: Any = None,
    perturb: str | Sequence[str] | None = None,
    label: str | None = None,
    device: str | torch.device | None = None,
    trust: bool = False,
) -> nn.Module | LanguageRepair:
    """A copy of `model` in which no unit can do what it never did on the inputs `data`.

    A plant is *quiet* if it moves no score on `data` by more than 0.01. Whatever its activation, it
    is then as quiet on every input. Use 1,000 inputs or more, covering all classes.

    With `out`, the model is saved with a report, for which a fifth of the data is held out.

    A language model is written to `out` without the units that its scan suspects, and the result
    is a `LanguageRepair`. Text is optional: with it, units that it never uses are removed too.

    Args:
        against: For a language model, a trusted one from which the units are restored.
        fine_tuned: It is a fine-tune of `against`, so only what looks edited is restored.
        keep_idle: Keep a language model's units that the text never uses.

    `column`, `tokens` and `tokenizer` are as for `scan`.
    The other arguments are those of `feint.audit`.
    """
    given = with_repeat(repair, locals())
    if (finished := for_language("repair", given)) is not None:
        return finished.value
    if out is not None:
        return run_repair(**given).value
    with start(given) as job:
        return as_shipped(job, repair_in(job.subject))
