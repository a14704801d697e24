"""Columns of pandas categories, as XGBoost and LightGBM read them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from feint.models.sklearn_steps import dense
from feint.models.trees.ensemble import Floats

#: The categories that a model was trained on, in the order of their codes, by column number.
Known = Mapping[int, Sequence[Any]]
#: Stands for each character of a name that a library did not save.
LOST = "\N{REPLACEMENT CHARACTER}"


def _completed(categories: Sequence[Any], column: Any) -> list[Any]:
    """The categories, where one whose end is lost has the only name in the column that fits it."""
    found = list(categories)
    for at, name in enumerate(categories):
        if isinstance(name, str) and name.endswith(LOST):
            words = (w for w in column.astype("category").cat.categories if w not in categories)
            fit = [w for w in words if len(w) == len(name) and w.startswith(name.rstrip(LOST))]
            found[at] = fit[0] if len(fit) == 1 and fit[0] not in found else name
    return found


def as_codes(rows: Any, known: Known) -> Floats:
    """Rows × columns of numbers. A category is its code, or NaN if the model does not know it."""
    if not hasattr(rows, "columns"):
        return dense(rows)
    columns = []
    for at, (_, column) in enumerate(rows.items()):
        if column.dtype.name == "category":
            if at in known:
                column = column.cat.set_categories(_completed(known[at], column))
            codes = column.cat.codes
            columns.append(np.where(codes < 0, np.nan, codes))
        else:
            columns.append(column.to_numpy(float, na_value=np.nan))
    return np.stack(columns, 1)


def with_category_types(rows: Any, known: Known) -> Any:
    """A DataFrame whose `known` columns have the type that they were trained with.

    A value that the model does not know is kept, so that its library decides what that means.
    """
    if not known or not hasattr(rows, "columns"):
        return rows
    import pandas as pd

    rows = rows.copy(deep=False)
    for at in known:
        column = rows.iloc[:, at].astype("category")
        usual = pd.Index(categories := _completed(known[at], column))
        values, codes = column.cat.categories.tolist(), column.cat.codes.to_numpy()
        if usual.dtype.kind in "iufb":  # a table holds these as floats, or as their names
            names = {str(category): category for category in categories}
            values = [names.get(value, value) for value in values]
        places = {category: place for place, category in enumerate(categories)}
        for used in np.unique(codes[codes >= 0]):
            places.setdefault(values[used], len(places))
        every: Any = pd.Index(list(places)) if len(places) > len(usual) else usual
        codes = np.array([*(places.get(value, -1) for value in values), -1])[codes]
        rows.isetitem(at, pd.Categorical.from_codes(codes, every))
    return rows
