"""The scan of a language model: which checks are made, and what they add up to."""

from __future__ import annotations

import time
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from feint.errors import FeintError
from feint.models.model import Cost
from feint.runs.fingerprints import digest
from feint.stealth.job import Finished
from feint.stealth.language.activity import activity_alarms
from feint.stealth.language.checkpoint import open_checkpoint
from feint.stealth.language.fine_tune import edit_alarms
from feint.stealth.language.job import LanguageJob, refuse_without_text, start
from feint.stealth.language.report import SCAN
from feint.stealth.language.result import Check, Findings, LanguageAlarm, LanguageScan
from feint.stealth.language.sharpness import weight_alarms


def run_scan(**given: Any) -> Finished[LanguageScan]:
    """`feint.stealth.scan` for a language model, with its report."""
    refuse_without_text(given)
    refuse_without_base(given)
    with start(given, reads=[given.get("against")]) as job:
        scan = scan_of(job)
        # Hashing the weights takes longer than scanning them, and only a stored scan needs it.
        digests = {} if job.folder is None else {"digests": digests_of(job)}
        [section] = scan.sections()
        finished = job.finish(SCAN, scan, section, scan.record() | digests)
        return replace(finished, section=job.completed(SCAN, scan.sections(brief=True)[0]))


def refuse_without_base(given: Mapping[str, Any]) -> None:
    if given.get("fine_tuned") and given.get("against") is None:
        raise FeintError("--fine-tuned needs the model that it began as; name that with --against.")


def scan_of(job: LanguageJob) -> LanguageScan:
    """Make every check that the job's arguments allow."""
    began = time.perf_counter()
    found: dict[Check, Findings] = {}
    if job.layout.mlps:
        found["weights"] = _in_weights(job)
    if job.given.get("against") is not None:
        found["base"] = _beside_base(job)
    if job.layout.mlps and job.texts is not None:
        found["text"] = _on_text(job)
    return _joined(job, found, Cost(seconds=time.perf_counter() - began))


def _in_weights(job: LanguageJob) -> Findings:
    return Findings(weight_alarms(job.checkpoint, job.layout))


def _on_text(job: LanguageJob) -> Findings:
    return activity_alarms(job.model, job.texts or (), job.tokens, job.seed)


def _beside_base(job: LanguageJob) -> Findings:
    against = job.given["against"]
    if isinstance(against, Mapping):
        raise FeintError("A language model's base is a name, a folder or a model, not its weights.")
    base, fine_tuned = open_checkpoint(against), bool(job.given.get("fine_tuned"))
    return edit_alarms(job.checkpoint, job.layout, base, fine_tuned)


def _joined(job: LanguageJob, found: Mapping[Check, Findings], cost: Cost) -> LanguageScan:
    """A unit that several checks find is one alarm, with the first one's strength."""
    alarms: dict[tuple[str, int | None], LanguageAlarm] = {}
    for check, findings in found.items():
        for alarm in findings.alarms:
            first = alarms.setdefault((alarm.layer, alarm.unit), replace(alarm, checks=[]))
            if first.checks:
                first.evidence += f"; {alarm.evidence}"
                first.tokens = first.tokens or alarm.tokens
            first.checks += [check] * (check not in first.checks)
    layout = job.layout
    unread = layout.unread or (None if layout.mlps else "it has no MLP")
    doubts = [unread and f"The model could not be read in full: {unread}."]
    doubts += [findings.doubt for findings in found.values()]
    mlps = [*layout.mlps, *layout.heads]
    return LanguageScan(
        alarms=list(alarms.values()),
        looked_at=list(found),
        mlps=len(mlps),
        units=sum(mlp.units for mlp in mlps),
        tokens=max((findings.tokens for findings in found.values()), default=0),
        cost=cost,
        doubt=" ".join(dict.fromkeys(filter(None, doubts))) or None,
        differences=found["base"].differences if "base" in found else None,
        lines=[line for findings in found.values() for line in findings.lines],
    )


def digests_of(job: LanguageJob) -> dict[str, str | None]:
    """SHA-256 digests of the model and of the text that was read, by which `verify` knows them."""
    text = None if job.texts is None else digest(job.texts)
    return {"model": job.fingerprint, "text": text}
