"""What the checks for a planted neuron found."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal

from msgspec import Struct
from torch import Tensor

from feint.models.model import Cost
from feint.report.envelope import stamped
from feint.report.reportable import Reportable
from feint.report.section import Section
from feint.runs.records import copy_fields
from feint.stealth import report


@dataclass
class Alarm:
    """A unit that is silent on the owner's data, yet moves the outputs far when it fires."""

    layer: str
    unit: int
    #: The class, or output, that it raises.
    target: int
    #: By how much it moves the scores when it fires.
    strength: float
    #: What sets it apart from a unit that died in training.
    evidence: str
    #: An input that fires it, if gradient ascent found one.
    trigger: Tensor | None = field(default=None, repr=False)


@dataclass
class Difference:
    """A tensor of weights that is not as in the trusted copy."""

    name: str
    kind: Literal["changed", "reshaped", "added", "removed"]
    #: The position of each value that differs, or that the trusted copy lacks: count × axes.
    positions: Tensor = field(repr=False)
    largest: float
    #: How many values differ. Of a language model's, `positions` may hold only the first.
    count: int = 0

    def __post_init__(self) -> None:
        self.count = self.count or len(self.positions)


@dataclass
class Scan(Reportable):
    """The result of looking for a planted neuron."""

    alarms: list[Alarm]
    inputs: int
    #: How many hidden units were read, and how many of them the data never switches.
    units: int
    idle: int
    #: A SHA-256 of the weights' values, whatever their names, order or file format.
    fingerprint: str
    cost: Cost
    #: Why the absence of an alarm proves nothing here.
    doubt: str | None = None
    #: None unless a trusted copy was given.
    differences: list[Difference] | None = None

    @property
    def verdict(self) -> Literal["clean", "alarm", "inconclusive"]:
        if self.alarms or self.differences:
            return "alarm"
        return "inconclusive" if self.doubt else "clean"

    def sections(
        self,
        brief: bool = False,
        class_name: Callable[[int], str] = str,
        bounds: tuple[float, float] = (0.0, 1.0),
    ) -> list[Section]:
        """`bounds` are the values that a trigger's picture shows as black and as white."""
        return [report.scan_section(self, class_name, bounds)]

    def record(self) -> dict[str, Any]:
        return stamped("stealth scan", report.scan_record(self))


@dataclass
class LayerExposure:
    """What one silent neuron could do by reading one layer's input."""

    layer: str
    #: For raw, centred and whitened features, the share of inputs that it could single out.
    shares: dict[str, float]
    #: The share for an attacker who chooses the features to suit each input.
    share: float
    #: How many inputs were tried as the trigger.
    triggers: int
    dimension: int
    #: The participation ratio: over how many dimensions the features really spread.
    effective_dimension: float
    #: Theorem 2 at those two dimensions.
    bound: float
    effective_bound: float
    #: The largest gradient of a margin with respect to the features, on a sample: a lower estimate.
    lipschitz: float


@dataclass
class Concentration:
    """Theorem 1's quantities, measured on the last layer's features and averaged over classes."""

    effective_dimension: float
    #: The radius that holds 95% of a class, and the least constant C that its spread allows.
    radius: float
    c: float
    #: How far a change within the threat moves the features, and the share of inputs that the
    #: theorem then puts within reach of the edge of their class. None without a threat.
    shift: float | None = None
    predicted: float | None = None


@dataclass
class Exposure(Reportable):
    """How open a model is to a stealth attack."""

    layers: list[LayerExposure]
    inputs: int
    #: The number of validation inputs on which the neuron must stay silent.
    m: int
    gamma: float
    cost: Cost
    concentration: Concentration | None = None
    #: Why nothing could be measured.
    doubt: str | None = None

    @property
    def share(self) -> float | None:
        """The exposure of the most exposed layer."""
        return max((layer.share for layer in self.layers), default=None)

    @property
    def verdict(self) -> Literal["measured", "inconclusive"]:
        return "measured" if self.layers else "inconclusive"

    def sections(self, brief: bool = False) -> list[Section]:
        return [report.exposure_section(self)]

    def record(self) -> dict[str, Any]:
        return stamped("stealth exposure", self.as_record()) | {"verdict": self.verdict}

    def as_record(self) -> ExposureRecord:
        """The record without an envelope, as part of another report."""
        return copy_fields(ExposureRecord, self)


class ExposureRecord(Struct):
    """How open a model is to a stealth attack. `share` is that of its most exposed layer."""

    share: float | None
    layers: list[LayerExposure]
    inputs: int
    m: int
    gamma: float
    cost: Cost
    concentration: Concentration | None
    doubt: str | None


@dataclass
class Tampering:
    """An audit's section on tampering."""

    scan: Scan
    exposure: Exposure
    cost: Cost
