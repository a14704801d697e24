"""The threat that an audit's options name, given its model and data."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from feint.core import options
from feint.core.errors import FeintError
from feint.core.threat import Threat, make_threat
from feint.io.shards import shards
from feint.io.tables import column_threat
from feint.jobs.files import Opened


def threat_for(
    job: Opened,
    eps: Any,
    norm: str,
    bounds: tuple[float, float] | None,
    kinds: Mapping[str, str | Sequence[str]],
) -> Threat:
    """Pixels lie between 0 and 1; a table's values, and an estimator's, are not bounded."""
    by_column = (
        isinstance(eps, Mapping) or "=" in str(eps) or "sd" in str(eps) or any(kinds.values())
    )
    plain = make_threat(norm, 0.0, bounds or (0, 1))
    if job.table is not None and plain.name == "linf":
        return column_threat(job.table, eps, bounds and plain.bounds, **kinds)
    if by_column or (job.table is not None and job.table.texts):
        raise FeintError(
            "Radii and kinds of columns need a table and --norm linf; give those, or one plain "
            "--eps."
        )
    radius = options.radius(eps)
    if bounds is None and (job.table is not None or job.loaded.estimator is not None):
        if (first := next(job.source.read(None), None)) and "uint8" in str(first[0].dtype):
            raise FeintError(
                "The inputs are uint8; give the model's own range with --range LOW HIGH."
            )
        ends = torch.stack(
            [torch.stack(s.x.aminmax()) for s in shards(job.source, None, None, torch.float64)]
        )
        bounds = float(ends.min()) - radius - 1, float(ends.max()) + radius + 1
    return make_threat(norm, radius, bounds or (0, 1))
