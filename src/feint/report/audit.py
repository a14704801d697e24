"""An audit's result, for a person to read."""

from __future__ import annotations

from torch import Tensor

from feint.core.result import Exhibit, Result, interval
from feint.report import tampering
from feint.report.section import Panel, Section

_UPPER_BOUND = (
    "Robust accuracy is an upper bound: no attack was found on those inputs, which does not prove "
    "that none exists."
)
_STABILITY = (
    "There are no labels, so this is stability: the share of inputs on which no change was found "
    "that alters the model's own answer. It is an upper bound, and says nothing of being right."
)


def percent(count: int, total: int) -> str:
    """A share that is never rounded to all or to nothing."""
    value = 100 * count / max(total, 1)
    return f"{min(max(value, 0.1), 99.9) if 0 < count < total else value:.1f}%"


def share(flags: Tensor) -> tuple[str, str]:
    """A share of the inputs, and its count and interval."""
    count, total = int(flags.sum()), len(flags)
    low, high = interval(count, total)
    return percent(count, total), f"{count:,} of {total:,}; 95% interval {low:.1%} to {high:.1%}"


def robust_share(result: Result) -> tuple[str, str]:
    """As `share`, but with no figure for a run that did not finish."""
    if not result.cut_short:
        return share(result.robust)
    robust, fooled, unfinished = (
        int(flags.sum()) for flags in (result.robust, result.fooled, result.unfinished)
    )
    return "not settled", f"{robust:,} withstood it, {fooled:,} fooled, {unfinished:,} unfinished"


def cost(result: Result) -> str:
    spent = result.cost
    return (
        f"{spent.seconds:.1f} s on {result.settings['device']}, {spent.passes:,} passes "
        f"({spent.passes / max(len(result), 1):,.0f} for each input)"
    )


def verdict(result: Result) -> str:
    """The verdict with its reason."""
    robust = f"{int(result.robust.sum()):,} of {len(result):,} inputs are robust"
    if result.verdict == "inconclusive":
        return " ".join(["Inconclusive.", *result.doubts])
    if result.verdict == "fail":
        reasons = [f"{robust}, under the {result.fail_under:g}% required"] if result.missed else []
        reasons += ["the scan for tampering raised an alarm"] * result.alarmed
        return f"Fail: {'; '.join(reasons)}."
    if result.verdict == "pass":
        return f"Pass: {robust}, which meets the {result.fail_under:g}% required."
    return "Measured; no threshold was set."


def _card(result: Result, exhibit: Exhibit) -> tuple[str, list[Panel]]:
    threat, row, change = result.threat, exhibit.row, exhibit.example - exhibit.original
    largest, size = max(float(change.abs().max()), 1e-30), float(threat.size(change[None]))
    label, answer = (result.class_name(int(c[row])) for c in (result.labels, result.answers))
    return result.files[row] if result.files else f"Input {int(result.indices[row])}", [
        Panel(exhibit.original, *threat.bounds, "Original", label, "pass"),
        Panel(change, -largest, largest, "Change", f"size {size:.3g}"),
        Panel(exhibit.example, *threat.bounds, "Result", answer, "fail"),
    ]


def sections(result: Result, brief: bool = False) -> list[Section]:
    """The search's section and those on tampering; if `brief`, a line on tampering instead."""
    settings, shown, found = result.settings, len(result.gallery), len(result.examples)
    main = Section(
        settings["model"],
        result.verdict,
        verdict(result),
        figures=[
            ("Clean accuracy", *share(result.clean)),
            ("Under random noise", *share(result.noisy)),
            ("Robust accuracy", *robust_share(result)),
        ],
        lines=[
            ("Threat", result.threat.describe()),
            ("Data", settings["data"]),
            (
                "Cost",
                f"{cost(result)}, at {settings['effort']} effort with seed {settings['seed']}",
            ),
        ],
        note=_UPPER_BOUND,
        gallery=f"Inputs that fool it: {shown} of {found:,}, with each change at full contrast",
        cards=[_card(result, exhibit) for exhibit in result.gallery],
    )
    if not result.labelled:
        main.figures = [main.figures[1], ("Stability", *robust_share(result))]
        main.note = _STABILITY
    if result.search["draws"] > 1:
        rule = f"its answer is the commonest of {result.search['draws']} fresh draws"
        main.lines.append(("Random model", rule))
    if result.search["gradients"] != "the model's own":
        main.lines.append(("Gradients", result.search["gradients"]))
    if result.tampering is None:
        return [main]
    scan = tampering.scan_section(result.tampering.scan, result.class_name, result.threat.bounds)
    if brief:
        main.lines.append(("Tampering", tampering.in_brief(result.tampering)))
        return [main, scan] if result.alarmed else [main]
    exposure = tampering.exposure_section(result.tampering.exposure)
    if not result.cut_short:
        fooled = percent(int(result.fooled.sum()), int(result.clean.sum()))
        exposure.lines.append(("Measured", f"the search fooled {fooled} of the correct inputs"))
    return [main, scan, exposure]
