"""One step along every target, except those that a measured bound shows to be too far."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from feint.search import schedule
from feint.search.state import AttackState

#: Each input's nearest targets, which are tried whatever the others do.
NEAREST = 9
#: With no more targets than those, the inputs on which every one gets its step.
_SAMPLED = 32
#: With more, the random changes that show how quickly each margin moves.
_NOISE_DRAWS = 8
#: A step may move a target further than any that was measured, since few were.
_CAUTION = 1.2


def _ranks(values: Tensor) -> Tensor:
    return values.argsort(dim=1, stable=True).argsort(1)


class FirstSteps:
    """The targets of a shard's survivors, once each has had a short descent along its nearest."""

    def __init__(
        self, state: AttackState, effort: schedule.Effort, mobility: Sequence[float]
    ) -> None:
        self.state, self.effort, self.inputs = state, effort, state.survivors()
        self.caution = _CAUTION * effort.caution
        self.clean = state.clean[self.inputs]
        targets = torch.arange(state.targets).to(self.inputs)
        self.candidates = self.inputs[:, None] * state.targets + targets
        self.tried = ~self.clean.isfinite()
        self.tried.scatter_(1, self.clean.argmin(1, keepdim=True), True)
        #: For each input and target, by how much one step is expected to lower the margin.
        self.expected = torch.zeros_like(self.clean)
        #: For each target, that as a multiple of an input's usual drop. Zero until it is measured.
        self.mobility = self.clean.new_tensor(mobility or [0.0] * state.targets)

    def step(self) -> None:
        """Take the steps."""
        if self.tried.all():
            return
        if self.state.targets <= NEAREST + 1:
            self._few()
        else:
            self._many()

    def reopen(self, max_gap: float) -> None:
        """A descent closes gaps of up to `max_gap` after one step, so more targets get one."""
        margins = torch.minimum(self.clean - self.expected, self.state.lowest[self.inputs])
        self._try(margins <= max_gap * self.state.scale[self.inputs])

    def waiting(self) -> Tensor:
        """The candidates that have had no step."""
        return self.candidates[~self.tried]

    def _try(self, wanted: Tensor) -> Tensor:
        """Step along those of these candidates that have had no step, nearest first."""
        wanted = wanted & ~self.tried & self.state.alive[self.inputs, None]
        self.tried |= wanted
        chosen = self.candidates[wanted][_ranks(self.clean)[wanted].argsort(stable=True)]
        self.state.run(schedule.ONE_STEP, chosen)
        return chosen

    def _drops(self) -> Tensor:
        return (self.clean - self.state.lowest[self.inputs]).nan_to_num(0.0, 0.0, 0.0)

    def _few(self) -> None:
        """Try every target on a sample, and on the others those that gave way enough there."""
        count, everything = math.ceil(_SAMPLED * self.effort.breadth), torch.ones_like(self.tried)
        if len(self.inputs) < 3 * count:
            self._try(everything)
            return
        own, sample = self._drops().amax(1), self.state.sample_positions(len(self.inputs), count)
        self._try(torch.zeros_like(everything).index_fill_(0, sample, True))
        # An input that gave way more than most along its nearest target may do so along others too.
        usual = (own / own.median()).nan_to_num(1.0).clamp(min=1)
        self.expected = self._drops()[sample].amax(0) * usual[:, None]
        self._try(self.clean <= self.caution * self.expected)

    def _many(self) -> None:
        """Share the targets out over the inputs, to learn how far each can be moved."""
        state, clean, caution = self.state, self.clean, self.caution
        noisy = (state.margins_at(self.inputs, "random") for _ in range(_NOISE_DRAWS))
        spread = sum((one - clean).square() for one in noisy) / _NOISE_DRAWS
        spread = torch.as_tensor(spread).nan_to_num(0.0, 0.0, 0.0).sqrt()
        quick = _ranks((clean / spread).nan_to_num(torch.inf, torch.inf))
        self._try(_ranks(torch.minimum(_ranks(clean), 2 * quick + 1)) < NEAREST)

        counted = (self.tried & clean.isfinite()).clone()
        own = self._drops().where(counted, torch.nan).nanmedian(1).values[:, None].clamp(min=1e-30)
        # A margin that random changes move more than others on this input, a step does too.
        unusual = spread / spread.median(1).values[:, None].clamp(min=1e-30)
        # By Cauchy and Schwarz, no change in L∞ or L2 moves a linear margin further than this.
        ceiling = torch.full_like(self.mobility, torch.inf)
        if state.threat.bounded_by_noise:
            ceiling = (spread / own).median(0).values * math.sqrt(3 * state.x[0].numel())
        while True:
            measured = (self._drops() / own).where(self.tried & clean.isfinite(), 0.0).amax(0)
            seen = (self.tried & clean.isfinite()).any(0)
            self.mobility = torch.maximum(self.mobility, measured.clamp(min=1) * seen)
            known = self.mobility > 0
            self.expected = own * torch.maximum(self.mobility, unusual)
            near = (clean <= caution * self.expected) & known
            # A target that no input has tried goes to the one that it is most likely to fool.
            closed = self.tried | ~state.alive[self.inputs, None]
            least, likeliest = (clean / own).masked_fill(closed, torch.inf).min(0)
            furthest = torch.maximum(ceiling, caution * unusual.amax(0))
            first = ~known & least.isfinite() & (least <= furthest)
            near[likeliest[first], first] = True
            if not len(self._try(near)):
                return
