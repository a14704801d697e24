"""Object detectors, in torchvision's convention: for each picture, boxes, labels and scores."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Annotated, Any

import torch
import torch.nn.functional as F
from msgspec import Meta, Struct
from msgspec.structs import astuple
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from feint.data.classes import Classes, check_names, find_class
from feint.data.shards import Shard
from feint.data.targets import read_targets
from feint.engine.runtime import Runtime
from feint.errors import FeintError
from feint.goals import Goal, straight_through
from feint.models.model import Model
from feint.report.section import Figure
from feint.report.words import percent
from feint.tasks.task import StructuredTask

if TYPE_CHECKING:
    from feint.evaluation.result import Result
    from feint.tasks.movement import Movement

#: A row of the flat output is a box, a label, a score, and 1 if the detector reported it.
_ROWS, _WIDTH = 300, 7
#: A box covers an object from this intersection over union.
_COVERS = 0.5
#: A moved object counts while this share of its box is in the frame.
_IN_FRAME = 0.5


class _Flat(nn.Module):
    """A detector with one row of numbers for each picture, and boxes as shares of its sides."""

    def __init__(self, detector: nn.Module, target: int | None) -> None:
        super().__init__()
        self.detector, self.target = detector, target

    def forward(self, x: Tensor) -> Tensor:
        found = self.detector(x)
        if not all(
            isinstance(one, Mapping) and {"boxes", "labels", "scores"} <= one.keys()
            for one in found
        ):
            raise FeintError("A detector must return boxes, labels and scores for each picture.")
        sides = torch.tensor([x.shape[3], x.shape[2]] * 2, device=x.device)
        return torch.stack([self._rows(one, sides) for one in found]).flatten(1)

    def _rows(self, one: Mapping[str, Any], sides: Tensor) -> Tensor:
        parts = [_table(one["boxes"] / sides, one["labels"], one["scores"], 1)]
        if "candidates" in one:  # classes that a box might take next, which show the search the way
            boxes, shares = one["candidates"]
            labels = shares.topk(min(2, shares.shape[1])).indices[:, -1]
            labels = labels if self.target is None else torch.full_like(labels, self.target)
            parts.append(_table(boxes, labels, shares.gather(1, labels[:, None])[:, 0], 0))
        rows = torch.cat(parts)
        return F.pad(rows, (0, 0, 0, 2 * _ROWS - len(rows)))


def _table(boxes: Tensor, labels: Tensor, scores: Tensor, real: int) -> Tensor:
    columns = [labels.float(), scores.float(), torch.full_like(scores, real).float()]
    rows = torch.cat([boxes.detach().float(), torch.stack(columns, 1)], 1)
    return rows[scores.argsort(descending=True, stable=True)[:_ROWS]]


def _overlaps(objects: Tensor, boxes: Tensor) -> Tensor:
    """Intersection over union, as picture × object × box."""
    a, b = objects[:, :, None, :4], boxes[:, None, :, :4]
    shared = (a[..., 2:].minimum(b[..., 2:]) - a[..., :2].maximum(b[..., :2])).relu().prod(3)
    areas = sum((box[..., 2:] - box[..., :2]).prod(3) for box in (a, b))
    return shared / (areas - shared + 1e-12)


@dataclass(frozen=True)
class Lost(Goal):
    """An object is lost. `y` is picture × object × a box and a label, which is -1 for padding."""

    threshold: float
    #: If so, a box of another class, or of `target`, must take the right one's place.
    relabel: bool = False
    target: int | None = None
    votes = False

    def _parts(self, outputs: Tensor, y: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The boxes; and for each object, their overlap, which must go, and which may come."""
        boxes = outputs.view(len(y), -1, _WIDTH)
        right = boxes[:, None, :, 4] == y[:, :, 4:]
        other = ~right if self.target is None else ~right & (boxes[:, None, :, 4] == self.target)
        return boxes, _overlaps(y, boxes.detach()), right | (not self.relabel), other

    def seen(self, outputs: Tensor, y: Tensor) -> Tensor:
        """Whether each object has a box of its own class."""
        boxes, overlaps, _, _ = self._parts(outputs, y)
        return (self._reported(boxes, overlaps) & (boxes[:, None, :, 4] == y[:, :, 4:])).any(2)

    def _reported(self, boxes: Tensor, overlaps: Tensor) -> Tensor:
        reported = (boxes[..., 5] > self.threshold) & (boxes[..., 6] > 0)
        return (overlaps >= _COVERS) & reported[:, None]

    def gone(self, outputs: Tensor, y: Tensor) -> Tensor:
        """For each object, whether the goal is met, by the boxes that the detector reports."""
        boxes, overlaps, unwanted, wanted = self._parts(outputs, y)
        reported = self._reported(boxes, overlaps)
        met = ~(reported & unwanted).any(2) & ((reported & wanted).any(2) | (not self.relabel))
        return met & (y[..., 4] >= 0)

    def margins(self, scores: Tensor, y: Tensor) -> Tensor:
        boxes, overlaps, unwanted, wanted = self._parts(scores, y)
        share, threshold = boxes[:, None, :, 5], scores.new_tensor(self.threshold)
        leads = (share + 1e-6).log() - (1 - share + 1e-6).log() - threshold.logit()
        # Boxes that nearly cover an object are pushed down too, or they would take over.
        near = (overlaps / _COVERS).clamp(max=1) ** 2
        left = (F.softplus(leads + 2) * near * unwanted * boxes[:, None, :, 6]).sum(2)
        if self.relabel:
            rival = leads.masked_fill(~wanted | (overlaps < _COVERS), -20).amax(2)
            left = left + F.softplus(2 - rival)
        signed = torch.where(self.gone(scores, y), -1 / (1 + left), left + 1e-3)
        return straight_through(signed, left).masked_fill(y[..., 4] < 0, torch.inf)

    def loss(self, scores: Tensor, y: Tensor) -> Tensor:
        """Below zero once all objects are lost, and otherwise above the number that are left."""
        margins = self.margins(scores, y)
        finite = margins.masked_fill(margins == torch.inf, 0)
        left, total = (finite > 0).sum(1), finite.relu().sum(1)
        signed = torch.where(left > 0, left + total / (1 + total), -1.0)
        return straight_through(signed, finite.sum(1))

    def fooled(self, outputs: Tensor, y: Tensor) -> Tensor:
        return self.gone(outputs, y).any(1)

    def right(self, outputs: Tensor, y: Tensor) -> Tensor:
        return (y[..., 4] >= 0).any(1)

    def answers(self, outputs: Tensor, y: Tensor) -> Tensor:
        """How many of the objects are left."""
        return (y[..., 4] >= 0).sum(1) - self.gone(outputs, y).sum(1)

    def as_good(self, outputs: Tensor, before: Tensor, y: Tensor) -> Tensor:
        return self.answers(outputs, y) <= self.answers(before, y)

    def reported(self, outputs: Tensor) -> list[Tensor]:
        """Each picture's boxes, with their labels and scores."""
        pictures = outputs.view(len(outputs), -1, _WIDTH)
        return [rows[(rows[:, 5] > self.threshold) & (rows[:, 6] > 0), :6] for rows in pictures]

    def shown(self, outputs: Tensor, y: Tensor) -> list[Any]:
        return [{"boxes": rows.tolist()} for rows in self.reported(outputs)]


