"""Every command: the function that it calls, and the groups of options that it takes."""

from __future__ import annotations

from dataclasses import MISSING, dataclass
from pathlib import Path
from typing import Any

from feint.cli.builder import Command
from feint.cli.output import fresh_folder
from feint.options import (
    DrillOptions,
    ExposureOptions,
    GoalOptions,
    HardenOptions,
    LoadOptions,
    Options,
    OutputOptions,
    PatchOptions,
    PlantOptions,
    ReportOptions,
    SampleOptions,
    SearchOptions,
    StressOptions,
    TextOptions,
    ThreatOptions,
    option,
)

METHODS = (
    "fgsm, bim, pgd, mifgsm, apgd, jsma, deepfool, carlini-wagner, ddn, fmn, sigma-zero, smallest, "
    "square, rays, hop-skip-jump, surrogate or transfer. By default pgd, or smallest without --eps."
)
_PICTURES = (".png", ".jpg", ".jpeg", ".bmp", ".tif", ".tiff", ".webp")


@dataclass
class _ModelAndData(Options):
    model: str = option(
        MISSING, "file.py:factory, timm:NAME, hf:NAME, or a file such as model.onnx.", flag="MODEL"
    )
    data: str = option(
        MISSING, "Arrays, a table, or images in a folder for each class.", flag="DATA"
    )


@dataclass
class _ModelAndText(Options):
    model: str = option(
        MISSING,
        "file.py:factory, timm:NAME, hf:NAME, a file such as model.onnx, or a language model's "
        "folder.",
        flag="MODEL",
    )
    data: str = option(
        MISSING, "Arrays, a table or images; for a language model, text.", flag="DATA"
    )


@dataclass
class _ModelAndAnyData(_ModelAndText):
    data: str = option(
        None, "Arrays, a table or images; for a language model, text or nothing.", flag="DATA"
    )


@dataclass
class _OneRange(Options):
    """`--range` for the commands that take no range by column."""

    input_range: str | None = option(
        None, "The lowest and highest value of inputs; by default 0 1.", "LOW HIGH", flag="--range"
    )


@dataclass
class _Run(Options):
    run: Path = option(MISSING, "A folder that --out wrote.", type=Path, flag="RUN")


@dataclass
class _TwoRuns(Options):
    old: Path = option(MISSING, "The earlier run's folder.", type=Path, flag="OLD")
    new: Path = option(MISSING, "A run on the same inputs.", type=Path, flag="NEW")


@dataclass
class _Runs(Options):
    runs: list[Path] = option(
        MISSING, "Folders that --out wrote, for one model.", type=list[Path], flag="RUN..."
    )


@dataclass
class _Json(Options):
    json: bool = option(False, "Print the result as JSON, and nothing else.")


@dataclass
class _ForCi(Options):
    markdown: Path | None = option(None, "Add a summary to this file.", "FILE", Path)
    junit: Path | None = option(None, "Write the verdict as JUnit XML.", "FILE", Path)


@dataclass
class _Method(Options):
    method: str | None = option(None, METHODS, "NAME")
    steps: int | None = option(None, "By default the paper's.", "N", int)
    step_size: str | None = option(None, "Like 2/255.", "SIZE")
    early_stop: bool = option(False, "Drop fooled inputs, and stop stalled ones.")


@dataclass
class _Triggers(Options):
    trigger: list[str] = option(
        MISSING,
        "A position in the data, an image or an .npy file. Repeatable. For a language model, a "
        "prompt.",
        "N|FILE|TEXT",
        list[str],
    )
    target: list[str] | None = option(
        None,
        "A class's number or name. Repeatable. Or a prompt's continuation.",
        "CLASS|TEXT",
        list[str],
    )
    baseline: bool = option(False, "Retrain on the trigger too, and compare.")


@dataclass
class _Against(Options):
    against: str | None = option(
        None, "A trusted model, or file of weights, to compare with.", "ORIGINAL"
    )
    fine_tuned: bool = option(False, "For a language model: it is a fine-tune of that original.")


@dataclass
class _Repair(_Against):
    against: str | None = option(
        None, "For a language model: a trusted one to restore units from.", "ORIGINAL"
    )
    keep_idle: bool = option(
        False, "For a language model: keep the units that the text leaves off."
    )


def _as_audit(given: dict[str, Any]) -> dict[str, Any]:
    """`feint attack` is an audit by one method, which always saves its pictures."""
    method = given.pop("method", "pgd" if given.get("eps") or given.get("snr") else "smallest")
    settings = {name: given.pop(name) for name in _Method.specs() if name in given}
    if "out" not in given and not given["json"] and given["data"].lower().endswith(_PICTURES):
        given["out"] = fresh_folder("feint-attack", given["overwrite"])
    return given | {"method": method, "method_options": settings, "skip": "tampering", "png": True}


def _only(group: type[Options], *names: str) -> set[str]:
    """What to omit of a group, so that only these are left."""
    return {*group.specs()} - {*names}


_USUAL = OutputOptions, _Json, SampleOptions, LoadOptions
_SOUND = {"rate", "seconds"}
_CLASSIFIER = _SOUND | {"task"}
_RANGE_ONLY = _only(ThreatOptions, "input_range")

