"""Exposure, scan and repair, from files to a report."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from feint import parsing
from feint.data.classes import name_classes
from feint.data.shards import Shard, labelled
from feint.errors import FeintError
from feint.models.files import exported, file_format, read_model
from feint.models.load import LoadedModel, load_model
from feint.models.quantised import FloatTwin
from feint.models.weights import read_weights
from feint.options import ExposureOptions
from feint.report.section import Section
from feint.report.words import percent
from feint.runs.format import FORMAT
from feint.stealth import quantised_diff, weight_diff
from feint.stealth.clamps import Clamped, repair_in
from feint.stealth.exposure_by_layer import exposure_of
from feint.stealth.job import Finished, Job, start
from feint.stealth.quantised_repair import SATURATION, QuantisedClamped, placed, scripted
from feint.stealth.result import Difference, Exposure, Scan
from feint.stealth.scanner import scan_of
from feint.stealth.triggers import write_triggers
from feint.stealth.units import Site
from feint.threats.lp import make_threat


def run_exposure(**given: Any) -> Finished[Exposure]:
    """`feint.stealth.exposure`, with its report."""
    options = ExposureOptions.of(given)
    threat = None if options.eps is None else make_threat(options.norm, parsing.radius(options.eps))
    with start(given) as job:
        if threat is not None:
            threat.check_radius(job.subject.sample.shape[1:])
        found = exposure_of(job.subject, options.m, options.gamma, threat)
        return job.finish("stealth exposure", found, found.sections()[0], found.record())


def _contents(loaded: LoadedModel) -> weight_diff.Contents:
    if loaded.onnx is None:
        return _held_by(loaded.module)._replace(program=weight_diff.graph_of(loaded.module))
    return _onnx_contents(loaded.onnx)


def _held_by(model: Any) -> weight_diff.Contents:
    """The contents of a module or a state dict."""
    quantised = weight_diff.has_quantised_weights(model)
    return weight_diff.Contents(weight_diff.weights_of(model), quantised=quantised)


def _onnx_contents(proto: Any) -> weight_diff.Contents:
    from feint.models.onnx import contents, quantised

    found = contents.constants(proto), contents.nodes(proto)
    return weight_diff.Contents(*found, quantised=quantised.is_quantised(proto))


def _beside_original(job: Job, original: weight_diff.Contents) -> list[Difference] | None:
    """If the model is quantised and the original is not, what rounding does not explain."""
    quantisation = job.inputs.model.quantisation
    if original.quantised or quantisation is None or (twin := quantisation.twin) is None:
        return None
    if isinstance(twin, FloatTwin):
        held = {name: t.detach() for name, t in (*twin.named_parameters(), *twin.named_buffers())}
        return quantised_diff.differences(weight_diff.Contents(held), twin.steps, original)
    if job.inputs.loaded.onnx is None:
        return None
    from feint.models.onnx.quantised import FloatGraph

    graph = FloatGraph(job.inputs.loaded.onnx)
    steps = {name: (torch.tensor(step), bits) for name, (step, bits) in graph.steps.items()}
    return quantised_diff.differences(_onnx_contents(graph.proto), steps, original)


def _fingerprint(loaded: LoadedModel, run_format: int) -> str:
    """The fingerprint of the model's file, by the rule for runs of this format."""
    rule = weight_diff.format_1_fingerprint if run_format == 1 else weight_diff.fingerprint
    if loaded.onnx is None:
        return rule(loaded.module)
    from feint.models.onnx import contents
    from feint.models.onnx import graph as onnx_graph

    return rule((onnx_graph.constants if run_format == 1 else contents.weights)(loaded.onnx))


def _trusted(job: Job, against: str, trust: bool) -> weight_diff.Contents:
    path = Path(against)
    if not path.is_file() or path.suffix.lower() in (".pt2", ".onnx"):
        return _contents(load_model(against, None, trust, job.inputs.model.device))
    # TorchScript is read whole, since its state dict lacks packed and frozen weights.
    script = file_format(path) == "TorchScript"
    held = read_model(path, trust, "cpu") if script else read_weights(path, trust)
    return _held_by(held)


