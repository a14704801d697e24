"""The audit: how accurate is a model in the worst case?"""

from __future__ import annotations

import os
import signal
import threading
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import torch

from feint.core import options
from feint.core.errors import FeintError
from feint.core.goal import make_goal
from feint.core.randomness import derive, seeded
from feint.core.result import Result
from feint.io.images import as_picture
from feint.io.run_folder import RunFolder
from feint.io.shards import sample
from feint.jobs import searches
from feint.jobs.files import Inputs, write_report, write_triggers
from feint.jobs.ledger import Ledger, Progress
from feint.jobs.run import Brief, Run
from feint.jobs.threats import sound_threat, threats_for
from feint.report import record
from feint.report.audit import sections
from feint.search import plan
from feint.tasks import Wishes, task_named

PathLike = str | os.PathLike[str]


def audit(
    model: Any,
    data: Any,
    *,
    eps: float | str | Sequence[float | str] | Mapping[str, float | str] | None = None,
    norm: str | None = None,
    snr: float | str | None = None,
    masking: bool = False,
    rooms: bool = False,
    mask: Any = None,
    task: str | None = None,
    goal: str | None = None,
    threshold: float | None = None,
    fmr: float | str | None = None,
    target: Any = None,
    top_k: int = 1,
    tolerance: float | str | None = None,
    logit: bool = False,
    knowledge: str = "white",
    queries: int | None = None,
    surrogate: Any = None,
    method: str | None = None,
    method_options: Mapping[str, Any] | None = None,
    effort: str = "standard",
    fail_under: float | str | None = None,
    limit: int | None = None,
    seed: int = 0,
    out: PathLike | None = None,
    png: bool = False,
    overwrite: bool = False,
    weights: PathLike | None = None,
    classes: PathLike | Sequence[str] | None = None,
    size: int | None = None,
    rate: int | None = None,
    seconds: float | None = None,
    input_range: tuple[float, float] | None = None,
    mean: options.Numbers | None = None,
    std: options.Numbers | None = None,
    label: str | None = None,
    fixed: str | Sequence[str] = (),
    integer: str | Sequence[str] = (),
    categorical: str | Sequence[str] = (),
    device: str | torch.device | None = None,
    batch_size: int | None = None,
    fast: bool = True,
    skip: Collection[str] = (),
    trust: bool = False,
    name: str | None = None,
    progress: Callable[[Progress], None] | None = None,
) -> Result:
    """Search around every input for a change of size at most `eps` that the model gets wrong.

    Args:
        model: A module, a function or a scikit-learn estimator, from a batch of inputs to class
            scores; or `"file.py:factory"`, `"timm:NAME"`, `"hf:NAME"` or a model file.
        data: `(inputs, labels)`, a Dataset, a DataLoader, a DataFrame, or the path of arrays, a
            table or a folder of images. Without labels, the audit measures stability.
        eps: The radius, in the inputs' units: a number, or text such as `"8/255"`. For a table
            also `"0.5sd"`, or a radius for each column. Several radii, or none, give a curve.
        norm: `"linf"`, which is the default, `"l2"`, `"l1"`, `"l0"` or `"l0-pixel"`.
        snr: For sound, in place of `eps`: how many dB quieter than the clip a change must be.
        masking: With `snr`, keep the change under what the clip masks for a listener.
        rooms: Play each clip in simulated rooms.
        task: `"classify"`, `"measure"`, `"detect"`, `"embed"` or `"transcribe"`, where the model
            does not show it.
        goal: For a detector `"vanish"` or `"relabel"`; for embeddings `"dodge"`, `"impersonate"`
            or `"both"`.
        threshold: A detector's least score, or the cosine similarity above which a pair matches.
        fmr: The false-match rate that sets that similarity; `"0.1%"` by default.
        mask: Where an input may change: an array, or a picture in which that is white.
        target: The class to reach, by number or name; or one for each input, or a file of those.
            For a recogniser, the transcript.
        top_k: Judge by the highest `top_k` classes: the true one out of them, or the target in.
        tolerance: For a model of quantities, the most that an output may move.
        logit: Says that a single output is a logit or a probability, where no labels show it.
        knowledge: What the attacker sees: `"white"`, `"scores"`, `"labels"` or `"transfer"`.
        queries: Such an attacker's budget: for each input, or in all for `"transfer"`.
        surrogate: A model, or several, to transfer from. By default one is trained by queries.
        method: Run only this one of `feint.attacks`, as `feint attack` does.
        method_options: Its own settings, such as `{"steps": 10}`.
        effort: `"quick"`, `"standard"` or `"thorough"`.
        fail_under: The least robust accuracy that passes, in percent: `80` or `"0.8%"`.
        limit: Audit a random sample of this many inputs.
        seed: Fixes the sample and the search.
        out: A folder for the report and the examples, which then do not stay in memory.
        png: Also save each example as an 8-bit picture that still fools the model.
        overwrite: Replace Feint's own files in a folder that is not empty.
        weights: A state dict for a model that is given by name.
        classes: The class names in the model's order, or a file with one on each line.
        size: Resize and centre-crop pictures to this many pixels a side.
        rate: The samples in a second that the model takes. Clips are resampled to it.
        seconds: Cut or pad each clip to this length.
        input_range: The lowest and highest value that the model takes. By default 0 and 1, and
            none for a table or an estimator.
        mean: With `std`, the normalisation for a model that lacks it.
        label: The column, array or `.npy` file that holds the labels, or `"none"`.
        fixed: A table's columns that may not change.
        integer: Those that stay whole numbers.
        categorical: Those that may take any value that they have somewhere in the table.
        device: Where to run. By default where the module is; a named model takes a GPU if any.
        batch_size: By default chosen from the model's size. It shrinks if memory runs out.
        fast: Search on a checked, quicker copy. If false, only the model itself is called.
        skip: `["tampering"]` leaves out the scan for a planted neuron, and the exposure to one.
        trust: Load a model file whose format can run code.
        name: What the report calls the model.
        progress: Called after each batch.

    Returns:
        The result. After Ctrl-C it holds what was finished, and its verdict is "inconclusive".

    Raises:
        FeintError: For bad input, with the cause and the fix.
    """
    started = time.perf_counter()
    required = None if fail_under is None else options.percent(fail_under)
    wishes = Wishes(target, top_k, tolerance, logit, goal, threshold, fmr, rooms)
    make_goal(target is not None, top_k, tolerance)
    if str(eps).strip("[]'").lower().endswith("db") and len(options.several(eps)) == 1:
        eps, snr = None, options.several(eps)[0]
    if snr is None and masking:
        raise FeintError("--masking needs --snr, such as --snr 20.")
    if snr is not None and (eps is not None or norm not in (None, "l2")):
        raise FeintError("--snr is a threat of its own; leave out --eps and --norm.")
    if method is None:
        method_used = searches.for_knowledge(
            knowledge, norm or "linf", target is not None, bool(surrogate)
        )
        norm = norm or "linf"
    elif knowledge != "white":
        raise FeintError("A method has its own knowledge; give a method or --knowledge, not both.")
    else:
        method_used = searches.method_name(method)
        norm = norm or searches.defaults(method_used)["norm"]
    if method_used is None and (queries is not None or surrogate):
        raise FeintError("--queries and --surrogate need --knowledge scores, labels or transfer.")
    if required is not None and not options.several(eps) and snr is None:
        raise FeintError("--fail-under needs a radius to judge at; give --eps.")
    if png and out is None and method is None:
        raise FeintError("--png needs a folder to save to; give --out.")
    level = plan.effort(effort)
    seed = options.whole("--seed", seed, 0)
    skipped = {skip} if isinstance(skip, str) else set(skip)
    if unknown := skipped - {"tampering"}:
        raise FeintError(f"--skip {unknown.pop()} is unknown; only tampering can be skipped.")
    limit, batch_size = (
        None if value is None else options.whole(option, value, 1)
        for option, value in (("--limit", limit), ("--batch-size", batch_size))
    )

    with ExitStack() as last, ExitStack() as stack:
        given = Inputs(
            model,
            data,
            weights,
            classes,
            size,
            device,
            trust,
            label,
            mean,
            std,
            task or (None if tolerance is None else "measure"),
            rate,
            seconds,
        )
        plans = ["inputs.csv", "examples/shard-00000.safetensors"]
        folder = stack.enter_context(given.folder(out, overwrite, plans, mask))
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(seeded(derive(seed)))
        job = given.open()
        loaded, source, place = job.loaded, job.source, job.device
        work = task_named(loaded.task)(source, loaded.classes, wishes, seed)
        job = job._replace(source=work.source)
        if required is not None and not source.labelled and work.name == "classify":
            raise FeintError(
                "--fail-under needs labels, since without them a constant model would pass; add "
                "the labels, or leave it out."
            )
        kinds = {"fixed": fixed, "integer": integer, "categorical": categorical}
        if snr is None:
            threat, radii = threats_for(job, eps, norm, input_range, kinds)
        else:
            threat, radii = sound_threat(job, snr, masking, input_range)
        singly = folder is not None and (png or source.rate is not None or work.name == "detect")
        kind = searches.Racing if work.raced else searches.Pressing
        search: searches.Search = kind(level, radii, fast)
        if method_used is not None:
            extra = {"queries": queries, "surrogates": surrogate or None, **(method_options or {})}
            search = searches.named(method_used, extra, radii, fast, singly)
        lent = stack.enter_context(job.borrowed())
        work.choose_inputs(lent, threat.bounds)
        brief = Brief(work, search, seed, mask, singly, batch_size)
        run = Run(lent, threat, sample(work.source, limit, seed), brief, Ledger(folder), progress)
        try:
            run.search()
            if "tampering" not in skipped and work.raced and not (run.cut_short or source.ragged):
                run.check_tampering()
        except KeyboardInterrupt:
            if not run.ledger.inputs:
                raise
            run.cut_short = True
        if threading.current_thread() is threading.main_thread():
            # From here on, Ctrl-C could only lose what has been found.
            handler = signal.signal(signal.SIGINT, signal.SIG_IGN)
            last.callback(signal.signal, signal.SIGINT, handler or signal.SIG_DFL)

        settings = {
            "model": name or loaded.name,
            "weights": weights and str(weights),
            "data": source.name,
            "effort": effort,
            "limit": limit,
            "seed": seed,
            "size": size,
            "device": str(place),
            "fast": fast,
            "command": "audit" if method is None else "attack",
            "knowledge": search.knowledge,
            "method": search.record() if isinstance(search, searches.Named) else None,
        }
        result = run.result(settings, required)
        result.search["no_gradients_because"] = loaded.opaque
        aside = run.tampering.cost.seconds if run.tampering else 0
        result.cost.seconds = time.perf_counter() - started - aside
        if folder is not None:
            _write(folder, result)
            if job.table is not None and result.examples:
                folder.write(
                    "examples.csv", record.rows(job.table, result, folder.staged_examples())
                )
    return result


def _write(folder: RunFolder, result: Result) -> None:
    folder.write("inputs.csv", record.table(result))
    if result.tampering is not None:
        write_triggers(folder, result.tampering.scan)
    parts = sections(result)
    if len(result) == 1 and parts[0].cards and as_picture(result.gallery[0].original) is not None:
        from feint.report.plots import figure  # Matplotlib is slow to import

        folder.write("figure.png", figure(parts[0].cards[0][1]))
    write_report(folder, f"Feint {result.settings['command']}", parts, record.record(result))
