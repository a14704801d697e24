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
from feint.core.errors import FeintError
from feint.core.result import FORMAT, Result
from feint.io import fingerprints
from feint.io.images import as_picture
from feint.io.results import TABLE, load_result, table_of, threat_record
from feint.io.run_folder import RunFolder
from feint.io.shards import Shard
from feint.jobs.files import Opened, PathLike, write_report, write_triggers
from feint.jobs.keeping import Keeper
from feint.jobs.ledger import Progress
from feint.jobs.request import Request
from feint.jobs.run import Run
from feint.jobs.searcher import Searcher
from feint.jobs.searches import Named
from feint.report import record
from feint.report.audit import cards_of, sections


@dataclass(frozen=True)
class Outlet:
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
    outlet: Outlet,
    required: float | None,
    warm: Result | None,
    workers: int | None,
    address: str | None,
) -> Result:
    with ExitStack() as last, ExitStack() as stack:
        plans = ["inputs.csv", TABLE, "examples/shard-00000.safetensors"]
        given = outlet.out, outlet.overwrite, plans, request.mask
        folder = stack.enter_context(request.inputs.folder(*given, resumable=True))
        job, searcher = request.open(stack, False if folder is None else outlet.png or None)
        if required is not None and not job.source.labelled and searcher.task.name == "classify":
            raise FeintError(
                "--fail-under needs labels, since without them a constant model would pass; add "
                "the labels, or leave it out."
            )
        stream, run = (
            searcher.shards(),
            Run(searcher, warm=None if warm is None else warm.examples, progress=outlet.progress),
        )
        first = next(stream)
        searcher.meet(first)
        settings, key = _settings(request, outlet, job, searcher), {}
        if folder is not None:
            key = _key(request, job, searcher, first, settings, warm) | {"fail_under": required}
            if folder.resume(key):
                return _finished(folder, chain([first], stream))
            run.keeper = Keeper(folder, fingerprints.digest([json.dumps(key)])[:16])
        if len(first.x) != searcher.total:
            searcher.check_labels()
        if (workers or address) and len(first.x) != searcher.total:
            from feint.jobs.workers import workers_for

            run.workers = stack.enter_context(
                workers_for(searcher, first, request.inputs, workers, address)
            )
        searcher.tune(first)
        tampering = None
        try:
            run.search(chain([first], _discarding(stream, folder)))
            scans = "tampering" not in request.skip and can_scan(searcher)
            if scans and not (run.interrupted or run.misfit):
                tampering = searcher.tampering(run.ledger.inputs)
        except KeyboardInterrupt:
            if not run.ledger.inputs:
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


def can_scan(searcher: Searcher) -> bool:
    """Whether an audit of this task and data includes the scan for tampering."""
    return searcher.task.raced and not searcher.source.ragged


def _discarding(stream: Iterator[Shard], folder: RunFolder | None) -> Iterator[Shard]:
    """Bad data found late leaves nothing behind in a folder that holds an earlier run."""
    try:
        yield from stream
    except FeintError:
        if folder is not None and folder.earlier and not folder.earlier.get("cut_short"):
            folder.discard()
        raise


def _settings(request: Request, outlet: Outlet, job: Opened, searcher: Searcher) -> dict[str, Any]:
    search, weights = searcher.search, request.inputs.weights
    return {
        "model": outlet.name or job.loaded.name,
        "weights": weights and str(weights),
        "data": job.source.name,
        "device": str(job.device),
        "command": outlet.command,
        "knowledge": search.knowledge,
        "method": search.record() if isinstance(search, Named) else None,
        "loading": request.inputs.record(),
        **{name: getattr(request, name) for name in ("effort", "limit", "seed", "fast")},
    }


def _key(
    request: Request, job: Opened, searcher: Searcher, first: Shard, settings: dict[str, Any],
    warm: Result | None,
) -> dict[str, Any]:  # fmt: skip
    """All that a stored shard depends on, but for its own inputs."""
    threat, digest = searcher.threat, fingerprints.digest
    surrogates = searcher.search.surrogates() if isinstance(searcher.search, Named) else []
    return {
        **fingerprints.of_model(job.loaded),
        "data": [searcher.total, fingerprints.of_shard(first), digest([repr(job.source.objects)])],
        "threat": [
            threat_record(threat),
            searcher.search.radii,
            threat.mask is not None and digest([threat.mask]),
        ],
        "goal": digest(
            [
                json.dumps(
                    [searcher.task.record(), searcher.task.names and list(searcher.task.names)]
                )
            ]
        ),
        **{
            name: value
            for name, value in settings.items()
            if name not in ("model", "weights", "data", "device")
        },
        "probe": searcher.probe(first),
        "surrogate": [fingerprints.of_model(one) for one in surrogates],
        "warm start": None if warm is None else digest([warm.indices, warm.sizes]),
        "files": searcher.singly,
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
