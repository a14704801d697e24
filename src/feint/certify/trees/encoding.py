"""A user's tree model and threat, in the decider's terms, checked against the model's answers."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from feint.certify.linear import Category
from feint.certify.trees.decider import Margins
from feint.certify.trees.forest import Forest, NotOrdered
from feint.certify.trees.reach import Boxes, reach
from feint.errors import explained
from feint.goals import Goal
from feint.models.functions import Function
from feint.models.model import Model
from feint.models.trees import Unreadable
from feint.models.trees.ensemble import Floats
from feint.threats.threat import Threat

#: How many thresholds are tried on the model, from both sides.
_PROBES = 256
#: Past this lead, a model's probabilities may no longer show a change of its scores.
_SATURATED = 8
#: How far an output may be rounded after its link, as a share of its size.
_OUTPUT_ROUNDING = 2.0**-22
#: Stands for a limit that the link puts out of reach.
_NEVER = 1e300


@dataclass(frozen=True)
class TreeEncoding:
    forest: Forest
    threat: Threat
    goal: Goal
    categories: list[Category]

    @classmethod
    def of(cls, model: Model, threat: Threat, goal: Goal, x: Tensor) -> TreeEncoding | None:
        """For inputs like these, or None if the model has no trees. Raises `Unreadable`."""
        function = model.module
        if not isinstance(function, Function) or (trees := function.read_trees()) is None:
            return None
        if not threat.box and threat.most_changed(threat.radii(x)) is None:
            raise Unreadable("trees are decided only under L∞ and L0; give --norm linf or l0")
        x = x.cpu()
        if model.readout.threshold is not None:
            raise Unreadable("its single output is read as two classes; give the classifier itself")
        numbered = torch.arange(x[0].numel()).view_as(x[:1])
        if model.layout and not model.layout(numbered).flatten().equal(numbered.flatten()):
            raise Unreadable(
                "it takes its inputs' axes in another order; give the data in that one"
            )
        convert = function.convert
        assert convert is not None

        def features(rows: Any) -> Floats:
            return trees.features(
                convert(model.prepared(torch.from_numpy(rows).view(-1, *x.shape[1:])))
            )

        free = set(threat.discrete.categories)
        choices = [one for one in threat.choices() if one[0] and one[0][0] in free]
        categories = [Category(columns, values, values[:, :0]) for columns, values in choices]
        sample = x.flatten(1)[:1].numpy()
        moves = (
            np.ones(sample.shape[1], bool)
            if threat.mask is None
            else threat.mask.expand(x.shape[1:]).flatten().numpy().copy()
        )
        moves[[*free, *threat.discrete.fixed]] = False
        low, high = (np.where(moves, end, 0).astype(sample.dtype) for end in threat.bounds)
        tables = [(columns, values.numpy()) for columns, values in choices]
        try:
            with explained("The model's steps fail on values within the threat", "give --range"):
                forest = Forest(
                    trees,
                    features,
                    sample,
                    (low, high),
                    tables,
                    threat.discrete.integers,
                    goal.votes,
                )
        except NotOrdered as column:
            raise Unreadable(
                f"it reads column {column} as a category, which the threat moves as a number; list "
                "it in --categorical or --fixed"
            ) from None
        return cls(forest, threat, goal, categories)

    def boxes(self, x: Tensor, radii: Tensor) -> Boxes:
        """All that the threat allows for these inputs."""
        x, radii = x.cpu(), radii.cpu()
        flat, (low, high) = x.flatten(1), self.threat.ends(x, radii)
        own, pinned = [flat.double()], [~(low < high)]
        for one in self.categories:
            own.append(one.current(flat.double().nan_to_num())[:, None].double())
            pinned.append((pinned[0][:, one.columns].all(1) | one.held(flat, self.threat))[:, None])
        lows, highs = (torch.cat([end.double(), *own[1:]], 1).numpy() for end in (low, high))
        most = self.threat.most_changed(radii)
        counts = np.full(len(x), lows.shape[1]) if most is None else most.numpy()
        values, held = torch.cat(own, 1).numpy(), torch.cat(pinned, 1).numpy()
        return Boxes(values, lows, highs, held, self.forest.features(flat.numpy()), counts)

    def inputs(self, x: Tensor, own: Floats, values: Floats) -> Tensor:
        """The inputs `x`, whose variables are `own`, with these other values for them."""
        count = self.forest.columns
        points = torch.from_numpy(values[:, :count]).to(x, copy=True)
        for at, one in enumerate(self.categories, count):
            rows = torch.from_numpy(np.flatnonzero(values[:, at] != own[:, at]))
            points[rows[:, None], one.columns] = one.values[
                values[rows.numpy(), at].astype(int)
            ].to(x)
        return points.view_as(x)

    def margins(self, y: Tensor) -> Margins:
        ensemble = self.forest.ensemble
        pairs = self.goal.score_pairs(y.cpu(), count := len(ensemble.base))
        assert pairs is not None
        ahead, behind, offset = (
            pairs.ahead.numpy(),
            pairs.behind.numpy(),
            pairs.offset.double().numpy(),
        )
        if ensemble.link is not None:  # an offset is then a limit on a quantity
            side = np.where(ahead == count, 1, -1)
            offset = offset - _OUTPUT_ROUNDING * np.abs(offset)
            offset = (side * ensemble.link(side * offset)).clip(-_NEVER, _NEVER)
        return Margins(ahead, behind, offset, pairs.needed)

    def check(
        self, x: Tensor, radii: Tensor, outputs: Callable[[Tensor], Tensor], ranks: bool
    ) -> None:
        """Raise `Unreadable` unless the model does as its trees say, also right at thresholds.

        `ranks` says that its `outputs` move with its scores, and are not just labels.
        """
        forest, boxes = self.forest, self.boxes(x := x[:_PROBES], radii[:_PROBES])
        count, generator = len(forest.ensemble.roots), np.random.default_rng(0)
        rows, trees = np.divmod(generator.permutation(len(x) * count)[: 16 * _PROBES], count)
        found = reach(forest, boxes, rows, trees)
        numeric = generator.permutation(np.flatnonzero(np.isfinite(forest.threshold[found.forks])))
        rows, nodes = found.rows[numeric[:_PROBES]], found.forks[numeric[:_PROBES]]
        at = np.arange(len(rows)), forest.variable[nodes]
        below, above = boxes.own[rows], boxes.own[rows]
        below[at], above[at] = (
            forest.threshold[nodes],
            forest.slot_low[forest.run_start[forest.run_first[forest.children[nodes, 0]]]],
        )
        probes = [self.inputs(x[rows], boxes.own[rows], values) for values in (below, above)]
        points = torch.cat(
            [
                *probes,
                x,
                self.threat.sample(x, torch.Generator(x.device).manual_seed(0), radii[:_PROBES]),
            ]
        )
        ours = forest.ensemble.scores(forest.features(points.flatten(1).cpu().numpy()))
        theirs = outputs(points).double().cpu().numpy()
        if ours.shape != theirs.shape or not self._agree(ours, theirs, len(rows) * ranks):
            raise Unreadable("its answers are not those of its trees as Feint read them")

    def _agree(self, ours: Floats, theirs: Floats, probes: int) -> bool:
        """The first `probes` rows lie just below a threshold, and the next just above it."""
        link, rounding = self.forest.ensemble.link, self.forest.rounding
        if not self.goal.votes:
            ends = (theirs + side * _OUTPUT_ROUNDING * np.abs(theirs) for side in (-1, 1))
            low, high = map(link, ends) if link else ends
            return bool(((ours >= low - rounding) & (ours <= high + rounding)).all())
        leads = ours.max(1, keepdims=True) - ours
        below, above = slice(probes), slice(probes, 2 * probes)
        shown = leads.max(1)[below] < _SATURATED
        moved = shown & (np.abs(leads[below] - leads[above]).max(1) > max(8 * rounding, 1e-3))
        crossed = (theirs[below] != theirs[above]).any(1)
        return bool(
            (leads[np.arange(len(ours)), theirs.argmax(1)] <= rounding).all()
            and crossed[moved].all()
        )
