"""The commands that measure exposure, scan and repair, from files to a report."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from feint.core import options
from feint.core.threat import make_threat
from feint.io.classes import name_classes
from feint.io.data import Shard, labelled
from feint.io.models import exported, load_model, read_weights
from feint.jobs.files import Outcome, write_triggers
from feint.jobs.stealth_job import Request, start
from feint.report import record, tampering
from feint.report.audit import percent
from feint.report.section import Section
from feint.stealth.exposing import exposure_of
from feint.stealth.repairing import repair_in
from feint.stealth.scanning import scan_of


def exposure(request: Request, m: int | None, gamma: float, eps: str | None, norm: str) -> Outcome:
    """Could one neuron hijack the model?"""
    threat = None if eps is None else make_threat(norm, options.radius(eps))
    with start(request) as job:
        if threat is not None:
            threat.check_radius(job.subject.sample.shape[1:])
        found = exposure_of(job.subject, m, gamma, threat)
        return job.finish(
            "exposure", tampering.exposure_section(found), record.exposure_record(found)
        )


def scan(request: Request, against: str | None) -> Outcome:
    """Has one?"""
    with start(request, ["triggers.safetensors"], against) as job:
        trusted: Any = None
        if against is not None:
            is_weights = Path(against).is_file() and not against.lower().endswith(".pt2")
            trusted = (
                read_weights(Path(against))
                if is_weights
                else load_model(against, None, request.inputs.trust).module
            )
        found = scan_of(job.subject, trusted)
        if job.folder is not None:
            write_triggers(job.folder, found)
        section = tampering.scan_section(found, job.name, job.bounds())
        return job.finish("scan", section, record.scan_record(found))


def repair(request: Request) -> Outcome:
    """Disarm any that is there, and measure the cost on inputs that the clamp has not seen."""
    with start(request, ["model.pt2"]) as job:
        whole = job.subject
        held = min(1000, len(whole) // 5)
        module = repair_in(replace(whole, order=whole.order[held:]))
        check = replace(whole, order=whole.order[:held])
        before, after = (job.answers(check, m).cpu() for m in (whole.model.module, module))
        changed = int((before.argmax(1) != after.argmax(1)).sum())
        content: dict[str, Any] = {
            "inputs": len(whole) - held,
            "held_out": held,
            "changed": changed,
        }
        section = Section(
            "Repair",
            "measured",
            f"Every unit is held to the range that it had on {len(whole) - held:,} inputs.",
            lines=[
                ("Held out", f"{changed} of {held:,} decisions changed"),
                ("Largest change", f"{float((after - before).abs().max()):.3g} in an output"),
                ("Saved", "model.pt2; open it with torch.export.load(file).module()"),
            ],
            note="This disarms quiet plants. One that fires on these inputs can survive it.",
        )
        if job.opened.source.labelled and job.classes > 1:
            _, folders = name_classes(job.opened.loaded.classes, job.opened.source, job.classes)
            shard = Shard(torch.tensor(np.sort(check.order)), before, check.labels())
            y = labelled(shard, folders, job.classes).y
            for when, outputs in (("before", before), ("after", after)):
                correct = int((outputs.argmax(1) == y).sum())
                content[f"accuracy_{when}"] = correct / held
                section.figures.append(
                    (
                        f"Accuracy {when}",
                        percent(correct, held),
                        f"{correct:,} of {held:,} held-out inputs",
                    )
                )
        assert job.folder is not None
        job.folder.write("model.pt2", exported(module, whole.sample.to(whole.model.dtype)))
        return job.finish("repair", section, content)
