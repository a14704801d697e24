"""The audit: how accurate is a model in the worst case?"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, Literal

import torch

from feint import parsing
from feint.evaluation.request import Request
from feint.evaluation.result import Result
from feint.evaluation.runner import run_audit
from feint.options import (
    ChangeLimits,
    EffortName,
    Fill,
    GoalName,
    Knowledge,
    Norm,
    PathLike,
    Progress,
    Radii,
    Range,
    TaskName,
    Thresholds,
)
from feint.report.repeat import repeat_text
from feint.tasks.regression import Regression


def audit(
    model: Any,
    data: Any,
    *,
    eps: Radii | None = None,
    norm: Norm | None = None,
    change: ChangeLimits | None = None,
    fill: Fill | None = None,
    snr: float | str | None = None,
    masking: bool = False,
    rooms: bool = False,
    mask: Any = None,
    task: TaskName | None = None,
    goal: GoalName | None = None,
    threshold: Thresholds | None = None,
    fmr: float | str | None = None,
    ignore: int | Literal["none"] | None = None,
    target: Any = None,
    top_k: int = 1,
    tolerance: float | str | None = None,
    logit: bool = False,
    knowledge: Knowledge = "white",
    queries: int | None = None,
    surrogate: Any = None,
    method: str | None = None,
    method_options: Mapping[str, Any] | None = None,
    effort: EffortName = "standard",
    prove: bool = False,
    fail_under: float | str | None = None,
    limit: int | None = None,
    seed: int = 0,
    out: PathLike | None = None,
    png: bool = False,
    overwrite: bool = False,
    weights: PathLike | None = None,
    classes: PathLike | Sequence[str] | None = None,
    size: int | None = None,
    rate: int | None = None,
    seconds: float | None = None,
    input_range: Range | None = None,
    mean: parsing.Numbers | None = None,
    std: parsing.Numbers | None = None,
    normalised: Any = None,
    perturb: str | Sequence[str] | None = None,
    label: str | None = None,
    fixed: str | Sequence[str] = (),
    integer: str | Sequence[str] = (),
    categorical: str | Sequence[str] = (),
    device: str | torch.device | None = None,
    batch_size: int | None = None,
    fast: bool = True,
    skip: Collection[Literal["tampering"]] = (),
    warm_start: PathLike | Result | None = None,
    workers: int | None = None,
    ray: str | None = None,
    trust: bool = False,
    name: str | None = None,
    progress: Callable[[Progress], None] | None = None,
) -> Result:
    """Search around every input for a change of size at most `eps` that the model gets wrong.

    Args:
        model: A module, a function or a scikit-learn estimator, from a batch of inputs to class
            scores; or `"file.py:factory"`, `"timm:NAME"`, `"hf:NAME"` or a model file.
        data: `(inputs, labels)`, a Dataset, a DataLoader, a DataFrame, or the path of arrays, a
            table or a folder of images. Without labels, the audit measures stability.
        eps: The radius, in the inputs' units: a number, or text such as `"8/255"`. For a table
            also `"0.5sd"`, or a radius for each column, such as `{"age": "+5", "*": "0.1sd"}`. An
            array with as many axes as an input gives each channel or value its own. Several
            radii, or none, give a curve.
        norm: `"linf"`, which is the default, `"l2"`, `"l1"`, `"l0"` or `"l0-pixel"`.
        change: Everyday changes to pictures with their limits, such as `{"rotate": 10, "shift": 1}`
            in degrees and pixels. With one `eps`, noise is added to the changed picture.
        fill: What comes in at the borders of a moved picture: `"black"`, which is the default,
            `"white"`, `"grey"`, `"edge"` or `"reflect"`.
        snr: For sound, in place of `eps`: how many dB quieter than the clip a change must be.
        masking: With `snr`, keep the change under what the clip masks for a listener.
        rooms: Play each clip in simulated rooms.
        task: `"classify"`, `"measure"`, `"detect"`, `"embed"`, `"segment"`,
            `"transcribe"` or the name of
            your own task, where the model does not show it.
        goal: For a detector `"vanish"` or `"relabel"`; for embeddings `"dodge"`, `"impersonate"`
            or `"both"`.
        threshold: A detector's least score, or the cosine similarity above which a pair matches.
            For several labels, the output above which each is present: one number, a list, a
            mapping from names, or a file.
        fmr: The false-match rate that sets that similarity; `"0.1%"` by default.
        ignore: For segmentation, the label of pixels that do not count. By default it is 255,
            unless that is a class.
        mask: Where an input may change: an array, or a picture in which that is white.
        target: The class to reach, by number or name; or one for each input, or a file of those.
            For a recogniser, the transcript.
        top_k: Judge by the highest `top_k` classes: the true one out of them, or the target in.
        tolerance: For a model of quantities, the most that an output may move.
        logit: Says that a single output is a logit or a probability, where no labels show it.
        knowledge: What the attacker sees: `"white"`, `"scores"`, `"labels"` or `"transfer"`.
        queries: Such an attacker's budget: for each input, or in all for `"transfer"`.
        surrogate: A model, or several, to transfer from. By default one is trained by queries.
        method: Run only this one of `feint.attacks`, as `feint attack` does.
        method_options: Its own settings, such as `{"steps": 10}`.
        effort: `"quick"`, `"standard"` or `"thorough"`.
        prove: Also prove the survivors robust where that can be done, which bounds the true figure
            from below. Only proved inputs then count towards `fail_under`.
        fail_under: The least robust accuracy that passes, in percent: `80` or `"0.8%"`.
        limit: Audit a random sample of this many inputs.
        seed: Fixes the sample and the search.
        out: A folder for the report and the examples, which then do not stay in memory. A run
            that was cut short goes on from there.
        png: Also save each example as an 8-bit picture that still fools the model.
        overwrite: Replace Feint's own files in a folder that is not empty.
        weights: A state dict or a checkpoint, for a model that is given by name. `"FILE#PART"`
            chooses one of several networks in it.
        classes: The class names in the model's order, or a file with one on each line.
        size: Resize and centre-crop pictures to this many pixels a side.
        rate: The samples in a second that the model takes. Clips are resampled to it.
        seconds: Cut or pad each clip to this length.
        input_range: The lowest and highest value that the model takes. By default 0 and 1, and
            `"none"` for a table or an estimator. Also two arrays with as many axes as an input, or
            for a table a mapping such as `{"age": (18, 100), "debt": "down"}`.
        mean: With `std`, the normalisation for a model that lacks it.
        normalised: For data that is normalised already: its `(mean, std)`, or `"imagenet"`. By
            default, what torchvision's `Normalize` in its pipeline says; `"none"` ignores that.
            `eps` stays in pixels.
        perturb: For a model of several inputs, those that may change, by name or position. The
            others are held. `eps` and `input_range` may then be mappings by those names.
        label: The column, key, array or `.npy` file that holds the labels, or `"none"`.
        fixed: A table's columns that may not change.
        integer: Those that stay whole numbers.
        categorical: Those that may take any value that they have somewhere in the table.
        device: Where to run. By default where the module is; a named model takes a GPU if any.
        batch_size: By default chosen from the model's size. It shrinks if memory runs out.
        fast: Search on a checked, quicker copy. If false, only the model itself is called.
        skip: `["tampering"]` leaves out the scan for a planted neuron, and the exposure to one.
        warm_start: An earlier run on this data, whose examples are tried first.
        workers: Search on this many Ray workers of this machine.
        ray: The address of a Ray cluster to search on.
        trust: Load a model file whose format can run code.
        name: What the report calls the model.
        progress: Called after each batch.

    Returns:
        The result. After Ctrl-C it holds what was finished, and its verdict is "inconclusive".

    Raises:
        FeintError: For bad input, with the cause and the fix.
    """
    given = dict(locals(), task=task or (None if tolerance is None else Regression.name))
    return run_audit(model, data, Request.of(given), repeat_text(audit, {**given, "task": task}))
