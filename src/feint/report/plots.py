"""Plots and figures, as image files."""

from __future__ import annotations

import io
from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.figure import Figure
from PIL import Image

from feint.data.readers.images import as_picture
from feint.report.section import Panel, Plot

_COLOURS = {"pass": "#17663a", "fail": "#b3261e"}
#: The sizes of plots. One on a page is small, so that its text can still be read on a phone.
_ON_A_PAGE, _ALONE = (4.4, 3.1), (7.0, 4.2)
#: A plot has this many pixels across, whatever its size.
_PIXELS = 910


def _saved(figure: Figure, kind: str, dpi: float = 130) -> bytes:
    out = io.BytesIO()
    figure.savefig(out, format=kind, dpi=dpi)
    return out.getvalue()


def drawn(plot: Plot, kind: str = "png", size: tuple[float, float] = _ON_A_PAGE) -> bytes:
    """The plot as a file of this kind. `size` is in inches."""
    figure = Figure(figsize=size, layout="constrained")
    axes = figure.subplots()
    for style, series in (("-", plot.lines), ("o", plot.points)):
        for name, (x, y) in series.items():
            axes.plot(x, y, style, label=name, markersize=4, clip_on=False)
    axes.set(title=plot.title, xlabel=plot.x_label, ylabel=plot.y_label, xscale=plot.x_scale)
    axes.set_ylim(0, 1.04 * axes.get_ylim()[1])
    axes.grid(alpha=0.25)
    axes.legend()
    return _saved(figure, kind, _PIXELS / size[0])


def against_dimension(
    title: str, dimensions: Sequence[int], curves: Mapping[str, Sequence[float]], kind: str
) -> bytes:
    """Probabilities against dimension, as a file of this kind. Simulations are drawn as points."""
    series = {name: (dimensions, values) for name, values in curves.items()}
    points = {name: series.pop(name) for name in curves if name.startswith("Simulated")}
    return drawn(Plot("Dimension", "Probability", series, points, "log", title), kind, _ALONE)


def figure(panels: Sequence[Panel]) -> bytes:
    """A PNG of three pictures: the original, plus the change, equals the adversarial example."""
    sheet = Figure(figsize=(9, 3.6), layout="constrained")
    for axes, panel, sign in zip(sheet.subplots(1, 3), panels, ("+", "=", ""), strict=True):
        pixels = as_picture((panel.values - panel.low) / (panel.high - panel.low))
        assert pixels is not None
        axes.imshow(pixels.clamp(0, 1).squeeze(2).numpy(), cmap="gray", vmin=0, vmax=1)
        axes.set(xticks=[], yticks=[], title=panel.caption)
        colour = _COLOURS.get(panel.tone, "black")
        axes.set_xlabel(panel.label, color=colour, fontsize=12, parse_math=False)
        axes.text(1.03, 0.5, sign, transform=axes.transAxes, fontsize=20, va="center")
    return _saved(sheet, "png")


def print_sheet(patch: Image.Image, width_cm: float) -> bytes:
    """A PDF with the patch at this width, on A4 if it fits, and a ruler to check the print by."""
    height_cm = width_cm * patch.height / patch.width
    across, down = max(21.0, width_cm + 3), max(29.7, height_cm + 7)
    sheet = Figure(figsize=(across / 2.54, down / 2.54))
    axes = sheet.add_axes((0, 0, 1, 1))
    left, bottom = (across - width_cm) / 2, down - 2 - height_cm
    edges = left, left + width_cm, bottom, bottom + height_cm
    axes.imshow(np.asarray(patch.convert("RGBA")), extent=edges, interpolation="none")
    axes.plot(range(2, 13), [2.5] * 11, "k|-", linewidth=0.6)
    words = f"Print at 100%: this ruler is 10 cm, the patch {width_cm:g} × {height_cm:.3g} cm."
    axes.text(2, 1.7, words, fontsize=9)
    axes.set(xlim=(0, across), ylim=(0, down))
    axes.set_axis_off()
    return _saved(sheet, "pdf")
