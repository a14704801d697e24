"""The poisoning drill and the screen, for a person and as data."""

from __future__ import annotations

import csv
import io
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from torch import Tensor

from feint.report.section import Panel, Plot, Section
from feint.report.words import as_text

if TYPE_CHECKING:
    from feint.poisoning.result import Drill, Screen


def _name(names: Sequence[str] | None, label: Any) -> str:
    return names[int(label)] if names else str(int(label))


def _panel(values: Tensor, caption: str, label: str) -> Panel:
    return Panel(
        values, min(0.0, float(values.min())), max(1.0, float(values.max())), caption, label
    )


def drill_section(drill: Drill) -> Section:
    names, runs = drill.class_names, drill.runs
    table = [["Attack", "Poisoned", "Accuracy", "Trigger works", "In the control"]]
    table.append(["none (control)", "0%", f"{drill.accuracy:.1%}", "", ""])
    for run in runs:
        rates = (
            "" if rate is None else f"{rate:.1%}" for rate in (run.success, run.control_success)
        )
        table.append([run.attack, f"{100 * run.share:g}%", f"{run.accuracy:.1%}", *rates])
    accuracy, success, cards = {}, {}, []
    for attack in dict.fromkeys(run.attack for run in runs):
        own = [run for run in runs if run.attack == attack]
        shares = [0, *(100 * run.share for run in own)]
        accuracy[attack] = shares, [100 * drill.accuracy, *(100 * run.accuracy for run in own)]
        if own[0].control_success is not None:
            success[attack] = (
                shares,
                [
                    100 * (rate or 0)
                    for rate in (own[0].control_success, *(run.success for run in own))
                ],
            )
        if sample := own[0].sample:
            pairs = zip(sample[:2], ("Clean", "Poisoned"), sample[2:], strict=True)
            cards.append((attack, [_panel(x, caption, _name(names, y)) for x, caption, y in pairs]))
    verdict = (
        f"Accuracy fell from {drill.accuracy:.1%} to {min(run.accuracy for run in runs):.1%} at "
        "worst."
    )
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
            ("Target", _name(names, drill.target)),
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


def drill_record(drill: Drill) -> dict[str, Any]:
    runs = [
        {key: value for key, value in vars(run).items() if key != "sample"} for run in drill.runs
    ]
    return {
        "inputs": sum(drill.split),
        "control_accuracy": drill.accuracy,
        "target": drill.target,
        "runs": runs,
    }


def screen_section(screen: Screen) -> Section:
    files, top = screen.files, screen.most_suspect
    names, total, flagged = screen.class_names, len(screen.scores), int(screen.flagged.sum())
    verdict = f"No alarm in {total:,} inputs. The ranking still shows the oddest ones."
    if screen.alarms:
        verdict = f"Alarm: {flagged:,} of {total:,} inputs look poisoned."
    elif screen.doubt:
        verdict = f"Inconclusive. {screen.doubt}"
    lines = [
        (
            "Wrong labels" if alarm.label is None else f"Backdoor to {_name(names, alarm.label)}",
            f"{len(alarm.indices):,} inputs: {alarm.evidence}",
        )
        for alarm in screen.alarms
    ]
    panels = [
        _panel(
            x,
            files[at] if files else f"Input {at}",
            f"{_name(names, screen.labels[at])}; near {_name(names, screen.likely[at])}",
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


def screen_record(screen: Screen) -> dict[str, Any]:
    alarms = [{**vars(alarm), "indices": alarm.indices.tolist()} for alarm in screen.alarms]
    return {
        "inputs": len(screen.scores),
        "flagged": int(screen.flagged.sum()),
        "alarms": alarms,
        "doubt": screen.doubt,
    }


def suspects(screen: Screen) -> str:
    """The content of `suspects.csv`: every input, the most suspect first."""
    out, names, order, files = io.StringIO(), screen.class_names, screen.ranking, screen.files
    out.write("\ufeff")
    writer = csv.writer(out)
    writer.writerow(["index", "file", "label", "neighbours_label", "suspicion", "flagged"])
    columns = (
        column[order].tolist()
        for column in (screen.labels, screen.likely, screen.scores, screen.flagged)
    )
    for at, label, likely, score, flag in zip(order.tolist(), *columns, strict=True):
        texts = files[at] if files else "", _name(names, label), _name(names, likely)
        writer.writerow([at, *map(as_text, texts), f"{score:.4f}", int(flag)])
    return out.getvalue()
