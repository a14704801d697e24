"""Goals: what counts as fooling the model. Scores and outputs are batch × classes."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from feint import parsing
from feint.errors import FeintError

#: Past this margin the gradient of the cross-entropy underflows in float32.
_SATURATED = 80
#: From scores and `y`, one value for each input.
Loss = Callable[[Tensor, Tensor], Tensor]


class ScorePairs(NamedTuple):
    """A goal as differences of two scores: it is met where `needed` of them are below zero.

    Each tensor is batch × pairs. `ahead` and `behind` index the scores, where the position after
    the last stands for zero. A score that is paired with itself does not count.
    """

    ahead: Tensor
    behind: Tensor
    offset: Tensor
    needed: int = 1

    def margins(self, scores: Tensor) -> Tensor:
        """`scores[ahead] - scores[behind] + offset`."""
        scores = F.pad(scores, (0, 1))
        margins = scores.gather(1, self.ahead) - scores.gather(1, self.behind) + self.offset
        return margins.masked_fill(self.ahead == self.behind, torch.inf)

    def deciding(self, margins: Tensor) -> Tensor:
        """Of batch × pairs, each input's `needed`-th lowest. NaN counts as the lowest of all."""
        known = margins.nan_to_num(-torch.inf, torch.inf, -torch.inf)
        return known.kthvalue(self.needed, 1).values

    def pick(self, inputs: Tensor | slice) -> ScorePairs:
        return ScorePairs(self.ahead[inputs], self.behind[inputs], self.offset[inputs], self.needed)


def _each_class(y: Tensor, classes: int) -> tuple[Tensor, Tensor, Tensor]:
    """As batch × classes: each input's class in `y`, every class, and zeros."""
    own, every = torch.broadcast_tensors(y[:, None], torch.arange(classes, device=y.device))
    return own, every, torch.zeros_like(own)


class Goal(ABC):
    """A goal can be reached by several *targets*, such as one for each wrong class.

    `y` holds a row for each input, with whatever the goal needs to know of it.
    """

    #: Whether outputs are class scores, so that a random model's answer is a vote and not a mean.
    votes: ClassVar[bool] = True
    #: Whether a target must beat several rivals at once, so that a descent can stall between them.
    several_rivals: ClassVar[bool] = False
    #: Whether each output answers a yes-or-no question of its own.
    by_label: ClassVar[bool] = False
    #: Whether an input is lost part by part, so that its search goes on once it is fooled.
    graded: ClassVar[bool] = False

    def __init_subclass__(cls) -> None:
        # Proofs rest on the pairs, so a goal that changes what fools the model inherits none.
        if "score_pairs" not in vars(cls) and vars(cls).keys() & {"margins", "fooled"}:
            cls.score_pairs = Goal.score_pairs  # type: ignore[method-assign]

    @abstractmethod
    def margins(self, scores: Tensor, y: Tensor) -> Tensor:
        """Batch × targets: below zero when fooled, and infinite for a target that cannot occur."""

    def score_pairs(self, y: Tensor, outputs: int) -> ScorePairs | None:
        """The goal in a form that is linear in the scores, if it has one."""
        return None

    def fooled(self, outputs: Tensor, y: Tensor) -> Tensor:
        """The exact test of success (batch). An output of NaN is never a right answer."""
        return ~(self.margins(outputs, y) >= 0).all(1)

    def right(self, outputs: Tensor, y: Tensor) -> Tensor:
        """Whether the model is right on the inputs as they are."""
        return ~self.fooled(outputs, y)

    def nearest(self, scores: Tensor, y: Tensor) -> Tensor:
        """The margin of the nearest target (batch)."""
        return self.margins(scores, y).min(1).values

    def loss(self, scores: Tensor, y: Tensor) -> Tensor:
        """What published attacks such as PGD minimise (batch)."""
        return self.nearest(scores, y)

    def answers(self, outputs: Tensor, y: Tensor) -> Tensor:
        """The model's prediction for each input."""
        return outputs.argmax(1)

    def shown(self, outputs: Tensor, y: Tensor) -> list[Any]:
        """The same for a report, which may show more: text, or boxes."""
        return self.answers(outputs, y).tolist()

    def as_good(self, outputs: Tensor, before: Tensor, y: Tensor) -> Tensor:
        """Whether the attack succeeds as fully with these outputs as it did with `before`."""
        return self.fooled(outputs, y)


def straight_through(margins: Tensor, guide: Tensor) -> Tensor:
    """The values of `margins` with the gradient of `guide`, which moves several classes at once."""
    return margins.detach() + (guide - guide.detach()) if guide.requires_grad else margins


class Untargeted(Goal):
    """Any class but the true one."""

    def margins(self, scores: Tensor, y: Tensor) -> Tensor:
        true = y[:, None]
        return (scores.gather(1, true) - scores).scatter(1, true, torch.inf)

    def score_pairs(self, y: Tensor, outputs: int) -> ScorePairs:
        return ScorePairs(*_each_class(y, outputs))

    def fooled(self, outputs: Tensor, y: Tensor) -> Tensor:
        return (outputs.argmax(1) != y) | outputs.isnan().any(1)

    def loss(self, scores: Tensor, y: Tensor) -> Tensor:
        loss = -F.cross_entropy(scores, y, reduction="none")
        if loss.is_cpu and loss.all():  # nothing is near saturation, and a GPU would have to wait
            return loss
        margin = self.nearest(scores, y)
        return torch.where(margin > _SATURATED, margin, loss)


