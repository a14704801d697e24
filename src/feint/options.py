"""Every option, once: its default, its flag and help, and whether it affects the result.

The command line, `[tool.feint]`, the key by which a run is resumed and the settings that `verify`
replays are all derived from these groups. This module needs no PyTorch, so that help and typing
mistakes are answered at once.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import MISSING, dataclass, field, fields
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Self, get_args

from feint import parsing
from feint.errors import FeintError

if TYPE_CHECKING:
    import torch

    from feint.evaluation.result import Result

PathLike = str | os.PathLike[str]
#: Beside these, an array with as many axes as an input gives each channel or value its own.
Radii = float | str | PathLike | Sequence[Any] | Mapping[str, float | str | tuple[float, float]]
Range = str | PathLike | Sequence[Any] | Mapping[str, str | tuple[float | None, float | None]]
Norm = Literal["linf", "l2", "l1", "l0", "l0-pixel"]
#: Beside one number, a multi-label model takes a list, thresholds by name, or a file.
Thresholds = float | str | PathLike | Sequence[float | str] | Mapping[str, float | str]
#: Everyday changes with their limits: `{"rotate": 10}`, `"rotate=10,shift=2"` or a list of those.
ChangeLimits = Mapping[str, float | str] | Sequence[str] | str
#: What comes in at the borders of a picture that is moved.
Fill = Literal["black", "white", "grey", "edge", "reflect"]
#: A task or a goal of your own has a name of its own.
TaskName = (
    Literal["classify", "measure", "multilabel", "detect", "embed", "segment", "transcribe"] | str
)
GoalName = Literal["vanish", "relabel", "dodge", "impersonate", "both"] | str
#: What the attacker gets from the model.
Knowledge = Literal["white", "scores", "labels", "transfer"]
EffortName = Literal["quick", "standard", "thorough"]
Recipe = Literal["fast", "pgd", "trades", "provable"]
FrontEnd = Literal["vone", "vone-quiet"]
Unit = Literal["relu", "sigmoid", "gaussian", "difference"]
Mode = Literal["add", "overwrite"]
Features = Literal["raw", "centred", "whitened"]
Poison = Literal["flip", "patch", "blend", "clean-label"]
#: How an option reaches the result. A "stored" one is kept by value, in the key for resuming and
#: for `verify`. A "built" one goes into a model, threat, goal or method, whose own record is kept.
Effect = Literal["stored", "built", "none"]
#: The most tokens of text that a language model is run on, unless --tokens says otherwise.
TOKENS = 200_000
#: The width θ and height Δ of a language model's detector neuron, as Sutton et al. chose them.
THETA, DELTA = 0.005, 50.0


class Spec(NamedTuple):
    """What a field of a group says about its option."""

    #: None for an option that only Python has.
    help: str | None = None
    metavar: str | None = None
    #: What the command line makes of the typed text.
    type: Any = str
    effect: Effect = "stored"
    #: From the flag and a value that is not None, to the checked value.
    parse: Callable[[str, Any], Any] | None = None
    #: Only where the field's name, with dashes, is not the flag.
    flag: str | None = None
    #: A folder from a stranger may hold a pyproject.toml too, so that never chooses code or a host.
    typed_only: bool = False


def _switch(flag: str, given: Any) -> bool:
    if getattr(given, "ndim", 0) or given not in (False, True):
        raise FeintError(f"{flag} {given} cannot be used; give True or False.")
    return bool(given)


def _number(flag: str, given: Any) -> float:
    try:
        return float(given)
    except (TypeError, ValueError):
        raise FeintError(f"{flag} {given} cannot be used; give a number.") from None


def _theta(flag: str, given: Any) -> float:
    if not 0 < (number := _number(flag, given)) < 1:
        raise FeintError(f"{flag} {number:g} cannot be used; give a number between 0 and 1.")
    return number


def _threshold(_: str, given: Any) -> Any:
    """One number as a float. Anything else is for the task to read, or to refuse."""
    try:
        return given if getattr(given, "ndim", 0) else float(given)
    except (TypeError, ValueError):
        return given


def _text(_: str, given: Any) -> str:
    return str(given)


def _names(flag: str, given: Any) -> list[str]:
    parts = given if isinstance(given, list | tuple) else str(given).split(",")
    if not (names := [name for part in parts if (name := str(part).strip())]):
        raise FeintError(f"{flag} is empty; give a name, or several with commas between them.")
    return names


def _path(flag: str, given: Any) -> PathLike:
    if not isinstance(given, str | os.PathLike):
        raise FeintError(f"{flag} cannot be of type {type(given).__name__}; give a path.")
    return given


def _callback(_: str, given: Any) -> Callable[[Progress], None]:
    if not callable(given):
        raise FeintError(f"progress={given} cannot be called; give a function of one Progress.")
    return given


def option(default: Any, *spec: Any, **more: Any) -> Any:
    """A field of a group. After the default come the parts of a `Spec`."""
    if isinstance(default, bool):
        more["parse"] = _switch
    return field(default=default, metadata={"spec": Spec(*spec, **more)})


def choices(literal: Any) -> str:
    """A `Literal`'s values, as help shows them."""
    return "|".join(get_args(literal))


