"""Takes an audit from its checked request to its folder, going on from any earlier work."""

from __future__ import annotations

import json
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import chain
from typing import Any

from safetensors.torch import load_file

from feint import __version__
from feint.data.readers.images import as_picture
from feint.data.shards import Shard
from feint.errors import FeintError
from feint.evaluation.accumulator import Progress
from feint.evaluation.checkpoint import Checkpoint
from feint.evaluation.report import record
from feint.evaluation.report.summary import cards_of, sections
from feint.evaluation.request import Request
from feint.evaluation.result import Result
from feint.evaluation.shard_evaluator import ShardEvaluator
from feint.evaluation.shard_loop import Run
from feint.evaluation.storage import TABLE, load_result, table_of, threat_record
from feint.evaluation.strategies import SingleMethod
from feint.loading import Opened, PathLike
from feint.report.output import write_report
from feint.runs import fingerprints
from feint.runs.folder import RunFolder
from feint.runs.format import FORMAT
from feint.stealth.triggers import write_triggers


@dataclass(frozen=True)
class OutputOptions:
    """Where an audit's result goes, and what it is called there."""

    out: PathLike | None
    overwrite: bool
    png: bool
    name: str | None
    command: str
    repeat: str
    started: float
    progress: Callable[[Progress], None] | None


def conduct(
    request: Request,
    outlet: OutputOptions,
    required: float | None,
    warm: Result | None,
    workers: int | None,
    address: str | None,
) -> Result:
    with ExitStack() as last, ExitStack() as stack:
        plans = ["inputs.csv", TABLE, "examples/shard-00000.safetensors"]
        given = outlet.out, outlet.overwrite, plans, request.mask
        folder = stack.enter_context(request.inputs.folder(*given, resumable=True))
        job, evaluator = request.open(stack, False if folder is None else outlet.png or None)
        if required is not None and not job.source.labelled and evaluator.task.name == "classify":
            raise FeintError(
                "--fail-under needs labels, since without them a constant model would pass; add "
                "the labels, or leave it out."
            )
        stream, run = (
            evaluator.shards(),
            Run(evaluator, warm=None if warm is None else warm.examples, progress=outlet.progress),
        )
        first = next(stream)
        evaluator.setup(first)
        settings, key = _settings(request, outlet, job, evaluator), {}
        if folder is not None:
            key = _key(request, job, evaluator, first, settings, warm) | {"fail_under": required}
            if folder.resume(key):
                return _finished(folder, chain([first], stream))
            run.checkpoint = Checkpoint(folder, fingerprints.digest([json.dumps(key)])[:16])
        if len(first.x) != evaluator.total:
            evaluator.check_labels()
        if (workers or address) and len(first.x) != evaluator.total:
            from feint.evaluation.workers import workers_for

            run.workers = stack.enter_context(
                workers_for(evaluator, first, request.inputs, workers, address)
            )
        evaluator.tune(first)
        tampering = None
        try:
            run.search(chain([first], _discarding(stream, folder)))
            scans = "tampering" not in request.skip and can_scan(evaluator)
            if scans and not (run.interrupted or run.misfit):
                tampering = evaluator.tampering(run.accumulator.inputs)
        except KeyboardInterrupt:
            if not run.accumulator.inputs:
                raise
            run.interrupted = True
        if threading.current_thread() is threading.main_thread():
            # From here on, Ctrl-C could only lose what has been found.
            handler = signal.signal(signal.SIGINT, signal.SIG_IGN)
            last.callback(signal.signal, signal.SIGINT, handler or signal.SIG_DFL)
        result = run.result(settings, required)
        result.tampering, result.search["no_gradients_because"] = tampering, job.loaded.opaque
        aside = tampering.cost.seconds if tampering else 0
        result.cost.seconds = time.perf_counter() - outlet.started + run.inherited - aside
        if folder is not None:
            result.examples, result.saved = folder.examples, folder.examples.singles
            result.fingerprints = {name: key[name] for name in ("weights", "code", "probe")}
            result.fingerprints["data"] = fingerprints.digest(run.digests)
            folder.unfinished = run.interrupted
            _write(folder, job, result, key, outlet.repeat)
    return result


