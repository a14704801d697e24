"""Adds up an audit's shards as they finish."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from feint.data.shards import Shard
from feint.evaluation.result import Exhibit
from feint.evaluation.table_changes import Edits
from feint.models.model import Cost
from feint.models.readout import are_probabilities
from feint.runs.example_files import Format, npy
from feint.search.rounding import on_grid
from feint.search.scheduler import SearchStats
from feint.search.state import AttackState

#: The report shows this many examples, or fewer if they would hold more values than this.
_GALLERY_EXAMPLES, _GALLERY_VALUES = 24, 1_500_000


@dataclass
class ShardResult:
    """The outcome of one shard's search, on the CPU."""

    #: The per-input fields of a `Result`.
    columns: dict[str, Tensor]
    examples: dict[int, Tensor]
    #: With rows counted from the shard's first.
    gallery: list[Exhibit]
    #: How many inputs each attack fooled.
    fooled_by: dict[str, int]
    #: None unless the shard was finished.
    findings: SearchStats | None
    cost: Cost = field(default_factory=Cost)
    #: Why the shard was not searched: the model is unstable, or right no more than by chance.
    setup_fault: str | None = None
    #: What the model says before and after, where that is text.
    texts: list[tuple[str, str]] = field(default_factory=list)
    #: Single examples as files, by name.
    files: dict[str, bytes] = field(default_factory=dict)
    #: For a table, the values that the examples change.
    edits: Edits | None = None
    #: For several labels, the examples besides the inputs' own, by position in the data and label.
    label_examples: dict[tuple[int, int], Tensor] = field(default_factory=dict)


def _confidence(state: AttackState, outputs: Tensor) -> float | None:
    """The probability that the model gives its answer, if it gives any."""
    exact = state.runtime.exact
    if not exact.goal.votes or exact.model.returns_labels or not outputs.isfinite().all():
        return None
    if exact.model.readout.threshold == 0:  # one logit z, read as the scores -z and z
        outputs = outputs / 2
    return float((outputs if are_probabilities(outputs[None]) else outputs.softmax(0)).max())


def shard_result(
    shard: Shard,
    state: AttackState,
    findings: SearchStats | None,
    saving: Format | None,
    white: bool,
    plain: Callable[[Tensor], Tensor],
) -> ShardResult:
    """What the search of a shard found. Without `findings` it is unfinished, and none is robust.

    `plain` turns inputs as the search had them into the user's.
    """
    finished = findings is not None
    goal, alive, indices = state.runtime.exact.goal, state.alive, shard.indices.tolist()
    fooled = (state.correct & ~alive).nonzero()[:, 0]
    columns = {
        "indices": shard.indices,
        "labels": shard.y,
        "predictions": state.predictions,
        "answers": goal.answers(state.after.where(~alive[:, None], state.outputs), state.y),
        "clean": state.correct,
        "noisy": state.noisy,
        "robust": alive & finished,
        "proved": state.proved & finished,
        "proved_radii": state.proved_radii * finished,
        "unsettled": state.unsettled & finished,
        "unfinished": alive & (not finished),
        "exempt": alive & ~state.open,
        "sizes": state.sizes(),
    }
    if findings is not None:
        findings.causes = {cause: int(flags.sum()) for cause, flags in state.causes.items()}
    rows = fooled.tolist()
    shown = {row: (plain(state.points[row]).cpu().clone(), state.after[row]) for row in rows}
    found = ShardResult(
        {name: column.cpu() for name, column in columns.items()},
        {indices[row]: shown[row][0] for row in rows},
        [],
        dict(state.falls),
        findings,
    )
    if saving is not None and finished and rows:
        kept, points, outputs = on_grid(state, fooled, saving.grid, white and not goal.graded)
        rounded = dict(
            zip(kept.tolist(), zip(plain(points).cpu(), outputs, strict=True), strict=True)
        )
        shown |= rounded
        for row in rows:
            suffix, encode = (saving.suffix, saving.encode) if row in rounded else (".npy", npy)
            found.files[f"examples/{indices[row]}{suffix}"] = encode(shown[row][0])
    # One of each class comes first, so that the gallery shows them all even in sorted data.
    firsts = dict(zip(map(str, shard.y[rows].tolist()[::-1]), rows[::-1], strict=True)).values()
    for row in list(dict.fromkeys([*sorted(firsts), *rows]))[: _gallery_size(state.x[0])]:
        (point, after), original = shown[row], plain(state.x[row]).to("cpu", copy=True)
        confidences = _confidence(state, state.outputs[row]), _confidence(state, after)
        said = goal.shown(torch.stack([state.outputs[row], after]), state.y[[row, row]])
        found.gallery.append(Exhibit(row, original, point.clone(), said, confidences))
    if not goal.votes and isinstance((before := goal.shown(state.outputs, state.y))[0], str):
        found.texts = list(zip(before, goal.shown(state.after, state.y), strict=True))
    return found


def _gallery_size(example: Tensor) -> int:
    """How many examples of this size the gallery holds."""
    # A page shrinks pictures, but holds every sample of a clip three times.
    cost = example.numel() * 5 if example.ndim == 1 else min(example.numel(), _GALLERY_VALUES // 6)
    return max(1, min(_GALLERY_EXAMPLES, _GALLERY_VALUES // cost))


class Accumulator:
    """Keeps a few numbers for each input, and any examples that have not gone to a run folder."""

    def __init__(self) -> None:
        # Lists, since small tensors kept from every shard would fragment the heap between big ones.
        self._columns: dict[str, list[Any]] = {}
        self._kinds: dict[str, torch.dtype] = {}
        self.examples: dict[int, Tensor] = {}
        self.inputs = self.robust = 0
        self.fooled_by: Counter[str] = Counter()
        self.gallery: list[Exhibit] = []
        self.texts: list[tuple[str, str]] = []
        self.edits: list[Edits] = []

    def trim(self, found: ShardResult) -> None:
        """Leave the next shard only as many exhibits as the gallery has room for."""
        room = min((_gallery_size(exhibit.original) for exhibit in found.gallery), default=0)
        del found.gallery[max(0, room - len(self.gallery)) :]

    def add(self, found: ShardResult) -> None:
        """Add the next shard's result."""
        self.examples.update(found.examples)
        self.gallery += [one._replace(row=self.inputs + one.row) for one in found.gallery]
        for name, column in found.columns.items():
            self._columns.setdefault(name, []).extend(column.tolist())
            self._kinds[name] = column.dtype
        self.fooled_by.update(found.fooled_by)
        self.texts += found.texts
        self.edits += [] if found.edits is None else [found.edits]
        self.inputs += len(found.columns["clean"])
        self.robust += int((found.columns["robust"] | found.columns["unfinished"]).sum())

    def columns(self) -> dict[str, Any]:
        """The per-input fields of a `Result`."""
        kinds = self._kinds.items()
        return {name: torch.tensor(self._columns[name], dtype=kind) for name, kind in kinds}
