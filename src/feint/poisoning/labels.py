"""Labels that an input's neighbours contradict."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

from feint.poisoning.result import Finding
from feint.poisoning.views import nearest

#: Neighbours come from a sample of this many inputs, so that time grows in step with the data.
_SAMPLE, _NEIGHBOURS = 6000, 20
#: Clean data may have this share of absurd labels: by both views, and by the inputs alone.
_USUAL = 0.003, 0.009
#: Besides those that look wrong, at most this share of all inputs is flagged to be safe.
_MARGIN, _SUSPECT = 0.008, 0.7
#: A label is absurd if the model gives it less than this, or the two classes mix less than this.
_ABSURD, _UNLIKE = 0.01, 0.01
#: At most this share of an input's neighbours have a label that they contradict.
_LONE = 0.1


class Votes(NamedTuple):
    #: The share of each input's neighbours that have its label.
    support: Tensor
    #: Their commonest label, and the share of them whose own neighbours say the same.
    likely: Tensor
    agreement: Tensor


def votes(places: Tensor, y: Tensor) -> Votes:
    sample = torch.randperm(len(y))[:_SAMPLE]
    count = max(3, min(_NEIGHBOURS, len(sample) // len(y.unique()) // 4))
    found = sample[nearest(places, places[sample], count + 1)]
    own = found == torch.arange(len(y))[:, None]
    own[:, -1] |= ~own.any(1)
    found = found[~own].view(len(y), -1)
    likely = y[found].mode(1).values
    return Votes(
        (y[found] == y[:, None]).float().mean(1),
        likely,
        (likely[found] == likely[:, None]).float().mean(1),
    )


def suspicion(belief: Tensor, *views: Votes) -> Tensor:
    """From 0 to 1: how little the model, and the neighbours in each view, support a label."""
    logs = [(view.support + 0.02).log() for view in views]
    return 1 - (((belief + 1e-4).log() + sum(logs)) / (1 + len(logs))).exp().clamp(max=1)


def _unlike(y: Tensor, likely: Tensor, unclear: Tensor) -> Tensor:
    """Whether each input's label and its neighbours' are classes that seldom mix, in either way."""
    classes = int(y.max()) + 1
    pairs = torch.cat([likely * classes + y, y * classes + likely]).unique(return_inverse=True)[1]
    mixed = pairs[: len(y)][unclear].bincount(minlength=len(pairs))[pairs]
    totals = likely[unclear].bincount(minlength=classes)[torch.cat([likely, y])]
    return (mixed / totals.clamp(min=1)).view(2, -1).amin(0) < _UNLIKE


class _Count(NamedTuple):
    #: How many inputs have a class that is plain in all views, and how many have another label.
    plain: int
    wrong: int
    #: Which of those labels are no honest mistake.
    absurd: Tensor


def _counted(y: Tensor, belief: Tensor, among: Tensor, *views: Votes) -> _Count:
    likely = views[0].likely
    plain = among & torch.stack([(v.likely == likely) & (v.agreement == 1) for v in views]).all(0)
    wrong = plain & torch.stack([v.support <= _LONE for v in views]).all(0) & (y != likely)
    absurd = wrong & (_unlike(y, likely, ~plain) | (belief < _ABSURD))
    return _Count(int(plain.sum()), int(wrong.sum()), absurd)


def wrong_labels(
    y: Tensor, scores: Tensor, belief: Tensor, among: Tensor, as_given: Votes, as_seen: Votes
) -> Finding | None:
    """An alarm if labels are absurd too often where the neighbours leave no doubt.

    Honest mistakes fall between like classes. Poisoned labels fall between unlike ones as well.
    """
    counts = [_counted(y, belief, among, *views) for views in ((as_seen, as_given), (as_given,))]
    alarming = [
        count
        for count, usual in zip(counts, _USUAL, strict=True)
        if count.absurd.sum() > usual * count.plain + 3 * math.sqrt(usual * count.plain) + 2
    ]
    if not alarming:
        return None
    # A model that has learnt the wrong labels by heart hides many of them in its own view.
    by_heart = (belief[counts[1].absurd] > 0.5).float().mean() > 0.5
    trusted = counts[1] if by_heart else alarming[0]
    share = trusted.wrong / trusted.plain + _MARGIN
    doubted = among & ((scores > _SUSPECT) | (as_given.support <= _LONE))
    top = (scores * doubted).topk(min(round(share * len(y)), int(doubted.sum()))).indices
    odd, plain = int(alarming[0].absurd.sum()), alarming[0].plain
    evidence = f"{odd:,} of the {plain:,} inputs whose class is plain have an odd label"
    return Finding("wrong labels", None, top.sort().values, evidence)
