"""Takes a stress test from its checked request to its folder, resuming any earlier work."""

from __future__ import annotations

import time
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from feint.corruptions.evaluator import StressEvaluator, parts
from feint.corruptions.loop import PartStore, StressLoop
from feint.corruptions.request import StressRequest
from feint.corruptions.result import StressResult
from feint.corruptions.storage import load_stress, write_stress
from feint.errors import BadDataError
from feint.evaluation.dispatch import discarding, ignore_interrupts, read_for, require_same_data
from feint.evaluation.storage import TABLE
from feint.evaluation.task_setup import (
    fingerprints_of,
    require_gate_labels,
    run_key,
    with_masks_found,
)
from feint.loading import Inputs, open_inputs

_FILES = ("inputs.csv", TABLE)


def run_stress(model: Any, data: Any, request: StressRequest, repeat: str) -> StressResult:
    """`feint.stress`, for checked options. `repeat` is the call that the report shows."""
    return with_masks_found(
        request.load, lambda load: _run(model, data, replace(request, load=load), repeat)
    )


def _run(model: Any, data: Any, request: StressRequest, repeat: str) -> StressResult:
    started, search = time.perf_counter(), request.search
    given = model, data, request.load, request.sample.seed, request.output
    with ExitStack() as last, ExitStack() as stack:
        inputs = stack.enter_context(open_inputs(*given, writes=_FILES, resumable=True))
        require_gate_labels(inputs, request.fail_under)
        (evaluator, whole), folder = request.evaluator(inputs), inputs.folder
        stream, settings, key = parts(whole), _settings(request, inputs), {}
        loop = StressLoop(evaluator, progress=request.output.progress)
        if folder is not None:
            key = _key(request, inputs, evaluator, settings)
            if folder.resume(key):
                finished = load_stress(folder.path)
                require_same_data(folder, stream, finished.fingerprints["data"])
                return finished
            loop.store = PartStore(folder)
        if len(evaluator.first.x) != evaluator.total:
            evaluator.check_labels()
        several = len(next(parts([evaluator.first])).x) != evaluator.total
        if several and (search.workers or search.ray):
            from feint.evaluation.workers import workers_for

            loop.workers = stack.enter_context(workers_for(evaluator, model, request.load, search))
        with discarding(folder, BadDataError):
            loop.run(read_for(folder, stream))
        ignore_interrupts(last)
        cost = replace(loop.cost, seconds=time.perf_counter() - started + loop.inherited)
        result = loop.result(settings, fail_under=request.fail_under, cost=cost)
        if folder is not None:
            result.fingerprints = fingerprints_of(key, loop.digests)
            inputs.identify(evaluator.first.x, key)
            folder.unfinished = loop.interrupted
            write_stress(folder, result, key, repeat)
    return result


def _settings(request: StressRequest, inputs: Inputs) -> dict[str, Any]:
    """What the report says that the test was run with."""
    weights = request.load.weights
    return {
        "model": request.name or inputs.loaded.name,
        "weights": weights and str(weights),
        "data": inputs.source.name,
        "device": str(inputs.model.device),
        "loading": inputs.loading,
        "fill": request.fill,
        "range": list(request.bounds),
        "fast": request.search.fast,
        **request.sample.stored(),
    }


def _key(
    request: StressRequest, inputs: Inputs, evaluator: StressEvaluator, settings: dict[str, Any]
) -> dict[str, Any]:
    """All that a stored part depends on but its own inputs."""
    own = {
        "command": "stress",
        "change": evaluator.strengths(evaluator.first.x),
        **{name: settings[name] for name in ("loading", "fill", "range", "fast", "limit", "seed")},
        "fail_under": request.fail_under,
    }
    return run_key(inputs, evaluator, own)
