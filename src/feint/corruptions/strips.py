"""One picture at every strength of a change, with what the model made of it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch.nn.functional as F
from torch import Tensor

from feint.corruptions.pictures import channels_first
from feint.report.section import Card, Panel, Verdict
from feint.report.words import class_name
from feint.tasks import Task
from feint.threats.transforms import Change

#: Larger pictures are shrunk to this side, as the page would shrink them.
_LONGEST_SIDE = 256


class Scored(NamedTuple):
    """Pictures, the goal's `y`, the model's outputs, and `Task.score`. Each has a row a picture."""

    x: Tensor
    y: Tensor
    outputs: Tensor
    right: Tensor
    total: Tensor


def strip(
    task: Task,
    clean: Scored,
    changed: Scored,
    change: Change,
    amounts: Sequence[float],
    indices: Tensor,
    bounds: tuple[float, float],
) -> Card:
    """A picture that shows the change's harm, if one does. `changed` holds each strength in turn.

    It is the one whose loss is nearest to the mean of those that lose anything.
    """
    before, after = (one.right / one.total.clamp(min=1) for one in (clean, changed))
    losses = (before - after.view(len(amounts), -1).mean(0)).cpu()
    hurt = (losses > 0).nonzero()[:, 0]
    unusual = (losses[hurt] - losses[hurt].mean()).abs()
    row = int(hurt[unusual.argmin()] if len(hurt) else before.argmax())

    def panel(scored: Scored, at: int, caption: str) -> Panel:
        one = Scored(*(column[at : at + 1] for column in scored))
        said = task.goal.shown(one.outputs, one.y)[0]
        found = said.get("boxes", ()) if isinstance(said, dict) else ()
        boxes: Any = [(*box[:4], class_name(task.names, int(box[4]))) for box in found]
        tone: Verdict = "pass" if one.right == one.total else "fail"
        tone = "measured" if task.goal.graded else tone
        words = task.outcome_in_words(one.outputs, one.y)
        return Panel(_shrunk(one.x), *bounds, caption, words, tone, boxes=boxes)

    panels = [panel(clean, row, "unchanged")]
    panels += [
        panel(changed, row + at * len(before), change.text(a)) for at, a in enumerate(amounts)
    ]
    index, files = int(indices[row]), task.source.files
    return files[index] if files else f"Input {index}", panels


def _shrunk(x: Tensor) -> Tensor:
    """A batch of one picture as C × H × W on the CPU, no larger than the page shows it."""
    x = channels_first(x).float()
    if (factor := _LONGEST_SIDE / max(x.shape[2:])) < 1:
        x = F.adaptive_avg_pool2d(x, [max(1, round(side * factor)) for side in x.shape[2:]])  # type: ignore[arg-type]
    return x[0].to("cpu", copy=True)
