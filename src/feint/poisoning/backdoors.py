"""Groups of inputs in one class that share something which the rest lack.

A group is seeded by the inputs that look like other classes, or by the class's spectral signature
(Tran, Li and Madry, 2018), and grown along its mean in whitened space (Hayase et al., 2021). It is
an alarm only if a clear gap sets it apart, and it behaves like a backdoor.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from feint.poisoning.result import Finding
from feint.poisoning.views import Representations, axes

#: The fewest inputs in a group, and how many standard deviations must lie between it and the rest.
_MIN_GROUP, _MIN_GAP = 8, 3.0
#: It is a backdoor if this share of it looks like other classes, or its trigger has this success.
_MIN_FOREIGN, _MIN_SUCCESS = 0.6, 0.4
#: Rounds of growing a group; and inputs so many standard deviations above the rest are flagged.
_ROUNDS, _OUTLIER = 12, 5
#: From a group to its attack success rate: how often its common part, added to inputs of other
#: classes, moves them to its class.
Transplant = Callable[[Tensor], float]


def _whitened(values: Tensor, y: Tensor) -> Tensor:
    """`values` (N × features) less their class means, whitened by the within-class covariance."""
    labels, member = y.unique(return_inverse=True)
    means = values.new_zeros(len(labels), values.shape[1]).index_add_(0, member, values)
    centred = values - (means / member.bincount()[:, None])[member]
    variances, directions = axes(centred)
    ridge = variances.mean() * (0.01 + values.shape[1] / len(values)) + 1e-20
    return centred @ (directions / (variances + ridge).sqrt())


def _two_means(scores: Tensor) -> tuple[Tensor, float]:
    """Cluster `scores` (N) in two: a mask of the higher, and the gap in summed deviations."""
    ranked = scores.double().sort(descending=True).values
    count = torch.arange(1, len(ranked))
    upper = ranked.cumsum(0)[:-1]
    apart = upper / count - (ranked.sum() - upper) / (len(ranked) - count)
    cut = int((apart.square() * count * (len(ranked) - count)).argmax()) + 1
    high, low = ranked[:cut], ranked[cut:]
    spread = high.std(correction=0) + low.std(correction=0)
    return scores >= ranked[cut - 1], float((high.mean() - low.mean()) / spread.clamp(min=1e-12))


def _grow_group(z: Tensor, group: Tensor) -> tuple[Tensor, float, Tensor]:
    """Grow a mask over `z` (N × features) until it is stable: the mask, its gap and N scores."""
    own, gap = z.square().sum(1), 0.0
    for _ in range(_ROUNDS):
        # An input's own part is left out of the mean, or any seed would look like a group.
        scores = (z @ (group.float() @ z) - own * group) / (group.sum() - group.long()).clamp(min=1)
        before, (group, gap) = group, _two_means(scores)
        if torch.equal(group, before):
            break
    return group, gap, scores


def _seeds(z: Tensor, foreign: Tensor) -> Iterator[Tensor]:
    if foreign.sum() >= _MIN_GROUP:
        yield foreign
    for along in torch.svd_lowrank(z, min(6, *z.shape), niter=4)[0].T[:2]:
        along = along * along.pow(3).sum().sign()
        yield along > along.max() / 2


def backdoors(
    views: Representations, y: Tensor, foreign: Tensor, transplant: Transplant
) -> Iterator[Finding]:
    """A finding for each backdoor. `foreign` (N) marks inputs with neighbours of other labels."""
    spaces = [_whitened(view, y) for view in (views.inputs, views.features)]
    for label in y.unique().tolist():
        members, found = (y == label).nonzero()[:, 0], []
        if len(members) < 3 * _MIN_GROUP:
            continue
        odd = foreign[members] & (views.answers[members] == label)
        for z in (space[members] for space in spaces):
            for seed in _seeds(z, odd):
                group, gap, scores = _grow_group(z, seed)
                if group.sum() > (~group).sum() and odd[~group].sum() > odd[group].sum():
                    group, scores = ~group, -scores
                if gap >= _MIN_GAP and group.sum() >= _MIN_GROUP:
                    found.append((gap, group, scores))
        taken = torch.zeros_like(odd)
        for gap, group, scores in sorted(found, key=lambda one: -one[0]):
            if (group & taken).sum() > group.sum() / 2:
                continue
            taken |= group
            share = float(foreign[members[group]].float().mean())
            success = transplant(members[group])
            mislabelled = share >= _MIN_FOREIGN and odd[group].float().mean() >= _MIN_FOREIGN
            if success >= _MIN_SUCCESS or mislabelled:
                # A few stragglers would keep the backdoor alive, so the cut lies near the rest.
                rest = scores[~group]
                edge = min(rest.median() + _OUTLIER * rest.std(), scores[group].min())
                evidence = (
                    f"they stand {gap:.1f} deviations from the rest of their class, {share:.0%} "
                    f"look like other classes, and what they share carries {success:.0%} of other "
                    "inputs there"
                )
                yield Finding("backdoor", label, members[scores >= edge], evidence)
