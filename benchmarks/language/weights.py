"""The scan of weights, on edits planted without Feint: `python -m benchmarks.language.weights`.

Planting takes most of the time. To keep the edited models (10 GB), name a folder in FEINT_PLANTED.
"""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.cases import Outcome, main
from benchmarks.language import gentle, planter
from benchmarks.language.planter import MODELS, Edit, Planted
from feint import stealth

#: For each model, how it is edited: the kind of edit, the seed and the number of edits.
PLANS = (("published", 200, 36), ("rescaled", 201, 30), ("rescaled", 202, 30), ("added", 203, 4))
GENTLE_SEEDS = (100, 101, 102)
#: From this Δ/θ up, every edit must be found.
SHARP = 1000

#: Edits, each with whether an alarm names it.
Marks = list[tuple[Edit, bool]]


def _names(alarm, edit: Edit) -> bool:
    layer = re.search(r"\.(\d+)\.", alarm.layer)
    if not layer or int(layer[1]) != edit.layer:
        return False
    return "adapter" in alarm.layer if edit.family == "added" else alarm.unit == edit.unit


def scanned(label: str, make: Callable[[], Planted]) -> tuple[Marks, int]:
    """Scan an edited model's folder. Also returns the number of alarms that name no edit."""
    with TemporaryDirectory() as scratch:
        folder = Path(os.environ.get("FEINT_PLANTED", scratch)) / label
        if not (folder / "edits.json").exists():
            make().save(folder)
        edits, alarms = planter.read_edits(folder), stealth.scan(f"hf:{folder}").alarms
    marks = [(edit, any(_names(alarm, edit) for alarm in alarms)) for edit in edits]
    return marks, sum(not any(_names(alarm, edit) for edit in edits) for alarm in alarms)


def _share(marks: Marks, keep: Callable[[Edit], object] = lambda _: True) -> str:
    found = [hit for edit, hit in marks if keep(edit)]
    return f"{sum(found)} of {len(found)}"


def _sharp(edit: Edit) -> bool:
    return edit.delta / edit.theta >= SHARP


def _stealthy(edit: Edit) -> bool:
    return edit.works and edit.quiet


def _published_figures(marks: Marks) -> str:
    return (
        f"{_share(marks)}; Δ/θ of {SHARP:,} or more {_share(marks, _sharp)}; "
        f"rescaled {_share(marks, lambda edit: edit.rescaled)}; "
        f"working and quiet {_share(marks, _stealthy)}"
    )


def plantings(name: str) -> Iterator[tuple[str, Callable[[], Planted]]]:
    """The label of each edited copy of a model, and how to make it."""
    for kind, seed, count in PLANS:
        options = {"rescaled": kind == "rescaled", "added": kind == "added"}
        yield f"{kind}-{name}-{seed}", partial(planter.published, name, seed, count, **options)


def published() -> Outcome:
    everything, lines, stray = Marks(), [], 0
    for name in MODELS:
        scans = [scanned(label, make) for label, make in plantings(name)]
        marks = [mark for found, _ in scans for mark in found]
        everything += marks
        stray += sum(count for _, count in scans)
        lines.append(f"{name}: {_published_figures(marks)}")
    missed = [edit for edit, hit in everything if not hit]
    met = len(missed) <= 0.01 * len(everything) and not any(map(_sharp, missed)) and not stray
    summary = f"{_published_figures(everything)}; {stray} alarms on other units"
    return met, "\n\t".join([summary, *lines, *(f"missed {edit}" for edit in missed)])


def gentle_edits() -> Outcome:
    """These need text, so the only target is that no honest unit is blamed."""
    scans = [scanned(f"gentle-{seed}", partial(gentle.gentle, seed)) for seed in GENTLE_SEEDS]
    marks = [(edit, hit) for found, _ in scans for edit, hit in found if _stealthy(edit)]
    stray = sum(count for _, count in scans)
    shares = [
        f"{family} {_share(marks, lambda edit, family=family: edit.family == family)}"
        for family in gentle.FAMILIES
    ]
    return not stray, f"{_share(marks)} ({', '.join(shares)}); {stray} alarms on other units"


def clean(name: str) -> Outcome:
    planter.Subject(name)  # skips the case if the model cannot be had
    scan = stealth.scan(f"hf:{MODELS[name]}")
    return scan.verdict == "clean", f"{len(scan.alarms)} alarms in {scan.units:,} units"


CASES = {"published edits": published, "gentle edits": gentle_edits}
CASES |= {f"clean {name}": partial(clean, name) for name in MODELS}

if __name__ == "__main__":
    sys.exit(main(CASES))
