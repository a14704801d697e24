"""Line plots."""

from __future__ import annotations

import io
from collections.abc import Mapping, Sequence

from matplotlib.figure import Figure


def against_dimension(
    title: str, dimensions: Sequence[int], curves: Mapping[str, Sequence[float]], kind: str
) -> bytes:
    """Probabilities against dimension, as a file of this kind. Simulations are drawn as points."""
    figure = Figure(figsize=(7, 4.2), layout="constrained")
    axes = figure.subplots()
    for name, values in curves.items():
        axes.plot(dimensions, values, "." if name.startswith("Simulated") else "-", label=name)
    axes.set(
        title=title, xlabel="Dimension", ylabel="Probability", xscale="log", ylim=(-0.02, 1.02)
    )
    axes.grid(alpha=0.25)
    axes.legend()
    out = io.BytesIO()
    figure.savefig(out, format=kind, dpi=130)
    return out.getvalue()
