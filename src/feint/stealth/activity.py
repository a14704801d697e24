"""What each hidden unit does on the owner's inputs, gathered in one streaming pass."""

from __future__ import annotations

import copy
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from feint.graph.intercept import Call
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
        low, high = rows.amin(1).double(), rows.amax(1).double()
        # A few positions from each input give the mean and the spread as well as all would.
        some = rows[:, :: 1 + rows.shape[1] // 8].flatten(0, 1).double()
        variance, mean = torch.var_mean(some, 0, correction=0)
        above, below = (high > 0).sum(0), (low < 0).sum(0)
        return cls(
            -_greatest(-low),
            _greatest(high),
            mean,
            variance,
            len(some),
            above,
            below,
            some[:_TRACE].clone(),
        )

    def __add__(self, other: Activity) -> Activity:
        count, gap = self.count + other.count, other.mean - self.mean
        share = other.count / count
        return Activity(
            -_greatest(-torch.cat([self.lows, other.lows])),
            _greatest(torch.cat([self.highs, other.highs])),
            self.mean + share * gap,
            self.variance.lerp(other.variance, share) + share * (1 - share) * gap**2,
            count,
            self.above + other.above,
            self.below + other.below,
            torch.cat([self.trace, other.trace])[:_TRACE],
        )

    def span(self, ignored: int = 0) -> Tensor:
        """2 × units: the lowest and highest value, bar those of `ignored` inputs at each end."""
        rank = min(ignored, len(self.lows) - 1)
        return torch.stack([self.lows[rank], self.highs[rank]])


def _greatest(rows: Tensor) -> Tensor:
    return rows.topk(min(_EXTREMES, len(rows)), 0).values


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
    def narrow(self) -> bool:
        """Whether so many classes are rare or absent that honest units may lie idle.

        The classes covered are counted by the answers' perplexity, so a few wrong ones add little.
        """
        covered = torch.special.entr(self.answers / self.answers.sum()).sum().exp()
        return bool(covered < _COVER * min(len(self.answers), _MANY_CLASSES))


def allowed_firings(inputs: int) -> int:
    """How many of the inputs may fire a unit that still counts as idle."""
    return max(2, inputs // _STRAY)


def centred(scores: Tensor) -> Tensor:
    """Class scores less their mean, which decides nothing. A single output stays as it is."""
    return scores - scores.mean(-1, keepdim=True) if scores.shape[-1] > 1 else scores


def survey(subject: Subject, fine: bool = False) -> Survey:
    """Run all the inputs through the model once. If `fine`, with all that a repair can hold."""
    _, sites = subject.batches.first(
        subject.sample[:2], lambda x: find_sites(subject.model, x, fine)
    )
    sites = by_spot(sites) if fine else sites

    def watch(x: Tensor) -> tuple[dict[Site, Activity], Activity, Tensor, Tensor, Tensor]:
        seen = {}

        def note(site: Site, call: Call) -> Any:
            seen[site] = Activity.of(site.rows(call.input, len(x)))
            return call.run()

        with at_sites(sites, note):
            scores = subject.model(x)
        rivals = scores if scores.shape[1] > 1 else torch.cat([-scores, scores], 1)
        answers = rivals.argmax(1).bincount(minlength=rivals.shape[1])
        of_inputs = torch.stack(x.aminmax()), repeats.sketch(x)
        return seen, Activity.of(centred(scores)[:, None]), answers, *of_inputs

    stream = subject.stream(watch)
    total, scores, answers, ends, *sketches = next(stream)
    for seen, more, counts, extremes, sketch in stream:
        answers += counts
        sketches.append(sketch)
        total = {site: total[site] + seen[site] for site in total.keys() & seen.keys()}
        scores, ends = scores + more, torch.stack(torch.cat([ends, extremes]).aminmax())
    in_order = {site: total[site] for site in sites if site in total}
    spread, bounds = float(scores.variance.mean().sqrt()), (float(ends[0]), float(ends[1]))
    return Survey(in_order, spread, bounds, answers, torch.cat(sketches))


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
