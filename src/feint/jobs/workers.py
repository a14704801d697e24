"""Shards on Ray, which does the scheduling and the retries."""

from __future__ import annotations

import copy
import logging
import os
import pickle
import sys
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import nn

from feint import __version__
from feint.core import options
from feint.core.errors import FeintError, brief, explained, extra
from feint.core.model import Cost, borrow
from feint.io.fingerprints import INSTALLED
from feint.io.models import load_model
from feint.io.shards import Shard
from feint.jobs.files import Inputs
from feint.jobs.ledger import Entry
from feint.jobs.searcher import Hints, Searcher
from feint.search.race import Findings

#: Keeps a cluster of our own on the loopback address, and silent.
_LOCAL = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}
#: In a worker: the searcher of the run that it last worked for.
_READY: dict[str, Searcher] = {}


@dataclass
class _Job:
    """What a worker needs to set up as the first process did."""

    token: str
    version: str
    searcher: bytes
    first: Shard
    threads: int | None
    on_gpu: bool
    #: For a model that cannot be pickled: its file, weights and trust.
    file: tuple[Path, Any, bool] | None


def _ready(job: _Job) -> Searcher:
    if job.token not in _READY:
        if job.version != __version__:
            raise FeintError(
                f"A worker has Feint {__version__}; install {job.version} on every node."
            )
        _READY.clear()
        torch.set_num_threads(job.threads or torch.get_num_threads())
        searcher: Searcher = pickle.loads(job.searcher)
        device, sent = torch.device("cuda:0" if job.on_gpu else "cpu"), searcher.model
        module = sent.module if job.file is None else load_model(*job.file, device).module
        with borrow(module.eval(), device, sent.normalise) as model:
            searcher.model = replace(model, label_count=sent.label_count)
        searcher.mask = None  # it is in the threat already
        searcher.meet(job.first)
        searcher.tune(job.first)
        _READY[job.token] = searcher
    return _READY[job.token]


def _work(job: _Job, *shard: Any) -> Entry | FeintError | None:
    """Bad input is returned, so that its message arrives as it is."""
    try:
        searcher = _ready(job)
        return searcher(*shard) if shard else None
    except FeintError as error:
        return error


def _pickled(searcher: Searcher, without_model: bool, labels: int) -> bytes:
    """A searcher without its data or its runtime. The user's own code goes by value."""
    pickler, sent = extra("ray.cloudpickle", "ray"), copy.copy(searcher)
    del sent.runtime
    module = nn.Identity() if without_model else searcher.model.module
    if searcher.model.device.type != "cpu":
        module = copy.deepcopy(module).cpu()
    sent.model, sent.task = (
        replace(searcher.model, module=module, cost=Cost()),
        copy.copy(searcher.task),
    )
    sent.model.label_count = partial(int, labels) if labels else None
    sent.task.source = replace(searcher.source, read=lambda _: iter(()))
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
        self._ray, self._job, self._tasks = ray, ray.put(job), set[Any]()
        # `max_calls=0` keeps a worker, and its set-up, even where it has used a GPU.
        self._remote = ray.remote(num_cpus=1, num_gpus=gpus, max_calls=0)(_work)
        #: How many shards are handed over before the oldest is waited for.
        self.ahead = 3 * count
        for _ in range(count):  # they set up while the pilot runs
            self._tasks.add(self._remote.remote(self._job))

    def submit(
        self, number: int, shard: Shard, pilot: Findings, hints: Hints | None
    ) -> Callable[[], Entry]:
        """Start on a shard. Returns a function that waits for it."""
        alone = Shard(
            *(part.clone() for part in shard)
        )  # a view would take its whole storage along
        self._tasks.add(task := self._remote.remote(self._job, number, alone, pilot, hints))

        def wait() -> Entry:
            try:
                found = self._ray.get(task)
            except self._ray.exceptions.RayError as error:
                cause = brief(getattr(error, "cause", error))
                raise FeintError(
                    f"Shard {number} failed on Ray ({cause}); run it again."
                ) from error
            self._tasks.discard(task)
            if isinstance(found, FeintError):
                raise found
            return found

        return wait

    def cancel(self) -> None:
        for task in self._tasks:
            self._ray.cancel(task)


@contextmanager
def workers_for(
    searcher: Searcher, first: Shard, inputs: Inputs, count: int | None, address: str | None
) -> Iterator[Workers]:
    """`count` workers on this machine, or those of the cluster at `address`."""
    on_gpu, count = (
        searcher.model.device.type == "cuda",
        count and options.whole("--workers", count, 1),
    )
    is_file = (
        isinstance(inputs.model, str | os.PathLike) and Path(inputs.model).expanduser().is_file()
    )
    is_file = is_file and not hasattr(searcher.model.module, "function")
    file = (
        (
            Path(inputs.model).expanduser().absolute(),
            inputs.weights and Path(inputs.weights).absolute(),
            inputs.trust,
        )
        if is_file
        else None
    )
    with ExitStack() as stack:
        stack.enter_context(mock.patch.dict(os.environ, {} if address else _LOCAL))
        ray = extra("ray", "ray")
        met = searcher.runtime.exact.model
        content = _pickled(searcher, is_file, searcher.runtime.outputs * met.gives_labels)
        if not ray.is_initialized():
            quiet = {"logging_level": logging.ERROR, "log_to_driver": False}
            if address is None and ray._private.ray_constants.ENABLE_RAY_CLUSTER:
                raise FeintError(
                    "Ray was imported before, and would listen beyond this machine; call "
                    "ray.init() yourself, or import it later."
                )
            with explained(
                f"Ray could not start at {address or 'this machine'}", "check it with ray status"
            ):
                own = {"num_cpus": count, "include_dashboard": False} if address is None else {}
                ray.init(address or "local", **own, **quiet)
            stack.callback(ray.shutdown)
        room = ray.cluster_resources()
        if on_gpu and not room.get("GPU"):
            raise FeintError("The cluster has no GPU; give --device cpu.")
        count = count or int(room.get("GPU" if on_gpu else "CPU", 1))
        threads = None if address else max(1, torch.get_num_threads() // count)
        job = _Job(uuid.uuid4().hex, __version__, content, first, threads, on_gpu, file)
        workers = Workers(ray, job, count, 1 / -(-count // room["GPU"]) if on_gpu else 0)
        stack.callback(workers.cancel)
        yield workers
