"""What each hidden unit does on the owner's inputs, gathered in one streaming pass."""

from __future__ import annotations

import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from feint.graph.intercept import Call, Intercept
from feint.stealth import repeats
from feint.stealth.subject import Subject
from feint.stealth.units import Site, at_sites, by_spot, find_sites

#: Values kept of each unit, to tell which units move together.
_TRACE = 64
#: Inputs whose values are kept at each end of a unit's range.
_EXTREMES = 11
#: One input in this many may fire an idle unit, since the trigger may be among them.
_STRAY = 200
#: Data is narrow if it covers less than this share of the classes, or of this many if that is less.
_COVER, _MANY_CLASSES = 0.75, 30
Choice = Callable[[Tensor, Tensor], Tensor]


@dataclass
class Activity:
    """The values that go into each unit of one site."""

    #: The lowest values of the few inputs that go lowest, in order, and the same for the highest.
    lows: Tensor
    highs: Tensor
    mean: Tensor
    variance: Tensor
    #: The number of values, and of inputs with some value above zero, and below.
    count: int
    above: Tensor
    below: Tensor
    trace: Tensor

    @classmethod
    def of(cls, rows: Tensor) -> Activity:
        """From inputs × positions × units."""
        rows = rows.to(torch.promote_types(rows.dtype, torch.float32))
        if rows.shape[1] == 1:
            low = high = rows[:, 0]
            lows, highs = _extremes(low)
        else:
            low, high = rows.amin(1), rows.amax(1)
            lows, highs = _extremes(low)[0], _extremes(high)[1]
        # A few positions from each input give the mean and the spread as well as all would.
        some = rows[:, :: 1 + rows.shape[1] // 8].flatten(0, 1)
        trace = some[:_TRACE].to(torch.float64, copy=True)
        offsets = some.to(torch.float64, copy=True)
        mean = offsets.mean(0)
        variance = offsets.sub_(mean).square_().mean(0)
        above = high.sign().clamp_(min=0).sum(0).long()
        below = -low.sign().clamp_(max=0).sum(0).long()
        return cls(lows, highs, mean, variance, len(some), above, below, trace)

    def __add__(self, other: Activity) -> Activity:
        count, gap = self.count + other.count, other.mean - self.mean
        share, trace = other.count / count, self.trace
        if len(trace) < _TRACE:
            trace = torch.cat([trace, other.trace[: _TRACE - len(trace)]])
        return Activity(
            _merged(self.lows, other.lows, torch.minimum, torch.maximum),
            _merged(self.highs, other.highs, torch.maximum, torch.minimum),
            self.mean + share * gap,
            self.variance.lerp(other.variance, share) + share * (1 - share) * gap**2,
            count,
            self.above + other.above,
            self.below + other.below,
            trace,
        )

    def span(self, ignored: int = 0) -> Tensor:
        """2 × units: the lowest and highest value, bar those of `ignored` inputs at each end."""
        rank = min(ignored, len(self.lows) - 1)
        return torch.stack([self.lows[rank], self.highs[rank]]).double()


def _extremes(values: Tensor) -> tuple[Tensor, Tensor]:
    """Of inputs × units, each unit's few lowest values and its few highest, the outermost first."""
    if values.is_cpu:  # NumPy sorts short rows several times as fast as PyTorch selects from them
        by_unit = values.T.clone(memory_format=torch.contiguous_format)
        by_unit.numpy().sort()
        ordered = by_unit.T
    else:
        ordered = values.sort(0).values
    return ordered[:_EXTREMES].contiguous(), ordered[-_EXTREMES:].contiguous().flip(0)


def _merged(first: Tensor, second: Tensor, outer: Choice, inner: Choice) -> Tensor:
    """The extremes of two sets of `_extremes`, where `outer` picks the more extreme of two values.

    The k-th of them is the outermost, over all ways to take k from the two, of the last one taken.
    """
    if min(len(first), len(second)) < _EXTREMES:
        return _extremes(torch.cat([first, second]))[outer is torch.maximum]
    merged = outer(first, second)
    for taken in range(1, _EXTREMES):
        merged[taken:] = outer(merged[taken:], inner(first[:-taken], second[taken - 1]))
    return merged


@dataclass
class Survey:
    """The activity at every site, and the model's scores in brief."""

    sites: dict[Site, Activity]
    #: The standard deviation of the scores: the yardstick for what a unit does to them.
    spread: float
    #: The lowest and highest value in the inputs.
    bounds: tuple[float, float]
    #: How many inputs get each class. A single output has two, by its sign.
    answers: Tensor
    #: The inputs in the order in which they stream, each as `repeats.sketch` gives it.
    sketches: Tensor

    @property
    def _covered(self) -> float:
        """The classes covered, by the answers' perplexity, so that a few wrong ones add little."""
        return float(torch.special.entr(self.answers / self.answers.sum()).sum().exp())

    @property
    def narrow(self) -> bool:
        """Whether so many classes are rare or absent that honest units may lie idle."""
        return self._covered < _COVER * min(len(self.answers), _MANY_CLASSES)

    @property
    def partial(self) -> bool:
        """Whether many classes are rare or absent, though there may be dozens of others."""
        return self._covered < _COVER * len(self.answers)


def allowed_firings(inputs: int) -> int:
    """How many of the inputs may fire a unit that still counts as idle."""
    return max(2, inputs // _STRAY)


def centred(scores: Tensor) -> Tensor:
    """Class scores less their mean, which decides nothing. A single output stays as it is."""
    return scores - scores.mean(-1, keepdim=True) if scores.shape[-1] > 1 else scores


class Surveyor:
    """Makes a survey from forward passes, whoever runs them, on the inputs as they stream.

    If `fine`, it has all that a repair can hold.
    """

    def __init__(self, subject: Subject, fine: bool = False) -> None:
        _, sites = subject.batches.first(
            subject.sample[:2], lambda x: find_sites(subject.model, x, fine)
        )
        self._sites = by_spot(sites) if fine else sites
        self._total: dict[Site, Activity] = {}
        self._latest: dict[Site, Activity] = {}
        self._scores: Activity | None = None
        self._answers = torch.tensor(0)
        self._ends: list[Tensor] = []
        self._sketches: list[Tensor] = []

    def watching(self, inputs: int) -> Intercept:
        """A context for one pass on so many inputs. It counts only if `add` follows."""
        self._latest = {}

        def note(site: Site, call: Call) -> Any:
            self._latest[site] = Activity.of(site.rows(call.input, inputs))
            return call.run()

        return at_sites(self._sites, note)

    def add(self, x: Tensor, scores: Tensor) -> None:
        """Count the latest pass, with its inputs and their scores (batch × classes)."""
        latest, spread = self._latest, Activity.of(centred(scores)[:, None])
        if self._scores is not None:
            latest = {s: self._total[s] + latest[s] for s in self._total.keys() & latest.keys()}
            spread = self._scores + spread
        self._total, self._scores = latest, spread
        rivals = scores if scores.shape[1] > 1 else torch.cat([-scores, scores], 1)
        self._answers = self._answers + rivals.argmax(1).bincount(minlength=rivals.shape[1])
        self._ends += x.aminmax()
        self._sketches.append(repeats.sketch(x))

    def survey(self) -> Survey:
        """What the passes add up to. There must have been one."""
        assert self._scores is not None
        in_order = {site: self._total[site] for site in self._sites if site in self._total}
        low, high = map(float, torch.stack(self._ends).aminmax())
        spread = float(self._scores.variance.mean().sqrt())
        return Survey(in_order, spread, (low, high), self._answers, torch.cat(self._sketches))


def survey(subject: Subject, fine: bool = False) -> Survey:
    """Run all the inputs through the model once, watched by a `Surveyor`."""
    surveyor = Surveyor(subject, fine)

    def watch(x: Tensor) -> tuple[Tensor, Tensor]:
        with surveyor.watching(len(x)):
            return x, subject.model(x)

    for x, scores in subject.stream(watch):
        surveyor.add(x, scores)
    return surveyor.survey()


def without_repeats(subject: Subject, seen: Survey, fine: bool = False) -> tuple[Subject, Survey]:
    """The subject with each input once, and its survey. As given, if none is often repeated."""
    kept, copies = repeats.originals(seen.sketches).unique(return_counts=True)
    if (
        copies.max() <= allowed_firings(len(subject)) // 2
    ):  # too few to matter, so spare a second pass
        return subject, seen
    distinct = copy.copy(subject)
    distinct.order = subject.order[np.isin(subject.order, np.sort(subject.order)[kept.numpy()])]
    return distinct, survey(distinct, fine)
