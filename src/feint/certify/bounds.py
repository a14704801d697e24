"""Linear bounds (CROWN; Zhang et al., 2018) on a network, for a batch of regions.

Everything is measured from the network's values at each region's own input, so that linear maps
need no offsets. Rounding counts as an attacker: it may move each sum by `ROUNDINGS` units in the
last place of the sum of the sizes of its terms.
"""

from __future__ import annotations

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from feint.certify.activations import Lines
from feint.certify.intervals import Interval, between, through
from feint.certify.maps import Scale
from feint.certify.network import Affine, Network, Nonlinear, differences
from feint.certify.region import Region
from feint.certify.rows import Rows, dot
from feint.goals import ScorePairs

ROUNDINGS = 4
#: The coefficients that are worked on at once: a CPU is quickest within its cache.
_CPU_VALUES, _GPU_VALUES = 2**19, 2**26
#: Up to this many coefficients in a row, both sides of a neuron are quicker at once.
_NARROW = 200


def room(x: Tensor) -> int:
    """How many values to work on at once, on the device of `x`."""
    return _CPU_VALUES if x.is_cpu else _GPU_VALUES


def batch_size(network: Network, region: Region) -> int:
    """How many inputs to bound at once."""
    return max(1, room(region.x) // sum(one.numel() for one in network.values(region.x[:1])))


class Bounds:
    """Bounds on the input of each activation, by its node's number, as inputs × values.

    Each starts as an interval bound. If `linear`, the neurons that it leaves unstable get linear
    bounds, and so do the margins.
    """

    def __init__(self, network: Network, region: Region, linear: bool = True) -> None:
        self.network, self.region, self.linear = network, region, linear
        #: Each node's values at the regions' own inputs.
        self.reference = network.values(region.x)
        self.low, self.high = dict[int, Tensor](), dict[int, Tensor]()
        #: How far rounding may move the input of each activation, and the scores.
        self.rounding = dict[int, Tensor]()
        self._intervals: list[Interval] = [region.interval]
        self._lines, self._tables = dict[int, Lines](), dict[int, Tensor]()
        self._sweep()

    def _sweep(self) -> None:
        """Bound each node in turn, from the input on."""
        known, precision = self._intervals, torch.finfo(self.region.x.dtype)
        # No size counts as less than `floor`, since numbers near zero lose precision.
        unit, floor = ROUNDINGS * precision.eps, precision.tiny**0.5
        # For each node, the sizes of all that was added up since the last activation. Where the
        # model could overflow they do too, and nothing is proved.
        sizes = [known[0][0].abs() + known[0][1] + floor]
        for at, node in enumerate(self.network.nodes[1:], 1):
            terms: Tensor | float = floor
            if isinstance(node, Affine):
                known.append(through(node, known.__getitem__))
                terms = floor if node.offset is None else node.offset.abs() + floor
                terms = node.product(sizes.__getitem__, absolute=True) + terms
            elif node is not None:
                self.rounding[at], (middle, radius) = unit * sizes[node.source], known[node.source]
                radius = radius + self.rounding[at]
                self.low[at] = (middle - radius).contiguous()
                self.high[at] = (middle + radius).contiguous()
                if self.linear and (len(self.low) > 1 or not self.region.is_box or self._mixed(at)):
                    self._refine(at, node)
                known.append(between(*node.activation.interval(self.low[at], self.high[at])))
            sizes.append((known[at][0].abs() + known[at][1]).add_(terms))
        self.rounding[len(known)] = unit * sizes[-1]

    def _mixed(self, at: int) -> bool:
        """Whether values were mixed twice before this node, so that its intervals are not exact."""
        earlier = (node for node in self.network.nodes[:at] if isinstance(node, Affine))
        mixing = [len(n.terms) > 1 or not isinstance(n.terms[0][1], Scale) for n in earlier]
        return sum(mixing) > 1

    def _refine(self, at: int, node: Nonlinear) -> None:
        """Give the unstable neurons linear bounds: first on the side that may make them stable."""
        low, high, reference = self.low[at], self.high[at], self.reference[node.source]
        signs = torch.ones_like(low).copysign_(reference)
        together = node.pictures and self.width(at) <= _NARROW
        for sides in [torch.stack([signs, -signs], 2)] if together else [signs, -signs]:
            wanted = node.activation.unstable(low, high)
            for rows, places, side in self.neuron_rows(at, wanted, sides):
                fall = self.lowest(node.source, rows) - self.rounding[at].take(places)
                found = (reference.take(places) + side * fall).flatten()
                places, side = places.flatten(), side.flatten()
                low.view(-1).scatter_reduce_(0, places, found.where(side > 0, -torch.inf), "amax")
                high.view(-1).scatter_reduce_(0, places, found.where(side < 0, torch.inf), "amin")

    def coefficients(self) -> Tensor:
        """For each input, about how many coefficients its unstable neurons' linear bounds take."""
        total = torch.zeros_like(self.region.x[:, 0])
        for at, low in self.low.items():
            unstable = self.network.activation(at).activation.unstable(low, self.high[at])
            total += unstable.sum(1) * self.width(at)
        return total

    def width(self, at: int) -> int:
        """The most coefficients that the row of one of this activation's neurons comes to hold."""
        if at not in self.network.widths:
            node, one = self.network.activation(at), self.region.x.new_ones(1, 1)
            widths, first = list[int](), torch.zeros_like(one[0], dtype=torch.long)

            def note(_: int, rows: Rows) -> Rows:
                widths.append(rows.values.shape[2])
                return rows

            rows = Rows(one.expand(1, 1, self.low[at].shape[1]), first)
            rows = Rows.of_neurons(node.pictures, first, first, one) if node.pictures else rows
            self.network.pull(node.source, rows, note)
            self.network.widths[at] = max(self.low[at].shape[1] * (not node.pictures), *widths)
        return self.network.widths[at]

    def neuron_rows(
        self, at: int, wanted: Tensor, signs: Tensor
    ) -> Iterator[tuple[Rows, Tensor, Tensor]]:
        """In batches, rows that pick the `wanted` neurons (inputs × values), times their `signs`.

        With each come, as groups × rows, the neurons' flat positions, and the signs, which are zero
        for a row that only fills a batch. In pictures a neuron may have several signs.
        """
        node, count = self.network.activation(at), wanted.shape[1]
        most = max(8, room(wanted) // self.width(at))
        if not node.pictures:
            for inputs, neurons, valid in _padded(wanted, most):
                sign = signs[inputs].gather(1, neurons) * valid
                values = sign.new_zeros(*sign.shape, count)
                rows = Rows(values.scatter_(2, neurons[..., None], sign[..., None]), inputs)
                yield rows, inputs[:, None] * count + neurons, sign
            return
        signs = signs.view(*wanted.shape, -1)
        by_place = wanted.view(len(wanted), node.pictures[0], -1).transpose(1, 2).nonzero()
        for part in by_place.split(most // signs.shape[2]) if len(by_place) else ():
            inputs, neurons = part[:, 0], part[:, 2] * (count // node.pictures[0]) + part[:, 1]
            sign = signs[inputs, neurons]
            rows = Rows.of_neurons(node.pictures, inputs, neurons, sign)
            yield rows, (inputs * count + neurons)[:, None].expand_as(sign), sign

    def lines(self, at: int) -> Lines:
        """The lines below and above each neuron of an activation, as inputs × values."""
        if at not in self._lines:
            node = self.network.activation(at)
            self._lines[at] = node.activation.lines(self.low[at], self.high[at])
        return self._lines[at]

    def table(self, at: int) -> Tensor:
        """An activation's lines for changes from the reference, as inputs × 4 × values.

        Those are the middle and the half-width of the two slopes, and the same of the intercepts.
        """
        if at not in self._tables:
            node, (lower, below, upper, above) = self.network.activation(at), self.lines(at)
            z, h, error = self.reference[node.source], self.reference[at], self.rounding[at]
            below = below + lower * z - h - lower.abs() * error
            above = above + upper * z - h + upper.abs() * error
            self._tables[at] = torch.stack([*between(lower, upper), *between(below, above)], 1)
        return self._tables[at]

    def lowest(self, start: int, rows: Rows) -> Tensor:
        """Groups × rows: the most that these functions of a node can fall from the reference.

        Without `linear`, they are carried only to the last activations' intervals.
        """
        total = rows.values.new_zeros(rows.values.shape[:2])

        def visit(at: int, rows: Rows) -> Rows | None:
            if not at:
                total.add_(self.region.lowest(rows))
                return None
            values, sizes = rows.values, rows.values.abs()
            if not self.linear:
                middle, half = self._intervals[at]
                middle, half = rows.take(
                    torch.stack([middle - self.reference[at], half], 1)
                ).unbind(1)
                total.add_(dot(values, middle) - dot(sizes, half))
                return None
            slope, spread, middle, half = rows.take(self.table(at)).unbind(1)
            total.add_(dot(values, middle) - dot(sizes, half))
            return rows.holding(sizes.mul_(-spread[:, None]).addcmul_(values, slope[:, None]))

        self.network.pull(start, rows, visit)
        return total

    @property
    def score_rounding(self) -> Tensor:
        """Inputs × scores: how far the last sums' rounding may move each."""
        return self.rounding[len(self.network.nodes)]

    def margins(self, pairs: ScorePairs, wanted: Tensor) -> Tensor:
        """Lower bounds (inputs × pairs) on the `wanted` margins. The rest are not bounded."""
        scores, last = self.reference[-1], len(self.network.nodes) - 1
        errors = F.pad(self.score_rounding, (0, 1))
        clean = (
            pairs.margins(scores) - errors.gather(1, pairs.ahead) - errors.gather(1, pairs.behind)
        )
        found = torch.full_like(clean, -torch.inf).masked_fill_(
            pairs.ahead == pairs.behind, torch.inf
        )
        widest = max(
            one.shape[1] for one in (self.reference if self.linear else self.reference[-3:])
        )
        for inputs, chosen, _ in _padded(wanted, max(8, room(scores) // widest)):
            at = inputs[:, None], chosen
            rows = Rows(differences(pairs.ahead[at], pairs.behind[at], scores), inputs)
            found[at] = found[at].fmax(clean[at] + self.lowest(last, rows))
        return found


def _padded(wanted: Tensor, most: int) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """The true entries of inputs × columns, in rectangles of at most `most` entries.

    Each is some inputs, their columns (inputs × entries), and which of those are true.
    """
    counts, order = wanted.sum(1).sort(descending=True, stable=True)
    start, needs = 0, counts.tolist()
    while start < len(needs) and (need := needs[start]):
        inputs = order[start : start + max(1, most // need)]
        inputs = inputs[counts[start : start + len(inputs)] > 0]
        valid, columns = wanted[inputs].byte().sort(descending=True, stable=True)
        for part in range(0, need, most):
            span = slice(part, min(need, part + most))
            yield inputs, columns[:, span], valid[:, span]
        start += len(inputs)