#: By the words that are typed after `feint`.
COMMANDS = {
    "audit": Command(
        "feint:audit",
        "Measure how accurate a model is in the worst case.",
        (_ModelAndData, ThreatOptions, ReportOptions, GoalOptions, SearchOptions, _ForCi, *_USUAL),
        doing="Auditing",
    ),
    "attack": Command(
        "feint:audit",
        "Run one published method, and save its examples.\n\nDATA may be one picture, with no "
        "label. Its figure goes to feint-attack, unless --out is given.",
        (_ModelAndData, _Method, ThreatOptions, GoalOptions, SearchOptions, *_USUAL),
        omit=_only(SearchOptions, "method", "queries", "surrogate", "batch_size")
        | {"masking", "task", "goal", "threshold", "fmr", "ignore", "rooms", "change", "fill"},
        doing="Auditing",
        adapt=_as_audit,
    ),
    "stress": Command(
        "feint:stress",
        "Measure accuracy under everyday changes to pictures, such as blur, fog and rotation.",
        (
            *(_ModelAndData, StressOptions, _OneRange, ThreatOptions, GoalOptions, SearchOptions),
            *(_ForCi, *_USUAL),
        ),
        omit=_only(ThreatOptions, "input_range", "fill", "change")
        | _only(SearchOptions, "fast", "batch_size", "workers", "ray")
        | {"target", "goal", "rooms", "perturb", *_SOUND},
        unshared={"change"},
        doing="Testing",
    ),
    "patch": Command(
        "feint:patch",
        "Train one printable patch, and try it on held-out pictures.\n\nIt goes to a new folder, "
        "feint-patch, unless --out names another.",
        (_ModelAndData, PatchOptions, GoalOptions, _OneRange, ThreatOptions, *_USUAL),
        omit=(_only(GoalOptions, "goal", "threshold") | _RANGE_ONLY | _SOUND) - {"target", "mask"},
        doing="Training",
        folder="feint-patch",
    ),
    "harden": Command(
        "feint:hardening",
        "Train a copy of the model adversarially, and audit it before and after.\n\nThe weights go "
        "to feint-harden, unless --out names another folder.",
        (_ModelAndData, HardenOptions, _OneRange, ThreatOptions, *_USUAL),
        omit=(_RANGE_ONLY | _CLASSIFIER) - {"eps", "norm", "change", "fill"},
        doing="Training",
        folder="feint-harden",
    ),
    "verify": Command(
        "feint:verify",
        "Replay a run's examples through the model, and check its counts and alarms.",
        (_Run, _ModelAndAnyData, LoadOptions, TextOptions, _Json, _ForCi),
        omit=_only(LoadOptions, "weights", "label", "trust", "device")
        | _only(TextOptions, "tokenizer"),
    ),
    "compare": Command(
        "feint:compare",
        "Show the paired change between two runs, and exit 1 on a real regression.",
        (_TwoRuns, _Json, _ForCi),
    ),
    "report": Command(
        "feint:review",
        "Put several runs of one model on one page, with what was not tested.\n\nIt needs neither "
        "the model nor its data. The page goes to a new folder, feint-report, unless --out names "
        "another.",
        (_Runs, OutputOptions, _Json, _ForCi),
        folder="feint-report",
    ),
    "demo": Command(
        "feint.demo:demo",
        "Train three small networks on digits, audit them and prove one, then plant a neuron, find "
        "it and disarm it.\n\nNothing is downloaded. The report goes to a new folder, feint-demo, "
        "unless --out names another.",
        (OutputOptions, _Json, SampleOptions),
        omit={"limit"},
        folder="feint-demo",
    ),
    "stealth exposure": Command(
        "feint.stealth.dispatch:run_exposure",
        "Per layer, the share of inputs that one silent neuron could single out.",
        (_ModelAndText, ExposureOptions, TextOptions, *_USUAL),
        omit=_CLASSIFIER,
    ),
    "stealth plant": Command(
        "feint.stealth.dispatch:run_plant",
        "The owner's drill: plant a neuron with half of the data, and validate on the other half.",
        (_ModelAndText, _Triggers, PlantOptions, TextOptions, *_USUAL),
        omit=_CLASSIFIER,
    ),
    "stealth scan": Command(
        "feint.stealth.dispatch:run_scan",
        "Look for a planted neuron. Exits 1 on an alarm, and 3 if it cannot decide.\n\nA "
        "language model needs no DATA, though gentler edits show only on text.",
        (_ModelAndAnyData, _Against, TextOptions, _ForCi, *_USUAL),
        omit=_CLASSIFIER,
    ),
    "stealth repair": Command(
        "feint.stealth.dispatch:run_repair",
        "Disarm every quiet plant, found or not. The repaired model goes to --out.\n\nA language "
        "model needs no DATA, though without text only the edits that a scan finds are disarmed.",
        (_ModelAndAnyData, _Repair, TextOptions, *_USUAL),
        omit=_CLASSIFIER,
        require={"out"},
    ),
    "poison drill": Command(
        "feint.poisoning.api:run_drill",
        "Train on poisoned copies of the data, and measure the damage beside a clean control.",
        (_ModelAndData, DrillOptions, *_USUAL),
        omit=_CLASSIFIER,
        doing="Training",
    ),
    "poison screen": Command(
        "feint.poisoning.api:run_screen",
        "Look for poison in the data that the model was trained on. The data is never changed."
        "\n\nThe lists go to a new folder, feint-screen, unless --out names another.",
        (_ModelAndData, *_USUAL),
        omit=_CLASSIFIER | {"limit"},
        folder="feint-screen",
    ),
}
#: The help for each first word that has commands under it.
GROUPS = {
    "stealth": "Could one neuron hijack the model? Has one?",
    "poison": "Could bad training data hijack the model? Is there any?",
}
