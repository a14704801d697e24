"""Groups of inputs in one class that share something which the rest lack.

A group is seeded by the inputs that look like other classes, or by the class's spectral signature
(Tran, Li and Madry, 2018), and grown along its mean in whitened space (Hayase et al., 2021). It is
an alarm only if a clear gap sets it apart, and it behaves like a backdoor.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import Tensor

from feint.poisoning.result import Finding
from feint.poisoning.views import Representations, top_axes

#: The fewest inputs in a group, and how many standard deviations must lie between it and the rest.
_MIN_GROUP, _MIN_GAP = 8, 3.0
#: It is a backdoor if this share of it looks like other classes, or its trigger has this success.
_MIN_FOREIGN, _MIN_SUCCESS = 0.6, 0.4
#: Rounds of growing a group; and inputs so many standard deviations above the rest are flagged.
_ROUNDS, _OUTLIER = 12, 5
#: From a group to its attack success rate: how often its common part, added to inputs of other
#: classes, moves them to its class.
Transplant = Callable[[Tensor], float]


def _two_means(scores: np.ndarray) -> tuple[np.ndarray, float]:
    """Cluster `scores` (N) in two: a mask of the higher, and the gap in summed deviations."""
    ranked = np.sort(scores)[::-1].astype(float)
    count, upper = np.arange(1, len(ranked)), (ranked - ranked.mean()).cumsum()[:-1]
    cut = int((upper**2 / (count * count[::-1])).argmax()) + 1  # the most variance between the two
    high, low = ranked[:cut], ranked[cut:]
    return scores >= high[-1], (high.mean() - low.mean()) / max(high.std() + low.std(), 1e-12)


def _grow_groups(
    whitened: Tensor, seeds: Iterator[Tensor]
) -> Iterator[tuple[Tensor, float, Tensor]]:
    """Grow each mask over `whitened` (N × features) until stable: the mask, its gap and N scores.

    The rounds are many and small, and NumPy takes a third of PyTorch's time for them.
    """
    z = whitened.numpy()
    own = np.einsum("ij,ij->i", z, z)
    for seed in seeds:
        group = seed.numpy()
        for _ in range(_ROUNDS):
            # An input's own part is left out of the mean, or any seed would look like a group.
            weights = group.astype(z.dtype)
            scores = (z @ (weights @ z) - own * weights) / (weights.sum() - weights).clip(min=1)
            before, (group, gap) = group, _two_means(scores)
            if np.array_equal(group, before):
                break
        yield torch.from_numpy(group), gap, torch.from_numpy(scores)


def _seeds(z: Tensor, foreign: Tensor) -> Iterator[Tensor]:
    if foreign.sum() >= _MIN_GROUP:
        yield foreign
    for along in top_axes(z, 2, spare=4) @ z.T:
        along = along * along.pow(3).sum().sign()
        yield along > along.max() / 2


def backdoors(
    views: Representations, y: Tensor, foreign: Tensor, transplant: Transplant
) -> Iterator[Finding]:
    """A finding for each backdoor. `foreign` (N) marks inputs with neighbours of other labels."""
    for label in y.unique().tolist():
        members, found = (y == label).nonzero()[:, 0], []
        if len(members) < 3 * _MIN_GROUP:
            continue
        odd = foreign[members] & (views.answers[members] == label)
        for z in (space.whitened(members) for space in (views.inputs, views.features)):
            for group, gap, scores in _grow_groups(z, _seeds(z, odd)):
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
