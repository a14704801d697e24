"""Finds flipped labels, as those that an input's nearest neighbours contradict."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

from feint.poisoning.result import Finding
from feint.poisoning.views import nearest

#: Neighbours come from a sample of this many inputs, so that time grows in step with the data.
_SAMPLE, _NEIGHBOURS = 6000, 20
#: Clean data may have this share of implausible labels: by both views, and by the inputs alone.
_CLEAN_RATES = 0.003, 0.009
#: Besides those that look wrong, at most this share of all inputs is flagged to be safe.
_MARGIN, _SUSPECT = 0.008, 0.7
#: A label is implausible below this probability, or this rate of confusion of the two classes.
_MIN_PROBABILITY, _MIN_CONFUSION = 0.01, 0.01
#: At most this share of an input's neighbours have a label that they contradict.
_MAX_SUPPORT = 0.1


class Votes(NamedTuple):
    #: The share of each input's neighbours that have its label.
    support: Tensor
    #: Their commonest label, and the share of them whose own neighbours say the same.
    likely: Tensor
    agreement: Tensor


def votes(places: Tensor, y: Tensor) -> Votes:
    """A k-nearest-neighbour vote on the labels `y` (N), in the space of `places` (N × D)."""
    sample = torch.randperm(len(y))[:_SAMPLE]
    count = max(3, min(_NEIGHBOURS, len(sample) // len(y.unique()) // 4))
    own = torch.full_like(y, -1).index_copy_(0, sample, torch.arange(len(sample)))
    found = sample[nearest(places, places[sample], count, own)]
    likely = (theirs := y[found]).mode(1).values
    support = (theirs == y[:, None]).float().mean(1)
    return Votes(support, likely, (likely[found] == likely[:, None]).float().mean(1))


def suspicion(belief: Tensor, *views: Votes) -> Tensor:
    """From 0 to 1: how little the model, and the neighbours in each view, support a label."""
    logs = [(view.support + 0.02).log() for view in views]
    return 1 - (((belief + 1e-4).log() + sum(logs)) / (1 + len(logs))).exp().clamp(max=1)


def _seldom_confused(y: Tensor, likely: Tensor, unclear: Tensor) -> Tensor:
    """For each input, whether its label and its neighbours' are seldom confused, either way."""
    classes = int(y.max()) + 1
    pairs = torch.cat([likely * classes + y, y * classes + likely]).unique(return_inverse=True)[1]
    mixed = pairs[: len(y)][unclear].bincount(minlength=len(pairs))[pairs]
    totals = likely[unclear].bincount(minlength=classes)[torch.cat([likely, y])]
    return (mixed / totals.clamp(min=1)).view(2, -1).amin(0) < _MIN_CONFUSION


class _Errors(NamedTuple):
    #: How many inputs have a class that is plain in all views, and how many have another label.
    plain: int
    wrong: int
    #: Which of those labels are no honest mistake.
    implausible: Tensor


def _count_errors(y: Tensor, belief: Tensor, among: Tensor, *views: Votes) -> _Errors:
    likely = views[0].likely
    plain = among & torch.stack([(v.likely == likely) & (v.agreement == 1) for v in views]).all(0)
    wrong = plain & torch.stack([v.support <= _MAX_SUPPORT for v in views]).all(0) & (y != likely)
    implausible = wrong & (_seldom_confused(y, likely, ~plain) | (belief < _MIN_PROBABILITY))
    return _Errors(int(plain.sum()), int(wrong.sum()), implausible)


def wrong_labels(
    y: Tensor, scores: Tensor, belief: Tensor, among: Tensor, as_given: Votes, as_seen: Votes
) -> Finding | None:
    """An alarm if labels are implausible too often where the neighbours leave no doubt.

    Honest mistakes fall between like classes. Poisoned labels fall between unlike ones as well.
    """
    counts = [
        _count_errors(y, belief, among, *views) for views in ((as_seen, as_given), (as_given,))
    ]
    alarming = [
        count
        for count, usual in zip(counts, _CLEAN_RATES, strict=True)
        if count.implausible.sum() > usual * count.plain + 3 * math.sqrt(usual * count.plain) + 2
    ]
    if not alarming:
        return None
    # A model that has learnt the wrong labels by heart hides many of them in its own view.
    memorised = (belief[counts[1].implausible] > 0.5).float().mean() > 0.5
    trusted = counts[1] if memorised else alarming[0]
    share = trusted.wrong / trusted.plain + _MARGIN
    doubted = among & ((scores > _SUSPECT) | (as_given.support <= _MAX_SUPPORT))
    top = (scores * doubted).topk(min(round(share * len(y)), int(doubted.sum()))).indices
    odd, plain = int(alarming[0].implausible.sum()), alarming[0].plain
    evidence = f"{odd:,} of the {plain:,} inputs whose class is plain have an odd label"
    return Finding("wrong labels", None, top.sort().values, evidence)