class ObjectCounts(Struct):
    """How many objects a detector had to find, found, and lost to the examples."""

    labelled: Annotated[int, Meta(ge=0)]
    found: Annotated[int, Meta(ge=0)]
    lost: int


def _objects(result: Result) -> ObjectCounts:
    """A detector's labels, predictions and answers count the objects in each picture."""
    found = int(result.predictions.sum())
    return ObjectCounts(int(result.labels.sum()), found, found - int(result.answers.sum()))


class Detection(StructuredTask):
    """The objects to lose are those that the detector finds, of the labelled ones if any are."""

    name = pretrained_head = "detect"
    takes = ("goal", "target", "threshold")
    goals = ("vanish", "relabel")
    ragged = saves_files = locates = True
    patch_on = scored = "objects"
    score_name = "Recall"
    goal: Lost

    def __post_init__(self) -> None:
        super().__post_init__()
        options, target = self.options, None
        if options.target is not None:
            if options.goal == "vanish":
                raise FeintError("An object that vanishes has no --target; leave one of them out.")
            count = len(self.classes.names) or 2**16
            targets = read_targets(options.target, self.source, self.classes, count).unique()
            if len(targets) > 1:
                raise FeintError(
                    "A detector takes one --target for all pictures; give one class, and audit "
                    "again for each other."
                )
            target = int(targets)
        threshold = 0.5 if options.threshold is None else options.threshold
        if not 0 < threshold < 1:
            raise FeintError("--threshold is a detector's least score; give one between 0 and 1.")
        self.goal = Lost(threshold, options.goal == "relabel" or target is not None, target)
        named = {o.number: o.name for objects in self.source.objects or () for o in objects}
        self._numbers = {number: self._number(number, name) for number, name in named.items()}
        self.names = self.names or [named.get(n, str(n)) for n in range(max(named, default=-1) + 1)]

    def setup(self, model: Model, first: Shard, batch_size: int | None) -> Runtime:
        if first.x.ndim != 4:
            raise FeintError("A detector takes pictures; give a folder of them, or a COCO file.")
        module = _Flat(model.module, self.goal.target)
        return self.plain_runtime(replace(model, module=module), first, batch_size)

    def _number(self, number: int, name: str) -> int:
        """A category's class: by its name if the detector's classes have names."""
        known = Classes(self.classes.names, by_value=True)
        try:
            return find_class(name, known, len(known.names)) if known.names else number
        except FeintError:
            raise FeintError(
                f"The category {name} is not one of the detector's classes; rename it, or list "
                "those in order with --classes FILE."
            ) from None

    def _to_find(self, outputs: Tensor, shard: Shard) -> tuple[Shard, Tensor]:
        """The shard with its counts of objects, and `y` for all: those labelled, or else found."""
        objects = [rows[:, :5] for rows in self.goal.reported(outputs)]
        if (labelled := self.source.objects) is not None:
            listed = (
                [[*o.box, self._numbers[o.number]] for o in labelled[at]] for at in shard.indices
            )
            objects = [outputs.new_tensor(rows).view(-1, 5) for rows in listed]
        y = pad_sequence([*objects, outputs.new_zeros(1, 5)], True, -1.0)[:-1]
        return shard._replace(y=torch.tensor([len(rows) for rows in objects])), y

    def ground_truth(self, runtime: Runtime, shard: Shard) -> tuple[Shard, Tensor]:
        shard, y = self._to_find(outputs := self.outputs(runtime, shard), shard)
        target = -1 if self.goal.target is None else self.goal.target
        y[~self.goal.seen(outputs, y) | (y[..., 4] == target)] = -1
        return shard, y

    def whole_truth(self, runtime: Runtime, shard: Shard) -> tuple[Shard, Tensor]:
        return self._to_find(self.outputs(runtime, shard), shard)

    def moved_truth(self, y: Tensor, movement: Movement) -> Tensor:
        boxes, inside = movement.boxes(y[..., :4])
        gone = (inside < _IN_FRAME) | (y[..., 4] < 0)
        return torch.cat([boxes, y[..., 4:]], 2).masked_fill(gone[..., None], -1)

    def score(self, outputs: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        present = y[..., 4] >= 0
        return (self.goal.seen(outputs, y) & present).sum(1), present.sum(1)

    def outcome_in_words(self, outputs: Tensor, y: Tensor) -> str:
        return "{} of {} found".format(*map(int, self.score(outputs, y)))

    def describe_score(self) -> str:
        return (
            f"an object has no box of its class that scores over {self.goal.threshold:g} and "
            "overlaps it by half; false boxes are not counted"
        )

    def describe(self) -> str:
        goal, names = self.goal, self.names or ()
        aim = "changes class" if goal.relabel else "vanishes"
        if goal.target is not None:
            aim = f"becomes {names[goal.target] if goal.target < len(names) else goal.target}"
        return (
            f"an object {aim}, by boxes that score over {goal.threshold:g} and overlap it by half"
        )

    def record(self) -> dict[str, Any]:
        goal = self.goal
        kind = "relabel" if goal.relabel else "vanish"
        return {"goal": kind, "target": goal.target, "threshold": goal.threshold}

    @classmethod
    def named_classes(cls, own: Classes, given: Classes) -> Classes:
        if own.names:  # a detector's outputs do not show how many classes it has
            check_names(given.names, len(own.names))
        return given

    @classmethod
    def totals(cls, result: Result) -> dict[str, Any]:
        return {"objects": _objects(result)}

    @classmethod
    def headline(cls, result: Result) -> str:
        counts = _objects(result)
        lost = f"{counts.lost:,} of the {counts.found:,} objects"
        return f"Under attack, the model lost {lost} that it had found."

    @classmethod
    def figures(cls, result: Result, robust: tuple[str, str]) -> list[Figure]:
        labelled, found, lost = astuple(_objects(result))
        recall = "Objects found", percent(found, labelled), f"{found:,} of {labelled:,} labelled"
        detail = f"{lost:,} of {found:,}, with one change a picture"
        return [
            *[recall] * result.labelled,
            ("Objects lost", percent(lost, found), detail),
            ("Pictures that lose none", *robust),
        ]
