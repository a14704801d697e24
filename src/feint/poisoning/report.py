"""The poisoning drill and the screen, for a person and as data."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING, Literal

from msgspec import Struct
from torch import Tensor

from feint.report.section import Panel, Plot, Section, Verdict
from feint.report.spreadsheet import as_text, csv_text
from feint.report.words import class_name
from feint.runs.records import copy_fields

if TYPE_CHECKING:
    from feint.poisoning.result import Drill, Screen


class DamageRecord(Struct):
    """One model that was trained with this `share` of poison."""

    attack: str
    share: float
    accuracy: float
    success: float | None
    control_success: float | None


class DrillRecord(Struct):
    verdict: Verdict
    inputs: int
    control_accuracy: float
    target: int
    runs: list[DamageRecord]


class FindingRecord(Struct):
    kind: Literal["backdoor", "wrong labels"]
    label: int | None
    indices: list[int]
    evidence: str


class ScreenRecord(Struct):
    verdict: Verdict
    inputs: int
    flagged: int
    alarms: list[FindingRecord]
    doubt: str | None


def _panel(values: Tensor, caption: str, label: str) -> Panel:
    low, high = min(0.0, float(values.min())), max(1.0, float(values.max()))
    return Panel(values, low, high, caption, label)


def drill_section(drill: Drill) -> Section:
    name, runs = partial(class_name, drill.class_names), drill.runs
    table = [["Attack", "Poisoned", "Accuracy", "Trigger works", "In the control"]]
    table.append(["none (control)", "0%", f"{drill.accuracy:.1%}", "", ""])
    for run in runs:
        rates = (
            "" if rate is None else f"{rate:.1%}" for rate in (run.success, run.control_success)
        )
        table.append([run.attack, f"{100 * run.share:g}%", f"{run.accuracy:.1%}", *rates])
    if all(run.success is None for run in runs):  # flipped labels have no trigger
        table = [row[:3] for row in table]
    accuracy, success, cards = {}, {}, []
    # Backdoors come first, so that each has one colour in both plots.
    for attack in dict.fromkeys(r.attack for r in sorted(runs, key=lambda r: r.success is None)):
        own = [run for run in runs if run.attack == attack]
        shares = [0, *(100 * run.share for run in own)]
        accuracy[attack] = shares, [100 * drill.accuracy, *(100 * run.accuracy for run in own)]
        if own[0].control_success is not None:
            works = [own[0].control_success, *(run.success or 0 for run in own)]
            success[attack] = shares, [100 * rate for rate in works]
        if sample := own[0].sample:
            pairs = zip(sample[:2], ("Clean", "Poisoned"), sample[2:], strict=True)
            cards.append((attack, [_panel(x, caption, name(y)) for x, caption, y in pairs]))
    worst = min(run.accuracy for run in runs)
    verdict = f"Accuracy fell from {drill.accuracy:.1%} to {worst:.1%} at worst."
    if worst >= drill.accuracy:
        verdict = f"Accuracy never fell under the control's {drill.accuracy:.1%}."
    if working := [run for run in runs if (run.success or 0) >= 0.5]:
        least = min(working, key=lambda run: (run.share, -(run.success or 0)))
        verdict = (
            f"{100 * least.share:g}% of {least.attack} poison plants a backdoor that works "
            f"{least.success:.0%} of the time. {verdict}"
        )
    return Section(
        "Poisoning drill",
        "measured",
        verdict,
        lines=[
            ("Target", name(drill.target)),
            ("Split", "{:,} to train on, {:,} held out".format(*drill.split)),
        ],
        table=table,
        advice="Check where the training data comes from, and run feint poison screen on it.",
        untested=["Other triggers, and poison made to evade a screen."],
        note="Each row is one training run from the same seed, so small differences are chance.",
        plots=[
            Plot("Poisoned (%)", title, lines)
            for title, lines in (("Trigger works (%)", success), ("Accuracy (%)", accuracy))
            if lines
        ],
        gallery="One input of each attack",
        cards=cards,
    )


def drill_record(drill: Drill) -> DrillRecord:
    runs = [copy_fields(DamageRecord, run) for run in drill.runs]
    return DrillRecord("measured", sum(drill.split), drill.accuracy, drill.target, runs)


def screen_section(screen: Screen) -> Section:
    name, files, top = partial(class_name, screen.class_names), screen.files, screen.most_suspect
    total, flagged = len(screen.scores), int(screen.flagged.sum())
    verdict = f"No alarm in {total:,} inputs. The ranking still shows the oddest ones."
    if screen.alarms:
        verdict = f"Alarm: {flagged:,} of {total:,} inputs look poisoned."
    elif screen.doubt:
        verdict = f"Inconclusive. {screen.doubt}"
    lines = [
        (
            "Wrong labels" if alarm.label is None else f"Backdoor to {name(alarm.label)}",
            f"{len(alarm.indices):,} inputs: {alarm.evidence}",
        )
        for alarm in screen.alarms
    ]
    panels = [
        _panel(
            x,
            files[at] if files else f"Input {at}",
            f"{name(int(screen.labels[at]))}; near {name(int(screen.likely[at]))}",
        )
        for at, x in zip(screen.ranking[: len(top)].tolist(), top, strict=True)
    ]
    return Section(
        "Poison screen",
        screen.verdict,
        verdict,
        lines=lines,
        note=(
            "No alarm does not prove that the data is clean: poison can be built to evade a screen."
        ),
        advice="Look at the inputs in the report, then train on keep.txt." * bool(screen.alarms),
        untested=["Poison made to evade a screen, and flips between like classes."],
        gallery="The most suspect inputs, with their labels and those of their neighbours",
        cards=[("", panels[at : at + 3]) for at in range(0, len(panels), 3)],
    )


def screen_record(screen: Screen) -> ScreenRecord:
    alarms = [copy_fields(FindingRecord, alarm) for alarm in screen.alarms]
    flagged = int(screen.flagged.sum())
    return ScreenRecord(screen.verdict, len(screen.scores), flagged, alarms, screen.doubt)


def suspects(screen: Screen) -> str:
    """The content of `suspects.csv`: every input, the most suspect first."""
    name, order, rows = partial(class_name, screen.class_names), screen.ranking, []
    columns = (screen.labels, screen.likely, screen.scores, screen.flagged)
    ranked = (column[order].tolist() for column in columns)
    for at, label, likely, score, flag in zip(order.tolist(), *ranked, strict=True):
        texts = screen.files[at] if screen.files else "", name(label), name(likely)
        rows.append([at, *map(as_text, texts), f"{score:.4f}", int(flag)])
    return csv_text(["index", "file", "label", "neighbours_label", "suspicion", "flagged"], rows)
