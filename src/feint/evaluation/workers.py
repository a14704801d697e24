"""Shards on Ray, which does the scheduling and the retries."""

from __future__ import annotations

import copy
import os
import pickle
import sys
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, fields, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from feint import __version__
from feint.data.shards import Shard
from feint.engine.journal import Journal, Note
from feint.errors import FeintError, brief, explained, extra
from feint.evaluation.cluster import connected
from feint.evaluation.task_setup import Evaluator
from feint.models.functions import Function
from feint.models.load import load_model
from feint.models.model import Cost, wrap_module
from feint.models.several_inputs import OneInput
from feint.options import LoadOptions, SearchOptions
from feint.runs.fingerprints import INSTALLED

#: How often the workers' journals are collected.
_POLL_SECONDS = 2.0
#: In a worker: the evaluator of the run that it last worked for.
_READY: dict[str, Any] = {}
#: Keeps that evaluator's modules in evaluation mode.
_LOANS = ExitStack()


@dataclass
class _Job:
    """What a worker needs to set up as the first process did."""

    token: str
    version: str
    evaluator: bytes
    threads: int | None
    on_gpu: bool
    #: For a model that cannot be pickled: its file, weights and trust.
    file: tuple[Path, Any, bool] | None


def _ready(job: _Job) -> Any:
    if job.token not in _READY:
        if job.version != __version__:
            raise FeintError(
                f"A worker has Feint {__version__}; install {job.version} on every node."
            )
        _READY.clear()
        _LOANS.close()
        torch.set_num_threads(job.threads or torch.get_num_threads())
        parts = pickle.loads(job.evaluator)
        device, sent = torch.device("cuda:0" if job.on_gpu else "cpu"), parts.pop("model")
        module = sent.module if job.file is None else load_model(*job.file, device).module
        model = _LOANS.enter_context(wrap_module(module, device, sent.normalise))
        evaluator = parts.pop("kind")(replace(model, label_count=sent.label_count), **parts)
        evaluator.tune()
        _READY[job.token] = evaluator
    return _READY[job.token]


def _work(
    job: _Job, shard: tuple[Any, ...] = (), notes: list[Note] | None = None, queue: Any = None
) -> Any:
    """In a worker: set up, and evaluate any `shard`. An error is returned, to keep its message."""

    def save(*part: Any) -> None:
        queue.put(pickle.dumps((shard[0], *part)))  # as bytes, so that the queue needs no PyTorch

    try:
        evaluator = _ready(job)
        given: tuple[Any, ...] = (*shard, None if notes is None else Journal(notes, save))
        return evaluator(*given) if shard else None
    except FeintError as error:
        return error


def _pickled(evaluator: Evaluator, without_model: bool, labels: int) -> bytes:
    """An evaluator's fields, with no data but its first shard. The user's code goes by value."""
    pickler, model = extra("ray.cloudpickle", "ray"), evaluator.model
    sent = {one.name: getattr(evaluator, one.name) for one in fields(evaluator)}  # type: ignore[arg-type]
    sent["kind"] = type(evaluator)
    module = nn.Identity() if without_model else model.module
    if model.device.type != "cpu":
        module = copy.deepcopy(module).cpu()
    label_count = partial(int, labels) if labels else None
    sent["model"] = replace(
        model, module=module, cost=Cost(), label_count=label_count, quantisation=None
    )
    sent["task"] = copy.copy(evaluator.task)
    sent["task"].source = replace(evaluator.task.source, read=lambda _: iter(()))
    own = [
        one
        for name, one in list(sys.modules.items())
        if isinstance(file := vars(one).get("__file__") if one else None, str)
        and os.path.isabs(file)  # noqa: PTH117
        and not file.startswith(INSTALLED)
        and name == one.__name__ != "__main__"
    ]
    with ExitStack() as stack:
        for one in own:
            pickler.register_pickle_by_value(one)
            stack.callback(pickler.unregister_pickle_by_value, one)
        with explained("The model cannot be sent to workers", "save it to a file and name that"):
            return pickler.dumps(sent)


class Workers:
    """Hands shards to Ray."""

    def __init__(self, ray: Any, job: _Job, count: int, gpus: float) -> None:
        self._ray, self._job = ray, ray.put(job)
        # `max_calls=0` keeps a worker, and its set-up, even where it has used a GPU.
        self._remote = ray.remote(num_cpus=1, num_gpus=gpus, max_calls=0)(_work)
        #: How many shards are handed over before the oldest is waited for.
        self.ahead = 3 * count
        #: They set up while this process searches the calibration shard.
        self._setups = [self._remote.remote(self._job) for _ in range(count)]
        self._numbers: dict[Any, int] = {}
        #: Where the workers' journals arrive, if the run is kept.
        self._queue: Any = None

    def submit(self, number: int, shard: Shard, *rest: Any, notes: list[Note] | None) -> None:
        """Call the evaluator with these arguments on a worker. `notes` are a journal to resume."""
        if notes is not None and self._queue is None:
            lasting = {"num_cpus": 0, "max_restarts": -1, "max_task_retries": -1}
            self._queue = extra("ray.util.queue", "ray").Queue(actor_options=lasting)
        alone = Shard(*(part.clone() for part in shard))  # a view would take its whole storage
        task = self._remote.remote(self._job, (number, alone, *rest), notes, self._queue)
        self._numbers[task] = number

    def collect(
        self,
        arrive: Callable[[int, Any], None],
        note: Callable[[int, int, list[Note]], None],
    ) -> None:
        """Wait for a moment, and hand over any new notes and a finished shard, by its number."""
        finished, _ = self._ray.wait(list(self._numbers), timeout=_POLL_SECONDS)
        while self._queue is not None and not self._queue.empty():
            note(*pickle.loads(self._queue.get()))
        for task in finished:
            number = self._numbers.pop(task)
            try:
                found = self._ray.get(task)
            except self._ray.exceptions.RayError as error:
                cause = brief(getattr(error, "cause", error))
                raise FeintError(
                    f"Shard {number} failed on Ray ({cause}); run it again."
                ) from error
            if isinstance(found, FeintError):
                raise found
            arrive(number, found)

    def cancel(self) -> None:
        for task in (*self._setups, *self._numbers):
            self._ray.cancel(task)


@contextmanager
def workers_for(
    evaluator: Evaluator, model: Any, load: LoadOptions, search: SearchOptions
) -> Iterator[Workers]:
    """Workers on this machine, or those of a cluster. `model` is as the user gave it."""
    on_gpu, count, address = evaluator.model.device.type == "cuda", search.workers, search.ray
    path = Path(model).expanduser().absolute() if isinstance(model, str | os.PathLike) else None
    file = None
    if path and path.is_file() and not isinstance(evaluator.model.module, Function | OneInput):
        file = path, load.weights and Path(load.weights).absolute(), load.trust
    labels = evaluator.runtime.outputs * evaluator.runtime.exact.model.returns_labels
    content = _pickled(evaluator, file is not None, labels)
    with connected(count, address) as ray, ExitStack() as stack:
        room = ray.cluster_resources()
        if on_gpu and not room.get("GPU"):
            raise FeintError("The cluster has no GPU; give --device cpu.")
        count = count or int(room.get("GPU" if on_gpu else "CPU", 1))
        threads = None if address else max(1, torch.get_num_threads() // count)
        job = _Job(uuid.uuid4().hex, __version__, content, threads, on_gpu, file)
        workers = Workers(ray, job, count, 1 / -(-count // room["GPU"]) if on_gpu else 0)
        stack.callback(workers.cancel)
        yield workers
