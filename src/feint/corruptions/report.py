"""A stress test's report: the changes that hurt most, the whole table, then each change."""

from __future__ import annotations

from typing import TYPE_CHECKING

from feint.corruptions.record import MIDDLE, STRENGTHS
from feint.report.section import Card, Figure, Plot, Section
from feint.report.words import cost_text, percent, share
from feint.threats.transforms import CHANGES

if TYPE_CHECKING:
    from feint.corruptions.result import StressResult

#: The report opens with so many changes.
_WORST = 3
STRENGTH_NAMES = ("Mildest", "Mild", "Middle", "Strong", "Strongest")
_UNTESTED = (
    "The worst case within these strengths, and several changes at once: feint audit --change.",
    "Changes that are crafted to fool the model: feint audit.",
    "Real cameras and real weather, since these changes are simulated.",
)


def measure(result: StressResult) -> str:
    """What the result's shares are called."""
    return result.task.score_name if result.labelled else "Stability"


def in_sentence(name: str) -> str:
    """A change's title, as it stands in the middle of a sentence."""
    first, space, rest = CHANGES[name].title.partition(" ")
    return (first if first.isupper() or first == "Gaussian" else first.lower()) + space + rest


def _percents(result: StressResult, name: str) -> list[str]:
    return list(map(percent, *(counts.sum(0).tolist() for counts in result.counts(name))))


def _strength(result: StressResult, name: str, at: int) -> str:
    return CHANGES[name].text(result.strengths[name][at])


def _at(result: StressResult, name: str, at: int) -> str:
    return f"{_percents(result, name)[at]} at {_strength(result, name, at)}"


def _ten_points(result: StressResult, name: str) -> str | None:
    amount = result.costs_ten_points(name)
    return None if amount is None else CHANGES[name].text(amount)


def _harm(result: StressResult, name: str) -> str:
    """Follows the change's name in a sentence."""
    if result.costs_ten_points(name) == result.strengths[name][0]:  # and perhaps far sooner
        points = 100 * (result.clean_accuracy - result.accuracy[name][0])
        return f"costs {points:.0f} points even at {_strength(result, name, 0)}"
    if ten := _ten_points(result, name):
        return f"costs ten points or more at {ten}"
    return f"costs under ten points up to {_strength(result, name, -1)}"


def _figure(result: StressResult, name: str) -> Figure:
    detail = f"at {_strength(result, name, MIDDLE)}, the middle strength; {_harm(result, name)}"
    return CHANGES[name].title, _percents(result, name)[MIDDLE], detail


def _figures(result: StressResult) -> list[Figure]:
    figures = [_figure(result, name) for name in result.ranking[:_WORST]]
    clean = f"Clean {measure(result).lower()}", *share(result.clean, result.clean_total)
    return [*figures, *[clean] * result.labelled]


def _harms(result: StressResult) -> list[str]:
    """The changes that cost ten points at some strength, as clauses, the worst first."""
    harmful = [name for name in result.ranking if _ten_points(result, name)][:_WORST]
    return [f"{in_sentence(name)} {_harm(result, name)}" for name in harmful]


def _verdict(result: StressResult) -> tuple[str, str]:
    """The first sentence, and those that explain it."""
    if result.verdict == "inconclusive":
        return " ".join(["Inconclusive.", *result.doubts]), ""
    harms = "; ".join(_harms(result))
    found = f"What hurts most: {harms}." if harms else "No change costs ten points at any strength."
    name, weakest = measure(result).lower(), result.weakest
    strength = _strength(result, weakest, MIDDLE)
    lowest = f"the lowest {name} is {_percents(result, weakest)[MIDDLE]}"
    lowest += f", under {in_sentence(weakest)} ({strength})"
    if result.fail_under is None:
        return f"At the middle strength, {lowest}.", found
    others = [in_sentence(name) for name in result.missed if name != weakest]
    required = f"at the middle strength, {lowest}, and {result.fail_under:g}% is required"
    also = f"Also under it: {', '.join(others)}. " * bool(others)
    return f"{result.verdict.capitalize()}: {required}.", also + found


