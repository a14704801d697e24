"""Pixel accuracy, intersection over union and masks, for the report of a segmentation model."""

from __future__ import annotations

import colorsys
from collections.abc import Mapping
from typing import TYPE_CHECKING, NamedTuple

import torch
from msgspec import Struct
from torch import Tensor

from feint.report.section import Figure, Panel, Section, Verdict
from feint.report.words import percent, share, weakest

if TYPE_CHECKING:
    from feint.evaluation.result import Exhibit, Result

#: Hues that are this far apart never repeat, and neighbouring classes get very different ones.
_GOLDEN = 0.618034
_IOU_NOTE = (
    "IoU is intersection over union, over all pictures. Under attack it is that of the examples, "
    "which make the most pixels wrong: an attack on one small class may take its IoU lower."
)


class ClassPixels(NamedTuple):
    """Counts of the pixels that are not ignored, each as pictures × classes."""

    #: Those of the class; those of them that are right; and all that are given the class.
    labelled: Tensor
    clean: Tensor
    clean_found: Tensor
    #: The last two again, under attack.
    robust: Tensor
    robust_found: Tensor

    @classmethod
    def of(cls, before: Tensor, after: Tensor, truth: Tensor, classes: int) -> ClassPixels:
        """From each pixel's classes (pictures × pixels). Those below 0 in `truth` are ignored."""

        def tally(masks: Tensor, among: Tensor) -> Tensor:
            kept = (mask[these].long() for mask, these in zip(masks, among, strict=True))
            return torch.stack([one.bincount(minlength=classes) for one in kept])

        counted, found = truth >= 0, []
        for masks in (before, after):
            found += [tally(truth, masks == truth), tally(masks, counted & ~masks.isnan())]
        return cls(tally(truth, counted), *found)

    @classmethod
    def stored(cls, columns: Mapping[str, Tensor]) -> ClassPixels:
        return cls(*(columns[name] for name in cls._fields))


class ClassOverlap(Struct):
    """A class's labelled pixels, how many of them are right, and its intersection over union."""

    label: int
    name: str
    pixels: int
    clean: int
    robust: int
    clean_iou: float
    robust_iou: float


class PixelTotals(Struct):
    """The pixels that the shares count, and the mean IoU of the classes that have any."""

    total: int
    clean_mean_iou: float
    robust_mean_iou: float
    classes: list[ClassOverlap]


def totals(result: Result) -> PixelTotals:
    sums = torch.stack(ClassPixels.stored(result.task_columns), 2).sum(0).tolist()
    rows = []
    for label, (pixels, clean, clean_found, robust, robust_found) in enumerate(sums):
        if pixels:
            ious = clean / (pixels + clean_found - clean), robust / (pixels + robust_found - robust)
            rows.append(ClassOverlap(label, result.class_name(label), pixels, clean, robust, *ious))
    return PixelTotals(
        sum(row.pixels for row in rows),
        sum(row.clean_iou for row in rows) / max(len(rows), 1),
        sum(row.robust_iou for row in rows) / max(len(rows), 1),
        rows,
    )


def headline(result: Result) -> str:
    total, clean, robust, *_ = (int(column.sum()) for column in result.counts)
    if not result.labelled:
        return f"{percent(robust, total)} of the pixels keep their class under attack."
    before, after = percent(clean, total), percent(robust, total)
    return f"{before} of the pixels are right, and {after} under attack."


def figures(result: Result, robust: tuple[str, str]) -> list[Figure]:
    counts, overlap = result.counts, totals(result)
    found = [("Pixel accuracy", *share(counts.clean, counts.total))] * result.labelled
    found.append(("Robust pixel accuracy" if result.labelled else "Stable pixels", *robust))
    if not result.cut_short:
        detail = f"{overlap.clean_mean_iou:.1%} when clean, over {len(overlap.classes):,} classes"
        found.append(("Mean IoU under attack", f"{overlap.robust_mean_iou:.1%}", detail))
    return found


def _coloured(mask: Tensor) -> Tensor:
    """A mask (H × W) as a picture (3 × H × W): class 0 is black, and an ignored pixel white."""
    colours = [
        colorsys.hsv_to_rgb(label * _GOLDEN % 1, (0.9, 0.55)[label % 2], (1, 0.85, 0.6)[label % 3])
        for label in range(1, int(mask.max()) + 1)
    ]
    return torch.tensor([(1.0, 1.0, 1.0), (0.0, 0.0, 0.0), *colours])[mask + 1].permute(2, 0, 1)


def by_class(result: Result) -> Section:
    """Each class's figures, the lowest IoU under attack first, and its colour."""
    rows = totals(result).classes
    key = [
        Panel(_coloured(torch.full((4, 32), row.label)), 0, 1, row.name, "")
        for row in rows
        if result.examples
    ]
    rows = sorted(rows, key=lambda row: row.robust_iou)
    table = [["Class", "Pixels", "Right", "Right under attack", "IoU", "IoU under attack"]]
    for row in rows:
        right = (percent(count, row.pixels) for count in (row.clean, row.robust))
        ious = f"{row.clean_iou:.1%}", f"{row.robust_iou:.1%}"
        table.append([row.name, f"{row.pixels:,}", *right, *ious])
    lowest = [row.name for row in rows if row.robust_iou == rows[0].robust_iou]
    subject = "All classes fare alike" if len(lowest) == len(rows) else weakest(lowest)
    verdict = "".join(
        f"{subject}, with an IoU of {row.robust_iou:.1%} under attack." for row in rows[:1]
    )
    cards = [("The colours of the masks; ignored pixels are white", key)] * bool(key)
    return Section("By class", "measured", verdict, table=table, note=_IOU_NOTE, cards=cards)


def panels(result: Result, exhibit: Exhibit) -> list[Panel]:
    """The picture and its example; then the true mask, and the model's for each."""
    bounds, size = result.threat.bounds, exhibit.original.shape[1:]
    truth = exhibit.said[0]["truth"].view(size)
    pictures = [one if len(one) == 3 else one[:1] for one in (exhibit.original, exhibit.example)]
    found = [
        Panel(pictures[0], *bounds, "Original", ""),
        Panel(pictures[1], *bounds, "Result", ""),
        Panel(_coloured(truth), 0, 1, "True mask" if result.labelled else "Own mask", ""),
    ]
    sides: tuple[tuple[str, Verdict], ...] = ("Before", "pass"), ("After", "fail")
    for (caption, tone), said in zip(sides, exhibit.said, strict=True):
        mask = said["mask"].view(size)
        right = percent(int(((mask == truth) & (truth >= 0)).sum()), int((truth >= 0).sum()))
        found.append(Panel(_coloured(mask), 0, 1, caption, f"{right} right", tone))
    return found
