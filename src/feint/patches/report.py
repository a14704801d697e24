"""A patch's result, for a person and as data."""

from __future__ import annotations

from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from feint.evaluation.report.summary import panel
from feint.report.envelope import stamped
from feint.report.section import Panel, Section
from feint.report.words import percent
from feint.threats.patch import TURN, ZOOM

if TYPE_CHECKING:
    from feint.patches.result import PatchResult, Trial

_SIMULATED = "Success is simulated, not photographed. If this patch fails, another may still work."


def section(found: PatchResult) -> Section:
    names, placing, detects = found.class_names or (), found.placing, found.goal["task"] == "detect"
    unit = "objects" if detects else "placements"

    def name(label: int) -> str:
        return names[label] if label < len(names) else str(label)

    def figure(title: str, trial: Trial) -> tuple[str, str, str]:
        return (
            title,
            percent(trial.fooled, trial.tried),
            f"{trial.fooled:,} of {trial.tried:,} {unit}",
        )

    figures = [figure("Trained patch", found.trained), figure("Random patch", found.random)]
    verdict = (
        f"The patch works on {figures[0][1]} of held-out {unit}; a random one on {figures[1][1]}."
    )
    if found.verdict == "inconclusive":
        verdict = f"Inconclusive: training was cut short at step {found.steps[0]:,}. {verdict}"
    advice = "Print patch.pdf, and photograph it where the model will work."
    if found.trained.fooled <= found.random.fooled < found.random.tried:
        advice = "Training gained nothing, so do not take this for robustness; raise --steps."
    where = "on each object's box" if detects else "in one place" if placing.centre else "anywhere"
    moves = (
        "with a little movement"
        if placing.centre
        else f"turned by up to {TURN:g}°, scaled by up to {ZOOM:.0%}, tilted"
    )
    patch = Panel(
        (found.patch * placing.outline + 1 - placing.outline)[: 1 + 2 * (len(found.patch) > 2)],
        0,
        1,
        "Patch",
        "",
    )
    cards = []
    for exhibit in found.trained.gallery:
        before, after = (
            panel(name, values, found.bounds, exhibit.said[at], bool(at))
            for at, values in enumerate((exhibit.original, exhibit.example))
        )
        cards.append((f"Held-out picture {exhibit.row + 1}", [before, patch, after]))
    return Section(
        found.settings["model"],
        found.verdict,
        verdict,
        figures,
        lines=[
            (
                "Threat",
                f"a patch over {placing.area:.1%} of the area, {where}, {moves}, relit, blurred "
                "and noisy",
            ),
            ("Goal", found.goal["text"]),
            (
                "Data",
                "{}: {:,} pictures to train on, {:,} held out".format(
                    found.settings["data"], *found.pictures
                ),
            ),
            ("Print", f"{found.width_cm:g} cm wide"),
            ("Cost", f"{found.cost.seconds:.1f} s, {found.cost.passes:,} passes"),
        ],
        note=_SIMULATED,
        advice=advice,
        untested=["A real print and camera.", "Other sizes, shapes and targets."],
        gallery="The first held-out pictures",
        cards=cards,
    )


def record(found: PatchResult) -> dict[str, Any]:
    """The content of `report.json`."""
    trials = {"patch": found.trained, "random": found.random}
    content = {
        "verdict": found.verdict,
        "inputs": sum(found.pictures),
        "held_out": found.pictures[1],
        **{
            key: {"fooled": t.fooled, "tried": t.tried, "success": t.rate}
            for key, t in trials.items()
        },
        "area": found.placing.area,
        "centre": found.placing.centre,
        "width_cm": found.width_cm,
        "goal": found.goal,
        "cost": asdict(found.cost),
        "settings": {**found.settings, "steps": found.steps[0]},
    }
    return stamped("patch", content)
