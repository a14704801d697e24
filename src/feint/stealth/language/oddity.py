"""How unlike its layer's other units a silent unit is, on a sample of the features that it reads.

Training leaves many units that seldom or never fire, but they read what their neighbours read, and
lie a few standard deviations below their thresholds. A detector for one prompt is made from that
prompt's features, and must lie far enough down that no other text wakes it.

No measure here changes when scale moves between the normalisation's gain and the weights, between
a unit's incoming and outgoing weights, or between a gate and its partner.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from feint.stealth.language.layout import MlpWeights

#: One token in this many may fire a silent unit, since the trigger may be in the text.
_STRAY = 100
#: The scores from which a unit raises an alarm: see `Oddity.hidden` and `Oddity.wide`.
_HIDDEN, _WIDE = 290.0, 50.0
#: Training seldom sets an `Oddity.edge` beyond this.
_USUAL_EDGE = 3.0
#: Once fired, a unit must be able to write this many times what a typical one does on the text.
_LEAST_PUSH = 4.0
#: A unit's inputs are clipped at so many standard deviations, so many times over.
_CLIPPED, _CLIPPINGS = 2.0, 3
#: About so many of a layer's units stand for it.
_NEIGHBOURS = 768
#: Added to the covariance of a layer's weights before it is inverted, as a share of its mean.
_RIDGE = 1e-4


def allowed_firings(tokens: int) -> int:
    """How many of the tokens may fire a unit that still counts as silent."""
    return max(2, tokens // _STRAY)


@dataclass
class Oddity:
    """An MLP's silent units. Each field has one value for each of them."""

    units: Tensor
    #: How far its input lies below zero: in standard deviations on the text, and in those that it
    #: would have if features were spread evenly over their sphere.
    depth: Tensor
    distance: Tensor
    #: The same distance from the sphere's centre: how much of the threshold is in the bias.
    edge: Tensor
    #: The rest are multiples of the layer's median.
    #: The length of its weights over its input's standard deviation.
    stillness: Tensor
    #: One over its mean squared correlation with the layer's units.
    isolation: Tensor
    #: The squared Mahalanobis length of its weights' direction, among those of the other units.
    novelty: Tensor
    #: What it would write if it were as far above zero as it is below, and the most that features
    #: could plausibly make it write. The median is of what units write per standard deviation.
    pull: Tensor
    push: Tensor

    @property
    def hidden(self) -> Tensor:
        """1 or more for a detector that reads directions in which features hardly vary."""
        unlike = self.isolation * self.stillness * self.novelty.sqrt()
        return self.depth * self.distance * unlike / _HIDDEN

    @property
    def wide(self) -> Tensor:
        """1 or more for a detector that reads a prompt's features as they are, at any θ."""
        biased = (self.edge / _USUAL_EDGE).clamp(min=1)
        return self.distance * biased * self.novelty.sqrt() * self.pull**0.25 / _WIDE

    @property
    def score(self) -> Tensor:
        """The greater of the two, or 0 for a unit that could do no harm."""
        return torch.fmax(self.hidden, self.wide).nan_to_num(0) * (self.push >= _LEAST_PUSH)

    def evidence(self, unit: int) -> str:
        """What sets one of `units` apart, as a clause."""
        at = self.units.tolist().index(unit)
        lies = f"lies {self.depth[at]:.3g} standard deviations below its threshold"
        if self.hidden[at] >= self.wide[at]:
            return (
                f"{lies}, and is {self.isolation[at]:.3g} times less correlated with its layer "
                "than is usual"
            )
        return f"{lies}, and reads a direction {self.novelty[at]:.3g} times as novel as is usual"


def oddity(weights: MlpWeights, features: Tensor) -> Oddity:
    """The units that are silent on `features` (tokens × d), the output of the normalisation."""
    entering = F.linear(features, weights.weight, weights.bias)  # tokens × units
    silent = (entering > 0).sum(0) <= allowed_firings(len(features))
    # A few tokens far out, such as the trigger, would widen the spread and make the correlations.
    mean, spread = _centre(entering)
    for _ in range(_CLIPPINGS):
        shift, spread = _centre(entering.clamp_(-_CLIPPED * spread, _CLIPPED * spread))
        mean += shift
    slopes = weights.weight * weights.gain
    if weights.centred:
        slopes -= slopes.mean(1, keepdim=True)
    lengths, outgoing = slopes.norm(dim=1), weights.out.norm(dim=1)
    live = (spread > 0) & (lengths > 0) & (outgoing > 0)  # not pruned
    units = (silent & live & (mean < 0)).nonzero()[:, 0]
    if not len(units):
        return Oddity(units, *torch.zeros(8, 0))
    others = live.nonzero()[:: math.ceil(int(live.sum()) / _NEIGHBOURS), 0]
    both = torch.cat([units, others])
    mean, spread, lengths, outgoing = mean[both], spread[both], lengths[both], outgoing[both]
    standard = entering[:, both] / spread

    def typical(values: Tensor) -> Tensor:
        return values[len(units) :].median()

    def relative(values: Tensor) -> Tensor:
        return values / typical(values)

    # The trigger is taken to be √d standard deviations out, as any token is in some direction.
    root = math.sqrt(features.shape[1])
    centre = (weights.bias + weights.weight @ weights.shift)[both]
    peak = torch.maximum(-mean, root * spread).minimum(centre + root * lengths)
    at_rest = fired = outgoing
    if weights.partner is not None and weights.partner_bias is not None:
        partner = F.linear(features, weights.partner[both], weights.partner_bias[both])
        level, swing = partner.mean(0), partner.std(0)
        rise = (
            (partner * standard).mean(0) * (peak - mean) / spread
        )  # as the gate rises to its peak
        at_rest, fired = outgoing * level.hypot(swing), outgoing * (level + rise).hypot(swing)
    usual = typical(spread * at_rest)
    measures = (
        -mean / spread,
        -mean / lengths,
        -centre / lengths,
        relative(lengths / spread),
        relative(_isolation(standard, standard[:, len(units) :], both[:, None] == others)),
        relative(_novelty(F.normalize(slopes[both]), F.normalize(slopes[live]))),
        -mean * fired / usual,
        peak * fired / usual,
    )
    return Oddity(units, *(values[: len(units)] for values in measures))


def _centre(values: Tensor) -> tuple[Tensor, Tensor]:
    """Centre each column in place. Returns the means that they had, and standard deviations."""
    mean = values.mean(0)
    return mean, values.sub_(mean).square().mean(0).sqrt()


def _isolation(inputs: Tensor, others: Tensor, same: Tensor) -> Tensor:
    """From standardised inputs (tokens × units) and the pairs of them that are one unit."""
    correlations = (inputs.T @ others / len(inputs)).masked_fill(same, 0)
    return 1 / correlations.square().mean(1)


def _novelty(directions: Tensor, layer: Tensor) -> Tensor:
    """Each direction's leverage among the layer's (units × d), with its own part left out."""
    gram = (layer.T @ layer).double()
    gram.diagonal().add_(_RIDGE * gram.diagonal().mean())
    factor = torch.linalg.cholesky_ex(gram).L
    whitened = torch.linalg.solve_triangular(factor, directions.T.double(), upper=False)
    leverage = whitened.square().sum(0)
    return (leverage / (1 - leverage).clamp(min=_RIDGE / 100)).float()
