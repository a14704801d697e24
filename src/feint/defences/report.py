"""What hardening did, for a person and as data."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from msgspec import UNSET, Struct, UnsetType

from feint.corruptions.report import STRENGTH_NAMES, in_sentence
from feint.defences.outcome import AMPLE_EPOCHS, Outcome, causes
from feint.defences.provable import radius_share
from feint.evaluation.report import checks, states, transforms
from feint.evaluation.result import Result
from feint.report.section import Plot, Section, Verdict
from feint.report.words import percent
from feint.runs.folder import CHECKPOINT
from feint.stealth.result import ExposureRecord
from feint.threats.transforms import CHANGES

if TYPE_CHECKING:
    from feint.defences.result import Hardened, Trained


class TrainedRecord(Struct):
    """One trained model: its bottleneck's `width`, its training's log and its audit's report."""

    width: int | None
    course: dict[str, Any]
    audit: dict[str, Any] | None
    exposure: ExposureRecord | None


class HardenRecord(Struct):
    """`before` and `after` are audits' reports, and `kept` is a position in `tried`.

    After training against everyday changes, it has the reports of two stress tests too.
    """

    verdict: Verdict
    inputs: int
    split: dict[str, int]
    before: dict[str, Any] | None
    after: dict[str, Any] | None
    kept: int
    tried: list[TrainedRecord]
    settings: dict[str, Any]
    stress_before: dict[str, Any] | UnsetType = UNSET
    stress_after: dict[str, Any] | UnsetType = UNSET
    outcome: Outcome | UnsetType = UNSET


def _shares(result: Result) -> tuple[str, str]:
    """Clean and robust accuracy. A model at chance is not searched, so the first bounds both."""
    clean, robust = (
        percent(int(flags.sum()), len(result)) for flags in (result.clean, result.robust)
    )
    if result.cut_short:
        return clean, f"≤ {clean}"
    return clean, robust if result.few_unsettled else f"≤ {robust}"


def _proved(result: Result) -> str:
    return percent(int(result.proved.sum()), len(result))


def _held_back(course: dict[str, Any]) -> list[tuple[str, str]]:
    """A line if training on bounds ended short of the radius."""
    share = radius_share(course["warmth"])
    text = f"ended at {share:.0%} of --eps, since guessing did better beyond that"
    return [("Training radius", text)] * (share < 1)


def _method(found: Hardened) -> tuple[str, str]:
    """What the model was trained on, and what the checks during training measured."""
    settings, attacks = found.settings, f"ending on {found.kept.course['steps']}-step attacks"
    if settings["recipe"] == "provable":
        return "on interval bounds", "Under interval bounds"
    if not settings["changes"]:
        return attacks, "Under a short attack"
    noise = f", {attacks}" * bool(settings["threat"]["eps"])
    return f"on the worst of a few changes{noise}", "Under a short search"


def _saved(found: Hardened) -> str:
    if found.verdict == "fail":
        return f"no model; {CHECKPOINT} has the trained weights, which are not hardened"
    reshaped = bool(found.kept.width or found.settings["front_end"])
    return f"model.safetensors{' and model.pt2' * reshaped}, to load without Feint"


def _audited(found: Hardened) -> list[tuple[str, str]]:
    """A line if the budget held an audit to fewer inputs than were set aside."""
    before, after = (len(one or ()) for one in (found.before, found.kept.audit))
    text = f"{after:,} inputs after training and {before:,} before, as the time allowed"
    return [("Audited", text)] * (after > 0 and min(before, after) < found.split[2])


def advice(found: Hardened) -> str:
    """What to do next."""
    if found.verdict == "fail":
        return " ".join(causes(found))
    if found.outcome == "unaudited":
        return "Run feint audit on the new weights before you use them."
    audit = "Audit the new weights on your own test set."
    if found.outcome == "unclear":
        return " ".join([audit, *causes(found)])
    longer = found.outcome == "gain" and found.epochs < AMPLE_EPOCHS
    return " ".join([audit, *found.shortages, *["Longer training usually gives more."] * longer])


def _verdict(found: Hardened) -> str:
    before, after = found.before, found.kept.audit
    if before is None or after is None:
        late = "Inconclusive. The model was trained, but the time ran out before it was compared."
        return late if found.audited else "Trained, and not audited."
    old, new = _shares(before), _shares(after)
    parts = [f"Robust accuracy went from {old[1]} to {new[1]}."]
    if after.proving:
        parts.append(f"The proved share went from {_proved(before)} to {_proved(after)}.")
    if found.outcome == "collapse":
        parts.insert(0, f"Not hardened: clean accuracy collapsed from {old[0]} to {new[0]}.")
    elif found.outcome == "no gain":
        parts.insert(0, "Not hardened: training gained nothing.")
    elif found.outcome == "unclear" and not after.cut_short:
        count = min(len(before), len(after))
        parts.append(f"Inconclusive: on {count:,} inputs, so small a gain may be chance.")
    elif after.verdict == "inconclusive":
        parts += ["Inconclusive.", *states.why_inconclusive(after)]
    return " ".join(parts)


