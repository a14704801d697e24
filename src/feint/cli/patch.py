"""`feint patch`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated, Any

from typer import Option

from feint.cli import shared


def patch(
    model: shared.ModelName,
    data: shared.DataName,
    target: Annotated[
        str | None, Option(metavar="CLASS", help="The class to bring out; by default any.")
    ] = None,
    area: Annotated[
        str | None, Option(metavar="SHARE", help="Of a picture, or of a box; by default 0.05.")
    ] = None,
    mask: Annotated[Path | None, Option(metavar="FILE", help="The shape, in white.")] = None,
    in_place: Annotated[bool, Option("--in-place", help="Keep it where the mask has it.")] = False,
    steps: Annotated[int, Option(metavar="N", help="Batches to train on.")] = 600,
    width_cm: Annotated[float, Option(metavar="CM", help="Its width on the print sheet.")] = 10.0,
    task: shared.Task = None,
    goal: shared.Goal = None,
    threshold: shared.Threshold = None,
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
    """Train one printable patch, and try it on held-out pictures.

    It goes to a new folder, feint-patch, unless --out names another.
    """
    given: dict[str, Any] = {name: value for name, value in locals().items() if name != "json"}
    given["out"] = out or shared.fresh_folder("feint-patch", overwrite)
    with shared.job():
        from feint.cli import display
        from feint.patches.api import patch as run

        with display.progress_bar("Training") as progress:
            found = run(**given, progress=progress)
    shared.finish(found.verdict, found.sections(), found.record(), json, given["out"])
