"""`feint demo`."""

from __future__ import annotations

from feint.cli.shared import Json, Out, Overwrite, Seed, finish, fresh_folder, job


def demo(out: Out = None, overwrite: Overwrite = False, json: Json = False, seed: Seed = 0) -> None:
    """Train two small networks on digits, audit both, then plant a neuron, find it and disarm it.

    Nothing is downloaded. The report goes to a new folder, feint-demo, unless --out names another.
    """
    with job():
        from feint.demo import demo as run

        folder, outcome = run(
            out or fresh_folder("feint-demo", overwrite), overwrite, seed, announce=print
        )
    finish(*outcome, json, folder)
