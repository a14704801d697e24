"""A user's model and threat, in the prover's terms: a `Network`, and a `Region` for each input."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from feint.certify import linear
from feint.certify.activations import Curve
from feint.certify.lowering import Lowering, NoBound
from feint.certify.maps import Dense
from feint.certify.network import Affine, Network, Nonlinear
from feint.certify.region import Region
from feint.goals import Goal, ScorePairs
from feint.graph.capture import capture, with_free_batch
from feint.graph.layers import linear as linear_layer
from feint.models.functions import Function
from feint.models.model import Cost, Model
from feint.threats.threat import Threat

#: Past these many weights, or values in its activations for one input, no bound has a chance.
MOST_WEIGHTS, MOST_NEURONS = 20_000_000, 1_000_000
#: A softmax keeps the order of two scores that differ by this many units in the last place of 1.
_RESOLVED = 8
#: The share of a score by which an estimator's preprocessing may differ from its measured slopes.
_PROBED = 1e-9
#: The network's scores may differ from the model's by this share of their size.
_AGREED = 1e-3
#: Beyond this, differences of scores that are read from probabilities are lost to rounding.
_SATURATED = 8.0
_ACTIVATIONS = {"identity": nn.Identity, "relu": nn.ReLU, "tanh": nn.Tanh, "logistic": nn.Sigmoid}


class Unprovable(Exception):
    """Why nothing can be proved of this model. It follows "Nothing was proved, because "."""


@dataclass(frozen=True)
class Encoding:
    """For a table with categories, or an estimator's preprocessing, the network's input is wider.

    It holds a row's features, which stay as they are; the change of each column; and a one-hot
    choice for each category. The network's first layer adds those up.
    """

    network: Network
    threat: Threat
    goal: Goal
    #: The share of the scores' size, and the amount, by which a margin must be above zero.
    clearance: tuple[float, float]
    #: If the input is wider: the features (rows × features) of rows, and how they move.
    features: Callable[[Tensor], Tensor] | None = None
    moves: linear.Linear | None = None
    #: Whether the model's outputs are the sigmoids of the network's, each by itself.
    sigmoid: bool = False

    def region(self, x: Tensor, radii: Tensor) -> Region:
        """All that the threat allows around these inputs."""
        (down, up), flat = self.threat.value_ranges(x, radii), x.flatten(1)
        whole = torch.zeros_like(flat[0], dtype=torch.bool)
        whole[list(self.threat.discrete.integers)] = True
        ball = None if self.threat.box else radii.to(x.dtype)
        if ball is not None:
            down, up = down.maximum(-radii[:, None]), up.minimum(radii[:, None])
        region = Region(flat, down.to(x.dtype), up.to(x.dtype), ball, None, whole)
        return region if self.moves is None else self._wider(x, region)

    def _wider(self, x: Tensor, region: Region) -> Region:
        """The same region over features, changes and one-hot choices."""
        assert self.features is not None and self.moves is not None
        features, down, up = self.features(x).flatten(1).clone(), region.down, region.up
        hot, lows, highs = list[Tensor](), list[Tensor](), list[Tensor]()
        for one in self.moves.categories:
            current, free = one.current(x.double()), ~one.held(x, self.threat)[:, None]
            features -= one.effects[current].to(x)
            down[:, one.columns] = up[:, one.columns] = 0
            hot.append(F.one_hot(current, len(one.values)).to(x))
            lows.append(-hot[-1] * free)
            highs.append((1 - hot[-1]) * free)
        points, still = torch.cat([features, 0 * down, *hot], 1), torch.zeros_like(features)
        places = torch.arange(points.shape[1], device=x.device)
        _, columns, *choices = places.split([part.shape[1] for part in (features, down, *hot)])
        whole = places > columns[-1]
        whole[columns] = torch.as_tensor(region.whole)
        categories = nn.utils.rnn.pad_sequence(choices, True, len(places)) if choices else None
        ends = torch.cat([still, down, *lows], 1), torch.cat([still, up, *highs], 1)
        return Region(points, *ends, region.radii, categories, whole)

    def inputs(self, x: Tensor, points: Tensor) -> Tensor:
        """The model's inputs that these points of the regions around `x` stand for."""
        if self.moves is None:
            return points.view_as(x)
        sizes = [*self.moves.slopes.shape, *(len(one.values) for one in self.moves.categories)]
        _, change, *choices = points.split(sizes, 1)
        found = x + change.view_as(x)
        for one, hot in zip(self.moves.categories, choices, strict=True):
            chosen = one.values[hot.argmax(1)].to(x)
            found[:, one.columns] = chosen.where(
                ~one.held(x, self.threat)[:, None], x[:, one.columns]
            )
        return found

    def pairs(self, y: Tensor, scores: Tensor) -> ScorePairs:
        """The goal for inputs with these labels and these scores of the network's."""
        pairs = self.goal.score_pairs(y, scores.shape[1])
        assert pairs is not None
        share, amount = self.clearance
        return pairs._replace(
            offset=pairs.offset.to(scores) - share * scores.abs().amax(1, True) - amount
        )

    def agrees(self, x: Tensor, y: Tensor, outputs: Tensor) -> Tensor:
        """For each input, whether the network gives these outputs of the model (batch × scores)."""
        ours = self.network(self.region(x, x.new_zeros(len(x), dtype=torch.float64)).x)
        size, theirs = ours.abs().amax(1) + self.pairs(y, ours).offset.abs().amax(1), outputs
        if self.sigmoid:
            ours, theirs = (z.clamp(-_SATURATED, _SATURATED) for z in (ours, outputs.logit()))
        elif self.network.squashed:  # only the distances from the top score can be read back
            theirs = outputs.log().where((outputs >= 0).all(1, keepdim=True), outputs)
            ours, theirs = ((z - z.amax(1, True)).clamp(min=-_SATURATED) for z in (ours, theirs))
        return (ours - theirs).abs().amax(1) <= _AGREED * (size + self.network.squashed)


