"""`feint audit`."""

from __future__ import annotations

from typing import Annotated, Any

import typer
from typer import Option

from feint.cli.shared import (
    Classes,
    DataName,
    Device,
    Json,
    Label,
    Limit,
    Mean,
    ModelName,
    Out,
    Overwrite,
    Seed,
    Size,
    Std,
    Trust,
    Weights,
    job,
    leave,
)
from feint.core import options


def audit(
    model: ModelName,
    data: DataName,
    eps: Annotated[
        str, Option(metavar="RADIUS", help="The largest change, like 8/255, 0.03 or 0.5sd.")
    ],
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
    limit: Limit = None,
    seed: Seed = 0,
    weights: Weights = None,
    trust: Trust = False,
    classes: Classes = None,
    size: Size = None,
    input_range: Annotated[
        tuple[float, float] | None,
        Option("--range", metavar="LOW HIGH", help="The values of inputs; for pixels 0 1."),
    ] = None,
    mean: Mean = None,
    std: Std = None,
    label: Label = None,
    fixed: Annotated[str, Option(metavar="A,B", help="Columns that may not change.")] = "",
    integer: Annotated[str, Option(metavar="A,B", help="Columns that stay whole numbers.")] = "",
    categorical: Annotated[
        str, Option(metavar="A,B", help="Columns that take any value seen.")
    ] = "",
    device: Device = None,
    skip: Annotated[
        list[str] | None, Option(metavar="tampering", help="Leave a section out.")
    ] = None,
    batch_size: Annotated[
        int | None, Option(metavar="N", help="By default chosen for the model.")
    ] = None,
    fast: Annotated[bool, Option(help="Search on a checked, quicker copy of the model.")] = True,
) -> None:
    """Measure how accurate a classifier is in the worst case."""
    given: dict[str, Any] = {name: value for name, value in locals().items() if name != "json"}
    with job():
        if fail_under is not None:
            options.percent(fail_under)
        from feint.cli import display
        from feint.jobs.audit import audit as run
        from feint.report import record
        from feint.report.audit import sections

        with display.progress_bar() as progress:
            given["skip"] = skip or ()
            result = run(**given, progress=progress)
    if json:
        typer.echo(record.as_json(record.record(result)), nl=False)
    else:
        display.show(sections(result, brief=True), out)
    raise leave([result.verdict])