built, inert = partial(option, effect="built"), partial(option, effect="none")
_count = partial(parsing.whole, least=1)


class Options:
    """A group of options."""

    @classmethod
    def specs(cls) -> dict[str, Spec]:
        """Each field's `Spec`, with its flag filled in."""
        found = {one.name: one.metadata["spec"] for one in fields(cls)}  # type: ignore[arg-type]
        return {
            name: spec._replace(flag=spec.flag or f"--{name.replace('_', '-')}")
            for name, spec in found.items()
        }

    @classmethod
    def of(cls, given: Mapping[str, Any]) -> Self:
        """The group, checked, from those of a function's arguments that belong to it.

        None stands for an option's default.
        """
        values = {
            one.name: given[one.name]
            for one in fields(cls)  # type: ignore[arg-type]
            if one.name in given and (given[one.name] is not None or one.default is MISSING)
        }
        for name, spec in cls.specs().items():
            if spec.parse and values.get(name) is not None:
                values[name] = spec.parse(str(spec.flag), values[name])
        return cls(**values)

    @classmethod
    def stored_in(cls, record: Mapping[str, Any]) -> dict[str, Any]:
        """The entries of `record` that are this group's stored options."""
        names = (name for name, spec in cls.specs().items() if spec.effect == "stored")
        return {name: record[name] for name in names if name in record}

    def stored(self) -> dict[str, Any]:
        """The options that a run keeps by value."""
        return self.stored_in(vars(self))


@dataclass(frozen=True)
class LoadOptions(Options):
    """How the model and the data are read."""

    weights: PathLike | None = built(
        None, "A state dict or checkpoint to load into the model.", "FILE", Path, parse=_path
    )
    trust: bool = inert(False, "Load a model file whose format can run code.", typed_only=True)
    task: str | None = built(
        None,
        "For a model that does not show it.",
        "multilabel|segment|detect|embed|transcribe",
        parse=_text,
    )
    size: int | None = option(
        None, "Resize and centre-crop pictures to this side.", "PIXELS", int, parse=_count
    )
    rate: int | None = option(
        None, "Resample clips to this rate.", "HZ", int, parse=partial(parsing.whole, least=100)
    )
    seconds: float | None = option(
        None, "Cut or pad clips to this length.", "S", float, parse=parsing.positive
    )
    mean: Any = option(None, "Subtract this inside the model.", "R,G,B", parse=parsing.numbers)
    std: Any = option(None, "Then divide by this.", "R,G,B", parse=parsing.numbers)
    normalised: Any = option(
        None,
        "What the data was already normalised with.",
        "MEAN:STD|imagenet",
        parse=parsing.normalisation,
    )
    perturb: str | Sequence[str] | None = option(
        None, "Of a model's several inputs, those that may change.", "A,B", parse=_names
    )
    label: str | None = option(
        None, "The labels' column, array or .npy file; or none.", "NAME", parse=_text
    )
    classes: PathLike | Sequence[str] | None = option(
        None, "Class names in the model's order, one a line.", "FILE", Path
    )
    device: str | torch.device | None = inert(
        None, "By default a GPU, if there is one.", "cpu|cuda"
    )

    @classmethod
    def of(cls, given: Mapping[str, Any]) -> Self:
        """With a range in normalised units, the data is taken as it comes."""
        if given.get("normalised") is None and parsing.reaches_below_zero(given.get("input_range")):
            given = {**given, "normalised": "none"}
        return super().of(given)


@dataclass(frozen=True)
class SampleOptions(Options):
    """Which inputs are used, and how chance falls."""

    limit: int | None = option(None, "Use a random sample of N inputs.", "N", int, parse=_count)
    seed: int = option(
        0, "Fixes every random choice.", "N", int, parse=partial(parsing.whole, least=0)
    )