class Raw(nn.Module):
    """A model's output for inputs in the user's units."""

    def __init__(self, model: Model) -> None:
        super().__init__()
        self.module, self.model = model.module, model

    def forward(self, x: Tensor) -> Tensor:
        return self.model.raw(x)


def encode(model: Model, threat: Threat, goal: Goal, x: Tensor, y: Tensor) -> Encoding:
    """For inputs and labels like these few. Raises `Unprovable`."""
    if not threat.closed_form or not (threat.box or threat.dual == 2) or threat.whole:
        raise Unprovable("networks are proved only under L∞ and L2")
    if goal.score_pairs(y[:1], 2) is None:
        raise Unprovable("only classes and quantities are proved, and not this task's goal")
    if model.draws > 1 or model.medium is not None:
        raise Unprovable("the model is random")
    if model.holds_inputs:
        raise Unprovable("proofs do not take inputs that are held")
    model, function = replace(model.on_one_device(), cost=Cost()), model.module
    if (weights := sum(p.numel() for p in function.parameters())) > MOST_WEIGHTS:
        raise Unprovable(f"the model is too large to have a chance, with {weights:,} weights")
    if isinstance(function, Function) and function.perceptron is not None:
        return _of_perceptron(model, function, threat, goal, x)
    # A softmax may round several low scores to the same zero, so it keeps only the first place.
    network = _lowered(_free(model, x), x, goal.votes and getattr(goal, "k", 1) == 1)
    if sigmoid := model.readout.sigmoid:
        network = _logits(network)
    values = network.values(x[:1])
    if (neurons := sum(values[at].numel() for at in network.activations)) > MOST_NEURONS:
        raise Unprovable(f"the model is too large to have a chance, with {neurons:,} neurons")
    if (threshold := model.readout.threshold) is not None:
        # A sigmoid's two probabilities are the softmax of two scores that differ by its logit.
        network = two_classes(network, x, *((0, 0.5) if network.squashed else (threshold, 1)))
    clearance = 0, _RESOLVED * torch.finfo(x.dtype).eps * network.squashed
    found = Encoding(network, threat, goal, clearance, sigmoid=sigmoid)
    if not threat.discrete.categories:
        return found
    return _with_columns(
        found, torch.clone, linear.from_slopes(torch.eye(x.shape[1]).to(x), threat), x
    )


