"""Several labels for each input, as users store them, and which of a model's outputs each is."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from feint.data.classes import Classes, match_folders, name_classes
from feint.data.source import Source
from feint.errors import FeintError, shape_text

#: What may join names in one cell. The first that the data holds is the one.
SEPARATORS = "|;,"
#: What a cell says for no label at all, unless the model has a label of that name.
_NOTHING = {"", "no finding", "no findings", "none", "-"}


def split_names(cells: Sequence[str], known: Classes) -> list[list[str]]:
    """The names in each cell, such as `Edema|Mass`, `['Edema', 'Mass']` or `3 7`."""
    joined = [cell for cell in cells if not known.named(cell)]
    separator = next((one for one in SEPARATORS if any(one in cell for cell in joined)), None)
    # Spaces also occur inside names, so they separate only where each word is a label of its own.
    words = {word for cell in joined if cell.lower() not in _NOTHING for word in cell.split()}
    by_spaces = all(known.named(word) or word.isdecimal() or word in cells for word in words)

    def names(cell: str) -> list[str]:
        if known.named(cell):
            return [cell]
        if cell.lower() in _NOTHING:
            return []
        cell = cell[1:-1] if cell[0] + cell[-1] in ("[]", "()", "{}") else cell
        parts = cell.split(separator) if separator or by_spaces else [cell]
        parts = [part.strip().strip("'\"") for part in parts]
        return [part for part in parts if known.named(part) or part.lower() not in _NOTHING]

    return [names(cell) for cell in cells]


@dataclass
class MultiHot:
    """Turns the labels of a source into a column of 0 and 1 for each of a model's outputs."""

    #: What the model's outputs are called, if that is known.
    names: Sequence[str] | None
    count: int
    #: For cells of joined names, the row that each stands for: cells × outputs.
    rows: Tensor | None = None
    #: For named columns, the column of each output.
    columns: list[int] | None = None

    @classmethod
    def of(cls, source: Source, known: Classes, count: int, first: Tensor) -> MultiHot:
        """For a model of `count` outputs. `first` are some of the source's labels."""
        if source.folders is not None and first.ndim == 1:
            cells = split_names(source.folders, known)
            found = sorted({name for cell in cells for name in cell})
            names, outputs = name_classes(known, replace(source, folders=found), count)
            place = dict(zip(found, outputs or (), strict=True))
            rows = torch.zeros(len(cells), count)
            for row, cell in zip(rows, cells, strict=True):
                row[[place[name] for name in cell]] = 1
            return cls(names, count, rows=rows)
        if source.labelled:
            _check_width(first, count)
        headings = source.folders
        if headings is None and len(given := list(map(str, source.class_names or ()))) == count:
            headings = given if all(len(known.named(name)) == 1 for name in given) else None
        names = name_classes(known, replace(source, folders=None), count)[0]
        if headings is None or not known.names:  # the columns are in the model's order
            return cls(headings or names, count)
        outputs = match_folders(headings, known, count)
        if missing := sorted(set(range(count)) - set(outputs)):
            raise FeintError(f"No column holds the label {known.names[missing[0]]}; add one.")
        return cls(names, count, columns=[outputs.index(at) for at in range(count)])

    def __call__(self, y: Tensor, indices: Tensor) -> Tensor:
        """As batch × outputs. Errors name an input by `indices`."""
        if self.rows is not None:
            return self.rows[y].long()
        _check_width(y, self.count)
        y = y.reshape(len(y), -1)
        y = y if self.columns is None else y[:, self.columns]
        for row, at in ((y != 0) & (y != 1)).nonzero()[:1].tolist():
            name = self.names[at] if self.names else at
            raise FeintError(
                f"Input {int(indices[row])} has {float(y[row, at]):g} for the label {name}; give 1 "
                "where a label is present and 0 where it is not, or remove the input."
            )
        return y.long()


def _check_width(y: Tensor, count: int) -> None:
    if y[0].numel() != count or y.squeeze(-1).ndim > 2:
        raise FeintError(
            f"The model has {count} outputs, and each input's label has shape "
            f"{shape_text(y.shape[1:] or (1,))}; give a 0 or a 1 for each output, or the names of "
            "the labels joined by |."
        )
