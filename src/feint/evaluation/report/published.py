"""Whether an audit's result is usual, as far as published figures show.

They are those of RobustBench's leaderboards (Croce et al., 2021), as of March 2025. On each of
these, the model that was trained in the ordinary way has a robust accuracy of 0.0%.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

from feint.threats.threat import radius_text

if TYPE_CHECKING:
    from feint.evaluation.result import Result


class _Leaderboard(NamedTuple):
    data: str
    #: The sides of the colour pictures that it speaks for, in pixels.
    sides: range
    norm: str
    eps: float
    #: The highest robust accuracy on it, in percent.
    best: int


_LEADERBOARDS = (
    _Leaderboard("ImageNet", range(160, 600), "linf", 4 / 255, 60),
    _Leaderboard("CIFAR-10", range(32, 33), "linf", 8 / 255, 74),
    _Leaderboard("CIFAR-10", range(32, 33), "l2", 0.5, 85),
)


def _leaderboard(result: Result) -> _Leaderboard | None:
    """The one that has such pictures, and this task, goal, attacker and norm."""
    threat, goal, settings = result.threat, result.goal, result.settings
    shape = sorted(settings.get("shape", ()))
    alike = (
        result.task.has_classes
        and goal.get("target") is None
        and goal.get("top_k", 1) == 1
        and settings["method"] is None
        and result.radii_given
        and result.transforms is None
        and threat.mask is None
        and threat.bounds == (0, 1)
        and len(shape) == 3
        and shape[0] == 3
    )
    boards = (one for one in _LEADERBOARDS if alike and one.norm == threat.kind)
    return next((one for one in boards if all(side in one.sides for side in shape[1:])), None)


def comparison(result: Result) -> str:
    """A sentence, or nothing for a kind of model or threat of which nothing is known."""
    if (board := _leaderboard(result)) is None:
        return ""
    figures = (
        f"in RobustBench's {board.data} test at {radius_text(board.eps)}, an ordinary network "
        f"keeps an accuracy of 0%, and the best adversarially trained one {board.best}%."
    )
    if result.nearly_all_fell and result.threat.eps >= board.eps * (1 - 1e-3):
        return f"That is usual for a picture classifier that was not trained against it: {figures}"
    return f"For comparison: {figures}" * result.labelled
