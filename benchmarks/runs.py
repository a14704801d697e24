"""Runs that are killed, saved, made ten times larger and spread over workers."""

from __future__ import annotations

import multiprocessing
import os
import random
import resource
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import numpy as np
import torch

import feint
from benchmarks import cases, reference
from benchmarks.cases import Outcome
from benchmarks.versus import timed
from feint.data import shards
from feint.engine import journal
from feint.evaluation.result import COLUMNS


def _same(one: feint.Result, other: feint.Result) -> bool:
    columns = all(torch.equal(getattr(one, name), getattr(other, name)) for name in COLUMNS)
    return columns and all(torch.equal(one.examples[at], other.examples[at]) for at in one.examples)


def kills() -> Outcome:
    """Shards and the journal's interval are made small, so that kills meet every kind of write."""
    shards._SHARD_INPUTS, journal.SAVE_SECONDS = 50, 0.05
    model, data = (
        reference.zoo().load("cifar_cnn_a_adv"),
        reference.arrays("cifar10_test_1000.npz", 200),
    )
    with tempfile.TemporaryDirectory() as home:

        def audit(name: object) -> feint.Result:
            return feint.audit(
                model, data, eps="2/255", effort="quick", out=f"{home}/{name}", png=True
            )

        audit("warm")
        (whole, seconds), good, killed, draws = (
            timed(lambda: audit("whole")),
            0,
            0,
            random.Random(0),
        )
        while killed < 100:
            child = multiprocessing.get_context("fork").Process(
                target=audit, args=(name := draws.random(),)
            )
            child.start()
            time.sleep(draws.uniform(0, 1.3 * seconds))
            child.kill()
            child.join()
            if child.exitcode:
                killed += 1
                good += _same(audit(name), whole) and bool(
                    feint.verify(f"{home}/{name}", model, data)
                )
    return good == 100, f"{good} of 100 resumed to the unbroken result and verified"


def saving() -> Outcome:
    model, data = reference.zoo().load("mnist_wong_kolter"), reference.arrays("mnist_test.npz")
    with tempfile.TemporaryDirectory() as home:
        outs = [out for at in range(3) for out in (None, f"{home}/{at}")]
        times = [
            timed(lambda out=out: feint.audit(model, data, eps=0.1, out=out))[1] for out in outs
        ]
    share = median(times[1::2]) / median(times[::2]) - 1
    return share <= 0.05, f"{share:+.1%} on an audit of {median(times[::2]):.1f} s"


def _sized(file: str, out: str, results: multiprocessing.Queue) -> None:
    torch.set_num_threads(1)
    model = reference.zoo().load("mnist_wong_kolter")
    _, seconds = timed(lambda: feint.audit(model, file, eps=0.1, out=out, effort="quick"))
    results.put((seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss))


def _repeated(home: str, count: int) -> str:
    with np.load(reference.path("mnist_test.npz")) as file:
        rows = np.arange(count) % 10_000
        np.savez(f"{home}/{count}.npz", x=file["x"][rows], y=file["y"][rows])
    return f"{home}/{count}.npz"


def growth() -> Outcome:
    context, found = multiprocessing.get_context("spawn"), []
    with tempfile.TemporaryDirectory() as home:
        for count in (10_000, 100_000):
            given = _repeated(home, count), f"{home}/{count}", (results := context.Queue())
            context.Process(target=_sized, args=given).start()
            found.append(results.get())
        page = Path(home, "100000/report.html").stat().st_size
    times, memory = (large / small for small, large in zip(*found, strict=True))
    text = f"{times:.1f}× the time and {memory:.2f}× the memory; the page has {page / 1e3:.0f} kB"
    return times <= 11 and memory <= 1.2 and page < 5e6, text


def workers() -> Outcome:
    if len(os.sched_getaffinity(0)) < 2:
        raise reference.MissingError("it needs two cores")
    model, data = (
        reference.zoo().load("mnist_cnn_a_adv"),
        reference.arrays("mnist_train.npz", 45_000),
    )
    (one, slow), (two, quick) = (
        timed(lambda count=count: feint.audit(model, data, eps=0.3, workers=count))
        for count in (None, 2)
    )
    text = (
        f"{slow:.0f} s alone and {quick:.0f} s on two, {slow / quick:.2f}×; "
        f"{slow / one.search['shards']:.1f} s a shard"
    )
    return slow >= 1.7 * quick and _same(one, two), text


if __name__ == "__main__":
    sys.exit(cases.main({case.__name__: case for case in (kills, saving, growth, workers)}))
