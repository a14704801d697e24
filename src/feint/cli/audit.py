"""`feint audit`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated, Any

from typer import Option

from feint import parsing
from feint.cli import shared


def audit(
    model: shared.ModelName,
    data: shared.DataName,
    eps: shared.Radii = None,
    norm: Annotated[str | None, Option(metavar=shared.NORMS, help="By default linf.")] = None,
    effort: Annotated[
        str, Option(metavar="quick|standard|thorough", help="How hard to look.")
    ] = "standard",
    fail_under: Annotated[
        str | None, Option(metavar="PERCENT", help="Exit 1 if robust accuracy is lower.")
    ] = None,
    target: shared.Target = None,
    top_k: shared.TopK = 1,
    tolerance: shared.Tolerance = None,
    logit: shared.Logit = False,
    mask: shared.Mask = None,
    task: shared.Task = None,
    goal: shared.Goal = None,
    threshold: shared.Threshold = None,
    fmr: Annotated[
        str | None, Option(metavar="RATE", help="Sets embeddings' threshold; 0.1% by default.")
    ] = None,
    snr: shared.Snr = None,
    masking: Annotated[bool, Option("--masking", help="Hide the noise under the sound.")] = False,
    rooms: Annotated[bool, Option("--rooms", help="Play clips in simulated rooms.")] = False,
    rate: shared.Rate = None,
    seconds: shared.Seconds = None,
    knowledge: Annotated[
        str, Option(metavar="white|scores|labels|transfer", help="What the attacker can see.")
    ] = "white",
    queries: shared.Queries = None,
    surrogate: shared.Surrogates = None,
    out: shared.Out = None,
    png: Annotated[bool, Option("--png", help="Also save each example as a picture.")] = False,
    overwrite: shared.Overwrite = False,
    json: shared.Json = False,
    markdown: shared.Markdown = None,
    junit: shared.Junit = None,
    warm_start: Annotated[
        Path | None, Option(metavar="RUN", help="Try an earlier run's examples first.")
    ] = None,
    workers: Annotated[int | None, Option(metavar="N", help="Search on N local workers.")] = None,
    ray: Annotated[str | None, Option(metavar="ADDRESS", help="Search on a Ray cluster.")] = None,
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
    skip: Annotated[
        list[str] | None, Option(metavar="tampering", help="Leave a section out.")
    ] = None,
    batch_size: shared.BatchSize = None,
    fast: Annotated[bool, Option(help="Search on a checked, quicker copy of the model.")] = True,
) -> None:
    """Measure how accurate a model is in the worst case."""
    run_audit({**locals(), "skip": skip or ()})


def run_audit(given: dict[str, Any]) -> None:
    """Call `feint.audit` with a command's options, show the result and exit."""
    json, markdown, junit = (given.pop(name, None) for name in ("json", "markdown", "junit"))
    with shared.job():
        shared.begin_for_ci("feint audit", markdown, junit)
        parsing.several(given["eps"])
        if given.get("fail_under") is not None:
            parsing.percent(given["fail_under"])
        from feint.cli import display
        from feint.evaluation.api import audit as run

        with display.progress_bar() as progress:
            result = run(**given, progress=progress)
        shown = result.sections(brief=True)
        shared.write_for_ci("feint audit", shown, markdown, junit)
    shared.finish(result.verdict, shown, result.record(), json, given["out"])
