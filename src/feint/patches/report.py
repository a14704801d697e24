"""A patch's result, for a person and as data."""

from __future__ import annotations

import math
from functools import partial
from typing import TYPE_CHECKING, Any

from msgspec import Struct

from feint.evaluation.report.record_types import GoalRecord
from feint.evaluation.report.summary import panels
from feint.models.model import Cost
from feint.report.section import Figure, Panel, Section, Verdict
from feint.report.words import class_name, cost_text, percent
from feint.runs.records import copy_fields

if TYPE_CHECKING:
    from feint.patches.result import PatchResult, Trial

#: A patch is enlarged to this side for the page, where a smaller one would be drawn as a line.
_LEAST_SIDE = 4
_SIMULATED = "Success is simulated, not photographed. If this patch fails, another may still work."


class TrialRecord(Struct):
    """One patch on held-out pictures. For a detector the counts are of objects."""

    fooled: int
    tried: int
    success: float


class PatchRecord(Struct):
    """A trained `patch`, beside a `random` one."""

    verdict: Verdict
    inputs: int
    held_out: int
    patch: TrialRecord
    random: TrialRecord
    area: float
    centre: tuple[float, float] | None
    width_cm: float
    goal: GoalRecord
    cost: Cost
    settings: dict[str, Any]


def section(found: PatchResult) -> Section:
    outline, detects = found.threat.outline, found.threat.on_objects
    unit, name = "objects" if detects else "placements", partial(class_name, found.class_names)

    def figure(title: str, trial: Trial) -> Figure:
        counts = f"{trial.fooled:,} of {trial.tried:,} {unit}"
        return title, percent(trial.fooled, trial.tried), counts

    figures = [figure("Trained patch", found.trained), figure("Random patch", found.random)]
    verdict = (
        f"The patch works on {figures[0][1]} of held-out {unit}; a random one on {figures[1][1]}."
    )
    if found.verdict == "inconclusive":
        verdict = f"Inconclusive: training was cut short at step {found.steps[0]:,}. {verdict}"
    advice = "Print patch.pdf, and photograph it where the model will work."
    if found.trained.fooled <= found.random.fooled < found.random.tried:
        advice = "Training gained nothing, so do not take this for robustness; raise --steps."
    split = "{:,} pictures to train on, {:,} held out".format(*found.pictures)
    on_white = found.patch * outline + 1 - outline
    shown = on_white[: 3 if len(on_white) > 2 else 1]
    times = math.ceil(_LEAST_SIDE / min(shown.shape[1:]))
    patch = Panel(shown.repeat_interleave(times, 1).repeat_interleave(times, 2), 0, 1, "Patch", "")
    cards = []
    for exhibit in found.trained.gallery:
        before, after = panels(name, exhibit, found.bounds)
        if exhibit.said[0] == exhibit.said[1]:
            after = after._replace(tone="pass", tag="")
        cards.append((f"Held-out picture {exhibit.row + 1}", [before, patch, after]))
    return Section(
        found.settings["model"],
        found.verdict,
        verdict,
        figures,
        lines=[
            ("Threat", f"{found.threat.describe()}, relit, blurred and noisy"),
            ("Goal", found.goal["text"]),
            ("Data", f"{found.settings['data']}: {split}"),
            ("Print", f"{found.width_cm:g} cm wide"),
            ("Cost", cost_text(found.cost)),
        ],
        note=_SIMULATED,
        advice=advice,
        untested=["A real print and camera.", "Other sizes, shapes and targets."],
        gallery="The first held-out pictures",
        cards=cards,
    )


def record(found: PatchResult) -> PatchRecord:
    return copy_fields(
        PatchRecord,
        found,
        inputs=sum(found.pictures),
        held_out=found.pictures[1],
        patch=copy_fields(TrialRecord, found.trained, success=found.success),
        random=copy_fields(TrialRecord, found.random, success=found.random_success),
        area=found.threat.area,
        centre=found.threat.centre,
        settings={**found.settings, "steps": found.steps[0]},
    )
