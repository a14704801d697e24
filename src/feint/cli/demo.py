"""`feint demo`."""

from __future__ import annotations

import typer

from feint.cli.shared import Json, Out, Overwrite, Seed, fresh_folder, job, leave


def demo(out: Out = None, overwrite: Overwrite = False, json: Json = False, seed: Seed = 0) -> None:
    """Train two small networks on digits, audit both, then plant a neuron, find it and disarm it.

    Nothing is downloaded. The report goes to a new folder, feint-demo, unless --out names another.
    """
    with job():
        from feint.cli import display
        from feint.jobs.demo import demo as run
        from feint.report import record

        folder, outcome = run(
            out or fresh_folder("feint-demo", overwrite), overwrite, seed, announce=print
        )
    if json:
        typer.echo(record.as_json(outcome.record), nl=False)
    else:
        display.show(outcome.sections, folder)
    raise leave([outcome.verdict])
