"""An audit's everyday changes, in words."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from feint.evaluation.result import Result


def alone(result: Result) -> bool:
    """Whether the threat is everyday changes with no noise on top."""
    return result.transforms is not None and not result.threat.eps


def limits(result: Result) -> str:
    """The limits as they are typed, such as `rotate=10,shift=2`; and any fill but black."""
    if (changes := result.transforms) is None:
        return "none"
    typed = ",".join(f"{name}={limit:.6g}" for name, limit in changes.limits)
    return typed + f" with {changes.fill} fill" * (changes.fill != "black")


def summary(result: Result) -> list[str]:
    """The changes' part of a page's first line, whose words are fixed."""
    return [] if result.transforms is None else [f"changes: {limits(result)}"]


def lines(result: Result) -> list[tuple[str, str]]:
    """The threat, and how finely it was searched."""
    assert result.transforms is not None
    threat = result.transforms.describe()
    if not alone(result):
        threat += f"; then, on top of that, {result.threat.describe()}"
    return [("Threat", threat), ("Search", result.search.get("fineness", ""))]


def caption(result: Result, row: int) -> str:
    """How the example of this row was made, such as "rotated by 7.5°, then noise of size 2/255"."""
    assert result.transforms is not None
    parameters = list(result.parameters[int(result.indices[row])].values())
    changed = parameters != result.transforms.identity.tolist()
    size = float(result.sizes[row])
    parts = [result.transforms.text(parameters)] * (changed or not size)
    return ", then ".join(parts + [f"noise of size {result.threat.size_text(size)}"] * bool(size))


def untested(result: Result) -> list[str]:
    """What an audit of everyday changes says nothing about."""
    if (changes := result.transforms) is None:
        return []
    noise = "crafted noise (--eps)" if alone(result) else "other norms"
    return [
        f"Larger changes, or other kinds: the other everyday ones, {noise}, patches.",
        "A real camera, lens or light: the changes are simulated.",
        *["Other patterns of noise or fog than the one that each picture got."] * changes.random,
    ]