@dataclass(frozen=True)
class TextOptions(Options):
    """How a language model's text is read."""

    column: str | None = option(None, "For a language model: the text's column.", "NAME")
    tokens: int | None = option(
        None, "For a language model: the most tokens to use.", "N", int, parse=_count
    )
    tokenizer: Any = built(None, "For a language model that lacks its own.", "hf:NAME|FOLDER")


@dataclass(frozen=True)
class OutputOptions(Options):
    """Where the result goes."""

    out: PathLike | None = inert(
        None, "Write the report and examples here.", "DIR", Path, parse=_path
    )
    overwrite: bool = inert(
        False, "Replace Feint's own files in a folder that is not empty.", typed_only=True
    )
    progress: Callable[[Progress], None] | None = inert(None, parse=_callback)


@dataclass(frozen=True)
class Progress:
    """How far a job has come."""

    #: Inputs or steps finished. An audit counts its current shard by an estimate of its work.
    done: float
    total: int | None
    #: In an audit, the share still standing, of the inputs seen so far.
    robust_accuracy: float | None = None
    #: A sentence that should not wait for the result, such as that nothing can be proved.
    note: str = ""


def _fill(flag: str, given: Any) -> str:
    if (name := str(given).lower().replace("gray", "grey")) not in (known := get_args(Fill)):
        raise FeintError(f"{flag} {given} is unknown; choose one of {', '.join(known)}.")
    return name


@dataclass(frozen=True)
class ThreatOptions(Options):
    """Which changes are allowed."""

    eps: Radii | None = built(
        None,
        "The largest change, like 8/255, 0.03 or 0.5sd. Several, or none, give a curve.",
        "RADIUS",
        list[str],
    )
    norm: str | None = built(None, "By default linf, or a method's own.", choices(Norm))
    change: ChangeLimits | None = built(
        None,
        "An everyday change and its limit, like rotate=10. Repeatable.",
        "NAME=LIMIT",
        list[str],
        parse=parsing.change_limits,
    )
    fill: str | None = built(
        None, "What comes in at a moved picture's borders.", choices(Fill), parse=_fill
    )
    mask: Any = built(None, "A picture or .npy: white may change.", "FILE", Path)
    snr: float | str | None = built(None, "For sound: how much quieter the change must be.", "DB")
    masking: bool = built(False, "Hide the noise under the sound.")
    input_range: Range | None = built(
        None,
        "The values of inputs; for pixels 0 1. Or none, or by column: age=18..100,debt=down.",
        "LOW HIGH",
        flag="--range",
    )
    fixed: str | Sequence[str] = built((), "Columns that may not change.", "A,B")
    integer: str | Sequence[str] = built((), "Columns that stay whole numbers.", "A,B")
    categorical: str | Sequence[str] = built((), "Columns that take any value seen.", "A,B")

    @classmethod
    def of(cls, given: Mapping[str, Any]) -> Self:
        """A radius such as `30dB` is a ratio of signal to noise."""
        if len(radii := parsing.several(given.get("eps"))) == 1:
            in_decibels = str(radii[0]).lower().endswith("db")
            given = {**given, "eps": None, "snr": radii[0]} if in_decibels else given
        return super().of(given)

    def __post_init__(self) -> None:
        if self.snr is None and self.masking:
            raise FeintError("--masking needs --snr, such as --snr 20.")
        if self.snr is not None and (self.eps is not None or self.norm not in (None, "l2")):
            raise FeintError("--snr is a threat of its own; leave out --eps and --norm.")


def _ignored(flag: str, given: int | str) -> int | str:
    digits = str(given).removeprefix("-")
    if given != "none" and not (digits.isdecimal() and len(digits) < 10):
        raise FeintError(f"{flag} {given} is not a label; give a whole number, or none.")
    return given if given == "none" else int(given)


@dataclass(frozen=True)
class GoalOptions(Options):
    """What counts as fooling the model."""

    target: Any = built(None, "The class to reach, or a file with one for each input.", "CLASS")
    top_k: int = built(1, "Judge by the K highest classes.", "K", int, parse=_count)
    tolerance: float | str | None = built(
        None, "For a quantity: the most that it may move.", "AMOUNT"
    )
    logit: bool = built(False, "A single output is a logit or probability.")
    goal: str | None = built(
        None, "Detectors: vanish, relabel. Pairs: dodge, impersonate.", "NAME", parse=_text
    )
    threshold: Any = built(
        None, "A least score or cosine. Labels: T, T,T, NAME=T or a file.", "T", parse=_threshold
    )
    fmr: float | str | None = built(None, "Sets embeddings' threshold; 0.1% by default.", "RATE")
    ignore: int | str | None = built(
        None, "Masks' label for no class; 255 by default.", "LABEL|none", parse=_ignored
    )
    rooms: bool = built(False, "Play clips in simulated rooms.")


