"""Tables to fit small tree models on, and a check of what Feint reads against their predictions."""

import numpy as np
import pandas as pd

TOWNS = ["Oslo", "Zürich", "Lyon", "Bath", "Pisa"]


def numbers(rows=300, missing=False, seed=0):
    """Rows × 4, with many zeros in the last column; and a quantity that depends on all of them."""
    random = np.random.default_rng(seed)
    x = random.normal(size=(rows, 4)) * [1, 1000, 0.01, 2]
    x[:, 3] = x[:, 3].round() + 0.0
    y = x[:, 0] + x[:, 1] * x[:, 2] / 10 + (x[:, 3] == 0) + random.normal(size=rows) / 3
    if missing:
        gaps = random.random(x.shape) < [0.1, 0.1, 0, 0]
        x[gaps], y = np.nan, y + gaps[:, 0] - gaps[:, 1]
    return x, y


def people(rows=300, seed=0):
    """The same with names, gaps, a category of text and one of numbers."""
    (x, y), random = numbers(rows, True, seed), np.random.default_rng(seed + 1)
    frame = pd.DataFrame(x, columns=["age", "net income", "rate", "children"])
    towns, plans = random.integers(-1, 5, rows), random.integers(0, 3, rows)
    frame.insert(1, "town", pd.Categorical.from_codes(towns, TOWNS))
    frame["plan"] = pd.Categorical.from_codes(plans, [30, 10, 20])
    return frame, y + 2 * (towns % 2) - 2 * (plans == 1)


def labels(y, count):
    return np.digitize(y, np.quantile(y, np.arange(1, count) / count))


def at_thresholds(trees, x):
    """`x`, then rows with a gap, then rows just either side of each split that `x` straddles."""
    ensemble, is_frame = trees.ensemble, hasattr(x, "columns")
    nodes = np.flatnonzero((ensemble.left >= 0) & trees.ordered[ensemble.feature])
    if not len(nodes):
        return x
    nodes = np.tile(nodes, 1 + 600 // max(1, len(nodes)))
    features, each = ensemble.feature[nodes], np.arange(len(nodes))
    columns, table = trees.sources[features], pd.DataFrame(x)
    starts = table.iloc[np.random.default_rng(0).integers(len(x), size=len(nodes))]
    numeric = [at for at, kind in enumerate(table.dtypes) if kind.kind == "f"]

    def rows(values):
        made = starts.copy()
        for at in numeric:
            made.isetitem(at, np.where(columns == at, values, starts.iloc[:, at]))
        return made if is_frame else made.to_numpy()

    def side(values):
        return ensemble.goes_left(nodes, trees.features(rows(values))[each, features])

    # Whole numbers that are in the order of the floats, so that halving ends at neighbours.
    def as_floats(ranks):
        return np.copysign(np.abs(ranks).view(float), ranks)

    high = np.full(len(nodes), np.float64(1e5).view(np.int64))
    low, first = -high, side(as_floats(-high))
    while (high > low + 1).any():
        middle = (low >> 1) + (high >> 1) + (low & high & 1)
        same = side(as_floats(middle)) == first
        low, high = np.where(same, middle, low), np.where(same, high, middle)
    parts = [x, rows(as_floats(low)), rows(as_floats(high))]
    parts += [rows(np.nan)] if table.isna().any(axis=None) else []
    return pd.concat(parts, ignore_index=True) if is_frame else np.concatenate(parts)


def assert_read(trees, x, predict, classes=None, margins=None):
    """The trees give what `predict` does, at every threshold too.

    For classes, `margins` are the model's own scores, which must differ as those of the trees do.
    """
    rows = at_thresholds(trees, x)
    scores, answers = trees.ensemble.scores(trees.features(rows)), np.asarray(predict(rows))
    if classes is None:
        answers = answers.astype(float).reshape(len(rows), -1)
        expected = (trees.ensemble.link or np.asarray)(answers)
        np.testing.assert_allclose(scores, expected, atol=2e-5)
        return
    assert len(np.unique(answers)) > 1
    np.testing.assert_array_equal(np.asarray(classes)[scores.argmax(1)], answers.ravel())
    if margins is not None:
        own = np.asarray(margins(rows), float)
        leads = own[:, None] if own.ndim == 1 else own[:, 1:] - own[:, :1]
        np.testing.assert_allclose(scores[:, 1:] - scores[:, :1], leads, atol=2e-5)
