"""Can a sticker fool the model?"""

from __future__ import annotations

import io
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import astuple, dataclass, field, replace
from typing import Any, Literal

import torch
from torch import Tensor

from feint import parsing
from feint.attacks.problem import no_gradients
from feint.data.masks import read_mask
from feint.data.shards import Shard, shards, shuffled
from feint.defences.augmentation import zoomed
from feint.engine.runtime import Runtime, quicken
from feint.errors import FeintError
from feint.evaluation.result import Exhibit
from feint.evaluation.sanity import near_chance
from feint.goals import Targeted
from feint.loading import open_inputs
from feint.options import (
    GoalOptions,
    LoadOptions,
    OutputOptions,
    PatchOptions,
    PathLike,
    Progress,
    SampleOptions,
)
from feint.patches import optimiser
from feint.patches.result import PatchResult, Trial
from feint.randomness import derive
from feint.report.output import write_report
from feint.report.repeat import with_repeat
from feint.runs.example_files import npy, to_image
from feint.runs.folder import RunFolder
from feint.tasks import Task
from feint.threats.lp import make_threat
from feint.threats.patch import Patch, channels_first, make_patch

#: Pictures are held in memory: at most so many, or so many values.
_MOST_PICTURES, _MOST_VALUES = 4000, 2**28
#: Held-out pictures get fresh placements until there have been about so many.
_TRIALS, _DETECTOR_TRIALS, _SHOWN = 400, 40, 6
Pictures = list[tuple[Tensor, Tensor]]


