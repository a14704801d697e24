"""Columns of pandas categories, as XGBoost and LightGBM read them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from feint.models.sklearn_steps import dense
from feint.models.trees.ensemble import Floats

#: The categories that a model was trained on, in the order of their codes, by column number.
Known = Mapping[int, Sequence[Any]]


def as_codes(rows: Any, known: Known) -> Floats:
    """Rows × columns of numbers. A category is its code, or NaN if the model does not know it."""
    if not hasattr(rows, "columns"):
        return dense(rows)
    columns = []
    for at, (_, column) in enumerate(rows.items()):
        if column.dtype.name == "category":
            codes = (column.cat.set_categories(known[at]) if at in known else column).cat.codes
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
    for at, categories in known.items():
        column, usual = rows.iloc[:, at], pd.Index(categories)
        values = column.astype(object)
        if usual.dtype.kind in "iufb":  # a table holds these as floats, or as their names
            names = {str(category): category for category in categories}
            values = values.map({one: names.get(one, one) for one in values.dropna().unique()})
        others = [one for one in values.dropna().unique() if one not in usual]
        every: Any = pd.Index([*categories, *others]) if others else usual
        codes = every.astype(object).get_indexer(pd.Index(values, dtype=object))
        rows.isetitem(at, pd.Categorical.from_codes(codes, every))
    return rows
