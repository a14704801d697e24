"""One input's network, with nothing left but its unstable neurons.

A stable neuron is linear throughout the region, so it folds into the weights of those after it.
What remains is `z = weights @ [change of the input, activations] + bias`, one triangular matrix
whatever the architecture was. Its last rows are the goal's margins.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple, cast

import torch
from torch import Tensor

from feint.certify.activations import Activation, Lines, ReLU
from feint.certify.bounds import Bounds
from feint.certify.network import differences
from feint.certify.region import Region
from feint.certify.rows import Rows, dot
from feint.goals import ScorePairs

#: A neuron whose two lines are parallel and closer than this counts as linear.
_STRAIGHT = 1e-5
#: Rows are kept as a sparse matrix if less than this share of their entries is in use.
_SPARSE = 0.4


class Sparse(NamedTuple):
    """A matrix in compressed rows."""

    columns: Tensor
    starts: Tensor
    values: Tensor

    @classmethod
    def of(cls, rows: Tensor, columns: Tensor, values: Tensor, count: int) -> Sparse:
        """From the entries of so many rows, in any order."""
        rows, order = rows.int().sort(stable=True)
        starts = torch.searchsorted(rows, torch.arange(count + 1).to(rows), out_int32=True)
        return cls(columns.int()[order], starts, values[order])

    def part(self, span: slice) -> Sparse:
        first, last = int(self.starts[span.start]), int(self.starts[span.stop])
        starts = self.starts[span.start : span.stop + 1] - first
        return Sparse(self.columns[first:last], starts, self.values[first:last])

    def __matmul__(self, dense: Tensor) -> Tensor:
        # On a CPU this is three times as quick as PyTorch's sparse product.
        given = self.columns, self.starts, False, 0, False, self.values, True
        return torch.embedding_bag(dense, *given)[0]


class Layer(NamedTuple):
    """An activation's unstable neurons. The input, with no rows, and the margins are layers too."""

    #: Its rows; and its activations' columns, which follow the input's.
    rows: slice
    columns: slice
    activation: Activation
    #: Its weights on all earlier columns.
    incoming: Tensor | Sparse
    #: The weights on its own columns, transposed: of the sparse rows, and of the later dense ones.
    sparse: Sparse | None
    dense: Tensor


@dataclass
class Reduced:
    region: Region
    #: The input, each activation's unstable neurons, and the margins.
    layers: list[Layer]
    #: As rows × 1: the bias, and how far rounding may move a row's value.
    bias: Tensor
    slack: Tensor
    #: As neurons × 1: the bounds on their inputs, and the first slopes of their lines.
    low: Tensor
    high: Tensor
    slopes: Tensor
    #: How many weights it has.
    size: int

    @property
    def hidden(self) -> list[Layer]:
        return self.layers[1:-1]

    @property
    def neurons(self) -> int:
        return self.layers[-1].rows.start

    def rows_of(self, layer: Layer, values: Tensor, out: Tensor) -> Tensor:
        """A layer's `z` from columns × branches, into `out`."""
        if isinstance(layer.incoming, Sparse):
            return torch.add(layer.incoming @ values, self.bias[layer.rows], out=out)
        earlier = values[: layer.incoming.shape[1]]
        return torch.addmm(self.bias[layer.rows], layer.incoming, earlier, out=out)

    def coefficients(self, layer: Layer, on_rows: Tensor) -> Tensor:
        """Those of a layer's columns, from those of the later rows (rows × branches)."""
        later = on_rows[len(on_rows) - layer.dense.shape[1] :]
        if layer.sparse is None:
            return layer.dense @ later
        return (layer.sparse @ on_rows).addmm_(layer.dense, later)


def _kept(lines: Lines) -> Tensor:
    """Which neurons are unstable."""
    return (lines.lower != lines.upper) | ~(lines.above - lines.below <= _STRAIGHT)


