"""An audit's result, for a person to read."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from feint.data.several_inputs import separate
from feint.evaluation.report import changes, checks, classes, curve, states, transforms
from feint.report.section import Card, Figure, Panel, Section
from feint.report.words import percent, share
from feint.stealth import report as tampering

if TYPE_CHECKING:
    from feint.evaluation.result import Exhibit, Result

_ONE_METHOD = (
    "One method is not an audit: a stronger search may fool many more inputs. Use feint audit to "
    "sign a model off."
)
_OUTSIDE = " An attacker who knows more, or asks more often, may do far better."
_KNOWLEDGE = {
    "white": "the whole model, weights included",
    "scores": "only the model's scores",
    "labels": "only the model's decisions",
    "transfer": "only another model, on which the examples are made",
}


def _robust_share(result: Result) -> tuple[str, str]:
    """The robust share and its detail: a range if inconclusive, and no figure if cut short."""
    if not result.cut_short:
        figure, detail = share(result.counts.robust, result.counts.total)
        if result.verdict == "inconclusive" and result.unsettled.any():
            return "{} to {}".format(*states.robust_range(result)), f"at most {detail}"
        return figure, detail
    counts = (int(flags.sum()) for flags in (result.robust, result.fooled, result.unfinished))
    return "not settled", "{:,} survived, {:,} fooled, {:,} unfinished".format(*counts)


def _verdict(result: Result, cards: list[Card]) -> str:
    """The verdict with its reason."""
    counts, among = result.counts, f"of {result.total:,} {result.task.unit}"
    robust = f"{int(counts.robust.sum()):,} {among} are robust"
    if result.verdict == "inconclusive":
        return " ".join(["Inconclusive.", *states.why_inconclusive(result)])
    if result.verdict == "fail":
        reasons = [f"{robust}, under the {result.fail_under:g}% required"] if result.missed else []
        reasons += ["the scan for tampering raised an alarm"] * result.alarmed
        return f"Fail: {'; '.join(reasons)}."
    if result.verdict == "pass":
        undecided = result.tampering is not None and result.tampering.scan.doubt is not None
        scan = " The scan for tampering could not decide." * undecided
        if result.proving:
            robust = f"{int(counts.proved.sum()):,} {among} are proved robust"
        elif result.unsettled.any():
            robust = f"{int(counts.settled.sum()):,} {among} are settled as robust"
        return f"Pass: {robust}, which meets the {result.fail_under:g}% required.{scan}"
    if headline := result.task.headline(result):
        return headline
    if len(result) == 1 and result.changes and result.fooled.all():
        return f"Fooled: {changes.sentence(result, 0, changes.NAMED)}."
    if len(result) == 1 and cards:
        before, _, after = (panel.label for panel in cards[0][1])
        return f"Fooled: {before} became {after}."
    if result.one_method and (method := result.settings["method"]):
        tried, name = int((result.clean & ~result.exempt).sum()), method["name"]
        return f"{name} fooled {int(result.fooled.sum()):,} of the {tried:,} inputs that it tried."
    if result.proving and result.radii_given and result.proved.any():
        return f"Measured: the true figure is {states.bracket(result)}. No threshold was set."
    return "Measured; no threshold was set."


def panels(
    name: Callable[[Any], str], exhibit: Exhibit, bounds: tuple[float, float]
) -> list[Panel]:
    """An input and its example, with the model's answers: classes, quantities, text or boxes."""
    sides = [
        (Panel(exhibit.original, *bounds, "Original", "", "pass"), "was"),
        (Panel(exhibit.example, *bounds, "Result", "", "fail"), "turned into"),
    ]
    shown = []
    for (panel, verb), said, sure in zip(sides, exhibit.said, exhibit.confidences, strict=True):
        if isinstance(said, dict):
            boxes: Any = [(*box, f"{name(int(at))} {p:.0%}") for *box, at, p in said["boxes"]]
            shown.append(panel._replace(label=f"{len(boxes)} found", boxes=boxes))
        else:
            label = (name(said) or "(nothing)") + ("" if sure is None else f" ({sure:.1%})")
            tag = f"{verb} {name(said)}" if isinstance(said, int) else ""
            shown.append(panel._replace(label=label, tag=tag))
    return shown


