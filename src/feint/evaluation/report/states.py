"""How far a result's robust inputs are proved, withstood or unsettled, in words."""

from __future__ import annotations

from typing import TYPE_CHECKING

from feint.evaluation.report import transforms
from feint.report.words import percent
from feint.runs.threats import threat_record

if TYPE_CHECKING:
    from feint.evaluation.result import Result

_ONE_METHOD = "One method can miss a threshold but not pass one; run feint audit."


def counts(result: Result) -> dict[str, int]:
    """How many of the robust inputs, or pixels, are in each state."""
    _, _, robust, settled, proved = (int(column.sum()) for column in result.counts)
    return {"proved": proved, "withstood": settled - proved, "unsettled": robust - settled}


def lines(result: Result) -> list[tuple[str, str]]:
    """What a longer search may find; and the states, if any input is proved or unsettled."""
    found = []
    if (left := result.remaining) is not None and not result.robust.equal(result.proved):
        points = f"{100 * left / len(result):.2g} points"
        more = f"up to {left:,} more input{'s' * (left > 1)} ({points})"
        found.append(("A longer search", f"may break {more}" if left else "should break no more"))
    if result.counts.proved.any() or result.unsettled.any():
        text = ", ".join(f"{count:,} {name}" for name, count in counts(result).items() if count)
        found.append(("Survivors" if result.task.unit == "inputs" else "Right pixels", text))
    if obstacle := result.search.get("no_proofs_because"):
        found.append(("Proofs", f"none, because {obstacle}"))
    return found


def robust_range(result: Result) -> tuple[str, str]:
    """The share of the inputs that are settled, and the share that are robust."""
    settled, robust = int(result.counts.settled.sum()), int(result.counts.robust.sum())
    return percent(settled, result.total), percent(robust, result.total)


def bracket(result: Result) -> str:
    """Both ends of the true figure, for an audit with proofs."""
    proved, robust = result.counts.proved, result.counts.robust
    low, high = (percent(int(counts.sum()), result.total) for counts in (proved, robust))
    return f"exactly {high}" if robust.equal(proved) else f"between {low} and {high}"


def _why_unproved(result: Result) -> str:
    if obstacle := result.search.get("no_proofs_because"):
        return f"Nothing was proved, because {obstacle}. Leave out --prove to judge by the search."
    more = "a smaller --eps" if result.settings["effort"] == "thorough" else "--effort thorough"
    return f"To prove more, try {more}, or train with feint harden --recipe provable."


def why_inconclusive(result: Result) -> list[str]:
    """Both ends of the figure where it has any, the cause, and what would settle it."""
    if (
        result.proving
        and result.fail_under is not None
        and not (result.cut_short or result.constant)
    ):
        needed = f"The true figure is {bracket(result)}, and {result.fail_under:g}% must be proved."
        return [needed, _why_unproved(result), *result.doubts]
    if result.cut_short or result.constant or not result.unsettled.any():
        return result.doubts or [_ONE_METHOD]
    needed = "" if result.fail_under is None else f", and {result.fail_under:g}% is required"
    both = "{} of the {unit} are proved or withstood the search, and at most {} are robust"
    bounds = f"{both.format(*robust_range(result), unit=result.task.unit)}{needed}."
    return [bounds, *result.doubts, *[_ONE_METHOD] * result.one_method]


def _pixel_note(result: Result) -> str:
    counts = result.counts
    if result.cut_short or not (counts.proved.any() or counts.robust.equal(counts.proved)):
        return "an upper bound: a better change to a picture may make more of its pixels wrong"
    if counts.robust.equal(counts.proved):
        return "exact, not just an upper bound: each pixel is wrong under attack, or proved"
    return (
        f"{bracket(result)}: the proved pixels withstand every change, and the search found no one "
        "change to each picture that makes all of the others wrong"
    )


def any_survive(result: Result) -> bool:
    """Whether anything counts as robust at any radius, so that a better search could matter."""
    at_smallest = result.counts_at(result.radii[0])[0] if result.radii else result.counts.robust
    return bool(at_smallest[~result.exempt].any()) or not result.radii_given


def note(result: Result) -> str:
    """What kind of figure the robust share is. A share of zero needs no caveat."""
    kind = "an upper bound: finding no attack on an input does not prove that none exists"
    if result.task.unit == "pixels":
        kind = _pixel_note(result)
    elif result.search["draws"] > 1 and result.format > 1:
        kind = "an estimate for a single call, which a stronger attack could lower"
    elif result.radii_given and not result.cut_short and result.robust.equal(result.proved):
        where = " at the largest radius" * (len(result.radii) > 1)
        kind = f"exact{where}, not just an upper bound: each input is wrong, fooled or proved"
    elif result.proving and result.proved_radii.any() and not result.cut_short:
        kind = (
            "at least the proved share, where no allowed change fools the model, and at most the "
            "share on which no attack was found"
        )
    survive = any_survive(result)
    if result.labelled:
        return f"Robust accuracy is {kind}." * survive
    return (
        "There are no labels, so this is stability, which says nothing of being right: the share "
        f"of {result.task.unit} on which the model keeps its own answer."
    ) + f" It is {kind}." * survive


def random_model(result: Result) -> list[tuple[str, str]]:
    """A line on how the model was judged, if it is random."""
    draws, rule = result.search["draws"], "the figures are those of a single call, as deployed"
    if result.format == 1:
        rule = f"its answer is the commonest of {draws} fresh draws"
    return [("Random model", rule)] * (draws > 1)


def summary(result: Result) -> str:
    """The verdict and all that it rests on, as the page's first line.

    These words are part of format 2, since every later Feint derives them again to check a page.
    """
    threat = threat_record(result.threat)
    alarms = "no scan" if result.tampering is None else f"scan: {result.tampering.scan.verdict}"
    parts = [
        f"Verdict: {result.verdict}",
        f"inputs: {len(result)}",
        *[f"pixels: {result.total}"] * (result.task.unit == "pixels"),
        f"clean: {int(result.counts.clean.sum())}",
        *(f"{name}: {count}" for name, count in counts(result).items()),
        "no threshold" if result.fail_under is None else f"required: {result.fail_under:g}%",
        f"threat: {threat['kind']} {threat['eps']:.6g}",
        *transforms.summary(result),
        alarms,
        *["proofs only"] * result.proving,
    ]
    return " · ".join(parts)
