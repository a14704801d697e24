"""An audit's options, checked, and the run that they describe."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from typing import Any

from feint import parsing
from feint.data.shards import sample
from feint.errors import FeintError
from feint.evaluation import strategies
from feint.evaluation.shard_evaluator import ShardEvaluator
from feint.goals import make_goal
from feint.loading import LoadOptions, Opened
from feint.search import schedule
from feint.tasks import GoalOptions, task_named
from feint.threat_options import Threats, sound_threat, threats_for


@dataclass(frozen=True)
class Request:
    """All that decides an audit's result. See `feint.audit`."""

    inputs: LoadOptions
    wishes: GoalOptions
    eps: Any = None
    norm: str | None = None
    snr: float | str | None = None
    masking: bool = False
    mask: Any = None
    input_range: tuple[float, float] | None = None
    kinds: Mapping[str, str | Sequence[str]] = field(default_factory=dict)
    knowledge: str = "white"
    method: str | None = None
    method_options: Mapping[str, Any] = field(default_factory=dict)
    effort: str = "standard"
    limit: int | None = None
    seed: int = 0
    batch_size: int | None = None
    fast: bool = True
    skip: Collection[str] = ()

    def checked(self) -> Request:
        """The request with its defaults filled in, or an error before anything is loaded."""
        wishes, eps, snr, given = self.wishes, self.eps, self.snr, self.method_options
        make_goal(wishes.target is not None, wishes.top_k, wishes.tolerance)
        schedule.effort(self.effort)
        if len(radii := parsing.several(eps)) == 1 and str(radii[0]).lower().endswith("db"):
            eps, snr = None, radii[0]
        if snr is None and self.masking:
            raise FeintError("--masking needs --snr, such as --snr 20.")
        if snr is not None and (eps is not None or self.norm not in (None, "l2")):
            raise FeintError("--snr is a threat of its own; leave out --eps and --norm.")
        if self.method is None:
            norm, targeted = self.norm or "linf", wishes.target is not None
            method = strategies.for_knowledge(self.knowledge, norm, targeted, "surrogates" in given)
        elif self.knowledge != "white":
            raise FeintError("A method has its own knowledge; give it or --knowledge, not both.")
        else:
            method = strategies.method_name(self.method)
            norm = self.norm or strategies.defaults(method)["norm"]
        if method is None and given:
            raise FeintError(
                "--queries and --surrogate need --knowledge scores, labels or transfer."
            )
        skip = {self.skip} if isinstance(self.skip, str) else set(self.skip)
        if unknown := skip - {"tampering"}:
            raise FeintError(f"--skip {unknown.pop()} is unknown; only tampering can be skipped.")
        limit, batch_size = (
            None if value is None else parsing.whole(option, value, 1)
            for option, value in (("--limit", self.limit), ("--batch-size", self.batch_size))
        )
        counts = {
            "limit": limit,
            "batch_size": batch_size,
            "seed": parsing.whole("--seed", self.seed, 0),
        }
        return replace(self, eps=eps, snr=snr, norm=norm, method=method, skip=skip, **counts)  # type: ignore[arg-type]

    def open(
        self, stack: ExitStack, singly: bool | None, threats: Threats | None = None
    ) -> tuple[Opened, ShardEvaluator]:
        """Load the model and the data, and borrow them until the stack closes.

        `singly` says whether examples get files of their own; None leaves that to the task.
        """
        job = self.inputs.open(stack, self.seed)
        task = task_named(job.loaded.task)(job.source, job.loaded.classes, self.wishes, self.seed)
        job = job._replace(source=task.source)
        if threats is None and self.snr is not None:
            threats = sound_threat(job, self.snr, self.masking, self.input_range)
        threat, radii = threats or threats_for(
            job, self.eps, str(self.norm), self.input_range, self.kinds
        )
        singly = (
            (job.source.rate is not None or task.name == "detect") if singly is None else singly
        )
        kind = strategies.FullSearch if task.raced else strategies.Pressing
        search: strategies.Search = kind(schedule.effort(self.effort), radii, self.fast)
        if self.method is not None:
            search = strategies.named(self.method, self.method_options, radii, self.fast, singly)
            search.alone = self.knowledge == "white"
        lent = job.borrowed(stack, self.seed)
        task.choose_inputs(lent, threat.bounds)
        rows = sample(task.source, self.limit, self.seed)
        return job, ShardEvaluator(
            lent, threat, task, search, rows, self.seed, self.mask, singly, self.batch_size
        )