def _card(result: Result, exhibit: Exhibit) -> Card:
    threat, row = result.threat, exhibit.row
    size = threat.size_text(float(threat.measured(exhibit.original[None], exhibit.example[None])))
    label = f"size {size}" if result.transforms is None else transforms.caption(result, row)
    title = result.files[row] if result.files else f"Input {int(result.indices[row])}"
    bounds, layout = threat.bounds, result.settings["loading"].get("inputs")
    if layout and len(layout["free"]) > 1:
        exhibit, words = _largest_input(exhibit, dict(layout["free"]))
        low, high = map(float, torch.stack([exhibit.original, exhibit.example]).aminmax())
        title, bounds = f"{title}: {words}", (min(0.0, low), max(1.0, high))
    change = (exhibit.example - exhibit.original).nan_to_num()
    largest = max(float(change.abs().max()), 1e-30)
    own = result.task.panels(result, exhibit)
    before, after, *more = own or panels(result.class_name, exhibit, bounds)
    change = change[: len(before.values)]  # the channels that are shown
    between = Panel(change, -largest, largest, "Change", label)
    return title, [one._replace(rate=result.rate) for one in (before, between, after, *more)]


def _largest_input(exhibit: Exhibit, shapes: dict[str, list[int]]) -> tuple[Exhibit, str]:
    """Of several inputs that change, the largest to be drawn, and the others' changes in words."""
    pairs = separate(torch.stack([exhibit.original, exhibit.example]).nan_to_num(), shapes)
    words = [drawn := max(pairs, key=lambda name: pairs[name].numel())]
    original, example = pairs.pop(drawn)
    for name, (before, after) in pairs.items():
        if before.numel() == 1:
            words.append(f"{name} {float(before):.4g} → {float(after):.4g}")
        else:
            words.append(f"{name} moved by up to {float((after - before).abs().max()):.4g}")
    return exhibit._replace(original=original, example=example), "; ".join(words)


def _threat(result: Result) -> list[tuple[str, str]]:
    if result.transforms is not None:
        return transforms.lines(result)
    return [("Threat", result.threat.describe() if result.radii_given else "no limit on a change")]


def _inputs(result: Result) -> list[tuple[str, str]]:
    """For a model of several inputs, which of them may change."""
    if not (layout := result.settings["loading"].get("inputs")):
        return []
    free, held = ", ".join(name for name, _ in layout["free"]), ", ".join(layout["held"])
    return [("Inputs", f"{free} may change" + f"; held: {held}" * bool(held))]


def _goal(result: Result) -> str:
    exempt = int(result.exempt.sum())
    more = f"; {exempt:,} inputs are of that class already, and count as robust"
    return result.goal["text"] + more * bool(exempt)


def _attacker(result: Result) -> str:
    method, knows = result.settings["method"], _KNOWLEDGE[result.settings["knowledge"]]
    if method is None:
        return f"knows {knows}"
    if method["name"] == "surrogate":
        knows = "only the model's decisions, from which it trains another model"
    given = [f"{key.replace('_', ' ')} {value}" for key, value in list(method.items())[1:] if value]
    return f"knows {knows}; uses {method['name']}" + f" ({', '.join(given)})" * bool(given)


def _figures(result: Result) -> list[Figure]:
    if own := result.task.figures(result, _robust_share(result)):
        return own
    figures = [("Clean accuracy", *share(result.clean))] if result.labelled else []
    if not result.radii_given:
        median, text = result.median_size, result.threat.size_text
        size = "not settled" if result.cut_short else "none" if median is None else text(median)
        return [*figures, ("Median smallest change", size, f"in {result.threat.name}")]
    if result.settings["noise"]:
        chance = "random noise" if result.transforms is None else "a random change"
        figures.append((f"Under {chance}", *share(result.noisy)))
    name = "Robust accuracy" if result.labelled else "Stability"
    if result.one_method:
        name = f"{'Accuracy' if result.labelled else name} under attack"
    figures.append((name, *_robust_share(result)))
    if result.proving and not result.cut_short:
        figures.append(("Proved", *share(result.proved)))
    if result.goal.get("target") is not None and not result.cut_short:
        figures.append(("Target reached", *share(result.fooled[result.clean & ~result.exempt])))
    return figures


