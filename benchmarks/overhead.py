"""Each job's time beside that of the bare passes which it made, in Python and as a command.

`python -m benchmarks.overhead [JOB ...] [--size small|large] [--python] [--profile]`. Times are
processor seconds on one thread, with loading and the report. Jobs with a peer are set beside it in
the other benchmarks.
"""

from __future__ import annotations

import argparse
import compileall
import cProfile
import os
import pstats
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

import feint
from benchmarks import networks, reference

#: A job's aim, in times its bare passes; and the aim of those that do much besides running a model.
AIM, WIDE_AIM = 1.5, 3.0
#: The most seconds that help or a usage error may take.
HELP_AIM = 0.5
#: Quick jobs are run again for this many seconds, and the best time counts.
_REPEAT_FOR = 0.5
LANGUAGE_MODEL = "hf:distilbert/distilgpt2"


class Size(NamedTuple):
    #: A network that nothing here was tuned to, and how many pictures it gets.
    network: str
    inputs: int
    #: The rounds of a boosted ensemble, and the tokens that the language model reads.
    rounds: int
    tokens: int


SIZES = {
    "small": Size("fashion_prelu_fgsm", 200, 30, 1000),
    "large": Size("fashion_residual_trades", 4000, 300, 6000),
}
_WARM_UP = 120
#: Settings that give each named method a like amount of work.
_METHODS: dict[str, dict[str, Any]] = {
    **{name: {"eps": 0.08} for name in ("fgsm", "bim", "pgd", "mifgsm")},
    "apgd": {"eps": 0.08, "steps": 30},
    **{name: {"steps": 30} for name in ("deepfool", "ddn", "fmn", "sigma_zero")},
    "carlini_wagner": {"steps": 20, "searches": 2},
    "jsma": {"eps": 20},
    "smallest": {"effort": "quick"},
    **{name: {"eps": 0.08, "queries": 100} for name in ("square", "rays", "hop_skip_jump")},
    "surrogate": {"eps": 0.08},
    "transfer": {"eps": 0.08},
}


def _spent(work: Callable[[], object]) -> float:
    started = time.process_time()
    work()
    return time.process_time() - started


def _process(*words: str, home: Path | None = None) -> float:
    """The time of a Python process, which must not end in an error."""
    paths = {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)), "OMP_NUM_THREADS": "1"}
    before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    done = subprocess.run(
        [sys.executable, *words], capture_output=True, cwd=home, env=os.environ | paths, check=False
    )
    assert b"Traceback" not in done.stderr and (home is None or done.returncode != 2), done.stderr
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before


class Passes:
    """Counts the seconds that the plain model would need for the passes made through it.

    A folded or channels-last copy keeps the hook, since a function is not copied, and its passes
    count as the plain model's. Tracing runs on no data, and does not count.
    """

    def __init__(self, model: nn.Module, x: Tensor) -> None:
        batch, weights = x[:128], list(model.parameters())
        points = batch.clone().requires_grad_()

        def each(work: Callable[[], object]) -> float:
            return min(_spent(work) for _ in range(7)) / len(batch)

        forward = each(torch.no_grad()(lambda: model(batch)))
        to_inputs = each(lambda: torch.autograd.grad(model(points).sum(), points)) - forward
        to_weights = each(lambda: torch.autograd.grad(model(batch).sum(), weights)) - forward
        self.seconds = 0.0

        def add(seconds: float) -> None:
            self.seconds += seconds

        def hook(_: nn.Module, given: tuple[Tensor], out: Tensor) -> None:
            if type(out) is not Tensor or torch.compiler.is_compiling():
                return
            add(len(out) * forward)
            if out.requires_grad:
                backward = to_inputs if given[0].requires_grad else to_weights
                out.register_hook(lambda slope: add(len(slope) * backward))

        model.register_forward_hook(hook)


class Job(NamedTuple):
    work: Callable[[], object]
    command: str | None = None
    #: None for a job whose work is not passes through the network.
    aim: float | None = AIM
    #: The jobs whose runs it reads.
    needs: tuple[str, ...] = ()
    #: The seconds of its bare passes, if they are not the network's.
    bare: Callable[[], float] | None = None


