"""`feint attack`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated, Any

from typer import Option

from feint.cli import shared
from feint.cli.audit import run_audit
from feint.cli.shared import fresh_folder

_SETTINGS = ("steps", "step_size", "early_stop")
_METHODS = (
    "fgsm, bim, pgd, mifgsm, apgd, jsma, deepfool, carlini-wagner, ddn, fmn, sigma-zero, smallest, "
    "square, rays, hop-skip-jump, surrogate or transfer. By default pgd, or smallest without --eps."
)


def attack(
    model: shared.ModelName,
    data: shared.DataName,
    method: Annotated[str | None, Option(metavar="NAME", help=_METHODS)] = None,
    eps: shared.Radii = None,
    norm: Annotated[
        str | None, Option(metavar=shared.NORMS, help="By default the method's own.")
    ] = None,
    target: shared.Target = None,
    top_k: shared.TopK = 1,
    tolerance: shared.Tolerance = None,
    logit: shared.Logit = False,
    mask: shared.Mask = None,
    snr: shared.Snr = None,
    rate: shared.Rate = None,
    seconds: shared.Seconds = None,
    steps: Annotated[int | None, Option(metavar="N", help="By default the paper's.")] = None,
    step_size: Annotated[str | None, Option(metavar="SIZE", help="Like 2/255.")] = None,
    early_stop: Annotated[
        bool, Option("--early-stop", help="Drop fooled inputs, and stop stalled ones.")
    ] = False,
    queries: shared.Queries = None,
    surrogate: shared.Surrogates = None,
    out: shared.Out = None,
    overwrite: shared.Overwrite = False,
    json: shared.Json = False,
    limit: shared.Limit = None,
    seed: shared.Seed = 0,
    weights: shared.Weights = None,
    trust: shared.Trust = False,
    classes: shared.Classes = None,
    size: shared.Size = None,
    input_range: shared.Range = None,
    mean: shared.Mean = None,
    std: shared.Std = None,
    label: shared.Label = None,
    fixed: shared.Fixed = "",
    integer: shared.Integer = "",
    categorical: shared.Categorical = "",
    device: shared.Device = None,
    batch_size: shared.BatchSize = None,
) -> None:
    """Run one published method, and save its examples.

    DATA may be one picture, with no label. Its figure goes to feint-attack, unless --out is given.
    """
    given: dict[str, Any] = dict(locals())
    given["method"] = method or ("pgd" if eps or snr else "smallest")
    given["method_options"] = {name: given.pop(name) for name in _SETTINGS}
    if out is None and not json and Path(data).suffix.lower() in shared.PICTURES:
        given["out"] = fresh_folder("feint-attack", overwrite)
    run_audit({**given, "skip": ["tampering"], "png": True})
