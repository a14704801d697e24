"""`feint audit`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from feint.cli.shared import Json, Out, Overwrite, Seed, job, leave
from feint.core import options


def audit(
    model: Annotated[
        str, Argument(metavar="MODEL", help="file.py:factory, package.module:factory or timm:NAME.")
    ],
    data: Annotated[
        str, Argument(metavar="DATA", help="An .npz file, or images in a folder for each class.")
    ],
    eps: Annotated[str, Option(metavar="RADIUS", help="The largest change, like 8/255 or 0.03.")],
    norm: Annotated[str, Option(metavar="linf|l2", help="How a change is measured.")] = "linf",
    effort: Annotated[
        str, Option(metavar="quick|standard|thorough", help="How hard to look.")
    ] = "standard",
    fail_under: Annotated[
        str | None, Option(metavar="PERCENT", help="Exit 1 if robust accuracy is lower.")
    ] = None,
    out: Out = None,
    overwrite: Overwrite = False,
    json: Json = False,
    limit: Annotated[int | None, Option(metavar="N", help="Audit a random sample of N.")] = None,
    seed: Seed = 0,
    weights: Annotated[
        Path | None, Option(metavar="FILE", help="A state dict to load into the model.")
    ] = None,
    classes: Annotated[
        Path | None, Option(metavar="FILE", help="Class names in the model's order, one a line.")
    ] = None,
    size: Annotated[
        int | None, Option(metavar="PIXELS", help="Resize and centre-crop pictures to this side.")
    ] = None,
    input_range: Annotated[
        tuple[float, float], Option("--range", metavar="LOW HIGH", help="The values of inputs.")
    ] = (0.0, 1.0),
    device: Annotated[
        str | None, Option(metavar="cpu|cuda", help="By default a GPU, if there is one.")
    ] = None,
    batch_size: Annotated[
        int | None, Option(metavar="N", help="By default chosen for the model.")
    ] = None,
    fast: Annotated[bool, Option(help="Search on a checked, quicker copy of the model.")] = True,
) -> None:
    """Measure how accurate a classifier is in the worst case."""
    with job():
        radius = options.radius(eps)
        if fail_under is not None:
            options.percent(fail_under)
        from feint.cli import display
        from feint.jobs.audit import audit as run
        from feint.report import record, summary

        with display.progress_bar() as progress:
            result = run(
                model,
                data,
                eps=radius,
                norm=norm,
                effort=effort,
                fail_under=fail_under,
                limit=limit,
                seed=seed,
                out=out,
                overwrite=overwrite,
                weights=weights,
                classes=classes,
                size=size,
                input_range=input_range,
                device=device,
                batch_size=batch_size,
                fast=fast,
                progress=progress,
            )
    if json:
        typer.echo(record.as_json(record.record(result)), nl=False)
    else:
        written = [] if out is None else [("Report", str(out / "report.html"))]
        display.show(summary.lines(result) + written)
        typer.echo(f"\n{summary.UPPER_BOUND}")
    raise leave([result.verdict])
