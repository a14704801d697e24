"""The truth about a small tree model: its own answers on a grid that has a point in every cell.

Models are trained on halves from 0 to 3, so any threshold is a quarter, give or take rounding. The
grid has every eighth. Rows and radii are quarters, so boxes often end right on a threshold.
"""

import functools

import numpy as np

import feint

EIGHTHS = np.arange(25) / 8
audit = functools.partial(feint.audit, skip=["tampering"])


def training(seed=0, count=150):
    """Rows of three columns, and a noisy quantity."""
    random = np.random.default_rng(seed)
    x = random.integers(0, 7, (count, 3)) / 2
    return x, x @ [1, -0.7, 0.4] + np.sin(2 * x[:, 0] * x[:, 1]) + random.normal(0, 0.5, count)


def classes(quantity, count):
    return np.searchsorted(np.quantile(quantity, np.arange(1, count) / count), quantity)


def audited(seed=0, count=40):
    """Rows that reach both ends of each column."""
    inner = np.random.default_rng(seed + 1).integers(0, 13, (count - 2, 3)) / 4
    return np.r_[[[0, 0, 0], [3, 3, 3]], inner]


class Cells:
    def __init__(self, predict, axes=(EIGHTHS,) * 3):
        self.axes = axes
        grid = np.stack(np.meshgrid(*axes, indexing="ij"), -1)
        answers = np.asarray(predict(grid.reshape(-1, len(axes))))
        self.answers = answers.reshape(*grid.shape[:-1], -1).squeeze()

    def around(self, row, down=np.inf, up=None, most=np.inf):
        """The answers where each column falls and rises by up to so much, and `most` change."""
        limits = np.broadcast_arrays(row, down, down if up is None else up)
        inside, same = [], []
        for axis, own, fall, rise in zip(self.axes, *limits, strict=True):
            kept = np.isnan(axis) if np.isnan(own) else axis == own
            inside.append(kept | ((axis >= own - fall) & (axis <= own + rise)))
            same.append(kept[inside[-1]])
        changes = sum(np.meshgrid(*(1 - kept for kept in same), indexing="ij"))
        return self.answers[np.ix_(*inside)][changes <= most]

    def hold(self, x, y, *limits, **more):
        """Whether each row keeps its answer."""
        return [(self.around(r, *limits, **more) == one).all() for r, one in zip(x, y, strict=True)]


def assert_exact(result, robust):
    """Each row is fooled or proved, as it should be, and both happen."""
    assert result.robust.tolist() == list(robust)
    assert result.proved.equal(result.robust) and not result.unsettled.any()
    assert result.fooled.any() and result.proved.any()
