"""Accuracy against radius, for a person to read."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch

from feint.report.section import Plot, Section
from feint.report.words import share

if TYPE_CHECKING:
    from feint.evaluation.result import Result


def section(result: Result) -> Section:
    """The table holds the searched radii; the line also follows the sizes between them."""
    measure, text = "Accuracy" if result.labelled else "Stability", result.threat.size_text
    table = [["Radius", measure, "Inputs"]]
    table += [[text(radius), *share(result.withstood(radius))] for radius in result.radii]
    if result.proving:
        for row, radius in zip(table, [None, *result.radii], strict=True):
            row.insert(1, "Proved" if radius is None else share(result.proved_at(radius))[0])
    along = torch.linspace(0, result.radii[-1], 200, dtype=torch.float64).tolist()
    if result.threat.whole:
        along = sorted({int(radius) for radius in along})

    def line(radii: list[float]) -> tuple[list[float], list[float]]:
        return radii, [100 * float(result.withstood(r).double().mean()) for r in radii]

    lines = {"From the smallest changes found": line(along)}
    points = {"Settled radii": line(list(result.radii))}
    if result.proving:
        points["Proved"] = list(result.radii), [100 * one for one in result.proved_curve.values()]
    plot = Plot(f"Radius ({result.threat.name})", f"{measure} (%)", lines, points)
    median = result.median_size
    verdict = (
        "No change was found for half of the correct inputs."
        if median is None
        else f"Half of the correct inputs fall to a change of {text(median)} or less."
    )
    return Section(f"{measure} against radius", "measured", verdict, table=table, plots=[plot])