class _Matrix:
    """The entries of a reduced network, as backward passes through the whole one find them."""

    def __init__(self, bounds: Bounds, kept: dict[int, Tensor], margins: int) -> None:
        self.network, x = bounds.network, bounds.region.x
        self.entries = list[tuple[Tensor, Tensor, Tensor]]()
        #: For each node's values, their columns, or -1.
        self.columns = {0: torch.arange(width := x.shape[1], device=x.device)}
        #: The lines of the neurons that fold away.
        self._folded = dict[int, Tensor]()
        references = [torch.zeros_like(x[0])]
        for at, flags in kept.items():
            self.columns[at] = (flags[0].cumsum(0) + (width - 1)).where(flags[0], -1)
            self._folded[at] = bounds.table(at)[:, [0, 2, 3]].where(~flags[:, None], 0)
            references.append(bounds.reference[at][flags])
            width += len(references[-1])
        #: Each column's value at the region's own input.
        self.reference = torch.cat(references)
        self.bias, self.slack = x.new_zeros(2, width - x.shape[1] + margins)

    def collect(self, start: int, rows: Rows, numbers: Tensor) -> None:
        """Carry rows with these numbers (groups × rows) back from a node, noting what they meet."""
        numbers = numbers.flatten()

        def visit(at: int, rows: Rows) -> Rows | None:
            values, columns = rows.values, rows.take(self.columns[at][None, None] + 1) - 1
            used = ((columns >= 0) & (values != 0)).flatten().nonzero()[:, 0]
            columns = columns.expand_as(values).take(used)
            self.entries.append((numbers[used // values.shape[2]], columns, values.take(used)))
            if not at:
                return None
            slope, middle, half = rows.take(self._folded[at]).unbind(1)
            self.bias.index_add_(0, numbers, dot(values, middle).flatten())
            self.slack.index_add_(0, numbers, dot(values.abs(), half).flatten())
            return rows.holding(values * slope[:, None])

        self.network.pull(start, rows, visit)


def reduce(bounds: Bounds, pairs: ScorePairs, most: int) -> Reduced | None:
    """For the bounds of one input, and these of its margins (1 × pairs).

    Returns None if that would take more than `most` weights, or a bound is not finite.
    """
    network, x = bounds.network, bounds.region.x
    kept = {at: _kept(bounds.lines(at)) for at in bounds.low}
    if sum(int(flags.sum()) * bounds.width(at) for at, flags in kept.items()) > most:
        return None
    matrix = _Matrix(bounds, kept, pairs.ahead.shape[1])
    bias, slack = matrix.bias, matrix.slack
    spans, starts = [(slice(0, 0), cast(Activation, ReLU()))], [x.new_zeros(3, 0)]
    for at in filter(lambda at: kept[at].any(), kept):
        node, flags, first = network.activation(at), kept[at], spans[-1][0].stop
        span = slice(first, first + int(flags.sum()))
        bias[span], slack[span] = bounds.reference[node.source][flags], bounds.rounding[at][flags]
        for rows, neurons, _ in bounds.neuron_rows(at, flags, flags.to(x)):
            matrix.collect(node.source, rows, matrix.columns[at][neurons] - x.shape[1])
        lines = Lines(*(part[flags][:, None] for part in bounds.lines(at)))
        spans.append((span, node.activation.only(lines)))
        starts.append(
            torch.stack([bounds.low[at][flags], bounds.high[at][flags], lines.lower[:, 0]])
        )
    spans.append((span := slice(spans[-1][0].stop, len(bias)), ReLU()))
    scores, numbers = bounds.reference[-1], torch.arange(span.start, span.stop, device=x.device)
    margins = Rows(differences(pairs.ahead, pairs.behind, scores), numbers.new_zeros(1))
    bias[span], slack[span] = (
        pairs.margins(scores),
        dot(margins.values.abs(), bounds.score_rounding),
    )
    matrix.collect(len(network.nodes) - 1, margins, numbers)

    numbers, columns, values = map(torch.cat, zip(*matrix.entries, strict=True))
    moved = bias.double().index_add_(0, numbers, -(values * matrix.reference[columns]).double())
    low, high, slopes = torch.cat(starts, 1)[..., None]
    if not all(part.isfinite().all() for part in (values, moved, slack, low, high)):
        return None
    layers = _layers(numbers, columns, values, spans, x.shape[1])
    bias, slack = moved.to(x)[:, None], slack[:, None]
    return Reduced(bounds.region, layers, bias, slack, low, high, slopes, len(values))


def _layers(
    rows: Tensor,
    columns: Tensor,
    values: Tensor,
    parts: list[tuple[slice, Activation]],
    inputs: int,
) -> list[Layer]:
    """The matrix with these entries, cut up for products in both directions."""
    spans = [span for span, _ in parts]
    count, width = spans[-1].stop, inputs + spans[-1].start
    used = torch.bincount(rows, minlength=count)
    first = max(  # the first dense row
        span.stop
        for span in spans[:-1]
        if used[span].sum() <= _SPARSE * (span.stop - span.start) * (inputs + span.start)
    )
    dense, later = values.new_zeros(count - first, width), rows >= first
    dense[rows[later] - first, columns[later]] = values[later]
    rows, columns, values = rows[~later], columns[~later], values[~later]
    forward, backward = (
        Sparse.of(rows, columns, values, first),
        Sparse.of(columns, rows, values, width),
    )
    layers = []
    for at, (span, activation) in enumerate(parts):
        own = slice(inputs + span.start, min(width, inputs + span.stop)) if at else slice(0, inputs)
        incoming: Tensor | Sparse = dense[
            max(0, span.start - first) : max(0, span.stop - first), : own.start
        ].contiguous()
        if 0 < span.stop <= first:
            incoming = forward.part(span)
        sparse = backward.part(own) if span.stop < first else None
        outgoing = dense[max(0, span.stop - first) :, own].T.contiguous()
        layers.append(Layer(span, own, activation, incoming, sparse, outgoing))
    return layers