def patch(
    model: Any,
    data: Any,
    *,
    target: Any = None,
    area: float | str | None = None,
    mask: Any = None,
    in_place: bool = False,
    steps: int = 600,
    width_cm: float = 10.0,
    task: str | None = None,
    goal: Literal["vanish", "relabel"] | None = None,
    threshold: float | None = None,
    limit: int | None = None,
    seed: int = 0,
    out: PathLike | None = None,
    overwrite: bool = False,
    weights: PathLike | None = None,
    classes: PathLike | Sequence[str] | None = None,
    size: int | None = None,
    input_range: tuple[float, float] | None = None,
    mean: parsing.Numbers | None = None,
    std: parsing.Numbers | None = None,
    normalised: Any = None,
    perturb: str | Sequence[str] | None = None,
    label: str | None = None,
    device: str | torch.device | None = None,
    trust: bool = False,
    progress: Callable[[Progress], None] | None = None,
) -> PatchResult:
    """Train one patch on four fifths of the pictures, and try it on the rest.

    Args:
        target: The class that the patch should bring out. Without it, any wrong answer will do.
        area: The share of a picture, or of each object's box, that it covers; 0.05 by default.
        mask: Its shape, as an array or a picture. Without `area`, the mask spans the picture.
        in_place: Keep it where the mask has it, rather than anywhere.
        steps: How many batches it is trained on.
        width_cm: Its width on the print sheet.

    The other arguments are those of `feint.audit`. After Ctrl-C, the patch so far is tried.
    """
    given, started = with_repeat(patch, locals()), time.perf_counter()
    options, (limit, seed) = PatchOptions.of(given), astuple(SampleOptions.of(given))
    steps, share, shape = options.steps, options.area, None if mask is None else read_mask(mask)
    bounds = make_threat("linf", 0, input_range).bounds
    named = model, data, LoadOptions.of(given), seed, OutputOptions.of(given)
    with open_inputs(*named, writes=["patch.png", "patch.pdf"], reads=[mask]) as job:
        if job.task.patch_on is None:
            raise FeintError("A patch is for a classifier or a detector; try feint audit --mask.")
        work = job.task(job.source, job.loaded.classes, GoalOptions.of(given), seed)
        wrapped = job.model
        order = shuffled(job.source, limit, seed)
        first = next(shards(job.source, order[:1], bounds, wrapped.input_dtype))
        if first.x.ndim not in (3, 4) or len(order) < 2:
            raise FeintError("A patch needs two pictures or more, so that some can be held out.")
        job.identify(first.x)
        channels, height, width = channels_first(first.x).shape[1:]
        threat = make_patch(height, width, share, shape, in_place)
        threat = replace(threat, bounds=bounds, on_objects=work.patch_on == "objects")
        threat.check_fits(height, width)
        rows = order[: max(2, min(_MOST_PICTURES, _MOST_VALUES // first.x.numel()))].copy()
        rows.sort()
        held = list(shards(job.source, rows, bounds, wrapped.input_dtype))
        runtime = work.setup(wrapped, held[0], None)
        training, testing = _split(_usable(work, runtime, held), seed)
        quicken(runtime, training[0][0], training[0][1], half=True, count=1)
        trainer = _Trainer(runtime, threat, seed, progress)
        pixels = trainer.train(training, channels, steps)
        noise = torch.randint(256, pixels.shape).to(pixels)
        trials = trainer.evaluate(testing, pixels / 255), trainer.evaluate(testing, noise / 255)
        cost = replace(wrapped.cost, seconds=time.perf_counter() - started)
        found = PatchResult(
            pixels / 255,
            threat,
            *trials,
            pictures=(len(training), len(testing)),
            goal=work.goal_record(),
            settings={"model": job.loaded.name, "data": job.source.name, "seed": seed},
            steps=(trainer.steps, steps),
            width_cm=options.width_cm,
            cost=cost,
            class_names=work.names,
            bounds=bounds,
        )
        if job.folder is not None:
            _write(job.folder, found, given["repeat"])
    return found


def _usable(task: Task, runtime: Runtime, held: list[Shard]) -> Pictures:
    """The pictures that the model gets right and the goal applies to, each as a batch of one."""
    usable, labels, answers, goal = [], [], [], task.goal
    while held:
        shard, y = task.ground_truth(runtime, held.pop(0))
        right = torch.ones(len(y), dtype=torch.bool)
        if task.source.labelled:
            outputs = task.outputs(runtime, shard)
            right = goal.right(outputs, y)
            labels.append(shard.y)
            answers.append(outputs.argmax(1))
        elif task.patch_on == "objects":
            right = goal.right(y, y)
        right &= y[:, 0] != y[:, 1] if isinstance(goal, Targeted) else True
        usable += [(shard.x[at : at + 1], y[at : at + 1]) for at in right.nonzero()[:, 0].tolist()]
    if labels and (cause := near_chance(torch.cat(labels), torch.cat(answers), runtime.outputs)):
        raise FeintError(cause)
    if len(usable) < 2:
        raise FeintError(
            "Fewer than two pictures are right as they are, and not of the target; give more."
        )
    return usable


def _split(pictures: Pictures, seed: int) -> tuple[Pictures, Pictures]:
    order = torch.randperm(len(pictures), generator=torch.Generator().manual_seed(seed)).tolist()
    mixed, held = [pictures[at] for at in order], min(_TRIALS, max(1, round(len(order) / 5)))
    return mixed[held:], mixed[:held]


@dataclass
class _Trainer:
    """Trains a patch, and evaluates one on held-out pictures."""

    runtime: Runtime
    threat: Patch
    seed: int
    progress: Callable[[Progress], None] | None
    steps: int = 0
    _latest: Tensor | None = field(default=None, repr=False)

    def _batch(self, pictures: Pictures) -> tuple[Tensor, Tensor]:
        x, y = map(torch.cat, zip(*pictures, strict=True))
        return x.to(device := self.runtime.exact.model.device), y.to(device)

    def _batches(self, pictures: Pictures) -> Iterator[tuple[Tensor, Tensor]]:
        size = 1 if self.threat.on_objects else 8 if pictures[0][0].numel() > 2**15 else 32
        roams = self.threat.centre is None and pictures[0][0].ndim == 4
        while True:
            x, y = self._batch([pictures[at] for at in torch.randint(len(pictures), (size,))])
            # A target does not depend on what the picture shows, so that can be varied freely.
            yield zoomed(x) if roams and isinstance(self.runtime.exact.goal, Targeted) else x, y

    def train(self, pictures: Pictures, channels: int, steps: int) -> Tensor:
        """The patch in the 256 levels that its file has."""
        model = self.runtime.exact.model

        def on_step(step: int, latest: Tensor) -> None:
            if not model.cost.backward:
                raise no_gradients("A patch", model.returns_labels)
            self.steps, self._latest = step + 1, latest
            if self.progress is not None:
                self.progress(Progress(step + 1, steps))

        try:
            given = self._batches(pictures), channels, steps, derive(self.seed, 1), on_step
            latest = optimiser.train(self.runtime, self.threat, *given)
        except KeyboardInterrupt:
            if self._latest is None:
                raise
            latest = self._latest
        return (latest * 255).round().cpu()

    @torch.no_grad()
    def evaluate(self, pictures: Pictures, patch: Tensor) -> Trial:
        """Paste a patch (channels × height × width) at the same unseen placements each time."""
        generator = torch.Generator().manual_seed(derive(self.seed, 2))
        goal = self.runtime.exact.goal
        trial, detects = Trial(), self.threat.on_objects
        trials = pictures * max(1, (_DETECTOR_TRIALS if detects else _TRIALS) // len(pictures))
        size = 1 if detects else 16
        for at in range(0, len(trials), size):
            x, y = self._batch(trials[at : at + size])
            pasted = self.threat.apply(x, patch, y, generator)
            outputs = self.runtime.judge(pasted)[0]
            total = int((y[..., 4] >= 0).sum()) if detects else len(x)
            left = goal.answers(outputs, y) if detects else ~goal.fooled(outputs, y)
            trial.tried, trial.fooled = trial.tried + total, trial.fooled + total - int(left.sum())
            for row in range(min(len(x), min(_SHOWN, len(pictures)) - len(trial.gallery))):
                both = torch.cat([self.runtime.judge(x[row : row + 1])[0], outputs[row : row + 1]])
                said = goal.shown(both, y[[row, row]])
                trial.gallery.append(Exhibit(at + row, x[row].cpu(), pasted[row].cpu(), said))
        return trial


def _write(folder: RunFolder, found: PatchResult, repeat: str) -> None:
    from feint.report.plots import print_sheet  # Matplotlib is slow to import

    if len(found.patch) in (1, 3):
        layers = [found.patch] + [found.threat.outline[None]] * (not found.threat.outline.all())
        image = to_image((torch.cat(layers) * 255).round().permute(1, 2, 0))
        image.save(file := io.BytesIO(), "PNG")
        folder.write("patch.png", file.getvalue())
        folder.write("patch.pdf", print_sheet(image, found.width_cm))
    else:
        folder.write("patch.npy", npy(found.patch))
    write_report(folder, "Feint patch", found.sections(), found.record(), repeat)