def _clamped_onnx(job: Job, module: Clamped, x: Tensor) -> bytes:
    from feint.models.onnx import files, quantised

    graph: Any = module.model
    proto = job.inputs.loaded.onnx
    twin = None if job.subject.quantised is None else quantised.FloatGraph(proto)
    inside, grids = (twin.inside, twin.grids) if twin else ({}, {})

    def place(_: Site) -> tuple[str, bool]:
        name = graph.current.outputs[0]
        return inside.get(name, name), name in inside

    return files.with_clamps(proto, *placed(module, x, place), grids)


def _example(job: Job) -> Tensor:
    model = job.subject.model
    return model.prepared(job.subject.sample[: model.most or 2])


def as_shipped(job: Job, module: Clamped) -> nn.Module:
    """The repaired model. If it is a float twin, the quantised model with the same clamps."""
    if (quantised := job.subject.quantised) is None:
        return module
    if isinstance(twin := module.model, FloatTwin):

        def place(site: Site) -> tuple[int, bool]:
            return twin.current[0], twin.current[1] and site.function in SATURATION

        return QuantisedClamped(quantised.module, *placed(module, _example(job), place)).eval()
    import onnx

    from feint.models.onnx import files

    proto = onnx.load_from_string(_clamped_onnx(job, module, _example(job)))
    return files.load(proto, Path("the repaired model"))[0]


def _saved(job: Job, module: Clamped, shipped: nn.Module) -> tuple[str, bytes]:
    """The repaired model as a file: ONNX for ONNX, and otherwise one that PyTorch loads."""
    if job.inputs.loaded.onnx is not None:
        return "model.onnx", _clamped_onnx(job, module, _example(job))
    if job.subject.quantised is not None:
        return "model.pt", scripted(shipped, _example(job))
    return "model.pt2", exported(module, _example(job), job.subject.model.most)


def run_scan(against: Any = None, run_format: int = FORMAT, **given: Any) -> Finished[Scan]:
    """`feint.stealth.scan`, with its report. `run_format` picks the rule for the fingerprint."""
    named = isinstance(against, str | os.PathLike)
    if not (named or isinstance(against, torch.nn.Module | Mapping | None)):
        raise FeintError(
            f"--against cannot be of type {type(against).__name__}; give a module, its state dict "
            "or a file."
        )
    with start(given, ["triggers.safetensors"], [against]) as job:
        loaded, weights = job.inputs.loaded, None if named else against
        found = scan_of(job.subject, weights, lambda _: _fingerprint(loaded, run_format))
        if against is not None:
            trust = given.get("trust", False)
            trusted = _trusted(job, os.fspath(against), trust) if named else _held_by(against)
            if (differences := _beside_original(job, trusted)) is not None:
                found = replace(found, differences=differences)
            elif named:
                differences = weight_diff.file_differences(_contents(loaded), trusted)
                found = replace(found, differences=differences)
        if job.folder is not None:
            write_triggers(job.folder, found)
        [section] = found.sections(class_name=job.name, bounds=job.bounds())
        return job.finish("stealth scan", found, section, found.record())


def run_repair(**given: Any) -> Finished[nn.Module]:
    """`feint.stealth.repair` with `out`: it measures the cost on inputs that it has not seen."""
    with start(given, ["model.pt2", "model.pt"]) as job:
        whole = job.subject
        held = min(1000, len(whole) // 5)
        module = repair_in(replace(whole, order=whole.order[held:]))
        check = replace(whole, order=whole.order[:held])
        shipped = as_shipped(job, module)
        before, after = (job.answers(check, m).cpu() for m in (whole.shipped.module, shipped))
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
            ],
            note=(
                "This disarms a quiet neuron. One that many of these inputs fire can survive it, "
                "and so can a rule that is no neuron, such as a test of a few pixels."
            ),
        )
        if module.narrow:
            section.advice = (
                "These inputs cover few of the model's classes, and the repaired model may have "
                "lost the others. If you need them, repair it again with inputs of every class."
            )
        if job.inputs.source.labelled and job.classes > 1:
            _, folders = name_classes(job.inputs.loaded.classes, job.inputs.source, job.classes)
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
        name, file = _saved(job, module, shipped)
        job.folder.write(name, file)
        section.lines.append(("Saved", f"{name}, which loads without Feint"))
        return job.finish("stealth repair", shipped, section, content)