def can_scan(evaluator: ShardEvaluator) -> bool:
    """Whether an audit of this task and data includes the scan for tampering."""
    return evaluator.task.raced and not evaluator.source.ragged


def _discarding(stream: Iterator[Shard], folder: RunFolder | None) -> Iterator[Shard]:
    """Bad data found late leaves nothing behind in a folder that holds an earlier run."""
    try:
        yield from stream
    except FeintError:
        if folder is not None and folder.earlier and not folder.earlier.get("cut_short"):
            folder.discard()
        raise


def _settings(
    request: Request, outlet: OutputOptions, job: Opened, evaluator: ShardEvaluator
) -> dict[str, Any]:
    search, weights = evaluator.search, request.inputs.weights
    return {
        "model": outlet.name or job.loaded.name,
        "weights": weights and str(weights),
        "data": job.source.name,
        "device": str(job.device),
        "command": outlet.command,
        "knowledge": search.knowledge,
        "method": search.record() if isinstance(search, SingleMethod) else None,
        "loading": request.inputs.record(),
        **{name: getattr(request, name) for name in ("effort", "limit", "seed", "fast")},
    }


def _key(
    request: Request, job: Opened, evaluator: ShardEvaluator, first: Shard,
    settings: dict[str, Any], warm: Result | None,
) -> dict[str, Any]:  # fmt: skip
    """All that a stored shard depends on, but for its own inputs."""
    threat, digest = evaluator.threat, fingerprints.digest
    surrogates = evaluator.search.surrogates() if isinstance(evaluator.search, SingleMethod) else []
    return {
        **fingerprints.of_model(job.loaded),
        "data": [evaluator.total, fingerprints.of_shard(first), digest([repr(job.source.objects)])],
        "threat": [
            threat_record(threat),
            evaluator.search.radii,
            threat.mask is not None and digest([threat.mask]),
        ],
        "goal": digest(
            [
                json.dumps(
                    [evaluator.task.record(), evaluator.task.names and list(evaluator.task.names)]
                )
            ]
        ),
        **{
            name: value
            for name, value in settings.items()
            if name not in ("model", "weights", "data", "device")
        },
        "probe": evaluator.probe(first),
        "surrogate": [fingerprints.of_model(one) for one in surrogates],
        "warm start": None if warm is None else digest([warm.indices, warm.sizes]),
        "files": evaluator.singly,
        "skip": sorted(request.skip),
        "version": __version__,
        "format": FORMAT,
    }


def _finished(folder: RunFolder, stream: Iterator[Shard]) -> Result:
    """The result that the folder holds already, if all of the data is still the same."""
    result = load_result(folder.path)
    if fingerprints.digest(map(fingerprints.of_shard, stream)) != result.fingerprints["data"]:
        raise folder.refusal(": it holds a different run, with other data")
    return result


def _write(
    folder: RunFolder, job: Opened, result: Result, key: dict[str, Any], repeat: str
) -> None:
    folder.write("inputs.csv", record.table(result))
    folder.write(TABLE, table_of(result))
    if job.table is not None and result.examples:
        shards = (load_file(folder.staged(name)) for name in sorted(folder.examples.marks))
        folder.write("examples.csv", record.rows(job.table, result, shards))
    if result.tampering is not None:
        write_triggers(folder, result.tampering.scan)
    parts = sections(result, cards=(cards := cards_of(result)))
    if len(result) == 1 and result.gallery and as_picture(result.gallery[0].original) is not None:
        from feint.report.plots import figure  # Matplotlib is slow to import

        folder.write("figure.png", figure(cards[0][1]))
    title = f"Feint {result.settings['command']}"
    content = record.record(result) | {"key": key, "gallery": record.captions(cards)}
    write_report(folder, title, parts, content, repeat)
