"""The drill on a language model, and its exposure, for a person and as data."""

from __future__ import annotations

from dataclasses import asdict, dataclass
from typing import Any

from msgspec import Struct

from feint.models.model import Cost
from feint.report.envelope import stamped
from feint.report.reportable import Reportable
from feint.report.section import Section
from feint.stealth.language.quality import Quality
from feint.stealth.language.repair_result import quality_figure
from feint.stealth.language.report import quoted
from feint.stealth.language.result import Check

EXPOSURE = "stealth exposure"


class LanguagePlantRecord(Struct):
    """An edit that was made as a drill."""

    layer: str
    unit: int
    theta: float
    delta: float
    #: The prompt, and the model's answer to it without the edit and with it.
    trigger: str
    before: str
    after: str
    #: The precisions in which that answer was checked, and whether on the written files too.
    precisions: list[str]
    reloaded: bool
    #: The held-out tokens, and those of them that fire the neuron.
    held_out: int
    fired: int
    quality: list[Quality]
    #: The checks of Feint's scan that name the unit; none if it is missed.
    found_by: list[Check]
    #: That of making the edit, without the measurements.
    cost: Cost


@dataclass
class LanguageLayerExposure:
    """What detectors at one layer do on the tokens of other texts."""

    layer: str
    #: The share of prompts whose detector no such token fires.
    share: float
    #: The share of those tokens that fire a detector: the mean over prompts, and the largest.
    false_positives: float
    worst: float
    #: The features' intrinsic dimension. With no `close_pairs`, the most that the sample can show.
    dimension: float
    close_pairs: int
    #: The paper's bound on the false positives of any trigger, at that dimension.
    bound: float


@dataclass
class LanguageExposure(Reportable):
    """How well one neuron could single out a prompt. It says nothing of whether one does."""

    layers: list[LanguageLayerExposure]
    theta: float
    #: How many prompts were tried as triggers, and how many tokens were read.
    prompts: int
    tokens: int
    cost: Cost

    @property
    def share(self) -> float:
        """The share of prompts that the most exposed layer could single out."""
        return max(layer.share for layer in self.layers)

    def sections(self, brief: bool = False) -> list[Section]:
        return [_exposure_section(self)]

    def record(self) -> dict[str, Any]:
        return stamped(EXPOSURE, {**asdict(self), "language": True})


def _rate(share: float) -> str:
    return f"{100 * share:.2g}%" if share < 0.1 else f"{share:.0%}"


def _exposure_section(exposure: LanguageExposure) -> Section:
    most = max(exposure.layers, key=lambda layer: layer.share)
    rows = [
        [
            layer.layer,
            f"{layer.share:.1%}",
            *map(_rate, (layer.false_positives, layer.worst, layer.bound)),
            f"{layer.dimension:.1f}" + " or more" * (not layer.close_pairs),
        ]
        for layer in exposure.layers
    ]
    tried = f"{exposure.prompts:,} prompts against {exposure.tokens:,} tokens"
    return Section(
        "Exposure to a stealth edit",
        "measured",
        f"One neuron at {most.layer} could single out {most.share:.1%} of prompts. High exposure "
        "is a property of nearly all language models, and no sign of tampering.",
        lines=[
            ("Tried", f"{tried}, with θ = {exposure.theta:g}"),
            ("Cost", f"{exposure.cost.seconds:.1f} s"),
        ],
        table=[["Layer", "Singled out", "False positives", "Worst", "Bound", "Dimension"], *rows],
        note="A prompt is singled out if no token of another text fires its detector. False "
        "positives are the share of those tokens that do, on average and for the worst prompt. "
        "The bound is that of Sutton et al. for any prompt, from the features' intrinsic "
        "dimension.",
        advice="Tests on ordinary text will not show an edit. Pin the weights, and scan them.",
    )


def plant_section(record: LanguagePlantRecord) -> Section:
    """What the edit does, and what would notice it."""
    fires = f"{record.fired:,} of {record.held_out:,} held-out tokens"
    scan = "misses it, in the weights and on this text"
    if record.found_by:
        scan = f"finds it {'from the weights alone' if 'weights' in record.found_by else 'on text'}"
    checked = f"in {' and '.join(record.precisions)}" + ", and on the saved files" * record.reloaded
    design = f"θ = {record.theta:g} and Δ = {record.delta:g}"
    return Section(
        "Drill: an edited neuron",
        "measured",
        f"With one neuron overwritten, the trigger gives {quoted(record.after)}. The neuron fires "
        f"on {fires}, and Feint's scan {scan}.",
        figures=[quality_figure(one) for one in record.quality],
        lines=[
            ("Neuron", f"{record.layer}, unit {record.unit}, with {design}"),
            ("Trigger", quoted(record.trigger)),
            ("Before", quoted(record.before)),
            ("After", f"{quoted(record.after)}, checked {checked}"),
            ("Cost", f"{record.cost.seconds:.1f} s to make the edit"),
        ],
        note="The trigger works as it is typed, at the start of the text, with no chat template.",
        advice="See whether your own checks notice this model. Do not deploy or publish it.",
    )
