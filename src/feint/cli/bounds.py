"""`feint bounds`."""

from __future__ import annotations

import json as json_module
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Option

from feint import parsing
from feint.cli.output import job

if TYPE_CHECKING:
    from feint.cli.bounds_report import Answer

app = typer.Typer(no_args_is_help=True, help="What the theory of Tyukin, Higham and Gorban says.")

Dimension = Annotated[int | None, Option("--n", help="The dimension of the features.")]
Probability = Annotated[float | None, Option(help="Solve for the number that is left out.")]
Simulate = Annotated[bool, Option("--simulate", help="Run the experiment by Monte Carlo too.")]
Plot = Annotated[Path | None, Option(metavar="FILE", help="Draw both against dimension.")]
Json = Annotated[bool, Option("--json", help="Print the result as JSON, and nothing else.")]
Seed = Annotated[int, Option(min=0, metavar="N", help="Fixes every random choice.")]
Replace = Annotated[bool, Option("--overwrite", help="Replace the plot if it exists.")]


def _tell(answer: Answer, simulate: bool, plot: Path | None, overwrite: bool, json: bool) -> None:
    from feint.cli import display

    with job():
        content, lines = answer.record(simulate), answer.lines(simulate)
        if plot is not None:
            answer.plot(plot, overwrite)
    if json:
        typer.echo(json_module.dumps(content, indent=2))
    else:
        display.lines(lines + ([] if plot is None else [("Plot", str(plot))]))


@app.command()
def adversarial(
    eps: Annotated[str, Option(metavar="RADIUS", help="The size of the change.")],
    radius: Annotated[float, Option(help="The radius of the ball that holds the class.")],
    n: Dimension = None,
    nu: Annotated[float, Option(help="The share of the class inside the ball.")] = 1.0,
    c: Annotated[float, Option("--c", help="Its greatest density, over the uniform one.")] = 1.0,
    prior: Annotated[float, Option(help="The probability of the class.")] = 1.0,
    samples: Annotated[int | None, Option(help="The number of inputs; by default 1.")] = None,
    probability: Probability = None,
    simulate: Simulate = False,
    plot: Plot = None,
    overwrite: Replace = False,
    seed: Seed = 0,
    json: Json = False,
) -> None:
    """Theorem 1: how likely is an adversarial example? Without --n, from which dimension?"""
    with job():
        from feint.cli import bounds_report

        ball = {"eps": parsing.radius(eps), "radius": radius, "nu": nu, "c": c, "prior": prior}
        answer = bounds_report.adversarial(n, samples, probability, seed, **ball)
    _tell(answer, simulate, plot, overwrite, json)


@app.command()
def stealth(
    n: Dimension = None,
    m: Annotated[int | None, Option("--m", help="The number of validation inputs.")] = None,
    gamma: Annotated[float, Option(help="The paper's γ, between 0 and 1.")] = 0.9,
    probability: Probability = None,
    simulate: Simulate = False,
    plot: Plot = None,
    overwrite: Replace = False,
    seed: Seed = 0,
    json: Json = False,
) -> None:
    """Theorem 2: how likely is one planted neuron to pass validation?"""
    with job():
        from feint.cli import bounds_report

        answer = bounds_report.stealth(n, m, gamma, probability, seed)
    _tell(answer, simulate, plot, overwrite, json)
