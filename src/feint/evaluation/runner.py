"""Takes an audit from its checked request to its folder, resuming any earlier work."""

from __future__ import annotations

import json
import time
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from safetensors.torch import load_file

from feint.data.readers.images import as_picture
from feint.data.shards import Shard
from feint.errors import BadDataError
from feint.evaluation import several_inputs
from feint.evaluation.checkpoint import Checkpoint
from feint.evaluation.dispatch import discarding, ignore_interrupts, read_for, require_same_data
from feint.evaluation.report import record
from feint.evaluation.report.summary import cards_of, sections
from feint.evaluation.request import Request
from feint.evaluation.result import Result
from feint.evaluation.shard_evaluator import ShardEvaluator
from feint.evaluation.shard_loop import ShardLoop
from feint.evaluation.storage import TABLE, load_result, table_of
from feint.evaluation.strategies import SingleMethod
from feint.evaluation.task_setup import (
    fingerprints_of,
    require_gate_labels,
    run_key,
    with_masks_found,
)
from feint.loading import Inputs, open_inputs
from feint.report import dates
from feint.report.output import write_report
from feint.runs import fingerprints
from feint.runs.folder import RunFolder
from feint.runs.threats import threat_record, threat_tensors
from feint.stealth.result import Tampering
from feint.stealth.triggers import write_triggers

_FILES = ("inputs.csv", TABLE, "examples/shard-00000.safetensors")


def run_audit(model: Any, data: Any, request: Request, repeat: str) -> Result:
    """`feint.audit`, for checked options. `repeat` is the call that the report shows."""
    return with_masks_found(
        request.load, lambda load: _run(model, data, replace(request, load=load), repeat)
    )


def _run(model: Any, data: Any, request: Request, repeat: str) -> Result:
    started, search, required = time.perf_counter(), request.search, request.report.fail_under
    warm = None if search.warm_start is None else load_result(search.warm_start)
    given = model, data, request.load, request.sample.seed, request.output
    with ExitStack() as last, ExitStack() as stack:
        inputs = stack.enter_context(
            open_inputs(
                *given,
                writes=_FILES,
                reads=[request.threat.mask],
                resumable=True,
                takes_several=True,
            )
        )
        require_gate_labels(inputs, required)
        (evaluator, stream), folder = request.evaluator(inputs), inputs.folder
        settings, key, checkpoint, workers = _settings(request, inputs, evaluator), {}, None, None
        if folder is not None:
            key = _key(request, inputs, evaluator, settings, warm)
            if folder.resume(key):
                return _finished(folder, stream)
            inputs.identify(evaluator.first.x, key)
            checkpoint = Checkpoint(folder, fingerprints.digest([json.dumps(key)])[:16])
        if len(evaluator.first.x) != evaluator.total:
            evaluator.check_labels()
            if search.workers or search.ray:
                from feint.evaluation.workers import workers_for

                workers = stack.enter_context(workers_for(evaluator, model, request.load, search))
        loop = ShardLoop(evaluator, checkpoint, workers, warm, request.output.progress)
        with discarding(folder, BadDataError):
            tampering = _search(loop, read_for(folder, stream), "tampering" not in search.skip)
        ignore_interrupts(last)
        aside = tampering.cost.seconds if tampering else 0
        cost = replace(loop.cost, seconds=time.perf_counter() - started + loop.inherited - aside)
        more: dict[str, Any] = {"fail_under": required, "tampering": tampering, "cost": cost}
        more |= {"date": dates.now(), "repeat": repeat}
        if folder is None:
            return loop.result(settings, inputs.loaded.opaque, **more)
        more |= {"examples": folder.examples, "saved": folder.examples.singles}
        more["fingerprints"] = fingerprints_of(key, loop.digests)
        result = loop.result(settings, inputs.loaded.opaque, **more)
        folder.unfinished = loop.interrupted
        _write(folder, inputs, result, key)
    return result