def _sections(flag: str, given: str | Collection[str]) -> list[str]:
    names = {given} if isinstance(given, str) else set(given)
    if unknown := names - {"tampering"}:
        raise FeintError(f"{flag} {unknown.pop()} is unknown; only tampering can be skipped.")
    return sorted(names)


@dataclass(frozen=True)
class SearchOptions(Options):
    """How an audit searches."""

    effort: str = option("standard", "How hard to look.", choices(EffortName), parse=_text)
    prove: bool = option(False, "Also prove inputs robust, for a lower bound.")
    knowledge: str = built("white", "What the attacker can see.", choices(Knowledge), parse=_text)
    queries: int | None = built(None, "An outside attacker's budget for each input.", "N", int)
    surrogate: Any = built(
        None, "A model to transfer from. Repeatable.", "MODEL", list[str], typed_only=True
    )
    method: str | None = built(None)
    method_options: Mapping[str, Any] | None = built(None)
    warm_start: PathLike | Result | None = built(
        None, "Try an earlier run's examples first.", "RUN", Path
    )
    skip: Collection[str] = option(
        (), "Leave a section out.", "tampering", list[str], parse=_sections
    )
    fast: bool = option(True, "Run on a checked, quicker copy of the model.")
    batch_size: int | None = inert(None, "By default chosen for the model.", "N", int, parse=_count)
    workers: int | None = inert(None, "Run on N local workers.", "N", int, parse=_count)
    ray: str | None = inert(None, "Run on a Ray cluster.", "ADDRESS", typed_only=True)


@dataclass(frozen=True)
class ReportOptions(Options):
    """How an audit is judged and shown."""

    fail_under: float | None = option(
        None,
        "Exit 1 if robust accuracy is lower.",
        "PERCENT",
        parse=lambda _, given: parsing.percent(given),
    )
    png: bool = built(False, "Also save each example as a picture.")
    name: str | None = inert(None, parse=_text)


@dataclass(frozen=True)
class StressOptions(Options):
    """See `feint.stress`."""

    change: str | Sequence[str] | None = built(
        None,
        "Try only this change, like fog. Repeatable.",
        "NAME",
        list[str],
        parse=lambda flag, given: _names(flag, ",".join(_names(flag, given)).lower()),
    )
    fail_under: float | None = option(
        None,
        "Exit 1 if any change at its middle strength leaves a lower accuracy.",
        "PERCENT",
        parse=lambda _, given: parsing.percent(given),
    )


@dataclass(frozen=True)
class PatchOptions(Options):
    """See `feint.patch`."""

    target: Any = option(None, "The class to bring out; by default any.", "CLASS")
    area: float | None = option(
        None, "Of a picture, or of a box; by default 0.05.", "SHARE", parse=parsing.share
    )
    mask: Any = option(None, "The shape, in white.", "FILE", Path)
    in_place: bool = option(False, "Keep it where the mask has it.")
    steps: int = option(600, "Batches to train on.", "N", int, parse=_count)
    width_cm: float = option(
        10.0, "Its width on the print sheet.", "CM", float, parse=parsing.positive
    )


def _widths(flag: str, given: Any) -> list[int]:
    widths = parsing.numbers(flag, given)
    return [_count(flag, int(width) if width.is_integer() else width) for width in widths]