def _saved(result: Result) -> str:
    floats = sum(name.endswith(".npy") for name in result.saved.values())
    text = f"{len(result.saved) - floats:,} in examples/, checked to fool the model once rounded"
    return text + f"; for {floats:,} no such file was found, so they are .npy arrays" * bool(floats)


def cards_of(result: Result) -> list[Card]:
    """The examples that the report shows as pictures. A table's are put in words instead."""
    return [] if result.changes else [_card(result, exhibit) for exhibit in result.gallery]


def sections(result: Result, brief: bool = False, cards: list[Card] | None = None) -> list[Section]:
    """The result's sections. If `brief`, those for the terminal.

    A result that was read from a folder has no gallery, so its `cards` can be given.
    """
    cards = cards_of(result) if cards is None else cards
    settings, shown, found = result.settings, len(cards), len(result.examples)
    effort = "" if settings["method"] else f" at {settings['effort']} effort"
    passes, each = result.cost.passes, result.cost.passes / max(len(result), 1)
    cost = f"{result.cost.seconds:.1f} s on {settings['device']}, {passes:,} passes "
    cost += f"({each:,.0f} for each input),"
    main = Section(
        settings["model"],
        result.verdict,
        _verdict(result, cards),
        figures=_figures(result) if len(result) > 1 or not result.one_method else [],
        lines=[
            *states.lines(result),
            *changes.lines(result),
            *_threat(result),
            *_inputs(result),
            ("Goal", _goal(result)),
            ("Attacker", _attacker(result)),
            ("Data", settings["data"]),
            ("Cost", f"{cost}{effort} with seed {settings['seed']}"),
        ],
        note=states.note(result),
        summary=states.summary(result),
        advice=checks.advice(result),
        untested=checks.untested(result),
    )
    gallery = Section(
        "Examples",
        "measured",
        f"{shown} of the {found:,} inputs that were fooled, with each change at full contrast.",
        cards=cards,
    )
    if result.one_method:
        main.note = _ONE_METHOD
    elif settings["knowledge"] != "white":
        main.note += _OUTSIDE
    if result.goal.get("rooms"):
        main.note += " Rooms are simulated; nothing was played or recorded."
    if result.saved:
        main.lines.append(("Saved", _saved(result)))
    parts = [main]
    has_curve = len(result.radii) > 1 or not result.radii_given
    if has_curve and len(result) > 1 and not result.cut_short:
        parts.append(curve.section(result))
    if result.task.has_classes and (not brief or len(result.labels.unique()) == 2):
        parts += classes.sections(result)
    parts += result.task.sections(result)
    if brief:
        main.cards = gallery.cards
    else:
        parts += [*changes.sections(result), *[gallery] * bool(shown)]
        parts += [checks.section(result)] * (settings["method"] is None)
    main.lines += states.random_model(result)
    if result.search["gradients"] != "the model's own" and not transforms.alone(result):
        main.lines.append(("Gradients", result.search["gradients"]))
    if obstacle := result.search.get("no_gradients_because"):
        main.lines.append(("Not rebuilt", obstacle))
    if result.tampering is None:
        return parts
    scan = tampering.scan_section(result.tampering.scan, result.class_name, result.threat.bounds)
    if brief:
        main.lines.append(("Tampering", tampering.in_brief(result.tampering)))
        return [*parts, scan] if result.alarmed else parts
    exposure = tampering.exposure_section(result.tampering.exposure)
    if not result.cut_short:
        fooled = percent(int(result.fooled.sum()), int(result.clean.sum()))
        exposure.lines.append(("Measured", f"the search fooled {fooled} of the correct inputs"))
    return [*parts, scan, exposure]
