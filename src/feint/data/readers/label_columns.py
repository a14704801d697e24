"""A table's labels where an input may have several: a column each, or one of joined names."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from feint.data.classes import Classes
from feint.data.labels import NAMES, LabelColumns
from feint.data.readers.sheets import as_numbers, require_filled
from feint.data.readers.tables import find_column, split_labels
from feint.errors import FeintError

if TYPE_CHECKING:
    import pandas as pd

_WORDS = {"true": 1, "false": 0, "yes": 1, "no": 0}


def split_any_labels(
    frame: pd.DataFrame, label: str | None, inputs: Collection[str], numerals: Collection[str],
    several: Sequence[str] | None, listing: bool = False,
) -> tuple[pd.DataFrame, Any]:  # fmt: skip
    """As `split_labels`, where `label` may also list columns.

    `several` are the names of the labels of a multi-label model, as far as they are known, and
    None for any other. In a `listing` of files, no other column is an input.
    """
    frame = frame.rename(columns=str)
    names = list(frame.columns)
    if label is not None and "," in label and label not in names:
        columns = [find_column(names, part.strip(), "--label") for part in label.split(",")]
    elif several is None or (label == "none" and label not in names):
        if listing and label is None:
            _ask_about_flags(frame)
        return split_labels(frame, label, inputs, numerals)
    elif label is not None:
        columns = [find_column(names, label, "--label")]
    else:
        rest = frame[[name for name in names if name not in inputs]]
        if not (columns := _likely(rest, Classes(several), listing or bool(inputs))):
            return split_labels(frame, label, inputs, numerals)
    if len(columns) == 1 and not _is_binary(frame[columns[0]]):
        return frame.drop(columns=columns), _joined(frame[columns[0]])
    values = np.stack([_flags(frame[name]) for name in columns], 1)
    return frame.drop(columns=columns), LabelColumns(values, columns)


def _ask_about_flags(frame: pd.DataFrame) -> None:
    """Several columns of 0 and 1 may be labels, or may be facts such as a patient's sex."""
    flags = [name for name in frame.columns if _is_binary(frame[name])]
    if len(flags) > 1 and not any(name.lower() in NAMES for name in frame.columns):
        raise FeintError(
            f"The columns {', '.join(flags[:6])} might hold the labels; give --task multilabel if "
            "an input may have several, or else name their column with --label, or --label none."
        )


def _likely(rest: pd.DataFrame, known: Classes, spare: bool) -> list[str]:
    """The columns that hold the labels. If the `rest` are `spare`, none of them is an input."""
    if len(usual := [name for name in rest.columns if name.lower() in NAMES[1:]]) == 1:
        return usual
    own = [name for name in rest.columns if known.named(name)]
    if own and (len(own) == len(known.names) or spare):
        return own
    if not spare:
        return []
    joined = [name for name in rest.columns if rest[name].astype(str).str.contains(r"\|").any()]
    return joined if len(joined) == 1 else [name for name in rest.columns if _is_binary(rest[name])]


def _texts(column: pd.Series[Any]) -> list[str]:
    return [str(cell).strip().lower() for cell in column.dropna()]


def _is_binary(column: pd.Series[Any]) -> bool:
    """Whether it says yes or no. Some data marks doubt by -1 or a blank, which is refused later."""
    cells = {text.removesuffix(".0").removesuffix(",0") for text in _texts(column)} - {""}
    return bool(cells) and cells <= {"0", "1", "-1", *_WORDS}


def _flags(column: pd.Series[Any]) -> Any:
    require_filled(column)
    if set(texts := _texts(column)) <= _WORDS.keys():
        return np.array([_WORDS[text] for text in texts], float)
    if (numbers := as_numbers(column)) is None:
        raise FeintError(
            f"The column {column.name} holds text; give 1 where the label is present and 0 where "
            "it is not, or name with --label the one column that lists the labels."
        )
    return numbers


def _joined(column: pd.Series[Any]) -> Any:
    """Each cell as text, or for lists of 0 and 1 that are all as long, as a row of them."""
    cells = column.astype(object).where(column.notna(), "").tolist()
    lists = [list(cell) for cell in cells if isinstance(cell, list | tuple | set | np.ndarray)]
    if len(lists) < len(cells):
        return np.array([str(cell) for cell in cells], str)
    if len({len(one) for one in lists}) == 1 and {v for one in lists for v in one} <= {0, 1}:
        return np.array(lists, float)
    return np.array(["|".join(map(str, one)) for one in lists], str)
