"""Semantic segmentation: a class for each pixel. Its figures count pixels, not pictures."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from feint.data.classes import name_classes
from feint.data.shards import Shard, as_tensor
from feint.engine.batching import Batches
from feint.engine.engine import Engine
from feint.engine.pixels import IGNORED, LostPixels, MeanMargin, PixelRuntime, by_class
from feint.engine.runtime import Runtime, measure, size_batches
from feint.errors import FeintError
from feint.models.calling import probe_model
from feint.models.maps import ScoreMaps
from feint.models.model import Model
from feint.models.readout import are_probabilities
from feint.report.section import Figure, Panel, Section
from feint.report.words import percent
from feint.search.state import AttackState
from feint.tasks import segmentation_report as report
from feint.tasks.segmentation_report import ClassPixels
from feint.tasks.task import Counts, StructuredTask

if TYPE_CHECKING:
    from feint.evaluation.result import Exhibit, Result
    from feint.tasks.movement import Movement

#: The label that most data sets give to pixels of no class, and others to their one object.
_WHITE = 255
#: The pictures that show whether the maps hold probabilities.
_PROBED = 8
#: The search holds about so many tensors of the size of the scores.
_SCORE_COPIES = 4
#: Two calls of a model that is not random differ by no more than this share of its scores.
_REPEATS = 1e-3


@torch.no_grad()
def _gives_probabilities(model: Model, x: Tensor, batches: Batches) -> bool:
    """Whether the scores of a few pictures lie from 0 to 1, and add up to 1 if of several maps."""
    maps = model.module
    assert isinstance(maps, ScoreMaps)

    def fits(part: Tensor) -> Tensor:
        scores = by_class(model(part), x.shape[2:].numel()).mT.flatten(0, 1)
        within = scores.min() >= 0 and scores.max() <= 1
        return torch.tensor([bool(within and (maps.maps == 1 or are_probabilities(scores)))])

    return bool(batches.map(x[:_PROBED].to(model.device), fits).all())


class Segmentation(StructuredTask):
    """Each picture gets the one change that leaves the fewest of its pixels right.

    A result's `labels` count each picture's pixels that are not ignored, its `predictions` those
    that are right, and its `answers` those that are right under attack.
    """

    name = pretrained_head = "segment"
    takes = ("ignore",)
    unit = scored = "pixels"
    score_name = "Pixel accuracy"
    reads_masks = gate_needs_labels = checks_consistency = locates = True

    def __post_init__(self) -> None:
        super().__post_init__()
        self.goal = LostPixels()
        self._ignored: int | str | None = None
        self._label_count = len(self.classes.names)
        if self.source.labelled and not self.source.masks:
            raise FeintError(
                "The labels are not masks; give arrays of masks, a folder that holds images and "
                "masks, or --label none."
            )

    def setup(self, model: Model, first: Shard, batch_size: int | None) -> Runtime:
        if first.x.ndim != 4:
            raise FeintError("Segmentation takes pictures; give a folder or an array of them.")
        count = self._count_labels if self.answers_only else None
        logits = ScoreMaps(model.module, logits=True, label_count=count)
        guided = probe_model(replace(model, module=logits), first.x[:1], quantities=True)
        x, batches = first.x[:1].to(model.device), Batches(guided.most or batch_size or 1)
        with torch.no_grad():
            scores, again = (batches.map(x, guided).nan_to_num(0, 0, 0) for _ in range(2))
        if (scores - again).abs().max() > _REPEATS * scores.abs().max():
            raise FeintError(
                "The model's scores differ from call to call, and Feint lacks segmentation by "
                "random models; switch its noise off, or average over fixed draws."
            )
        classes = scores.shape[1] // x.shape[2:].numel()
        logits.log = not logits.squash and _gives_probabilities(guided, first.x, batches)
        shares = bool(logits.squash or logits.log)
        judged = replace(guided, module=ScoreMaps(model.module, shares, label_count=count))
        exact, followed = Engine(judged, self.goal), Engine(guided, MeanMargin())
        guide = Runtime(followed, followed, batches)
        guide.footprint = measure(guide, x) + _SCORE_COPIES * scores.nbytes
        if batch_size is None:
            size_batches(guide, x, least=1)
        self.names = name_classes(self.classes, self.source, classes)[0]
        if self._ignored is None:  # a worker gets the task with this settled, and no data
            self._read_labels(classes)
        return PixelRuntime(
            exact, exact, batches, diagnosis=guide.diagnosis, guide=guide, classes=classes
        )

    def _count_labels(self) -> int:
        """For a model that gives each pixel's class: how many are named, or are in the masks."""
        if not self._label_count:
            chunks = self.source.read(None) if self.source.masks else ()
            labels = {label for _, y in chunks for label in as_tensor(y).unique().tolist()}
            self._label_count = int(max({1, *labels - {_WHITE, self.options.ignore}})) + 1
        return self._label_count

    def _read_labels(self, classes: int) -> None:
        """Settle which label is ignored, and whether white stands for the second of two classes."""
        given, self._white_is_object = self.options.ignore, False
        if classes == 2 and given != _WHITE and self.source.masks:
            masks = (mask for _, y in self.source.read(None) for mask in as_tensor(y))
            marked = next((mask for mask in masks if ((mask == 1) | (mask == _WHITE)).any()), None)
            self._white_is_object = marked is not None and not (marked == 1).any()
        is_class = classes > _WHITE or self._white_is_object
        self._ignored = given if given is not None else "none" if is_class else _WHITE

    def _masks(self, shard: Shard, classes: int) -> Tensor:
        """The shard's classes (batch × pixels), with `IGNORED` in place of the ignored label."""
        masks, label = shard.y.flatten(1), self._ignored
        ignored = torch.zeros_like(masks, dtype=torch.bool)
        ignored = masks.long() == label if isinstance(label, int) else ignored
        if self._white_is_object:
            if (masks == 1).any():
                raise FeintError(
                    "Some masks mark the object with 255 and others with 1; use one of them, or "
                    "give --ignore 255 if that is no class."
                )
            masks = masks.masked_fill(masks == _WHITE, 1)
        for row, place in (((masks < 0) | (masks >= classes)) & ~ignored).nonzero()[:1].tolist():
            index, label = int(shard.indices[row]), int(masks[row, place])
            name = self.source.files[index] if self.source.files else f"input {index}"
            raise FeintError(
                f"The mask of {name} has the label {label}, but the model's classes run from 0 to "
                f"{classes - 1}; number the masks as the model does, or give --ignore {label}."
            )
        return masks.masked_fill(ignored, IGNORED)

    def ground_truth(self, runtime: Runtime, shard: Shard) -> tuple[Shard, Tensor]:
        assert isinstance(runtime, PixelRuntime)
        found = self.outputs(runtime, shard)
        labelled = self.source.labelled
        masks = self._masks(shard, runtime.classes) if labelled else found.nan_to_num(0).int()
        y = torch.cat([(found == masks).sum(1, keepdim=True).int(), masks], 1)
        return shard._replace(y=(masks != IGNORED).sum(1)), y

    def moved_truth(self, y: Tensor, movement: Movement) -> Tensor:
        return torch.cat([y[:, :1], movement.masks(y[:, 1:], IGNORED)], 1)

    def score(self, outputs: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        return self.goal.answers(outputs, y), (y[:, 1:] != IGNORED).sum(1)

    def outcome_in_words(self, outputs: Tensor, y: Tensor) -> str:
        return percent(*map(int, self.score(outputs, y)))

    def clean_columns(self, runtime: Runtime, outputs: Tensor, y: Tensor) -> dict[str, Tensor]:
        assert isinstance(runtime, PixelRuntime)
        return ClassPixels.of(outputs, outputs, y[:, 1:], runtime.classes)._asdict()

    def _label_notes(self) -> str:
        ignores = self._ignored != "none" and self.source.labelled
        note = f"; the label {self._ignored} is ignored" * ignores
        return note + f"; the label {_WHITE} is class 1" * self._white_is_object

    def describe(self) -> str:
        return f"as many wrong pixels as one change to each picture can make{self._label_notes()}"

    def describe_score(self) -> str:
        return f"a pixel has the wrong class{self._label_notes()}"

    def record(self) -> dict[str, Any]:
        return {"ignore": self._ignored}

    def columns(self, state: AttackState) -> dict[str, Tensor]:
        assert isinstance(state.runtime, PixelRuntime)
        given = state.outputs, state.after, state.y[:, 1:], state.runtime.classes
        return ClassPixels.of(*given)._asdict() | {"proved": state.proved_parts}

    def columns_hold(
        self, runtime: Runtime, x: Tensor, points: Tensor, y: Tensor, stored: Mapping[str, Tensor]
    ) -> Tensor:
        assert isinstance(runtime, PixelRuntime)
        given = runtime.judge(x)[0], runtime.judge(points)[0], y[:, 1:], runtime.classes
        now = torch.stack(ClassPixels.of(*given), 1).cpu()
        was = torch.stack(ClassPixels.stored(stored), 1)
        if now.shape != was.shape:
            return torch.zeros(len(x), dtype=torch.bool)
        errors = (now - was).abs().sum(2)
        if not errors.any():
            return errors[:, 0] == 0
        # A pixel that goes the other way leaves one class's count, and may join another's.
        before, after = runtime.ties(x).cpu(), runtime.ties(points).cpu()
        return (errors <= torch.stack([0 * before, before, 2 * before, after, 2 * after], 1)).all(1)

    @classmethod
    def counts(cls, result: Result) -> Counts:
        pixels, proved = ClassPixels.stored(result.task_columns), result.task_columns["proved"]
        robust = pixels.robust.sum(1) * ~result.unfinished
        settled = proved.where(result.unsettled, robust)
        return Counts(pixels.labelled.sum(1), pixels.clean.sum(1), robust, settled, proved)

    @classmethod
    def useless(cls, columns: Mapping[str, Tensor]) -> str | None:
        pixels = ClassPixels.stored(columns)
        if not pixels.labelled.any():
            return "Every pixel is ignored; check the masks, and --ignore."
        if pixels.clean_found.any(0).sum() > 1:
            return None
        return (
            "The model gives every pixel the same class; check its weights and normalisation, and "
            "that a single map holds logits or probabilities."
        )

    @classmethod
    def totals(cls, result: Result) -> dict[str, Any]:
        return {"pixels": report.totals(result)}

    @classmethod
    def headline(cls, result: Result) -> str:
        return report.headline(result)

    @classmethod
    def figures(cls, result: Result, robust: tuple[str, str]) -> list[Figure]:
        return report.figures(result, robust)

    @classmethod
    def sections(cls, result: Result) -> list[Section]:
        return [] if result.cut_short else [report.by_class(result)]

    @classmethod
    def panels(cls, result: Result, exhibit: Exhibit) -> list[Panel]:
        return report.panels(result, exhibit)
