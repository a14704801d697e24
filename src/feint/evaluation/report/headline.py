"""What happened in an audit, in a sentence for someone who must decide on a release."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from feint.evaluation.report import published, states, table_changes, transforms
from feint.report.section import Card, Figure

if TYPE_CHECKING:
    from feint.evaluation.result import Result

_FROM_OUTSIDE = {
    "scores": ", made from the model's scores alone,",
    "labels": ", made from the model's decisions alone,",
    "transfer": ", made on another model,",
}


def _changes(result: Result) -> str:
    """The threat as the subject of a sentence."""
    threat, size = result.threat, result.threat.size_text(result.threat.eps)
    if result.transforms is not None:
        noise = f", with crafted noise of up to {size}" * (not transforms.alone(result))
        return f"Everyday changes ({result.transforms.describe()}{noise})"
    if threat.relative:
        return f"Crafted noise {size} below the sound"
    if not threat.listed:
        return "Crafted changes within the given limits"
    if threat.whole:
        parts = "pixels" if "pixel" in threat.name else "values"
        return f"Crafted changes to at most {size} of an input's {parts}"
    if threat.box and math.isfinite(span := threat.high - threat.low):
        return (
            f"Crafted changes of up to {size} ({100 * threat.eps / span:.2g}% of a value's range)"
        )
    return f"Crafted changes of up to {size}" + f" in {threat.name.upper()}" * (not threat.box)


def _half_size(result: Result) -> str | None:
    """`Result.half_size` to two digits, rounded up so that it stays an upper bound."""
    if not (size := result.half_size):
        return None
    if not (result.threat.listed or result.threat.relative):  # each value has a limit of its own
        return f"{math.ceil(100 * size / result.threat.eps - 1e-4)}% of the limits"
    levels = 255 if "/" in result.threat.size_text(result.threat.eps) else 1
    step = 10.0 ** (math.floor(math.log10(size * levels)) - 1)
    rounded = float(f"{math.ceil(size * levels / step - 1e-4) * step:.2g}")
    return result.threat.size_text(rounded / levels)


def half_figure(result: Result) -> list[Figure]:
    """The size of change at which half of the inputs fall, if the result has one."""
    if (size := _half_size(result)) is None:
        return []
    detail = f"an upper bound, from a sample of {result.half_sample:,}; less may do"
    return [("Half fall at", size, detail)]


def _happened(result: Result) -> str:
    """How many inputs fell, and to what."""
    task, fooled, tried = result.task, int(result.fooled.sum()), int(result.tried.sum())
    if own := task.headline(result):
        return own
    inputs = f"{tried:,} {task.counted}" + " that it had right" * result.labelled
    if not tried:
        return f"The model had none of the {task.counted} right, so there was nothing to attack."
    if not result.radii_given and (median := result.median_size) is not None:
        size = f"{result.threat.size_text(median)} ({result.threat.name})"
        return f"A crafted change of at most {size} {task.harm(result)} on half of the {inputs}."
    subject = _changes(result) if result.radii_given else "Crafted changes of any size"
    if result.one_method and (method := result.settings["method"]):
        subject += f", made by {method['name']},"
    else:
        subject += _FROM_OUTSIDE.get(result.settings["knowledge"], "")
    count = "all" if fooled == tried else f"{fooled:,} of the" if fooled else "none of the"
    small = _half_size(result)
    half = f", and on about half of them at just {small}" if small else ""
    if tried == 1:
        return f"{subject} {task.harm(result)} on {'this' if fooled else 'no'} input."
    return f"{subject} {task.harm(result)} on {count} {inputs}{half}."


def _inconclusive(result: Result) -> str:
    if result.interrupted:
        return "the run did not finish"
    if result.cut_short or result.constant:
        return "the model or its data seems to be set up wrongly, so no figure here can be trusted"
    if result.proving and result.fail_under is not None:
        return f"too few {result.task.unit} are proved robust for a pass"
    if result.one_method:
        return "one method is not enough for a pass"
    return "the search cannot vouch for the inputs that it did not break"


def _gate(result: Result) -> str:
    """A pass or a fail, with its reason."""
    counts, among = result.counts, f"of {result.total:,} {result.task.unit}"
    robust = f"{int(counts.robust.sum()):,} {among} are robust"
    if result.verdict == "fail":
        reasons = [f"{robust}, under the {result.fail_under:g}% required"] if result.missed else []
        reasons += ["the scan for tampering raised an alarm"] * result.alarmed
        return f"Fail: {'; '.join(reasons)}."
    if result.proving:
        robust = f"{int(counts.proved.sum()):,} {among} are proved robust"
    elif result.unsettled.any():
        robust = f"{int(counts.settled.sum()):,} {among} are settled as robust"
    undecided = result.tampering is not None and result.tampering.scan.doubt is not None
    scan = " The scan for tampering could not decide." * undecided
    return f"Pass: {robust}, which meets the {result.fail_under:g}% required.{scan}"


def verdict(result: Result, cards: list[Card]) -> str:
    """The report's first sentence."""
    if result.verdict == "inconclusive":
        return f"Inconclusive: {_inconclusive(result)}."
    if result.verdict != "measured":
        return _gate(result)
    if len(result) == 1 and not result.task.headline(result):
        if result.changes and result.fooled.all():
            return f"Fooled: {table_changes.sentence(result, 0, table_changes.NAMED)}."
        if cards:
            before, _, after = (panel.label for panel in cards[0][1])
            return f"Fooled: {before} became {after}."
    return _happened(result)


def context(result: Result) -> str:
    """What the first sentence leaves out: its cause, and whether such a result is usual."""
    if result.verdict == "inconclusive":
        return " ".join(states.why_inconclusive(result))
    if result.alarmed:
        return (
            "Part of the model stays silent on this data, yet can force an answer when it fires, "
            "as a planted backdoor does. Missing weights or normalisation can raise an alarm too."
        )
    parts = [_happened(result)] * (result.verdict != "measured")
    if result.proving and result.radii_given and result.proved.any():
        parts.append(f"With proofs, the true robust share is {states.bracket(result)}.")
    return " ".join(filter(None, [*parts, published.comparison(result)]))
