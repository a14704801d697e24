"""Ranks training inputs by suspicion, and decides whether any are poisoned."""

from __future__ import annotations

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from feint.data.classes import Classes, name_classes
from feint.data.shards import Shard, labelled, shards
from feint.errors import FeintError
from feint.poisoning import labels
from feint.poisoning.backdoors import backdoors
from feint.poisoning.result import Screen
from feint.poisoning.views import nearest, representations_of
from feint.stealth.subject import FEWEST_INPUTS, Subject

_AXES, _TRANSPLANTED = 32, 128


def rows_of(subject: Subject, indices: Tensor) -> Tensor:
    """The inputs at these positions, in this order."""
    rows, order = np.unique(indices.numpy(), return_inverse=True)
    return torch.cat([s.x for s in shards(subject.source, rows, None, subject.model.input_dtype)])[
        order
    ]


@torch.no_grad()
def screen_of(subject: Subject, known: Classes) -> Screen:
    """`feint.poisoning.screen`, for a model and data that are already open."""
    source, model = subject.source, subject.model
    if not source.labelled or len(subject) < FEWEST_INPUTS:
        raise FeintError(f"The screen needs at least {FEWEST_INPUTS} labelled inputs; give more.")
    classes = max(2, model.output(subject.sample[:1]).shape[1])
    (names, folders), y = name_classes(known, source, classes), subject.labels()
    y = labelled(
        Shard(torch.arange(len(y)), y, y), folders, classes, known.names if known.by_value else ()
    ).y
    views = representations_of(subject, y)
    places = views.inputs.leading(_AXES)
    as_given = labels.votes(places, y)
    as_seen = labels.votes(F.normalize(views.features.leading(_AXES)), y)

    def transplant(group: Tensor) -> float:
        label, some = y[group[0]], group[torch.randperm(len(group))[:_TRANSPLANTED]]
        outside = torch.ones_like(y, dtype=torch.bool).index_fill_(0, group, False).nonzero()[:, 0]
        hosts = ((y != label) & (views.answers != label)).nonzero()[:, 0]
        hosts = hosts[torch.randperm(len(hosts))[:_TRANSPLANTED]]
        if not len(hosts):
            return 0.0
        twins = outside[nearest(places[some], places[outside], 1)[:, 0]]
        marked, plain, x = rows_of(subject, torch.cat([some, twins, hosts])).split(
            [len(some), len(some), len(hosts)]
        )
        planted = (x + (marked - plain).mean(0)).clamp(
            x.min(), torch.maximum(x.max(), marked.max())
        )
        answers = subject.batches.map(planted, lambda part: model(part.to(model.device)).cpu())
        said = answers.argmax(1) if answers.shape[1] > 1 else (answers[:, 0] > 0).long()
        return float((said == label).float().mean())

    # A model that has not learnt the data can be carried to a class by anything.
    learnt = (fits := float((views.answers == y).float().mean())) >= 0.5 + 0.5 / classes
    alarms = list(backdoors(views, y, as_given.likely != y, transplant)) if learnt else []
    scores = labels.suspicion(views.belief, as_given, as_seen)
    found = Screen(scores, y, as_given.likely, alarms, class_names=names)
    planted = found.flagged
    if wrong := labels.wrong_labels(y, scores, views.belief, ~planted, as_given, as_seen):
        found.alarms.append(wrong)
    found.scores = scores + planted
    if not learnt:
        found.doubt = (
            f"The model gets only {fits:.0%} of these inputs right; screen with one that was "
            "trained on them."
        )
    return found
