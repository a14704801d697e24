"""What the repair of a language model did, for a person and as data."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import msgspec

from feint.report.section import Figure, Section
from feint.stealth.language.quality import Quality

#: The most alarms that a terminal lists.
_SHOWN = 20
#: What was done about an alarm: "restored" is from the base, and "left" is nothing.
Action = Literal["zeroed", "restored", "dropped", "left"]


@dataclass
class Treated:
    """An alarm, and what was done about it. With no `unit`, it is about a whole MLP or tensor."""

    layer: str
    unit: int | None
    action: Action
    evidence: str


@dataclass
class LanguageRepair:
    """The repair of a language model. `from_pretrained(folder)` loads the repaired one."""

    folder: Path
    treated: list[Treated] = field(default_factory=list)
    #: Whether the folder holds the trusted copy, since the model should have been the same as that.
    reverted: bool = False
    #: For each MLP, the units that were removed because the text never used them.
    idle: dict[str, list[int]] = field(default_factory=dict)
    #: On `watched` tokens, what entered their activations stayed below `level`, or they were still.
    level: float | None = None
    watched: int = 0
    #: The measures before and after, on held-out text; none without text.
    quality: list[Quality] = field(default_factory=list)
    #: What the repair cannot vouch for, as sentences.
    doubts: list[str] = field(default_factory=list)

    @property
    def left(self) -> list[Treated]:
        """The alarms that remain. With none, a scan of the folder's weights was clean."""
        return [one for one in self.treated if one.action == "left"]

    def record(self) -> dict[str, Any]:
        return msgspec.to_builtins(self, enc_hook=str)

    def section(self, brief: bool = False) -> Section:
        shown = sorted(self.treated, key=lambda one: one.action != "left")
        shown = shown[: _SHOWN if brief else None]
        lines = [("Disarmed", text) for text in self._sure()]
        if len(shown) < len(self.treated):
            lines.append(("Alarms", f"{_SHOWN} of {len(self.treated):,}; the report lists all"))
        lines += [("Not vouched for", doubt) for doubt in self.doubts]
        if not self.left:
            lines.append(("Scanned again", "no alarm in the repaired weights"))
        lines.append(("Saved", f"{self.folder}, which from_pretrained loads with no custom code"))
        rows = [
            [one.layer, "all" if one.unit is None else str(one.unit), one.action, one.evidence]
            for one in shown
        ]
        return Section(
            "Repair",
            "fail" if self.left else "measured",
            self._verdict(),
            figures=[quality_figure(one) for one in self.quality],
            lines=lines,
            table=[["Layer", "Unit", "Done", "Evidence"], *rows] if rows else [],
            note="This undoes edits of a few neurons, not backdoors that were trained in.",
            advice=self._advice(),
        )

    def _verdict(self) -> str:
        if self.left:
            return f"Not repaired in full: nothing could be done about {_some(self.left, 'alarm')}."
        if self.reverted:
            return "The model differed from the trusted copy, so the folder holds that copy."
        found = (
            f"Repaired {_some(self.treated, 'alarm')}" if self.treated else "No alarm was raised"
        )
        if removed := self._removed:
            return f"{found}; removed {_some(removed, 'unit')} that the text never uses."
        return f"{found}." if self.treated else f"{found}, so no weight was changed."

    @property
    def _removed(self) -> list[int]:
        return [unit for units in self.idle.values() for unit in units]

    def _sure(self) -> list[str]:
        """The edits that can do nothing now, on any prompt."""
        if self.reverted:
            return ["any edit that the trusted copy does not have too"]
        outcomes = {
            "zeroed": ("unit", "zeroed"),
            "restored": ("part", "restored from the base"),
            "dropped": ("tensor", "dropped, with any code"),
        }
        sure = [
            f"whatever was in the {_some(found, noun)} {outcome}"
            for action, (noun, outcome) in outcomes.items()
            if (found := [one for one in self.treated if one.action == action])
        ]
        if self.idle:
            sure.append(
                f"any edit, found or not, in the {_some(self._removed, 'idle unit')} removed: on "
                f"{self.watched:,} tokens they stayed below {self.level:g}, or hardly varied"
            )
        return sure

    def _advice(self) -> str:
        if self.left:
            return "Do not deploy it. Get a trusted copy of the model."
        if self.reverted:
            return "If the model is meant to be a fine-tune of that copy, add --fine-tuned."
        if self.idle:
            return (
                "Test it on every language and subject that you need: those that the text lacks "
                "may have used the removed units. --keep-idle leaves them in."
            )
        return ""


def _some(things: list[Any], noun: str) -> str:
    return f"{len(things):,} {noun}{'s' * (len(things) != 1)}"


def quality_figure(one: Quality) -> Figure:
    name, texts = one.measure.capitalize(), f"{one.count:,} held-out texts"
    if one.measure == "agreement":
        return name, f"{one.after:.1%}", f"of the decisions on {texts} are as before"
    if one.measure == "similarity":
        return name, f"{one.after:.4f}", f"mean cosine of the old and new embeddings of {texts}"
    if one.measure == "accuracy":
        return name, f"{one.after:.1%}", f"{one.before:.1%} before, on {texts}"
    change = f"{one.before:,.2f} before, so {one.after / one.before - 1:+.2%}"
    return name, f"{one.after:,.2f}", f"{change}, on {one.count:,} held-out tokens"
