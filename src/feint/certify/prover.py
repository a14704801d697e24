"""The stages of a proof, from the cheapest to the dearest."""

from __future__ import annotations

import math
from contextlib import suppress
from dataclasses import dataclass
from itertools import combinations

import torch
from torch import Tensor

from feint.certify.bounds import Bounds, batch_size
from feint.certify.branch import Budget, GaveUp, Tree
from feint.certify.network import Network
from feint.certify.reduced import reduce
from feint.certify.region import Region
from feint.certify.splitting import prove_by_splitting
from feint.goals import ScorePairs

#: An input gets linear bounds if its interval bounds leave no more coefficients to work out than
#: its budget divided by this.
_COEFFICIENT = 400
#: The most weights of a reduced network, which bounds the memory.
_MOST_WEIGHTS = 2**24
#: The share of the budget for splitting an input that has up to so many values that can change.
_SPLITTING = {8: 0.5, 24: 0.01}
#: The most margins that are kept, of those that must all fall together.
_TOGETHER = 16
#: The most sets of such margins that are tried one by one, and the most tries for a set.
_SETS, _LEADERS = 20, 3


@dataclass(frozen=True)
class Prover:
    network: Network
    #: For each input, as a `Budget` counts it.
    work: float
    thrifty: bool = True

    def intervals(self, region: Region, pairs: ScorePairs) -> tuple[Tensor, Tensor]:
        """Lower bounds (inputs × pairs) on the margins; and the inputs too large for better."""
        bounds = Bounds(self.network, region, linear=False)
        margins = bounds.margins(pairs, pairs.ahead != pairs.behind)
        too_large = bounds.coefficients() * _COEFFICIENT > self.work
        return margins, too_large & (pairs.deciding(margins) <= 0)

    def first_bounds(self, region: Region, pairs: ScorePairs) -> tuple[Tensor, Tensor]:
        """The same, with linear bounds for the margins that intervals leave open."""
        margins, too_large = self.intervals(region, pairs)
        if len(inputs := ((pairs.deciding(margins) <= 0) & ~too_large).nonzero()[:, 0]):
            bounds, known = Bounds(self.network, region[inputs]), margins[inputs]
            margins[inputs] = known.fmax(bounds.margins(pairs.pick(inputs), ~(known > 0)))
        return margins, too_large

    def batch_size(self, region: Region) -> int:
        """How many inputs `first_bounds` should get at once."""
        return batch_size(self.network, region)

    def splits_inputs(self, region: Region) -> bool:
        """Whether the inputs have few enough values for `split_inputs`."""
        return region.radii is None and region.dimension <= max(_SPLITTING)

    def split_inputs(self, region: Region, pairs: ScorePairs) -> tuple[Tensor, Tensor]:
        """What `prove_by_splitting` finds with its share of the budget."""
        shares = [share for most, share in _SPLITTING.items() if region.dimension <= most]
        values = sum(one.numel() for one in self.network.values(region.x[:1]))
        each = values * (2000 + values)
        return prove_by_splitting(self.network, region, pairs, int(shares[0] * self.work / each))

    def branch(self, region: Region, pairs: ScorePairs, margins: Tensor) -> tuple[Tensor, Tensor]:
        """For a single input with these first bounds: whether branch and bound proves it.

        Also returns the point (1 × values) that came nearest to fooling the network on the way.
        """
        nearest, point = torch.inf, region.x

        def look(changes: Tensor) -> None:
            nonlocal nearest, point
            points = region.x + changes
            own = pairs.pick(torch.zeros(len(points), dtype=torch.long))
            margin, at = own.deciding(own.margins(self.network(points))).min(0)
            if margin < nearest:
                nearest, point = float(margin), points[at][None]
            if nearest < 0 and region.holds(point):
                raise GaveUp

        order = margins[0].nan_to_num(-torch.inf).argsort(stable=True)
        left, needed = order[: int((~(margins > 0)).sum())], pairs.needed
        if len(left) == needed > _TOGETHER:
            left, needed = left[-_TOGETHER:], _TOGETHER
        chosen = ScorePairs(pairs.ahead[:, left], pairs.behind[:, left], pairs.offset[:, left])
        net = reduce(Bounds(self.network, region), chosen, _MOST_WEIGHTS)
        proved = torch.zeros_like(point[:, 0], dtype=torch.bool)
        with suppress(GaveUp):
            if net is not None:
                _prove(Tree(net, Budget(self.work, self.thrifty), look), needed)
                proved = ~proved
        return proved, point


def _prove(tree: Tree, needed: int) -> None:
    """Show that no `needed` of the margins are at most zero together, or raise `GaveUp`."""
    bounds = tree.roots()
    left = bounds.argsort(stable=True)[: int((~(bounds > 0)).sum())]
    if needed == 1 or math.comb(len(left), needed) <= _SETS:
        # The hardest set first, so that little is spent if it fails.
        for places in combinations(range(len(left)), needed):
            _prove_together(tree, left[list(places)])
    else:  # the easier margins must hold alone
        for margin in left[needed:].flip(0):
            tree.prove(margin[None])
        _prove_together(tree, left[:needed])


def _prove_together(tree: Tree, margins: Tensor) -> None:
    """Show that these margins, the hardest first, are never all at most zero; or raise `GaveUp`.

    The first is bounded, with the others as constraints. That stalls where it plays no part, so
    another may take its place.
    """
    order = margins.flip(0)
    for _ in range(min(len(order), _LEADERS) - 1):
        with suppress(GaveUp):  # it comes again at once if the budget is spent, or for an example
            return tree.prove(order)
        order = order.roll(-1)
    return tree.prove(order)
