"""An audit's result, for a person to read."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from feint.data.several_inputs import separate
from feint.evaluation.report import (
    advice,
    checks,
    classes,
    curve,
    headline,
    states,
    table_changes,
    transforms,
)
from feint.report import dates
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
        figures.append(("Target reached", *share(result.fooled[result.tried])))
    return figures


def _saved(result: Result) -> str:
    floats = sum(name.endswith(".npy") for name in result.saved.values())
    text = f"{len(result.saved) - floats:,} in examples/, checked to fool the model once rounded"
    return text + f"; for {floats:,} no such file was found, so they are .npy arrays" * bool(floats)


def cards_of(result: Result) -> list[Card]:
    """The examples that the report shows as pictures. A table's are put in words instead."""
    return [] if result.changes else [_card(result, exhibit) for exhibit in result.gallery]


def _note(result: Result) -> str:
    """What kind of figure it is. Only survivors can make it too high."""
    note, settings = states.note(result), result.settings
    if states.any_survive(result) and result.one_method:
        note = _ONE_METHOD
    elif states.any_survive(result) and settings["knowledge"] != "white":
        note += _OUTSIDE
    rooms = " Rooms are simulated; nothing was played or recorded."
    return (note + rooms * bool(result.goal.get("rooms"))).strip()


def _lines(result: Result) -> list[tuple[str, str]]:
    settings, search = result.settings, result.search
    effort = "" if settings["method"] else f" at {settings['effort']} effort"
    passes, each = result.cost.passes, result.cost.passes / max(len(result), 1)
    cost = f"{result.cost.seconds:.1f} s on {settings['device']}, {passes:,} passes "
    cost += f"({each:,.0f} for each input),"
    lines = [
        *table_changes.lines(result),
        *states.lines(result),
        *_threat(result),
        *_inputs(result),
        ("Goal", _goal(result)),
        ("Attacker", _attacker(result)),
        ("Data", settings["data"]),
        ("Cost", f"{cost}{effort} with seed {settings['seed']}"),
        *[("Saved", _saved(result))] * bool(result.saved),
        *states.random_model(result),
    ]
    if search["gradients"] != "the model's own" and not transforms.alone(result):
        lines.append(("Gradients", search["gradients"]))
    if obstacle := search.get("no_gradients_because"):
        lines.append(("Not rebuilt", obstacle))
    return lines


def _first_screen(result: Result, cards: list[Card]) -> Section:
    """What happened, whether that is usual, and what to do next."""
    figures = [*_figures(result), *headline.half_figure(result)]
    sentence, commands = advice.advice(result)
    return Section(
        result.settings["model"],
        result.verdict,
        headline.verdict(result, cards),
        figures=figures if len(result) > 1 or not result.one_method else [],
        lines=_lines(result),
        note=_note(result),
        summary=states.summary(result),
        context=headline.context(result),
        advice=sentence,
        commands=commands,
        untested=checks.untested(result),
        date=dates.shown(result.date),
    )


def _gallery(result: Result, cards: list[Card]) -> list[Section]:
    verdict = f"{len(cards)} of the {len(result.examples):,} inputs that were fooled"
    verdict += ", with each change at full contrast."
    return [Section("Examples", "measured", verdict, cards=cards)] * bool(cards)


def _tampering(result: Result) -> list[Section]:
    """The scan, then the exposure if it was measured. Only an alarm has its details in view."""
    if result.tampering is None:
        return []
    scan = tampering.scan_section(result.tampering.scan, result.class_name, result.threat.bounds)
    scan.fold = "" if result.alarmed else "What was read"
    if result.tampering.exposure.share is None:
        return [scan]
    exposure = tampering.exposure_section(result.tampering.exposure)
    exposure.fold = "Each layer, and the theory"
    if not result.cut_short:
        fooled = percent(int(result.fooled.sum()), int(result.clean.sum()))
        exposure.lines.append(("Measured", f"the search fooled {fooled} of the correct inputs"))
    return [scan, exposure]


def sections(result: Result, brief: bool = False, cards: list[Card] | None = None) -> list[Section]:
    """The result's sections, each only if it has something to say. If `brief`, the terminal's.

    A result that was read from a folder has no gallery, so its `cards` can be given.
    """
    cards = cards_of(result) if cards is None else cards
    main, scanned = _first_screen(result, cards), _tampering(result)
    alarm = [scanned.pop(0)] if result.alarmed else []
    parts = [main, *alarm]
    has_curve = len(result.radii) > 1 or not result.radii_given
    if has_curve and len(result) > 1 and not result.cut_short:
        parts.append(curve.section(result))
    by_class = classes.sections(result) if result.task.has_classes else []
    if brief:
        main.cards = cards
        main.lines += tampering.in_brief(result.tampering) if result.tampering else []
        two_classes = bool(by_class) and len(result.labels.unique()) == 2
        return [*parts, *by_class * two_classes, *result.task.sections(result)]
    if alarm and alarm[0].cards:
        title, trigger = alarm[0].cards[0]
        main.example = f"An input that fires the suspect unit ({title})", trigger
    elif cards:
        (title, (before, change, *after)), *cards = cards
        main.example = title, [before, change._replace(caption="Change, magnified"), *after]
    parts += [*table_changes.sections(result), *_gallery(result, cards), *by_class]
    doubted = states.any_survive(result) and not (result.cut_short or result.constant)
    self_checks = [checks.section(result)] * (doubted and result.settings["method"] is None)
    return [*parts, *result.task.sections(result), *scanned, *self_checks]
