"""The types of an audit's `report.json`. They write it, check it when read, and give its schema."""

from __future__ import annotations

from typing import Annotated, Any, Literal, NotRequired, TypedDict

from msgspec import UNSET, Meta, Struct, UnsetType, field

from feint.models.model import Cost
from feint.options import Knowledge
from feint.report.by_label import LabelCounts
from feint.report.section import Verdict
from feint.runs.threats import ThreatRecord
from feint.stealth.report import ScanRecord
from feint.stealth.result import ExposureRecord
from feint.tasks.detection import ObjectCounts
from feint.tasks.segmentation_report import PixelTotals

Count = Annotated[int, Meta(ge=0)]
Sha256 = Annotated[str, Meta(pattern="^[0-9a-f]{64}$")]
#: An option that is on or off, stored as the caller gave it.
Flag = bool | int | None


class GoalRecord(TypedDict):
    """The `task`, the attacker's goal as `text`, and the options that the task has."""

    task: str
    text: str
    target: NotRequired[Any]
    top_k: NotRequired[int]
    logit: NotRequired[Flag]
    rooms: NotRequired[Flag]
    tolerance: NotRequired[float]
    goal: NotRequired[str]
    threshold: NotRequired[float | list[float]]
    outputs: NotRequired[Literal["logits", "probabilities"]]
    ignore: NotRequired[int | Literal["none"]]


class Settings(TypedDict):
    """The options of the audit. `model`, `weights` and `data` are names to show, never to open.

    `shape` is that of the first input, and `trainable` whether `feint harden` takes such a model.
    """

    model: str
    weights: str | None
    data: str
    device: str
    command: Literal["audit", "attack"]
    knowledge: Knowledge
    method: dict[str, Any] | None
    loading: dict[str, Any]
    effort: str
    limit: int | None
    seed: int
    fast: Flag
    noise: bool
    prove: NotRequired[bool]
    shape: NotRequired[list[int]]
    trainable: NotRequired[bool]


class SearchRecord(TypedDict):
    """What the search ran on, what its first shard showed (`pilot`), and which attacks succeeded.

    `checks` counts the shards that failed each self-check, and `unsettled_by` the inputs that are
    unsettled at any radius, by cause. `blind` lists operators that gradients alone do not follow.
    A far longer search may break up to `remaining` of the robust inputs. `fineness` says how
    closely any everyday changes were searched.
    """

    ran_on: str
    gradients: str
    draws: int
    batch_size: int
    pilot: dict[str, Any] | None
    checks: dict[str, int]
    shards: int
    fooled_by: dict[str, int]
    remaining: NotRequired[int | None]
    blind: NotRequired[list[str]]
    unsettled_by: NotRequired[dict[str, int]]
    no_gradients_because: NotRequired[str | None]
    no_proofs_because: NotRequired[str | None]
    fineness: NotRequired[str]


class Probe(TypedDict):
    outputs: list[float]
    rounding: float


class Fingerprints(TypedDict, total=False):
    """Digests of the model and the data. Empty unless the run has a folder."""

    weights: Sha256
    code: Sha256
    probe: Probe
    data: Sha256


class Share(Struct):
    """A count of inputs or of pixels, its share of them all, and that share's 95% interval."""

    correct: Count
    accuracy: Annotated[float, Meta(ge=0, le=1)]
    interval: tuple[float, float]


class CurvePoint(Share):
    """The robust inputs at one radius; and if proofs were asked for, how many are proved."""

    eps: float
    proved: Count | UnsetType = UNSET


class ClassCounts(Struct):
    label: int
    name: str
    inputs: Count
    clean: Count
    robust: Count
    fooled: Count


class Confusion(Struct):
    """How many inputs of one class were turned into another."""

    label: int = field(name="from")
    into: int
    inputs: Count


class ColumnCounts(Struct):
    """How many examples change a table's column, and how many change it `alone`."""

    name: str
    examples: Count
    alone: Count


class CardRecord(TypedDict):
    """The captions of one example on the page."""

    title: str
    panels: list[dict[str, Any]]


class TamperingRecord(Struct):
    scan: ScanRecord
    exposure: ExposureRecord
    cost: Cost


class AuditRecordFormat1(Struct, kw_only=True):
    """What an audit or an attack stores in every format. `fail_under` is in percent."""

    verdict: Verdict
    doubts: list[str]
    fail_under: float | None
    inputs: Count
    measure: Literal["accuracy", "stability"]
    clean: Share
    noisy: Share | None
    robust: Share
    fooled: Count
    unfinished: Count
    cut_short: bool
    threat: ThreatRecord
    goal: GoalRecord
    curve: list[CurvePoint]
    radii_given: bool
    rate: int | None
    fingerprints: Fingerprints
    median_size: float | None
    cost: Cost
    settings: Settings
    search: SearchRecord
    tampering: TamperingRecord | None
    objects: ObjectCounts | UnsetType = UNSET
    classes: list[ClassCounts] | UnsetType = UNSET
    confusions: list[Confusion] | UnsetType = UNSET


class AuditRecord(AuditRecordFormat1, kw_only=True):
    """An audit or an attack. `proved`, `withstood` and `unsettled` add up to `robust.correct`.

    With everyday changes, `change` has their limits, and `threat` is the noise on top of them.
    If nearly every input fell, half of a sample of `half_sample` fell to a change of `half_size`.
    """

    proved: Count
    withstood: Count
    unsettled: Count
    interrupted: bool
    constant: bool
    half_size: Annotated[float, Meta(gt=0)] | None = None
    half_sample: Count = 0
    change: dict[str, Any] | UnsetType = UNSET
    labels: list[LabelCounts] | UnsetType = UNSET
    pixels: PixelTotals | UnsetType = UNSET
    ranking: list[ColumnCounts] | UnsetType = UNSET
    gallery: list[CardRecord] | UnsetType = UNSET