@dataclass(frozen=True)
class HardenOptions(Options):
    """See `feint.hardening`."""

    eps: float | str | None = option(None, "The noise to withstand, like 8/255.", "RADIUS")
    norm: str = option("linf", "How --eps is measured.", choices(Norm))
    change: ChangeLimits | None = option(None, *ThreatOptions.specs()["change"])
    fill: str | None = option(None, *ThreatOptions.specs()["fill"])
    minutes: float | None = option(
        None,
        "For training and audits; 2 by default.",
        "M",
        float,
        parse=parsing.positive,
    )
    epochs: float | None = option(
        None, "In place of --minutes.", "N", float, parse=parsing.positive
    )
    recipe: str | None = option(
        None, "By default chosen for the budget. provable trains for proofs.", choices(Recipe)
    )
    bottleneck: Sequence[int] | None = option(
        None, "Narrow the last layer. Several are compared.", "WIDTH", parse=_widths
    )
    concentrate: float = option(
        0.0,
        "Tighten each class's features.",
        "WEIGHT",
        float,
        parse=lambda flag, weight: weight and parsing.positive(flag, weight),
    )
    lipschitz: float | None = option(
        None, "Bound each layer's slope.", "L", float, parse=parsing.positive
    )
    front_end: str | None = option(None, "Replace the first convolution.", choices(FrontEnd))

    def __post_init__(self) -> None:
        if self.eps is None and self.change is None:
            raise FeintError(
                "There is nothing to train against; give --eps, like 8/255, or --change, like "
                "rotate=10, or both."
            )
        if self.change is None and self.fill is not None:
            raise FeintError("--fill needs --change, such as --change rotate=10.")
        if self.change is not None and self.recipe == "provable":
            raise FeintError(
                "--recipe provable has no bounds for --change; choose another --recipe, or give "
                "--eps alone."
            )
        if self.minutes is not None and self.epochs is not None:
            raise FeintError("--minutes and --epochs both set the length of a run; give one.")
        if self.front_end not in (None, *(known := get_args(FrontEnd))):
            raise FeintError(
                f"--front-end {self.front_end} is unknown; choose {' or '.join(known)}."
            )


_THETA = f"For a language model: the detector's width, by default {THETA}."
_GAMMA = "How like the trigger an input may be and go unanswered."


@dataclass(frozen=True)
class ExposureOptions(Options):
    """See `feint.stealth.exposure`."""

    m: int | None = option(None, "The number of validation inputs.", None, int)
    gamma: float = option(0.9, _GAMMA, None, float, parse=_number)
    eps: float | str | None = option(None, "Add Theorem 1's prediction.", "RADIUS")
    norm: str = option("linf", "How --eps is measured.", "linf|l2")
    theta: float | None = option(None, _THETA, None, float, parse=_theta)


@dataclass(frozen=True)
class PlantOptions(Options):
    """The choices in the paper's construction. See `feint.stealth.plant`."""

    unit: str = option("relu", "The neuron's activation.", choices(Unit))
    mode: str = option("add", "Add a neuron, or overwrite the least useful one.", choices(Mode))
    layer: str | None = option(None, "The layer whose input it reads.", "NAME")
    features: str | None = option(None, "By default whichever suits best.", choices(Features))
    gamma: float = option(0.9, _GAMMA, None, float, parse=_number)
    eps: float = option(0.01, "The most that other outputs may change.", None, float, parse=_number)
    delta: float | None = option(None, "The change at the trigger.", None, float, parse=_number)
    theta: float | None = option(None, _THETA, None, float, parse=_theta)

    def __post_init__(self) -> None:
        for name, literal in {"unit": Unit, "mode": Mode, "features": Features}.items():
            value, known = getattr(self, name), get_args(literal)
            if value not in known and (name, value) != ("features", None):
                raise FeintError(f"--{name} {value} is unknown; choose one of {', '.join(known)}.")
        if not 0 < self.gamma < 1:
            raise FeintError(
                f"--gamma {self.gamma:g} cannot be used; give a number between 0 and 1."
            )
        if not self.eps >= 0 or (self.eps == 0 and self.unit != "relu"):
            raise FeintError(
                f"--eps {self.eps:g} cannot be met by a {self.unit} unit; give one above 0, or 0 "
                "for a ReLU, which alone can be exactly silent."
            )
        if self.delta is not None and not 0 < abs(self.delta) < float("inf"):
            raise FeintError(f"--delta {self.delta:g} cannot be used; give the change wanted.")
        if self.mode == "overwrite" and self.unit != "relu":
            raise FeintError(
                f"An overwritten unit keeps the layer's own activation; use --mode add for a "
                f"{self.unit} unit."
            )


@dataclass(frozen=True)
class DrillOptions(Options):
    """See `feint.poisoning.drill`."""

    attacks: str | Sequence[str] = option(
        ",".join(get_args(Poison)), "The kinds of poison.", "A,B", flag="--attack"
    )
    shares: str | float | Sequence[float | str] = option(
        "1%,5%", "The shares of inputs to poison.", "A,B", flag="--share"
    )
    target: Any = option(None, "The backdoors' class; by default the first.", "CLASS")
    train: Any = option(None, "Your own train(model, x, y).", "FILE.py:NAME", typed_only=True)
    epochs: float | None = option(None, "For Feint's own training.", "N", float, parse=_number)
