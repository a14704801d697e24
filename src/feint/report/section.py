"""One part of a report, in a form that both the terminal and the page can show."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal, NamedTuple

if TYPE_CHECKING:
    from torch import Tensor

Verdict = Literal["measured", "pass", "fail", "inconclusive"]


class Panel(NamedTuple):
    """An input to draw, the values that stand for black and white, and its captions."""

    values: Tensor
    low: float
    high: float
    caption: str
    label: str
    tone: Verdict = "measured"
    #: What the gallery can be filtered by.
    tag: str = ""
    #: For a clip, its rate.
    rate: int | None = None
    #: Boxes to draw on it: left, top, right and bottom from 0 to 1, and a caption.
    boxes: Sequence[tuple[float, float, float, float, str]] = ()


#: A main number: its name, the number and its detail.
Figure = tuple[str, str, str]
#: A title, and a row of panels.
Card = tuple[str, list[Panel]]
Line = tuple[Sequence[float], Sequence[float]]


@dataclass
class Plot:
    """Named lines, and named sets of points, each as its x and its y values."""

    x_label: str
    y_label: str
    lines: Mapping[str, Line]
    points: Mapping[str, Line] = field(default_factory=dict)
    x_scale: str = "linear"
    title: str = ""
    #: If given, it is a small plot of percentages, and these name the x values 0, 1, 2 and so on.
    ticks: Sequence[str] = ()


@dataclass
class Section:
    """Everything in it is plain text, never markup."""

    title: str
    tone: Verdict
    verdict: str
    figures: list[Figure] = field(default_factory=list)
    lines: list[tuple[str, str]] = field(default_factory=list)
    #: A row of headings, then the rows.
    table: list[list[str]] = field(default_factory=list)
    note: str = ""
    #: The verdict and its counts in fixed words, which head the page if this section is the first.
    summary: str = ""
    #: What to do next, and what this result does not speak for.
    advice: str = ""
    untested: list[str] = field(default_factory=list)
    #: Pictures, which only the page shows: plots, a heading, then titled rows of panels.
    plots: list[Plot] = field(default_factory=list)
    gallery: str = ""
    cards: list[Card] = field(default_factory=list)
    #: Whether the verdict is usual for such a model, or what it means.
    context: str = ""
    #: The commands, or Python calls, that carry out the advice: each one's purpose and its text.
    commands: list[tuple[str, str]] = field(default_factory=list)
    #: One example, which the page shows beside the advice.
    example: Card | None = None
    #: When the run was made, which heads the page if this section is the first.
    date: str = ""
    #: If given, the lines, plots, table and note are folded away under these words.
    fold: str = ""
    #: If the table's rows are questions with verdicts of their own, those verdicts.
    row_tones: list[Verdict] = field(default_factory=list)
