"""What a table's examples change, under the user's own names for columns and categories."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from feint.evaluation.report.record_types import ColumnCounts

#: Examples that change this share of the columns do not tell one from another.
_NEARLY_ALL = 0.9


@dataclass(frozen=True)
class Header:
    """The name of each of a row's values, and for a text column, the words that it counts."""

    names: list[str]
    words: dict[int, list[str]] = field(default_factory=dict)


class Edits(NamedTuple):
    """The values that examples change, in the order of the data."""

    #: Edits × 2: the input's position in the data, and the value's in its row.
    places: Tensor
    #: Edits × 2, in the inputs' precision: the value before and after.
    values: Tensor

    @classmethod
    def between(cls, indices: Tensor, x: Tensor, points: Tensor) -> Edits:
        """The edits that turn rows into examples (both rows × values). NaN is never changed."""
        x, points = x.cpu(), points.cpu()
        row, at = ((x != points) & ~x.isnan()).nonzero().unbind(1)
        return cls(
            torch.stack([indices[row], at], 1), torch.stack([x[row, at], points[row, at]], 1)
        )

    @classmethod
    def joined(cls, parts: Sequence[Edits]) -> Edits:
        return cls(*map(torch.cat, zip(*parts, strict=True)))


@dataclass(frozen=True)
class TableChanges:
    """The edits of all of an audit's examples. A one-hot group of values is one column."""

    header: Header
    groups: Sequence[Sequence[int]]
    edits: Edits

    def of(self, index: int) -> Edits:
        """The edits of the input at this position in the data."""
        start, end = torch.searchsorted(self._indices, torch.tensor([index, index + 1])).tolist()
        return Edits(self.edits.places[start:end], self.edits.values[start:end])

    def fit(self, indices: Tensor) -> bool:
        """Whether they are well formed, and edit only inputs at these positions."""
        (places, values), width = self.edits, len(self.header.names)
        if places.shape != (len(values), 2) or values.shape != places.shape:
            return False
        at = places[:, 1]
        known = ((at >= 0) & (at < width)).all() and all(0 <= n < width for n in self.group_of)
        ordered = ((self._indices * width + at).diff() > 0).all()
        real = values.isfinite().all() and values.diff().all()
        worded = all(
            ((values[at == column] >= 0) & (values[at == column] < len(words))).all()
            for column, words in self.header.words.items()
        )
        audited = torch.isin(self._indices, indices).all()
        return bool(known and ordered and real and worded and audited)

    @cached_property
    def _indices(self) -> Tensor:
        return self.edits.places[:, 0].contiguous()

    @cached_property
    def group_of(self) -> dict[int, Sequence[int]]:
        return {at: group for group in self.groups for at in group}

    @cached_property
    def _stems(self) -> dict[int, str]:
        """For each one-hot value, how all names in its group begin, such as `job_`."""
        stems: dict[int, str] = {}
        for group in self.groups:
            names = [self.header.names[at] for at in group]
            stem = min(names, key=len)[:-1]
            while stem[-1:].isalnum() or not all(name.startswith(stem) for name in names):
                stem = stem[:-1]
            stems |= dict.fromkeys(group, stem)
        return stems

    def column_name(self, at: int) -> str:
        """The name of the column that a value is, or belongs to."""
        names = self.header.names
        if at not in self.group_of:
            return names[at]
        first = [names[one] for one in self.group_of[at]]
        return self._stems[at].rstrip("_=:. [-") or "/".join(first[:3] + ["…"] * (len(first) > 3))

    def category_name(self, at: int) -> str:
        """The category that a 1 in this one-hot value stands for."""
        name = self.header.names[at].removeprefix(self._stems[at])
        return name.removesuffix("]") if "[" in self._stems[at] else name

    def ranking(self, free: Collection[int]) -> list[ColumnCounts]:
        """The columns that examples change, commonest first. `free` are the values that may change.

        There are none if nearly every example changes all that it may, as the smallest ones do.
        """
        width = len(self.header.names)
        first = torch.tensor([self.group_of.get(at, [at])[0] for at in range(width)])
        pairs = (self._indices * width + first[self.edits.places[:, 1]]).unique()
        _, example, sizes = (pairs // width).unique(return_inverse=True, return_counts=True)
        if len(pairs) >= _NEARLY_ALL * len(sizes) * len(first[list(free)].unique()):
            return []
        columns = pairs % width
        every, alone = Counter(columns.tolist()), Counter(columns[sizes[example] == 1].tolist())
        order = sorted(every, key=lambda at: (-every[at], -alone[at], at))
        return [ColumnCounts(self.column_name(at), every[at], alone[at]) for at in order]
