"""`feint demo`."""

from __future__ import annotations

import typer

from feint.cli.shared import Json, Out, Overwrite, Seed, job, leave


def demo(out: Out = None, overwrite: Overwrite = False, json: Json = False, seed: Seed = 0) -> None:
    """Train two small networks on digits and audit both. Nothing is downloaded.

    The report goes to a new folder, feint-demo, unless --out names another.
    """
    with job():
        from feint.cli import display
        from feint.jobs.demo import demo as run
        from feint.report import record, summary

        page, results = run(out, overwrite, seed, announce=print)
    if json:
        content = {key: record.record(result) for key, result in results.items()}
        typer.echo(record.as_json(content), nl=False)
    else:
        for result in results.values():
            typer.echo()
            display.show(summary.lines(result))
        typer.echo(f"\n{summary.UPPER_BOUND}\nOpen {page} to see the inputs that fool them.")
    raise leave(result.verdict for result in results.values())