class Bench:
    """The jobs on one size of input, with their files in `home`."""

    def __init__(self, model: nn.Module, size: Size, home: Path) -> None:
        self.model, self.size, self.home, self.done = model, size, home, set[str]()
        self.data = x, y = reference.fashion("t10k", size.inputs)
        home.mkdir()
        np.savez(home / "data.npz", x=(x * 255).round().byte(), y=y)
        (home / "net.py").write_text(
            f"from benchmarks import networks\nbuild = lambda: networks.trained({size.network!r})"
        )
        self.jobs = self._on_pictures() | self._methods() | self._on_other_models()

    def job(self, name: str) -> Job:
        """The job, once those whose runs it reads have run."""
        for other in {*self.jobs[name].needs} - self.done:
            self.job(other).work()
        self.done.add(name)
        return self.jobs[name]

    def _on_pictures(self) -> dict[str, Job]:
        model, file, run, stealth = (
            self.model,
            self.home / "data.npz",
            self.home / "run",
            feint.stealth,
        )
        (x, y), given, steps = self.data, "net.py:build data.npz", self.size.inputs // 10
        audit = partial(feint.audit, model, file, skip=["tampering"])
        alone, change = f"audit {given} --skip tampering", {"rotate": 10, "shift": 1}
        stressed = self.home / "stressed"
        turned, few = "--change rotate=10 --change shift=1", len(x) // 4
        return {
            "audit": Job(
                partial(feint.audit, model, file, eps=0.08, out=run, overwrite=True),
                f"audit {given} --eps 0.08 --out run --overwrite",
            ),
            "search": Job(partial(audit, eps=0.08), f"{alone} --eps 0.08"),
            "curve": Job(audit, alone),
            "audit_change": Job(
                partial(audit, change=change, limit=few), f"{alone} {turned} --limit {few}"
            ),
            "attack": Job(
                partial(audit, eps=0.08, method="pgd"), f"attack {given} --eps 0.08 --method pgd"
            ),
            "verify": Job(
                partial(feint.verify, run, model, file), f"verify run {given}", needs=("audit",)
            ),
            "compare": Job(partial(feint.compare, run, run), "compare run run", None, ("audit",)),
            "load_run": Job(partial(feint.load_run, run), None, None, ("audit",)),
            "stress": Job(
                partial(feint.stress, model, file, limit=few, out=stressed, overwrite=True),
                f"stress {given} --limit {few} --out stressed --overwrite",
            ),
            "report": Job(
                partial(feint.review, [run, stressed], out=self.home / "page", overwrite=True),
                "report run stressed --out page --overwrite",
                None,
                ("audit", "stress"),
            ),
            "patch": Job(
                partial(feint.patch, model, file, target=0, area=0.1, steps=steps),
                f"patch {given} --target 0 --area 0.1 --steps {steps} --out patch --overwrite",
            ),
            "harden": Job(
                partial(feint.hardening, model, file, eps=0.08, epochs=2),
                f"harden {given} --eps 0.08 --epochs 2",
            ),
            "harden_change": Job(
                partial(feint.hardening, model, file, change=change, epochs=2, limit=max(few, 120)),
                f"harden {given} {turned} --epochs 2 --limit {max(few, 120)}",
            ),
            "loss": Job(
                lambda: [
                    feint.defences.adversarial_loss(model, *part, eps=0.08)
                    for part in zip(x.split(128), y.split(128), strict=True)
                ]
            ),
            "plant": Job(
                partial(stealth.plant, model, x[1:], trigger=x[0], target=3),
                f"stealth plant {given} --trigger 0 --target 3",
            ),
            "scan": Job(partial(stealth.scan, model, x), f"stealth scan {given}"),
            "exposure": Job(
                partial(stealth.exposure, model, x), f"stealth exposure {given}", WIDE_AIM
            ),
            "repair": Job(
                partial(stealth.repair, model, x), f"stealth repair {given} --out repaired"
            ),
            "drill": Job(
                partial(feint.poisoning.drill, model, file, attacks="patch", shares=0.05, epochs=2),
                f"poison drill {given} --attack patch --share 5% --epochs 2",
            ),
            "screen": Job(
                partial(feint.poisoning.screen, model, file), f"poison screen {given}", WIDE_AIM
            ),
        }

    def _methods(self) -> dict[str, Job]:
        x, y = (part[: self.size.inputs // 4] for part in self.data)
        settings = _METHODS | {"transfer": _METHODS["transfer"] | {"surrogates": self.model}}
        return {
            name: Job(partial(method, self.model, x, y, **settings[name]))
            for name, method in feint.attacks.METHODS.items()
        }

    def _on_other_models(self) -> dict[str, Job]:
        proved, tokens = self.size.inputs // 40, self.size.tokens
        return {
            "prove": Job(
                lambda: feint.audit(
                    self._lenet, self.home / "data.npz", eps=0.01, prove=True, limit=proved,
                    skip=["tampering"],
                ),
                f"audit net.py:lenet data.npz --eps 0.01 --prove --limit {proved} --skip tampering",
                None,
            ),
            "trees": Job(
                lambda: feint.audit(*self._trees, eps=0.1),
                "audit trees.json table.npz --eps 0.1",
                None,
            ),
            "language_weights": Job(
                partial(feint.stealth.scan, LANGUAGE_MODEL), f"stealth scan {LANGUAGE_MODEL}", None
            ),
            "language_text": Job(
                lambda: feint.stealth.scan(LANGUAGE_MODEL, self._text, tokens=tokens),
                f"stealth scan {LANGUAGE_MODEL} text.txt --tokens {tokens}",
                bare=self._reading,
            ),
        }  # fmt: skip

    @cached_property
    def _lenet(self) -> nn.Module:
        """A network of ReLUs, which can be proved."""
        with (self.home / "net.py").open("a") as factory:
            factory.write("\nlenet = lambda: networks.trained('fashion_lenet_pgd')")
        return networks.trained("fashion_lenet_pgd")

    @cached_property
    def _trees(self) -> tuple[Path, Path]:
        from sklearn.datasets import make_classification
        from xgboost import XGBClassifier

        x, y = make_classification(3000, 20, n_informative=10, random_state=21)
        model, table, rows = self.home / "trees.json", self.home / "table.npz", self.size.rounds
        XGBClassifier(n_estimators=rows, max_depth=4, n_jobs=1).fit(x[rows:], y[rows:]).save_model(
            model
        )
        np.savez(table, x=x[:rows].astype(np.float32), y=y[:rows])
        return model, table

    @cached_property
    def _text(self) -> list[str]:
        from benchmarks.language import corpus

        texts = corpus.texts("owner", 2 * self.size.tokens)
        (self.home / "text.txt").write_text("\n".join(texts))
        return texts

    def _reading(self) -> float:
        """The time for the language model, without its output head, to read as many tokens."""
        from transformers import AutoModel

        body = AutoModel.from_pretrained(LANGUAGE_MODEL.removeprefix("hf:")).eval()
        with torch.no_grad():
            once = min(_spent(lambda: body(torch.arange(512).view(8, 64))) for _ in range(2))
        return once / 512 * self.size.tokens


def _measure(job: Job, passes: Passes) -> tuple[float, float]:
    """The job's best time, and that of its bare passes."""
    times: list[float] = []
    while sum(times) < _REPEAT_FOR:
        passes.seconds = 0.0
        times.append(_spent(job.work))
    return min(times), job.bare() if job.bare else passes.seconds


def _time_jobs(size: str, args: argparse.Namespace, home: Path) -> bool:
    """A command's time is its whole process's, with the import of PyTorch."""
    model, met = networks.trained(SIZES[size].network), True
    bench = Bench(model, SIZES[size], home / size)
    few = SIZES[size]._replace(inputs=_WARM_UP, rounds=5, tokens=100)
    warm, passes = Bench(model, few, home / f"warm {size}"), Passes(model, bench.data[0])
    for name in [name for name in args.jobs or bench.jobs if name != "help"]:
        warm.job(name).work()  # imports are not timed
        seconds, bare = _measure(job := bench.job(name), passes)
        within = job.aim is None or seconds <= job.aim * bare
        line = f"{'met' if within else 'MISSED':8}{size:7}{name:17}{seconds:7.3f} s"
        line += f"{seconds / bare:6.1f}×" if job.aim else " " * 7
        if job.command and not args.python:
            spent = _process("-m", "feint", *job.command.split(), home=bench.home)
            line += f"   as a command {spent:5.2f} s"
        print(line, flush=True)
        if args.profile:
            (profile := cProfile.Profile(time.process_time)).runcall(job.work)
            pstats.Stats(profile).sort_stats("cumulative").print_stats(args.profile)
        met &= within
    return met


def _time_help(home: Path) -> bool:
    calls = "--help", "bounds --help", "audit --help", "audit", "audit m d --eps 0,3", "harden m d"
    slowest = max(min(_process("-m", "feint", *call.split()) for _ in range(2)) for call in calls)
    importing = _process("-c", "import os, torch; os._exit(0)")
    bounds, demo = (
        _process("-m", "feint", *call.split(), home=home)
        for call in ("bounds stealth --n 200 --m 1000 --gamma 0.9", "demo")
    )
    print(
        f"{'met' if slowest <= HELP_AIM else 'MISSED':8}help and usage errors take at most "
        f"{slowest:.2f} s, a bound {bounds:.2f} s and the demo {demo:.1f} s; "
        f"importing PyTorch takes {importing:.2f} s"
    )
    return slowest <= HELP_AIM


def main() -> int:
    """Time the jobs that the command line names. Returns 1 if an aim is missed."""
    parser = argparse.ArgumentParser()
    parser.add_argument("jobs", nargs="*", help="such as screen, pgd or help; by default all")
    parser.add_argument("--size", choices=SIZES, help="by default both")
    parser.add_argument("--python", action="store_true", help="leave out the commands")
    parser.add_argument("--profile", nargs="?", type=int, const=40, help="show the dearest calls")
    args = parser.parse_args()
    torch.set_num_threads(1)
    compileall.compile_dir(Path(feint.__file__).parent, quiet=1)  # as installing it does
    with tempfile.TemporaryDirectory() as home:
        met = [_time_jobs(size, args, Path(home)) for size in ([args.size] if args.size else SIZES)]
        if "help" in args.jobs or not (args.jobs or args.python):
            met.append(_time_help(Path(home)))
    return int(not all(met))


if __name__ == "__main__":
    sys.exit(main())