def _advice(result: StressResult) -> str:
    if result.verdict == "inconclusive" or not _ten_points(result, name := result.ranking[0]):
        return ""
    change = f"--change {name}={result.strengths[name][MIDDLE]:g}"
    advice = f"If {in_sentence(name)} can occur in use, add it to the training data"
    if result.task.patch_on == "pictures" and result.labelled:  # which alone can be hardened
        harden = f"For a PyTorch model, feint harden {change} does that"
        return f"{advice}. {harden}, and feint audit {change} finds the worst case."
    return f"{advice}."


def _lines(result: StressResult) -> list[tuple[str, str]]:
    settings, (height, width) = result.settings, result.sizes[0].tolist()
    size = f"lengths are for pictures of {height} × {width} pixels"
    if not (result.sizes == result.sizes[0]).all():
        size += ", as the first is; the others' are in proportion to their size"
    right, total = (counts[:, MIDDLE] for counts in result.counts(result.weakest))
    lowest, detail = share(right, total)
    lines = [
        ("Lowest at the middle", f"{lowest} under {in_sentence(result.weakest)} ({detail})"),
        ("Counts as wrong", result.goal["text"]),
        ("Strengths", size),
        ("Data", f"{settings['data']}; {len(result):,} tested"),
        ("Cost", f"{cost_text(result.cost)} on {settings['device']} with seed {settings['seed']}"),
    ]
    if len(result.strengths) < len(CHANGES):
        lines.append(("Changes", f"only {len(result.strengths)} of the {len(CHANGES)} were tried"))
    if any(CHANGES[name].geometric for name in result.strengths):
        lines.insert(3, ("Borders", f"{settings['fill']} fill where a picture is moved"))
    return lines + [("Random model", "the figures are those of a single call")] * settings["random"]


def _note(result: StressResult) -> str:
    note = (
        "The changes are simulated. Each picture gets one direction or pattern at random, so these "
        "are averages and not the worst case."
    )
    if result.labelled:
        return note
    return (
        f"{note} The figures are stability, which says nothing of being right: the share of "
        f"{result.task.scored} on which the model keeps its own answer."
    )


def _table(result: StressResult) -> list[list[str]]:
    rows = [["Change", *STRENGTH_NAMES]]
    for name in result.ranking:
        rows.append([CHANGES[name].title, *(_at(result, name, at) for at in range(STRENGTHS))])
    return rows


def summary(result: StressResult) -> str:
    """The verdict and all that it rests on, as the page's first line.

    These words are part of the format, since every later Feint derives them again to check a page.
    """
    right, total = (int(counts[:, MIDDLE].sum()) for counts in result.counts(result.weakest))
    parts = [
        f"Verdict: {result.verdict}",
        f"inputs: {len(result)}",
        f"clean: {int(result.clean.sum())} of {int(result.clean_total.sum())}",
        f"changes: {len(result.strengths)}",
        f"lowest at the middle strength: {right} of {total} ({result.weakest})",
        "no threshold" if result.fail_under is None else f"required: {result.fail_under:g}%",
    ]
    return " · ".join(parts)


def _change_section(result: StressResult, name: str, strip: Card | None) -> Section:
    change, shares = CHANGES[name], [result.clean_accuracy, *result.accuracy[name]]
    line = range(len(shares)), [100 * one for one in shares]
    unit, scale = ("percent", 100) if change.unit == "share" else (change.unit, 1)
    ticks = ["none", *(f"{scale * amount:.3g}" for amount in result.strengths[name])]
    plot = Plot(f"Strength ({unit})", measure(result), {change.title: line}, ticks=ticks)
    verdict = f"It {_harm(result, name)}, and leaves {_at(result, name, -1)}."
    return Section(change.title, "measured", verdict, plots=[plot], cards=[strip] if strip else [])


def sections(result: StressResult, brief: bool = False) -> list[Section]:
    """The result's sections. If `brief`, the first alone."""
    verdict, context = _verdict(result)
    main = Section(
        result.settings["model"],
        result.verdict,
        verdict,
        context=context,
        figures=_figures(result),
        lines=_lines(result),
        table=_table(result),
        note=_note(result),
        summary=summary(result),
        advice=_advice(result),
        untested=list(_UNTESTED),
    )
    if brief:
        return [main]
    strips = dict(zip(result.strengths, result.strips, strict=False))
    return [main, *(_change_section(result, name, strips.get(name)) for name in result.ranking)]
