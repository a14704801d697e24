"""Integer programs, solved by HiGHS."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray


class Solved(NamedTuple):
    #: The best solution that was found, if any.
    x: NDArray[np.float64] | None
    #: No solution costs less. It is infinite if there is none.
    bound: float


class Program:
    """The least `costs @ x`, for `x` between `low` and `high`, of which some are `whole`."""

    def __init__(
        self, costs: NDArray[Any], low: ArrayLike, high: ArrayLike, whole: ArrayLike
    ) -> None:
        import highspy

        self._highs = highs = highspy.Highs()
        highs.silent()
        every = np.arange(len(costs), dtype=np.int32)
        highs.addVars(len(every), np.asarray(low, float), np.asarray(high, float))
        highs.changeColsCost(len(every), every, costs)
        highs.changeColsIntegrality(len(every), every, np.asarray(whole, np.uint8))

    def require(
        self, entries: Sequence[tuple[Any, Any, Any]], low: Any = -np.inf, high: Any = np.inf
    ) -> None:
        """Keep each row of a matrix times `x` between `low` and `high`.

        Its entries come in parts: rows, columns and values that broadcast. Any that meet add up.
        """
        from scipy.sparse import csr_array  # slow to import

        parts = zip(*(np.broadcast_arrays(*part) for part in entries), strict=True)
        rows, columns, values = map(np.concatenate, parts)
        if len(rows):
            matrix = csr_array((values.astype(float), (rows, columns)))
            lows, highs = (np.full(matrix.shape[0], end, float) for end in (low, high))
            given = matrix.nnz, matrix.indptr[:-1], matrix.indices, matrix.data
            self._highs.addRows(matrix.shape[0], lows, highs, *given)

    def solve(self, nodes: int, any_will_do: bool = False) -> Solved:
        """Within so many branches. If `any_will_do`, it stops at the first solution."""
        from highspy import HighsModelStatus, SolutionStatus

        highs = self._highs
        highs.setOptionValue("mip_max_nodes", nodes)
        highs.setOptionValue("objective_target", np.inf if any_will_do else -np.inf)
        highs.run()
        status, info = highs.getModelStatus(), highs.getInfo()
        if info.primal_solution_status != SolutionStatus.kSolutionStatusFeasible:
            return Solved(None, np.inf if status == HighsModelStatus.kInfeasible else -np.inf)
        is_linear = info.mip_node_count < 0
        bound = info.objective_function_value if is_linear else info.mip_dual_bound
        return Solved(np.array(highs.getSolution().col_value), bound)
