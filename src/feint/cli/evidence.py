"""`feint verify` and `feint compare`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

from typer import Argument

from feint.cli import shared


def verify(
    run: Annotated[Path, Argument(metavar="RUN", help="A folder that --out wrote.")],
    model: shared.ModelName,
    data: shared.DataName,
    weights: shared.Weights = None,
    label: shared.Label = None,
    trust: shared.Trust = False,
    device: shared.Device = None,
    json: shared.Json = False,
    markdown: shared.Markdown = None,
    junit: shared.Junit = None,
) -> None:
    """Replay a run's examples through the model, and check its counts and alarms."""
    with shared.job():
        shared.begin_for_ci("feint verify", markdown, junit)
        from feint.evaluation.verify import verify as check

        found = check(run, model, data, weights=weights, label=label, trust=trust, device=device)
        sections = found.sections()
        shared.write_for_ci("feint verify", sections, markdown, junit)
    shared.finish(found.verdict, sections, found.record(), json, None)


def compare(
    old: Annotated[Path, Argument(metavar="OLD", help="The earlier run's folder.")],
    new: Annotated[Path, Argument(metavar="NEW", help="A run on the same inputs.")],
    json: shared.Json = False,
    markdown: shared.Markdown = None,
    junit: shared.Junit = None,
) -> None:
    """Show the paired change between two audits, and exit 1 on a real regression."""
    with shared.job():
        shared.begin_for_ci("feint compare", markdown, junit)
        from feint.evaluation.compare import compare as paired

        found = paired(old, new)
        sections = found.sections()
        shared.write_for_ci("feint compare", sections, markdown, junit)
    shared.finish(found.verdict, sections, found.record(), json, None)