def _free(model: Model, x: Tensor) -> nn.Module:
    """The model as a module that takes any batch size, if it can be made to."""
    if model.most is not None:
        prepared = model.prepared(x)
        whole = replace(model, layout=None, normalise=None, readout=type(model.readout)())
        free = with_free_batch(model.module, model.most, prepared, whole.output)
        model = replace(model, module=free or model.module)
    return Raw(model)


def _lowered(module: nn.Module, x: Tensor, classes: bool) -> Network:
    """The module as a network, for inputs like `x`. Raises `Unprovable`."""
    if (graph := capture(module, x)) is None:
        raise Unprovable(
            "the model's forward pass cannot be captured as a fixed graph of PyTorch's operators: "
            "it branches on its input, loops, or runs in another library"
        )
    try:
        return Lowering(graph, x, classes)()
    except NoBound as error:
        raise Unprovable(f"there is no bound for one of the model's operators: {error}") from None


def _logits(network: Network) -> Network:
    """A network of a probability for each label, without its last sigmoid."""
    last = network.nodes[-1]
    if not (isinstance(last, Nonlinear) and last.activation == Curve(torch.sigmoid)):
        raise Unprovable("its probabilities do not come from one last sigmoid; give the logits")
    return network.pruned(last.source)


def two_classes(network: Network, like: Tensor, threshold: float, gain: float = 1) -> Network:
    """A single output as the scores of two classes."""
    last = [(len(network.nodes) - 1, Dense(like.new_tensor([[-gain], [gain]])))]
    return replace(
        network, nodes=[*network.nodes, Affine(last, like.new_tensor([2 * threshold, 0]))]
    )


def _with_columns(
    encoding: Encoding, features: Callable[[Tensor], Tensor], moves: linear.Linear, x: Tensor
) -> Encoding:
    """The encoding with the wider input, and the first layer that adds it up."""
    parts = [
        torch.eye(len(moves.slopes)),
        moves.slopes,
        *(one.effects.T for one in moves.categories),
    ]
    first = Affine([(0, Dense(torch.cat([part.to(x) for part in parts], 1)))])
    return replace(encoding, network=encoding.network.after(first), features=features, moves=moves)


def _of_perceptron(
    model: Model, function: Function, threat: Threat, goal: Goal, x: Tensor
) -> Encoding:
    """For one of scikit-learn's MLPs, whose preprocessing is measured by probes."""
    perceptron, convert = function.perceptron, function.convert
    assert perceptron is not None and convert is not None

    def features(rows: Tensor) -> Tensor:
        return torch.tensor(perceptron.features(convert(model.prepared(rows)))).to(x)

    encoded = perceptron.encoded
    moves = None if encoded is None else linear.from_probes(features, threat, x[:1], encoded)
    if moves is None:
        raise Unprovable("a step of the pipeline before the MLP is not linear in what may change")
    layers = list[nn.Module]()
    for weight, bias in perceptron.layers:
        layer = linear_layer(torch.tensor(weight.T).to(x), torch.tensor(bias).to(x))
        layers += [layer, _ACTIVATIONS[perceptron.activation]()]
    network = _lowered(nn.Sequential(*layers[:-1]), features(x), False)
    if goal.votes and len(perceptron.layers[-1][1]) == 1:
        network = two_classes(network, x, model.readout.threshold or 0)
    clearance = _PROBED, _PROBED * (goal.votes or goal.by_label)
    found = Encoding(network, threat, goal, clearance, sigmoid=model.readout.sigmoid)
    return _with_columns(found, features, moves, x)
