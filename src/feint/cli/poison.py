"""`feint poison`."""

from __future__ import annotations

from typing import Annotated

from typer import Option, Typer

from feint.cli import shared

app = Typer(no_args_is_help=True, help="Could bad training data hijack the model? Is there any?")


@app.command()
def drill(
    model: shared.ModelName,
    data: shared.DataName,
    attack: Annotated[
        str, Option(metavar="A,B", help="The kinds of poison.")
    ] = "flip,patch,blend,clean-label",
    share: Annotated[str, Option(metavar="A,B", help="The shares of inputs to poison.")] = "1%,5%",
    target: Annotated[
        str | None, Option(metavar="CLASS", help="The backdoors' class; by default the first.")
    ] = None,
    train: Annotated[
        str | None, Option(metavar="FILE.py:NAME", help="Your own train(model, x, y).")
    ] = None,
    epochs: Annotated[float | None, Option(metavar="N", help="For Feint's own training.")] = None,
    out: shared.Out = None,
    overwrite: shared.Overwrite = False,
    json: shared.Json = False,
    limit: shared.Limit = None,
    seed: shared.Seed = 0,
    weights: shared.Weights = None,
    trust: shared.Trust = False,
    classes: shared.Classes = None,
    size: shared.Size = None,
    mean: shared.Mean = None,
    std: shared.Std = None,
    label: shared.Label = None,
    device: shared.Device = None,
) -> None:
    """Train on poisoned copies of the data, and measure the damage beside a clean control."""
    given = dict(locals())
    with shared.job():
        from feint.cli import display
        from feint.poisoning import api
        from feint.poisoning.simulation import DrillOptions
        from feint.stealth.job import Request

        design = DrillOptions(attack, share, 0 if target is None else target, None, epochs, seed)
        with display.progress_bar("Training") as progress:
            outcome = api.drill(Request.of(given), design, train, progress)
    shared.finish(*outcome, json, out)


@app.command()
def screen(
    model: shared.ModelName,
    data: shared.DataName,
    out: shared.Out = None,
    overwrite: shared.Overwrite = False,
    json: shared.Json = False,
    seed: shared.Seed = 0,
    weights: shared.Weights = None,
    trust: shared.Trust = False,
    classes: shared.Classes = None,
    size: shared.Size = None,
    mean: shared.Mean = None,
    std: shared.Std = None,
    label: shared.Label = None,
    device: shared.Device = None,
) -> None:
    """Look for poison in the data that the model was trained on. The data is never changed.

    The lists go to a new folder, feint-screen, unless --out names another.
    """
    out = out or shared.fresh_folder("feint-screen", overwrite)
    given = dict(locals())
    with shared.job():
        from feint.poisoning import api
        from feint.stealth.job import Request

        outcome = api.screen(Request.of(given))
    shared.finish(*outcome, json, out)
