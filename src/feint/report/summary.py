"""A result in a few lines that a person can read."""

from __future__ import annotations

from torch import Tensor

from feint.core.result import Result, interval

UPPER_BOUND = (
    "Robust accuracy is an upper bound: no attack was found on those inputs, which does not prove "
    "that none exists."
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
        return f"Fail: {robust}, under the {result.fail_under:g}% required."
    if result.verdict == "pass":
        return f"Pass: {robust}, which meets the {result.fail_under:g}% required."
    return "Measured; no threshold was set."


def lines(result: Result) -> list[tuple[str, str]]:
    """Headings and their text."""
    return [
        ("Model", result.settings["model"]),
        ("Threat", result.threat.describe()),
        ("Clean accuracy", "{} ({})".format(*share(result.clean))),
        ("Robust accuracy", "{} ({})".format(*robust_share(result))),
        ("Cost", cost(result)),
        ("Verdict", verdict(result)),
    ]
