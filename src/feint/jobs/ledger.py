"""Adds up an audit's shards as they finish."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from feint.core.result import Exhibit
from feint.io.run_folder import RunFolder
from feint.search.field import Field

#: The report shows this many examples, or fewer if they would hold more values than this.
_GALLERY_EXAMPLES, _GALLERY_VALUES = 12, 1_500_000
_COLUMNS = {
    **dict.fromkeys(("indices", "labels", "predictions", "answers"), torch.long),
    **dict.fromkeys(("clean", "noisy", "robust", "unfinished"), torch.bool),
}


@dataclass(frozen=True)
class Progress:
    """How far an audit has come."""

    #: Inputs finished, counting the current shard by an estimate of its work.
    done: float
    total: int | None
    #: The share still standing, of the inputs seen so far.
    robust_accuracy: float


class Ledger:
    """Keeps a few numbers for each input. Examples go to the run folder, if there is one."""

    def __init__(self, folder: RunFolder | None) -> None:
        self._folder = folder
        # Lists, since small tensors kept from every shard would fragment the heap between big ones.
        self._columns: dict[str, list[int]] = {name: [] for name in _COLUMNS}
        self._held: dict[int, Tensor] = {}
        self.inputs = self.robust = 0
        self.falls: Counter[str] = Counter()
        self.gallery: list[Exhibit] = []

    @property
    def examples(self) -> Mapping[int, Tensor]:
        return self._held if self._folder is None else self._folder.examples

    def add(self, shard: int, indices: Tensor, field: Field, finished: bool) -> None:
        """Enter a shard. The survivors of an unfinished one are not counted as robust."""
        alive = field.alive.cpu()
        fooled = (field.correct.cpu() & ~alive).nonzero()[:, 0]
        points = field.points[fooled].cpu()
        examples = {int(i): p.clone() for i, p in zip(indices[fooled], points, strict=True)}
        if self._folder is None:
            self._held.update(examples)
        elif examples:
            self._folder.write_examples(shard, examples)

        room = max(1, min(_GALLERY_EXAMPLES, _GALLERY_VALUES // field.x[0].numel()))
        for row in fooled[: room - len(self.gallery)].tolist():
            original = field.x[row].to("cpu", copy=True)
            self.gallery.append(Exhibit(self.inputs + row, original, examples[int(indices[row])]))

        columns = (indices, field.y, field.predictions, field.answers, field.correct, field.noisy)
        standing = alive & finished, alive & (not finished)
        for kept, column in zip(self._columns.values(), (*columns, *standing), strict=True):
            kept += column.tolist()
        self.falls.update(field.falls)
        self.inputs += len(alive)
        self.robust += int(alive.sum())

    def columns(self) -> dict[str, Tensor]:
        """The per-input fields of a `Result`."""
        return {
            name: torch.tensor(self._columns[name], dtype=kind) for name, kind in _COLUMNS.items()
        }
