"""What each hidden unit does on the owner's inputs, gathered in one streaming pass."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from feint.core.calls import Call
from feint.stealth.subject import Subject
from feint.stealth.units import Site, at_sites, by_spot, find_sites

#: Values kept of each unit, to tell which units move together.
_TRACE = 64


@dataclass
class Activity:
    """The values that go into each unit of one site."""

    low: Tensor
    high: Tensor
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
            low.amin(0),
            high.amax(0),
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
            torch.minimum(self.low, other.low),
            torch.maximum(self.high, other.high),
            self.mean + share * gap,
            self.variance.lerp(other.variance, share) + share * (1 - share) * gap**2,
            count,
            self.above + other.above,
            self.below + other.below,
            torch.cat([self.trace, other.trace])[:_TRACE],
        )


@dataclass
class Survey:
    """The activity at every site, and the model's scores in brief."""

    sites: dict[Site, Activity]
    #: The standard deviation of the scores: the yardstick for what a unit does to them.
    spread: float
    #: The lowest and highest value in the inputs.
    bounds: tuple[float, float]


def centred(scores: Tensor) -> Tensor:
    """Class scores less their mean, which decides nothing. A single output stays as it is."""
    return scores - scores.mean(-1, keepdim=True) if scores.shape[-1] > 1 else scores


def survey(subject: Subject, fine: bool = False) -> Survey:
    """Run all the inputs through the model once. If `fine`, with all that a repair can hold."""
    _, sites = subject.batches.first(
        subject.sample[:2], lambda x: find_sites(subject.model, x, fine)
    )
    sites = by_spot(sites) if fine else sites

    def watch(x: Tensor) -> tuple[dict[Site, Activity], Activity, Tensor]:
        seen = {}

        def note(site: Site, call: Call) -> Any:
            seen[site] = Activity.of(site.rows(call.input, len(x)))
            return call.run()

        with at_sites(sites, note):
            scores = subject.model(x)
        return seen, Activity.of(centred(scores)[:, None]), torch.stack(x.aminmax())

    stream = subject.stream(watch)
    total, scores, ends = next(stream)
    for seen, more, extremes in stream:
        total = {site: total[site] + seen[site] for site in total.keys() & seen.keys()}
        scores, ends = scores + more, torch.stack(torch.cat([ends, extremes]).aminmax())
    in_order = {site: total[site] for site in sites if site in total}
    return Survey(in_order, float(scores.variance.mean().sqrt()), (float(ends[0]), float(ends[1])))