def _ahead(scores: Tensor, y: Tensor) -> Tensor:
    """How many other classes score higher than `y`; of equal ones, the first counts as higher."""
    own, first = scores.gather(1, y[:, None]), torch.arange(scores.shape[1], device=y.device)
    return ((scores > own) | ((scores == own) & (first < y[:, None]))).sum(1)


@dataclass(frozen=True)
class TopK(Goal):
    """The true class is not among the `k` highest. Each target adds the `k - 1` nearest."""

    k: int
    several_rivals = True

    def margins(self, scores: Tensor, y: Tensor) -> Tensor:
        each = Untargeted().margins(scores, y)
        kth = each.topk(self.k, largest=False).values[:, -1:]
        margins = torch.maximum(each, kth)
        left = each.nan_to_num(posinf=0.0).relu().square()
        # The other classes count for less the further they are, so that a target can change them.
        weights = (-(each - kth).relu() / (kth.abs() + 1e-30)).exp().detach()
        rest = (weights * left).sum(1, keepdim=True) - weights * left
        rest = rest.relu() * (self.k - 1) / (weights.sum(1, keepdim=True) - weights).clamp(min=1)
        return straight_through(
            margins, margins.nan_to_num(posinf=0.0) / 8 + (left + rest + 1e-30).sqrt()
        )

    def score_pairs(self, y: Tensor, outputs: int) -> ScorePairs:
        return ScorePairs(*_each_class(y, outputs), self.k)

    def fooled(self, outputs: Tensor, y: Tensor) -> Tensor:
        return (_ahead(outputs, y) >= self.k) | outputs.isnan().any(1)


@dataclass(frozen=True)
class Targeted(Goal):
    """A chosen class is among the `k` highest. Each row of `y` is the true class and that one."""

    k: int = 1
    several_rivals = True

    def margins(self, scores: Tensor, y: Tensor) -> Tensor:
        true, target = y.unbind(1)
        leads = -Untargeted().margins(scores, target)
        margin = leads.topk(self.k).values[:, -1:]
        # Rivals nearly level with the one to beat share the gradient, or the path would zigzag.
        spread = scores.detach().std(1, keepdim=True).nan_to_num(0.0)
        near = -(leads - margin).abs() / (0.2 * margin.abs() + 0.06 * spread + 1e-30)
        guide = (near.detach().softmax(1) * leads.nan_to_num(neginf=0.0)).sum(1, keepdim=True)
        return straight_through(margin, guide).masked_fill((true == target)[:, None], torch.inf)

    def score_pairs(self, y: Tensor, outputs: int) -> ScorePairs:
        target, every, zeros = _each_class(y[:, 1], outputs)
        return ScorePairs(every, target, zeros, outputs - self.k)

    def fooled(self, outputs: Tensor, y: Tensor) -> Tensor:
        true, target = y.unbind(1)
        return ((_ahead(outputs, target) < self.k) | outputs.isnan().any(1)) & (true != target)

    def right(self, outputs: Tensor, y: Tensor) -> Tensor:
        return (_ahead(outputs, y[:, 0]) < self.k) & ~self.fooled(outputs, y)

    def loss(self, scores: Tensor, y: Tensor) -> Tensor:
        return F.cross_entropy(scores, y[:, 1], reduction="none")


@dataclass(frozen=True)
class Moved(Goal):
    """An output moves by more than `tolerance` from `y`, the model's outputs before the change."""

    tolerance: float
    votes = False

    def margins(self, scores: Tensor, y: Tensor) -> Tensor:
        return self.tolerance - torch.cat([scores - y, y - scores], 1)

    def score_pairs(self, y: Tensor, outputs: int) -> ScorePairs:
        zero, every, _ = _each_class(torch.full((len(y),), outputs, device=y.device), outputs)
        ahead, behind = torch.cat([zero, every], 1), torch.cat([every, zero], 1)
        return ScorePairs(ahead, behind, self.tolerance + torch.cat([y, -y], 1))

    def answers(self, outputs: Tensor, y: Tensor) -> Tensor:
        return outputs.squeeze(1)


class Losses(Goal):
    """Has functions of the scores as its targets. The first is descended; the last is a margin."""

    def __init__(self, *losses: Loss) -> None:
        self.losses = losses

    def margins(self, scores: Tensor, y: Tensor) -> Tensor:
        found = [loss(scores, y) for loss in self.losses]
        return torch.stack(found, 1) if len(found) > 1 else found[0][:, None]


def make_goal(targeted: bool, top_k: int = 1, tolerance: float | str | None = None) -> Goal:
    """The goal that the options `target`, `top_k` and `tolerance` name."""
    top_k = parsing.whole("--top-k", top_k, 1)
    if tolerance is None:
        return Targeted(top_k) if targeted else TopK(top_k) if top_k > 1 else Untargeted()
    if targeted or top_k > 1:
        raise FeintError(
            "--tolerance is for quantities, and --target and --top-k are for classes; give one "
            "kind."
        )
    return Moved(parsing.positive("--tolerance", tolerance))


def check_classes(goal: Goal, classes: int) -> None:
    """Refuse a goal that a model with this many classes could never, or would always, meet."""
    if isinstance(goal, TopK | Targeted) and goal.k >= classes:
        raise FeintError(f"--top-k {goal.k} covers all {classes} classes; give a smaller one.")
