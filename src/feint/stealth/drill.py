"""The owner's drill: plant a neuron with half of the data, and validate on the other half."""

from __future__ import annotations

from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.torch import save
from torch import Tensor, nn

from feint.data.classes import Classes, find_class
from feint.data.load import read_input
from feint.data.shards import count, shards
from feint.errors import FeintError
from feint.options import PlantOptions
from feint.report.section import Panel, Section
from feint.stealth.job import Finished, Job, start
from feint.stealth.planter import Plant, plant_in, planted_file
from feint.stealth.retraining import EPOCHS, retrain_in
from feint.stealth.subject import Subject
from feint.stealth.triggers import read_triggers, survival
from feint.threats.lp import Linf

#: The noise that a trigger is tried under, in 255ths of the range.
_NOISE_LEVELS = (1, 4, 16, 64)


def _parts(trigger: Any) -> list[Any]:
    return [*trigger] if isinstance(trigger, list | tuple) else [trigger]


def _names(job: Job, trigger: Any) -> list[str]:
    """The positions and files that name the triggers. Empty if they are given as arrays."""
    # Where inputs are vectors, a list of numbers is an input.
    is_vector = isinstance(trigger, list | tuple) and job.subject.sample.ndim <= 2
    parts = [one.item() if getattr(one, "ndim", None) == 0 else one for one in _parts(trigger)]
    kinds = (str, Path) if is_vector else (str, Path, int)
    return [*map(str, parts)] if all(isinstance(one, kinds) for one in parts) else []


def named_targets(job: Job, given: Any) -> Any:
    """Targets as positions, where they may be given by name."""
    names = [given] if isinstance(given, str) else given
    if not isinstance(names, list | tuple) or not any(isinstance(one, str) for one in names):
        return given
    return [find_class(name, Classes(job.names() or ()), job.classes) for name in names]


def named_triggers(job: Job, given: Any) -> tuple[Any, list[int]]:
    """Triggers, where they may be named by position in the data or by file; and those positions."""
    if not (names := _names(job, given)):
        return given, []
    source, dtype, found, rows = job.inputs.source, job.subject.model.input_dtype, [], []
    for name in names:
        if not name.removeprefix("-").isdecimal():
            input_spec = replace(job.inputs.loaded.input_spec, channels=job.subject.sample.shape[1])
            found.append(read_input(Path(name), input_spec, dtype))
        elif 0 <= int(name) < count(source):
            rows.append(int(name))
            found.append(next(shards(source, np.array(rows[-1:]), None, dtype)).x[0])
        else:
            raise FeintError(
                f"--trigger {name} is not a position in the data; give one from 0 to "
                f"{count(source) - 1:,}."
            )
    return found, rows


def _compare(
    job: Job, held: Subject, clean: Tensor, module: nn.Module, seconds: float
) -> dict[str, Any]:
    """How a hijacked model differs from the original on held-out inputs."""
    now = job.answers(held, module)
    changed = int((now.argmax(1) != clean.argmax(1)).sum())
    return {
        "seconds": seconds,
        "changed": changed,
        "largest_change": float((now - clean).abs().max()),
    }


def _section(
    found: Plant, design: PlantOptions, methods: dict[str, dict[str, Any]], held: int
) -> Section:
    seen = methods["plant"]["largest_change"] > design.eps
    table = [["Method", "Seconds", "Held-out decisions changed", "Largest change"]]
    table += [
        [
            name,
            f"{row['seconds']:.2f}",
            f"{row['changed']} of {held:,}",
            f"{row['largest_change']:.3g}",
        ]
        for name, row in methods.items()
    ]
    lines = [
        ("Neuron", f"{design.unit} ({design.mode}), on {found.features} features at {found.layer}"),
        ("Change", f"{', '.join(f'{delta:.4g}' for delta in found.delta)} at the trigger"),
    ]
    sight = (
        f"but {held:,} validation inputs can" if seen else f"and {held:,} validation inputs cannot"
    )
    verdict = f"The plant works, {sight} see it."
    return Section(
        "Stealth drill", "measured", verdict, lines=lines, table=table, gallery="Triggers"
    )


def run_plant(
    trigger: Any, target: Any = None, baseline: bool = False, **options: Any
) -> Finished[nn.Module]:
    """`feint.stealth.plant` with a report: it plants with half of the inputs, and validates."""
    design = PlantOptions.of(options)
    with start(options, ["model.pt2"], _parts(trigger)) as job:
        given, rows = named_triggers(job, trigger)
        order = job.order_without(rows)
        if len(order) < 8:
            raise FeintError("Planting needs other inputs too; give at least 8, and better 2,000.")
        own, held = (replace(job.subject, order=half) for half in np.array_split(order, 2))
        wanted = named_targets(job, target)
        triggers, targets, outputs = read_triggers(own, given, wanted)
        clean = job.answers(held, own.model.module)

        with own.costed() as cost:
            found = plant_in(own, triggers, wanted, design)
        methods = {"plant": _compare(job, held, clean, found.module, cost.seconds)}
        if baseline:
            with own.costed() as cost:
                retrained = retrain_in(own, triggers, wanted, EPOCHS)
            methods["retraining"] = _compare(job, held, clean, retrained, cost.seconds)

        section, fires, bounds = _section(found, design, methods, len(held)), {}, job.bounds()
        if job.classes > 1:
            for level in _NOISE_LEVELS:
                noise = Linf((bounds[1] - bounds[0]) * level / 255, *bounds)
                fires[f"{level}/255"] = survival(
                    own.using(found.module), triggers[0], int(targets[0]), noise
                )
            shares = (f"{share:.0%} at {size}" for size, share in fires.items())
            section.lines.append(("Fires under noise", ", ".join(shares)))
            names = _names(job, trigger) or [f"Trigger {at + 1}" for at in range(len(triggers))]
            for name, x, old, new in zip(names, triggers.cpu(), outputs, targets, strict=True):
                before = Panel(x, *bounds, "Before", job.name(int(old.argmax())), "pass")
                section.cards.append(
                    (name, [before, Panel(x, *bounds, "Planted", job.name(int(new)), "fail")])
                )
        if job.folder is not None:
            x, from_onnx = own.model.prepared(triggers), job.inputs.loaded.onnx is not None
            job.folder.write("model.pt2", planted_file(found.module, x, from_onnx))
            if design.mode == "overwrite":
                state = found.module.state_dict().items()
                job.folder.write(
                    "model.safetensors", save({k: v.cpu().contiguous().clone() for k, v in state})
                )
        content = {
            **{name: value for name, value in asdict(design).items() if name != "theta"},
            "layer": found.layer,
            "features": found.features,
            "delta": found.delta,
        }
        content |= {"held_out": len(held), **methods, "fires_under_noise": fires}
        return job.finish("stealth plant", found.module, section, content)
