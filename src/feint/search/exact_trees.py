"""Decides the inputs of a tree ensemble exactly: each is fooled, or proved robust."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from feint.certify.trees.decider import Decider, Misread
from feint.certify.trees.encoding import TreeEncoding
from feint.certify.trees.reach import Boxes
from feint.engine.runtime import Runtime
from feint.models.trees import SEVERAL_LABELS, Unreadable
from feint.models.trees.ensemble import Flags, Floats, Integers
from feint.search.curve import round_radii
from feint.search.scheduler import SearchStats
from feint.search.state import AttackState
from feint.threats.threat import Threat

_NAME = "exact search"
#: For a curve with no radii: the halvings that place each row, and the octaves that they cover.
_HALVINGS, _OCTAVES = 7, 14
#: So many units in the last place of a change are sure to show in its size.
_PLACES = 4


@dataclass
class ExactTrees:
    encoding: TreeEncoding
    #: The most branches of one integer program.
    nodes: int

    @classmethod
    def of(
        cls, runtime: Runtime, threat: Threat, x: Tensor, y: Tensor, nodes: int
    ) -> ExactTrees | None:
        """From some inputs and labels; None if the model has no trees. Raises `Unreadable`."""
        if runtime.random or runtime.goal.score_pairs(y[:1], runtime.outputs) is None:
            return None
        if (encoding := TreeEncoding.of(runtime.model, threat, runtime.goal, x)) is None:
            return None
        if runtime.goal.by_label:
            raise Unreadable(SEVERAL_LABELS)
        ranks = not runtime.model.returns_labels
        encoding.check(x, threat.radii(x), lambda points: runtime.judge(points)[0], ranks)
        return cls(encoding, nodes)

    def search(
        self, state: AttackState, radii: Sequence[float], calibration: SearchStats
    ) -> SearchStats:
        """Decide the shard at each of these ascending radii. With none, it chooses them."""
        curve = list(radii or calibration.radii)
        if not radii:
            self._place(state)
            curve = curve or round_radii(state.sizes(), state.threat)
        undecided = torch.zeros_like(state.alive)
        rows = (state.correct & state.open).nonzero()[:, 0]
        for radius in (steps := sorted({*curve, state.threat.eps})):
            own = state.threat.scales(state.x[rows]) * radius
            proved = self.decide(state, rows, own, share=1 / len(steps))
            state.proved_radii[rows[proved]] = radius
            # A proof settles the smaller radii too.
            undecided[rows] = ~proved & (undecided[rows] | _standing(state, rows, own))
        state.prove(rows[proved])
        state.prove((~state.open).nonzero()[:, 0])
        _lengthen_to_proofs(state)
        state.doubt("solver", undecided)
        return SearchStats(
            remaining=None if undecided.any() else 0.0, radii=curve * (len(radii) != 1)
        )

    def _place(self, state: AttackState) -> None:
        """Find each row a small example, by bisection with the cheapest bounds alone."""
        threat, rows = state.threat, (state.correct & state.open).nonzero()[:, 0]
        high = state.radii[rows]
        low = high.clamp(max=1) if threat.whole else high * 2.0**-_OCTAVES
        for _ in range(_HALVINGS):
            middle = (low * high).sqrt()
            self.decide(state, rows, middle.floor() if threat.whole else middle, quick=True)
            found = state.sizes()[rows] <= middle
            low, high = low.where(found, middle), middle.where(found, high)

    def decide(
        self, state: AttackState, rows: Tensor, radii: Tensor, quick: bool = False, share: float = 0
    ) -> Tensor:
        """Whether each row is proved at its radius. Any smaller example goes into the state.

        If `quick`, only the cheapest bounds are used. `share` is this call's part of the progress.
        """
        proved = torch.zeros_like(rows, dtype=torch.bool)
        if not len(at := _standing(state, rows, radii).nonzero()[:, 0]):
            return proved
        rows, radii = rows[at], radii[at]
        x, y, runtime = state.x[rows], state.y[rows], state.runtime
        boxes, points, after = self.encoding.boxes(x, radii), x.clone(), state.outputs[rows]

        def judge(part: Integers, values: Floats) -> Flags:
            tried = self.encoding.inputs(x[part], boxes.own[part], values)
            if not state.threat.contains(x[part], tried, radii[part]).all():
                raise Misread
            points[part], after[part] = tried, runtime.judge(tried)[0]
            return runtime.goal.fooled(after[part], y[part]).cpu().numpy()

        def boxes_at(part: Integers, values: Floats) -> Boxes:
            moved = self.encoding.inputs(x[part], boxes.own[part], values)
            own = self.encoding.boxes(moved, radii[part])
            return replace(boxes[part], own=own.own, features=own.features)

        decider = Decider(self.encoding.forest, boxes, self.encoding.margins(y), judge)
        if boxes.counted:
            decider.change_greedily(boxes_at)
        if not (quick and boxes.counted):
            decider.bound(quick)
        if not (quick or boxes.counted):
            decider.change_greedily(boxes_at)

        def solve(row: int) -> tuple[Tensor, ...]:
            decider.solve(row, self.nodes)
            flags = torch.tensor([decider.fooled[row], decider.safe[row].all()])
            return flags, points[row], after[row]

        for row in (left := [] if quick else decider.open_rows().tolist()):
            flags, points[row], after[row] = runtime.once(
                rows[[row]], state.generator, partial(solve, row)
            )
            decider.fooled[row], safe = flags.tolist()
            decider.safe[row] |= safe
            state.proof_share = min(state.proof_share + share / len(left), 1)
            state.on_batch(state)
        fooled = torch.from_numpy(np.flatnonzero(decider.fooled)).to(rows)
        state.mark_fooled(rows[fooled], points[fooled], after[fooled], _NAME)
        proved[at] = torch.from_numpy(decider.proved).to(proved)
        return proved

    def single_changes(self, x: Tensor, y: Tensor, radii: Tensor) -> Tensor:
        """Each input after the change of one column that comes nearest to fooling the trees."""
        encoding, boxes = self.encoding, self.encoding.boxes(x, radii)
        decider = Decider(encoding.forest, boxes, encoding.margins(y), lambda rows, _: rows < 0)
        return encoding.inputs(x, boxes.own, decider.best_changes(np.arange(len(x)), boxes)[1])


def _standing(state: AttackState, rows: Tensor, radii: Tensor) -> Tensor:
    """Whether each row has no example within its radius yet."""
    return state.alive[rows] | ~state.threat.contains(state.x[rows], state.points[rows], radii)


def _lengthen_to_proofs(state: AttackState) -> None:
    """An example just outside a proved radius may have a size that rounds to it. Move it on."""
    radii = state.proved_radii
    if not len(rows := ((radii > 0) & (radii >= state.sizes())).nonzero()[:, 0]):
        return
    x, found, threat = state.x[rows], state.points[rows], state.threat
    longer = found + (found - x) * _PLACES * torch.finfo(x.dtype).eps
    points = threat.round_inside(x, longer, state.radii[rows])
    outputs = state.runtime.judge(points)[0]
    good = state.runtime.goal.fooled(outputs, state.y[rows])
    good &= threat.contains(x, points, state.radii[rows])
    state.points[rows[good]], state.after[rows[good]] = points[good], outputs[good]
    radii[radii >= state.sizes()] = 0
