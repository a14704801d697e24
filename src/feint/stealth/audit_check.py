"""An audit's section on tampering."""

from __future__ import annotations

import time
from collections.abc import Callable
from contextlib import nullcontext, suppress
from dataclasses import replace

import torch
from torch import Tensor

from feint.data.shards import Shard
from feint.engine.batching import Batches
from feint.errors import brief
from feint.models.model import Cost, Model
from feint.stealth.activity import Surveyor
from feint.stealth.exposure_by_layer import HELD, exposure_of, gatherer_for
from feint.stealth.features import with_layers
from feint.stealth.result import Exposure, Scan, Tampering
from feint.stealth.scanner import scan_of
from feint.stealth.subject import FEWEST_INPUTS, Subject
from feint.stealth.weight_diff import fingerprint
from feint.threats.threat import Threat

_GAMMA = 0.9


class SharedPass:
    """One pass over a subject's inputs, which serves the scan, the exposure and its caller."""

    def __init__(self, subject: Subject, batches: Batches) -> None:
        self.subject, self.surveyor, self._batches = subject, Surveyor(subject), batches
        self.gatherer = None
        if len(subject) >= FEWEST_INPUTS and with_layers(subject) is subject:
            gatherer = gatherer_for(subject, hasty=True)
            self.gatherer = gatherer if gatherer.values <= HELD else None
        #: For the inputs that are still to come, their places in the subject's order.
        self._places = subject.places()

    def is_next(self, indices: Tensor) -> bool:
        """Whether the inputs at these positions in the data are the next to come."""
        return self.subject.order[self._places[: len(indices)].numpy()].tolist() == indices.tolist()

    def read(self, model: Model, x: Tensor) -> tuple[Tensor, Tensor]:
        """`model.read` for the next inputs, where `model` is the subject's but for its cost."""
        gatherer, found = self.gatherer, []

        def watch(batch: Tensor) -> tuple[Tensor, Tensor, Tensor]:
            batch, places = batch.to(model.device), self._places[: len(batch)]
            gathering = gatherer.watching(places) if gatherer else nullcontext()
            with torch.no_grad(), self.surveyor.watching(len(batch)), gathering:
                return batch, *model.read(batch)

        while len(x):
            batch, outputs, scores = self._batches.first(x, watch)[1]
            self.surveyor.add(batch, scores)
            if gatherer:
                gatherer.add(self._places[: len(batch)], outputs)
            found.append((outputs, scores))
            x, self._places = x[len(batch) :], self._places[len(batch) :]
        outputs, scores = map(torch.cat, zip(*found, strict=True))
        return outputs, scores

    def finish(self) -> SharedPass:
        """Read the inputs that the caller did not, in the batches that it would have used."""
        if len(self._places):
            rest = self.subject.order[self._places.numpy()]
            for x, _ in self.subject.read(rest):
                self.read(self.subject.model, x)
        return self


def scanned(model: Model, subject: Callable[[], Subject], shared: SharedPass | None = None) -> Scan:
    """The scan, or the reason that there could be none."""
    try:
        return scan_of(subject(), seen=shared.surveyor.survey() if shared else None)
    except Exception as error:
        doubt = f"The model's units could not be read ({brief(error)})."
        return Scan([], 0, 0, 0, fingerprint(model.module), Cost(), doubt)


class Check:
    """The scan and the exposure. Nothing that goes wrong here may cost the audit its result.

    It watches the audit's own clean pass where it can. What it misses, such as the shards of
    workers or of an earlier run, it reads at the end, with the same result.
    """

    def __init__(self, model: Model, subject: Callable[[], Subject], batches: Batches) -> None:
        started, self._model, self._subject = time.perf_counter(), model, subject
        self._shared: SharedPass | None = None
        with suppress(Exception):  # the scan and the exposure will each say what went wrong
            self._shared = SharedPass(subject(), batches)
        model.cost.seconds += time.perf_counter() - started

    def clean_pass(self, model: Model, shard: Shard) -> tuple[Tensor, Tensor] | None:
        """The outputs and scores of the audit's `model` on a shard, if the pass can be shared."""
        if (shared := self._shared) is None or not shared.is_next(shard.indices):
            return None
        plain = model.draws == 1 and model.as_original() is model
        if not plain or replace(model, cost=self._model.cost) != shared.subject.model:
            return None
        try:
            return shared.read(model, shard.x)
        except Exception:
            self._shared = None
            return None

    def finish(self, threat: Threat) -> Tampering:
        model, started, shared = self._model, time.perf_counter(), None
        with suppress(Exception):
            shared = self._shared.finish() if self._shared else None
        scan, gathered = scanned(model, self._subject, shared), shared.gatherer if shared else None
        try:
            exposure = exposure_of(
                self._subject(), None, _GAMMA, threat, hasty=True, gathered=gathered
            )
        except Exception as error:
            doubt = f"The model's layers could not be read ({brief(error)})."
            exposure = Exposure([], 0, 0, _GAMMA, Cost(), doubt=doubt)
        model.cost.seconds += time.perf_counter() - started
        return Tampering(scan, exposure, model.cost)
