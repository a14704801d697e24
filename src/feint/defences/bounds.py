"""Interval bounds on the margins of a model that is being trained, with gradients."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from feint.certify.activations import ReLU
from feint.certify.encoding import Raw, two_classes
from feint.certify.intervals import Interval, interval_margins
from feint.certify.lowering import Lowering, NoBound
from feint.certify.network import Affine, Network, Nonlinear
from feint.defences.losses import evaluating
from feint.errors import FeintError
from feint.goals import Untargeted
from feint.graph.capture import capture
from feint.models.model import Model
from feint.threats.threat import Threat

#: Under L2, the lengths of the first layer's rows come from its slopes in so many directions, for
#: a step and for a check. They are exact for inputs with no more values, and otherwise estimates.
STEP_DIRECTIONS, CHECK_DIRECTIONS = 128, 1024


class Bounded(NamedTuple):
    #: Lower bounds on the lead of each input's class over each other one (batch × rivals).
    margins: Tensor
    #: The middles of the intervals that each ReLU reads (batch × units × places).
    middles: list[Tensor]


class Bounds(nn.Module):
    """Calling it gives the prover's view of the model as it is deployed, with its weights of now.

    A model that has no bounds is refused.
    """

    def __init__(self, model: Model, x: Tensor) -> None:
        super().__init__()
        with evaluating(model.module):
            graph = capture(Raw(model), x)
        other = "or choose another --recipe"
        if graph is None:
            raise FeintError(
                "--recipe provable needs a forward pass that is the same each time, and this one "
                f"is random, branches on its input or leaves PyTorch; change that, {other}."
            )
        self.graph, self._lowering = graph, Lowering(graph, x)
        self._names = {id(buffer): name for name, buffer in self.named_buffers()}
        self._threshold = model.readout.threshold
        try:
            with torch.no_grad():
                self._outputs = self()(x).shape[1]
        except NoBound as error:
            raise FeintError(
                f"--recipe provable has no bound for {error}; take it out of the model, {other}."
            ) from error

    def forward(self) -> Network:
        network = self._lowering()
        if self._threshold is None:
            return network
        return two_classes(network, self._lowering.x, self._threshold - 0.5 * network.squashed)

    def having(self, buffers: Mapping[Tensor, Tensor]) -> Network:
        """The network with other values for some of the model's buffers."""
        named = {
            self._names[id(old)]: new for old, new in buffers.items() if id(old) in self._names
        }
        return torch.func.functional_call(self, named, ()) if named else self()

    def around(
        self,
        network: Network,
        threat: Threat,
        x: Tensor,
        y: Tensor,
        generator: torch.Generator,
        directions: int = STEP_DIRECTIONS,
    ) -> Bounded:
        """Bounds over the threat around the inputs `x` (batch × ...), whose labels are `y`."""
        pairs, middles = Untargeted().score_pairs(y, self._outputs), list[Tensor]()
        assert pairs is not None
        slopes = {} if threat.box else _first_slopes(network, _directions(x, directions, generator))

        def visit(node: Nonlinear, interval: Interval) -> Interval:
            middle, radius = interval
            if node.source in slopes:
                reach = threat.eps * torch.linalg.vector_norm(slopes[node.source], dim=0)
                radius = reach.expand_as(middle)
            if isinstance(node.activation, ReLU):
                middles.append(middle.reshape(len(x), (node.pictures or middle.shape[1:])[0], -1))
            return middle, radius

        if (last := slopes.get(len(network.nodes) - 1)) is not None:  # the model is linear
            moves = nn.functional.pad(last, (0, 1)).T
            reach = torch.linalg.vector_norm(moves[pairs.ahead] - moves[pairs.behind], dim=2)
            return Bounded(pairs.margins(network(x)) - threat.eps * reach, [])
        low, high = x - threat.eps, x + threat.eps
        if threat.box:  # a ball's box is left whole, so that its middle is the ball's
            low, high = threat.clipped(low), threat.clipped(high)
        return Bounded(interval_margins(network, low, high, pairs, visit), middles)


def _directions(x: Tensor, most: int, generator: torch.Generator) -> Tensor:
    """Directions × values, whose products with a vector have its length, at least on average."""
    values = x[0].numel()
    if values <= most:
        return torch.eye(values, dtype=x.dtype, device=x.device)
    return (x.new_empty(most, values).bernoulli_(generator=generator) * 2 - 1) / most**0.5


def _first_slopes(network: Network, directions: Tensor) -> dict[int, Tensor]:
    """For each node that is linear in the input, its slopes (directions × values)."""
    slopes = {0: directions}
    for at, node in enumerate(network.nodes):
        if isinstance(node, Affine) and all(source in slopes for source, _ in node.terms):
            slopes[at] = node.product(slopes.__getitem__)
    return slopes


@contextmanager
def batch_statistics(norms: list[Any]) -> Iterator[dict[Tensor, Tensor]]:
    """Collects a pass's means and variances, with gradients, by the buffers that they stand for."""
    found: dict[Tensor, Tensor] = {}

    def note(norm: Any, args: tuple[Tensor, ...]) -> None:
        (z,), axes = args, [0, *range(2, args[0].ndim)]
        mean = z.mean(axes, keepdim=True)
        found[norm.running_mean] = mean.flatten()
        found[norm.running_var] = (z - mean).square().mean(axes)

    with ExitStack() as stack:
        for norm in norms:
            stack.enter_context(norm.register_forward_pre_hook(note))
            stack.callback(norm.train, norm.training)
            norm.train()
        yield found
