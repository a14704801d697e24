"""What hardening did, for a person and as data."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from feint.evaluation.report import checks, states
from feint.evaluation.result import Result
from feint.report.envelope import stamped
from feint.report.section import Plot, Section
from feint.report.words import percent
from feint.stealth.report import exposure_record

if TYPE_CHECKING:
    from feint.defences.result import Hardened, Trained


def _shares(result: Result) -> tuple[str, str]:
    """An untrained model is not searched, and is no more robust than it is right."""
    clean, robust = (
        percent(int(flags.sum()), len(result)) for flags in (result.clean, result.robust)
    )
    if result.cut_short:
        return clean, f"≤ {clean}"
    return clean, robust if result.few_unsettled else f"≤ {robust}"


def sections(found: Hardened) -> list[Section]:
    course, before, after = found.kept.course, found.before, found.kept.audit
    epochs, steps = course["seen"] / found.split[0], course["steps"]
    reshaped = bool(found.kept.width or found.settings["front_end"])
    main = Section(found.settings["model"], found.verdict, "Trained, and not audited.")
    main.lines = [
        (
            "Data",
            "{}: {:,} to train, {:,} to choose weights, {:,} to audit".format(
                found.settings["data"], *found.split
            ),
        ),
        (
            "Training",
            f"{course['seconds']:.0f} s, {epochs:.1f} epochs, ending on {steps}-step attacks",
        ),
        *(("Mended", event) for event in course["events"]),
        (
            "Saved",
            f"model.safetensors{' and model.pt2' * reshaped}, to load without Feint",
        ),
    ]
    shares, clean, attacked = (
        [100 * value for value in column] for column in zip(*course["history"], strict=True)
    )
    lines = {"Clean": (shares, clean), "Under a short attack": (shares, attacked)}
    main.plots = [Plot("Share of the run (%)", "Held-out accuracy (%)", lines)]
    if before is not None and after is not None:
        pairs = zip(
            ("Clean accuracy", "Robust accuracy"), _shares(before), _shares(after), strict=True
        )
        main.figures = [(name, new, f"{old} before") for name, old, new in pairs]
        unearned = after.verdict == "inconclusive"
        main.verdict = " ".join(
            [
                f"Robust accuracy went from {_shares(before)[1]} to {_shares(after)[1]}.",
                *(["Inconclusive.", *states.why_inconclusive(after)] * unearned),
            ]
        )
        main.lines.insert(0, ("Threat", after.threat.describe()))
        main.note = states.note(after)
        main.advice = "Audit the new weights on your own test set. More minutes usually give more."
        main.untested = ["Data from anywhere but the training set.", *checks.untested(after)]
        main.lines += [*states.lines(after), *states.random_model(after)]
    return [main, *_remedies(found)]


def _remedies(found: Hardened) -> list[Section]:
    rows = [
        (one, one.audit, one.exposure.layers)
        for one in found.tried
        if one.audit and one.exposure and one.exposure.layers
    ]
    if not rows:
        return []
    headings = ["Width", "Clean", "Robust", "Exposure there", "Theorem 2", "In earlier layers"]
    values = [
        [
            layers[-1].dimension,
            *(
                100 * v
                for v in (
                    result.clean_accuracy,
                    result.robust_accuracy,
                    layers[-1].share,
                    layers[-1].bound,
                )
            ),
            100 * max((layer.share for layer in layers[:-1]), default=0),
        ]
        for _, result, layers in rows
    ]
    table = [
        [f"{width}{' (kept)' * (one is found.kept)}", *(f"{v:.1f}%" for v in rest)]
        for (one, *_), (width, *rest) in zip(rows, values, strict=True)
    ]
    widths, *columns = zip(*values, strict=True)
    lines = {name: (widths, column) for name, column in zip(headings[1:], columns, strict=True)}
    kept = next(row for row in table if "kept" in row[0])
    return [
        Section(
            "Stealth exposure",
            "measured",
            f"One silent neuron could single out {kept[3]} of inputs at the last layer, and "
            f"{kept[5]} earlier.",
            table=[headings, *table],
            note=(
                "Theorem 2 is a floor for features spread evenly in a ball. An attacker may read "
                "any layer."
            ),
            plots=[Plot("Features that the last layer reads", "%", lines, x_scale="log")]
            * (len(rows) > 1),
        )
    ]


def _trained(one: Trained) -> dict[str, Any]:
    return {
        "width": one.width,
        "course": one.course,
        "audit": one.audit and one.audit.record(),
        "exposure": one.exposure and exposure_record(one.exposure),
    }


def record(found: Hardened) -> dict[str, Any]:
    """The content of `report.json`."""
    content = {
        "verdict": found.verdict,
        "inputs": sum(found.split),
        "split": dict(zip(("training", "choosing", "auditing"), found.split, strict=True)),
        "before": found.before and found.before.record(),
        "after": found.kept.audit and found.kept.audit.record(),
        "kept": found.tried.index(found.kept),
        "tried": [_trained(one) for one in found.tried],
        "settings": found.settings,
    }
    return stamped("harden", content)
