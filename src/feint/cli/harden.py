"""`feint harden`."""

from __future__ import annotations

from typing import Annotated, Any

from typer import Option

from feint.cli import shared


def harden(
    model: shared.ModelName,
    data: shared.DataName,
    eps: Annotated[str, Option(metavar="RADIUS", help="The change to withstand, like 8/255.")],
    norm: Annotated[str, Option(metavar=shared.NORMS, help="How a change is measured.")] = "linf",
    minutes: Annotated[
        float | None, Option(metavar="M", help="Time to train; 2 by default.")
    ] = None,
    epochs: Annotated[float | None, Option(metavar="N", help="In place of --minutes.")] = None,
    recipe: Annotated[
        str | None, Option(metavar="fast|pgd|trades", help="By default chosen for the budget.")
    ] = None,
    bottleneck: Annotated[
        str | None, Option(metavar="WIDTH", help="Narrow the last layer. Several are compared.")
    ] = None,
    concentrate: Annotated[
        float, Option(metavar="WEIGHT", help="Tighten each class's features.")
    ] = 0.0,
    lipschitz: Annotated[
        float | None, Option(metavar="L", help="Bound each layer's slope.")
    ] = None,
    front_end: Annotated[
        str | None, Option(metavar="vone|vone-quiet", help="Replace the first convolution.")
    ] = None,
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
    device: shared.Device = None,
) -> None:
    """Train a copy of the model adversarially, and audit it before and after.

    The weights go to feint-harden, unless --out names another folder.
    """
    given: dict[str, Any] = {name: value for name, value in locals().items() if name != "json"}
    given["out"] = out or shared.fresh_folder("feint-harden", overwrite)
    with shared.job():
        from feint.cli import display
        from feint.defences.api import hardening

        with display.progress_bar("Training") as progress:
            found = hardening(**given, progress=progress)
    shared.finish(found.verdict, found.sections(), found.record(), json, given["out"])
