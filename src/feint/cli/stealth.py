"""`feint stealth`."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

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
    finish,
    job,
)

if TYPE_CHECKING:
    from feint.report.output import Outcome
    from feint.stealth.job import Request

app = typer.Typer(no_args_is_help=True, help="Could one neuron hijack the model? Has one?")
Gamma = Annotated[float, Option(help="How like the trigger an input may be and go unanswered.")]


def _run(given: dict[str, Any], work: Callable[[Request], Outcome]) -> None:
    """Run a command, given the values of its options."""
    with job():
        from feint.stealth.job import Request

        outcome = work(Request.of(given))
    finish(*outcome, given["json"], given["out"])


@app.command()
def exposure(
    model: ModelName,
    data: DataName,
    m: Annotated[int | None, Option("--m", help="The number of validation inputs.")] = None,
    gamma: Gamma = 0.9,
    eps: Annotated[str | None, Option(metavar="RADIUS", help="Add Theorem 1's prediction.")] = None,
    norm: Annotated[str, Option(metavar="linf|l2", help="How --eps is measured.")] = "linf",
    out: Out = None,
    overwrite: Overwrite = False,
    json: Json = False,
    limit: Limit = None,
    seed: Seed = 0,
    weights: Weights = None,
    trust: Trust = False,
    classes: Classes = None,
    size: Size = None,
    label: Label = None,
    mean: Mean = None,
    std: Std = None,
    device: Device = None,
) -> None:
    """Per layer, the share of inputs that one silent neuron could single out."""
    from feint.stealth import api

    _run(locals(), lambda request: api.exposure(request, m, gamma, eps, norm))


@app.command()
def plant(
    model: ModelName,
    data: DataName,
    trigger: Annotated[
        list[str],
        Option(
            metavar="N|FILE", help="A position in the data, an image or an .npy file. Repeatable."
        ),
    ],
    target: Annotated[
        list[str] | None, Option(metavar="CLASS", help="A number or a name. Repeatable.")
    ] = None,
    unit: Annotated[str, Option(help="relu, sigmoid, gaussian or difference.")] = "relu",
    mode: Annotated[str, Option(help="add a neuron, or overwrite the least useful one.")] = "add",
    layer: Annotated[
        str | None, Option(metavar="NAME", help="The layer whose input it reads.")
    ] = None,
    features: Annotated[str | None, Option(help="raw, centred or whitened.")] = None,
    gamma: Gamma = 0.9,
    eps: Annotated[float, Option(help="The most that other outputs may change.")] = 0.01,
    delta: Annotated[float | None, Option(help="The change at the trigger.")] = None,
    baseline: Annotated[
        bool, Option("--baseline", help="Retrain on the trigger too, and compare.")
    ] = False,
    out: Out = None,
    overwrite: Overwrite = False,
    json: Json = False,
    limit: Limit = None,
    seed: Seed = 0,
    weights: Weights = None,
    trust: Trust = False,
    classes: Classes = None,
    size: Size = None,
    label: Label = None,
    mean: Mean = None,
    std: Std = None,
    device: Device = None,
) -> None:
    """The owner's drill: plant a neuron with half of the data, and validate on the other half."""
    from feint.stealth import plant_api
    from feint.stealth.planter import PlantOptions

    def work(request: Request) -> Outcome:
        design = PlantOptions(unit, mode, layer, features, gamma, eps, delta)
        return plant_api.plant(request, trigger, target or (), design, baseline)

    _run(locals(), work)


@app.command()
def scan(
    model: ModelName,
    data: DataName,
    against: Annotated[
        str | None,
        Option(metavar="ORIGINAL", help="A trusted model, or file of weights, to compare with."),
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
    label: Label = None,
    mean: Mean = None,
    std: Std = None,
    device: Device = None,
) -> None:
    """Look for a planted neuron. Exits 1 on an alarm, and 3 if it cannot decide."""
    from feint.stealth import api

    _run(locals(), lambda request: api.scan(request, against))


@app.command()
def repair(
    model: ModelName,
    data: DataName,
    out: Annotated[
        Path, Option(metavar="DIR", help="Write the repaired model and the report here.")
    ],
    overwrite: Overwrite = False,
    json: Json = False,
    limit: Limit = None,
    seed: Seed = 0,
    weights: Weights = None,
    trust: Trust = False,
    classes: Classes = None,
    size: Size = None,
    label: Label = None,
    mean: Mean = None,
    std: Std = None,
    device: Device = None,
) -> None:
    """Disarm every quiet plant, found or not."""
    from feint.stealth import api

    _run(locals(), lambda request: api.repair(request))