def sections(found: Hardened) -> list[Section]:
    course, before, after = found.kept.course, found.before, found.kept.audit
    method, judge = _method(found)
    main = Section(found.settings["model"], found.verdict, _verdict(found))
    split = "{:,} to train, {:,} to choose weights, {:,} to audit".format(*found.split)
    provable = found.settings["recipe"] == "provable"
    main.lines = [
        ("Data", f"{found.settings['data']}: {split}"),
        ("Training", f"{course['seconds']:.0f} s, {found.epochs:.1f} epochs, {method}"),
        *(_held_back(course) if provable else []),
        *(("Mended", event) for event in course["events"]),
        *_audited(found),
        ("Saved", _saved(found)),
    ]
    main.advice = advice(found)
    if course["history"]:
        shares, clean, robust = (
            [100 * value for value in column] for column in zip(*course["history"], strict=True)
        )
        lines = {"Clean": (shares, clean), judge: (shares, robust)}
        main.plots = [Plot("Share of the run (%)", "Held-out accuracy (%)", lines)]
    if after is not None:
        names = ["Clean accuracy", "Robust accuracy", *["Proved"] * provable]
        old = ["not measured"] * 3 if before is None else [*_shares(before), _proved(before)]
        columns = zip(names, [*_shares(after), _proved(after)], old, strict=False)
        main.figures = [(name, new, f"{old} before") for name, new, old in columns]
        noise = [("Threat", after.threat.describe())]
        main.lines[:0] = noise if after.transforms is None else transforms.lines(after)
        main.note = states.note(after)
        main.untested = ["Data from anywhere but the training set.", *checks.untested(after)]
        main.lines += [*states.lines(after), *states.random_model(after)]
    if found.audited and found.settings["changes"] and found.stress_after is None:
        main.lines.append(("Stress table", "left out for lack of time; run feint stress"))
    return [main, *_stress_sections(found), *_exposure_sections(found)]


def _stress_sections(found: Hardened) -> list[Section]:
    """Accuracy under every everyday change before and after, if it was measured."""
    before, after = found.stress_before, found.stress_after
    if before is None or after is None:
        return []
    table = [["Change", *STRENGTH_NAMES]]
    for name in after.ranking:
        change, (mildest, *_, strongest) = CHANGES[name], after.strengths[name]
        pairs = zip(before.accuracy[name], after.accuracy[name], strict=True)
        title = f"{change.title}, {change.text(mildest)} to {change.text(strongest)}"
        table.append([title, *(f"{100 * old:.0f} → {100 * new:.0f}" for old, new in pairs)])
    old, new = (
        f"{one.lowest_accuracy:.0%} ({in_sentence(one.weakest)})" for one in (before, after)
    )
    verdict = f"The lowest accuracy at the middle strength went from {old} to {new}."
    note = (
        f"Percent right before → after, on {len(after):,} held-out pictures; unchanged, "
        f"{before.clean_accuracy:.0%} and {after.clean_accuracy:.0%} were. These are averages "
        "under one simulated change at a time, and not the worst case."
    )
    if before.cut_short:
        note += f" Before, only {len(before):,} were tested, since the model did not work yet."
    if after.doubts:
        verdict = " ".join(["Inconclusive.", *after.doubts])
    return [Section("Everyday changes", after.verdict, verdict, table=table, note=note)]


def _exposure_sections(found: Hardened) -> list[Section]:
    """Accuracy and stealth exposure at each bottleneck width, if they were measured."""
    values, table = [], []
    for one in found.tried:
        if one.audit and one.exposure and one.exposure.layers:
            *earlier, last = one.exposure.layers
            shares = [one.audit.clean_accuracy, one.audit.robust_accuracy, last.share, last.bound]
            shares.append(max((layer.share for layer in earlier), default=0))
            values.append([last.dimension, *(100 * share for share in shares)])
            width = f"{last.dimension}{' (kept)' * (one is found.kept)}"
            table.append([width, *(f"{share:.1%}" for share in shares)])
    if not any("kept" in row[0] for row in table):
        return []
    headings = ["Width", "Clean", "Robust", "Exposure there", "Theorem 2", "In earlier layers"]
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
            * (len(table) > 1),
        )
    ]


def _trained(one: Trained) -> TrainedRecord:
    audit = one.audit.record() if one.audit else None
    exposure = one.exposure.as_record() if one.exposure else None
    return TrainedRecord(one.width, one.course, audit, exposure)


def record(found: Hardened) -> HardenRecord:
    tried, kept = [_trained(one) for one in found.tried], found.tried.index(found.kept)
    return HardenRecord(
        found.verdict,
        inputs=sum(found.split),
        split=dict(zip(("training", "choosing", "auditing"), found.split, strict=True)),
        before=found.before.record() if found.before else None,
        after=tried[kept].audit,
        kept=kept,
        tried=tried,
        settings=found.settings,
        stress_before=UNSET if found.stress_before is None else found.stress_before.record(),
        stress_after=UNSET if found.stress_after is None else found.stress_after.record(),
        outcome=found.outcome,
    )