def _search(loop: ShardLoop, stream: Iterator[Shard], scans: bool) -> Tampering | None:
    """Search every shard, then scan for tampering. Ctrl-C keeps whatever was reached."""
    evaluator, scans = loop.evaluator, scans and can_scan(loop.evaluator)
    try:
        if scans and evaluator.total is not None and evaluator.tune() is None:
            loop.check = evaluator.check(evaluator.total)
        loop.search(stream)
        if scans and not (loop.interrupted or loop.setup_fault):
            return evaluator.tampering(loop.check or evaluator.check(loop.accumulator.inputs))
    except KeyboardInterrupt:
        if not loop.accumulator.inputs:
            raise
        loop.interrupted = True
    return None


def can_scan(evaluator: ShardEvaluator) -> bool:
    """Whether an audit of this task and data includes the scan for tampering."""
    return evaluator.task.scans and not (evaluator.source.ragged or evaluator.model.holds_inputs)


def _settings(request: Request, inputs: Inputs, evaluator: ShardEvaluator) -> dict[str, Any]:
    """What the report says that the audit was run with."""
    search, weights, stored = evaluator.search, request.load.weights, request.stored()
    return {
        "model": request.report.name or inputs.loaded.name,
        "weights": weights and str(weights),
        "data": inputs.source.name,
        "device": str(inputs.model.device),
        "command": "audit" if request.search.method is None else "attack",
        "knowledge": search.knowledge,
        "method": search.record() if isinstance(search, SingleMethod) else None,
        "loading": inputs.loading | {"inputs": several_inputs.record(inputs)},
        "shape": list(evaluator.first.x.shape[1:]),
        "trainable": inputs.trainable,
        **{name: stored[name] for name in ("effort", "limit", "seed", "fast", "prove")},
    }


def _key(
    request: Request,
    inputs: Inputs,
    evaluator: ShardEvaluator,
    settings: dict[str, Any],
    warm: Result | None,
) -> dict[str, Any]:
    """All that a stored shard depends on but its own inputs: what was built, and stored options."""
    threat, search, digest = evaluator.threat, evaluator.search, fingerprints.digest
    surrogates = search.surrogates() if isinstance(search, SingleMethod) else []
    tensors = list(threat_tensors(threat).values())
    changes = [evaluator.change_search.changes.record()] if evaluator.change_search else []
    earlier = warm and digest([warm.indices, warm.sizes, *warm.parameter_columns.values()])
    own = {
        "threat": [
            threat_record(threat),
            search.radii,
            bool(tensors) and digest(tensors),
            *changes,
        ],
        **{name: settings[name] for name in ("command", "knowledge", "method", "loading")},
        **request.stored(),
        "surrogate": [fingerprints.of_model(one) for one in surrogates],
        "warm start": earlier,
        "files": request.saves_singly(inputs),
    }
    return run_key(inputs, evaluator, own)


def _finished(folder: RunFolder, stream: Iterator[Shard]) -> Result:
    """The result that the folder holds already, if all of the data is still the same."""
    result = load_result(folder.path)
    require_same_data(folder, stream, result.fingerprints["data"])
    return result


def _write(folder: RunFolder, inputs: Inputs, result: Result, key: dict[str, Any]) -> None:
    folder.write("inputs.csv", record.table(result))
    folder.write(TABLE, table_of(result))
    if (inputs.table is not None or result.changes) and result.examples:
        shards = (load_file(folder.staged(name)) for name in sorted(folder.examples.marks))
        folder.write("examples.csv", record.rows(inputs.table, result, shards))
    if result.tampering is not None:
        write_triggers(folder, result.tampering.scan)
    parts = sections(result, cards=(cards := cards_of(result)))
    if len(result) == 1 and result.gallery and as_picture(result.gallery[0].original) is not None:
        from feint.report.plots import figure  # Matplotlib is slow to import

        folder.write("figure.png", figure(cards[0][1][:3]))
    title = f"Feint {result.settings['command']}"
    content = result.record() | {"key": key, "gallery": record.captions(cards)}
    write_report(folder, title, parts, content, result.repeat)
