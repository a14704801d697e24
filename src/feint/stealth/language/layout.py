"""Where a checkpoint keeps its MLPs, and which of its tensors the architecture does not have."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

from feint.errors import FeintError, shape_text
from feint.stealth.language.architectures import (
    BUFFERS,
    HEADS,
    HIDDEN_HEADS,
    LAST_NORMS,
    Architecture,
    Stack,
    architecture_of,
    expand,
)
from feint.stealth.language.checkpoint import Checkpoint, Unreadable

#: Older names of tensors, which `from_pretrained` takes for the newer.
_RENAMED = (
    ("LayerNorm.gamma", "LayerNorm.weight"),
    ("LayerNorm.beta", "LayerNorm.bias"),
    (".block_sparse_moe.", ".mlp."),
    (".w1.", ".gate_proj."),
    (".w2.", ".down_proj."),
    (".w3.", ".up_proj."),
)


@dataclass(frozen=True)
class Place:
    """The part of a stored tensor that has one row, or one number, for each unit of an MLP."""

    tensor: str
    #: The units lie along the last axis.
    transposed: bool = False
    #: The index along the first axis, in a tensor that holds all experts.
    expert: int | None = None
    #: The first unit and the one past the last, in a tensor that holds gate and partner.
    span: tuple[int, int] | None = None

    def view(self, stored: Tensor) -> Tensor:
        """This part of the whole tensor (units × d, or units). Writing to it writes to that."""
        part = stored if self.expert is None else stored[self.expert]
        part = part.T if self.transposed else part
        return part if self.span is None else part[slice(*self.span)]

    def read(self, checkpoint: Checkpoint) -> Tensor:
        """This part (units × d, or units), in the stored number format."""
        if self.expert is None:
            return self.view(checkpoint.tensor(self.tensor))
        one = checkpoint.tensor(self.tensor, slice(self.expert, self.expert + 1))
        return replace(self, expert=0).view(one)

    def chunks(self, checkpoint: Checkpoint, rows: range | None = None) -> Iterator[Tensor]:
        """This part of a matrix, or these `rows` of it, a few rows at a time, never transposed."""
        height = checkpoint.shapes[self.tensor][-2]
        start, stop = self.span or (0, height)
        if rows is not None:
            start, stop = start + rows.start, min(start + rows.stop, stop)
        before = (self.expert or 0) * height
        return checkpoint.chunks(self.tensor, before + start, before + stop)


@dataclass(frozen=True)
class Norm:
    """A normalisation: features of length √d, times a gain, plus a shift."""

    path: str
    gain: str
    shift: str | None
    #: LayerNorm, which first subtracts the mean, as opposed to RMSNorm.
    centred: bool
    gain_offset: float = 0.0

    def read(self, checkpoint: Checkpoint) -> tuple[Tensor, Tensor]:
        """The gain and the shift (d each), in float32."""
        gain = checkpoint.tensor(self.gain).float() + self.gain_offset
        if self.shift is None:
            return gain, torch.zeros_like(gain)
        return gain, checkpoint.tensor(self.shift).to(torch.float32, copy=True)


@dataclass(frozen=True)
class MlpWeights:
    """An MLP in float32, on the CPU. These are copies.

    With `x = gain · √d · z + shift` for a unit vector z, it adds to the residual stream
    `(activation(weight @ x + bias) * (partner @ x + partner_bias)) @ out`.
    """

    gain: Tensor  # d
    shift: Tensor  # d
    centred: bool
    weight: Tensor  # units × d
    bias: Tensor  # units; zeros if there is none
    partner: Tensor | None  # units × d, if gated
    partner_bias: Tensor | None  # units, if gated; zeros if there is none
    out: Tensor  # units × d


@dataclass(frozen=True)
class Mlp:
    """One block's MLP, or one expert: where its tensors are."""

    #: As in `transformer.h.3.mlp`, whether or not the file's names have that prefix.
    name: str
    #: The block's number. A decoder's blocks are counted on from its encoder's.
    layer: int
    #: The activation's name in transformers.
    activation: str
    units: int
    norm: Norm
    #: Those of weight, bias, partner, partner_bias and out that it has.
    places: dict[str, Place] = field(hash=False)
    #: The paths, in the base model, of the modules that read its input and write its output.
    paths: tuple[str, str]
    #: Its number in a mixture, if a router chooses the tokens that it sees.
    expert: int | None = None

    @property
    def gated(self) -> bool:
        """Whether the activation is multiplied by a second linear map, the partner."""
        return "partner" in self.places

    def read(self, checkpoint: Checkpoint) -> MlpWeights:
        """Its weights, and those of the normalisation before it."""
        parts = {
            part: place.read(checkpoint).to(torch.float32, copy=True)
            for part, place in self.places.items()
        }
        return MlpWeights(
            *self.norm.read(checkpoint),
            centred=self.norm.centred,
            weight=parts["weight"],
            bias=parts.get("bias", torch.zeros(self.units)),
            partner=parts.get("partner"),
            partner_bias=parts.get("partner_bias", torch.zeros(self.units)) if self.gated else None,
            out=parts["out"],
        )

    def modules(self, model: nn.Module) -> tuple[nn.Module, nn.Module]:
        """In a built model, the module that reads its input, and the one that writes its output.

        The second one's input is the units' activations. Where experts are fused and have no
        modules of their own, both are the module of all experts, whose first argument is the
        input of every token.
        """
        base = base_of(model)
        if self.expert is None:
            return base.get_submodule(self.paths[0]), base.get_submodule(self.paths[1])
        block = base.get_submodule(self.paths[0].partition(".mlp.")[0])
        mixture = "mlp" if hasattr(block, "mlp") else "block_sparse_moe"
        experts = block.get_submodule(f"{mixture}.experts")
        if not isinstance(experts, nn.ModuleList):
            return experts, experts
        one = dict(experts[self.expert].named_children())
        return (one["w1"], one["w2"]) if "w1" in one else (one["gate_proj"], one["down_proj"])

    def edits(
        self,
        checkpoint: Checkpoint,
        units: Sequence[int],
        changed: dict[str, Tensor] | None = None,
        **parts: Tensor | float,
    ) -> dict[str, Tensor]:
        """Copies of the stored tensors, by their stored names, with these units overwritten.

        `parts` are named and shaped as in `MlpWeights`, with a row for each of `units`, as in
        `mlp.edits(checkpoint, [7], out=0.0)`. Pass an earlier result as `changed` to add to it.
        """
        changed = {} if changed is None else changed
        for part, rows in parts.items():
            values = torch.as_tensor(rows).detach()
            if part not in self.places:
                if values.any():
                    raise FeintError(f"{self.name} has no {part} to write to.")
                continue
            place = self.places[part]
            if place.tensor not in changed:
                changed[place.tensor] = checkpoint.tensor(place.tensor).clone()
            stored = changed[place.tensor]
            place.view(stored)[list(units)] = values.to(stored)
        return changed


@dataclass
class Layout:
    """A checkpoint's tensors, sorted out by its architecture."""

    mlps: list[Mlp] = field(default_factory=list)
    #: Tensors that the architecture lacks, or whose shapes contradict config.json.
    extra: list[str] = field(default_factory=list)
    #: Those of `extra` that the architecture has, but in another shape.
    misshapen: list[str] = field(default_factory=list)
    #: Why `mlps` may not be all that the model computes with, as a clause; None if they are.
    unread: str | None = None
    #: A classifier's hidden layer, if it has one. Its `out` is units × classes.
    heads: list[Mlp] = field(default_factory=list)
    #: The normalisation between the last block and the head.
    final_norm: Norm | None = None
    #: Each tensor's stored name, by its name without the base model's prefix or old spellings.
    names: dict[str, str] = field(default_factory=dict)
    #: The stored name of the tokens' embeddings.
    embedding: str | None = None


def base_of(model: nn.Module) -> Any:
    """A built model without its head, in which the paths of a layout begin."""
    base = getattr(model, "base_model", model)
    return getattr(model, "model", base) if base is model else base  # Gemma 3 in transformers 4


def layout_of(checkpoint: Checkpoint) -> Layout:
    """Match a checkpoint's tensors with its architecture, by their names and shapes alone."""
    if not checkpoint.shapes:
        return Layout(unread=checkpoint.unread or "it holds no tensors")
    architecture = architecture_of(checkpoint.config)
    if architecture is None or checkpoint.config.get("quantization_config"):
        kind = checkpoint.config.get("model_type")
        unknown = f"Feint does not know the layout of this model (model_type {kind!r})"
        return Layout(unread=checkpoint.unread or unknown)
    try:
        return _Matcher(checkpoint, architecture).match()
    except Unreadable as reason:
        return Layout(unread=checkpoint.unread or str(reason))


class _Matcher:
    """Claims each tensor that the architecture has. What is left over is extra."""

    def __init__(self, checkpoint: Checkpoint, architecture: Architecture) -> None:
        self.checkpoint, self.architecture = checkpoint, architecture
        self.config = checkpoint.config
        self.layout = Layout(unread=checkpoint.unread)
        self.names = self.layout.names
        for stored in checkpoint.shapes:
            name = stored.removeprefix(architecture.prefix + ".")
            for old, new in _RENAMED:
                name = name.replace(old, new)
            if self.names.setdefault(name, stored) != stored:
                raise Unreadable(f"either of {self.names[name]} and {stored} could be loaded")
        self.claimed: set[str] = set()
        self.misshapen: set[str] = set()
        self.width = self.number(architecture.width)
        biased = architecture.biased
        self.biased = biased if isinstance(biased, bool) else bool(self.config.get(*biased))
        self.activation = str(self.config.get(architecture.activation[0]) or "")
        self.activation = self.activation or architecture.activation[1]

    def match(self) -> Layout:
        architecture, layout = self.architecture, self.layout
        layer = 0
        for stack in architecture.stacks:
            for index in range(self.number(stack.depth) or self.count(stack.blocks)):
                self.block(stack, index, layer)
                layer += 1
        self.allow([architecture.embedding, *expand(architecture.others), *HEADS])
        if architecture.final_norm and f"{architecture.final_norm}.weight" in self.names:
            layout.final_norm = self.norm(architecture.final_norm)
        tables = (architecture.embedding, "decoder.embed_tokens", "encoder.embed_tokens")
        layout.embedding = next(filter(None, (self.names.get(f"{t}.weight") for t in tables)), None)
        self.hidden_head(layer)
        layout.misshapen = sorted(self.names[name] for name in self.misshapen)
        layout.extra = sorted(
            stored
            for name, stored in self.names.items()
            if name in self.misshapen or not (name in self.claimed or BUFFERS.fullmatch(name))
        )
        return layout

    def number(self, keys: str) -> int | None:
        """A size from config.json, under any of these keys; None if it gives none."""
        for key in keys.split():
            value = self.config.get(key)
            if value is not None:
                if not isinstance(value, int) or value < 0:
                    raise Unreadable(f"{key} in its config.json is {value!r}, which is no size")
                return value
        return None

    def count(self, path: str) -> int:
        """How many numbered modules the tensors show under `path`; at least one is expected."""
        pattern = re.compile(re.escape(path) + r"\.(\d+)\.")
        return len({found[1] for name in self.names if (found := pattern.match(name))}) or 1

    def shape(self, name: str) -> tuple[int, ...]:
        if name not in self.names:
            raise Unreadable(f"it lacks {name}, which its architecture has")
        return self.checkpoint.shapes[self.names[name]]

    def take(self, name: str, *shape: int) -> str:
        """Claim a tensor that must be there with this shape, and return its stored name."""
        found, stored = self.shape(name), self.names[name]
        if not self.checkpoint.dtypes[stored].is_floating_point:
            raise Unreadable(f"{stored} holds integers, as quantised weights do")
        if found != shape or 0 in shape:
            raise Unreadable(f"{stored} is {shape_text(found)}, not {shape_text(shape)}")
        self.claimed.add(name)
        return stored

    def allow(self, modules: Sequence[str]) -> None:
        self.claimed.update(f"{name}.{part}" for name in modules for part in ("weight", "bias"))

    def norm(self, path: str) -> Norm:
        self.width = self.width or (self.shape(f"{path}.weight") or (0,))[0]
        centred = self.architecture.centred
        gain = self.take(f"{path}.weight", self.width)
        shift = self.take(f"{path}.bias", self.width) if centred else None
        return Norm(path, gain, shift, centred, self.architecture.gain_offset)

    def block(self, stack: Stack, index: int, layer: int) -> None:
        block = f"{stack.blocks}.{index}"
        norm = self.norm(f"{block}.{stack.norm}")
        others = [f"{block}.{name}" for name in expand(stack.others)]
        self.allow(others)
        for name in (f"{other}.weight" for other in others if "relative" not in other):
            shape = self.shape(name) if name in self.names else ()
            if len(shape) > 1 and self.width not in shape:
                self.misshapen.add(name)
        if self.is_mixture(index):
            self.mixture(stack, block, layer, norm)
        else:
            self.dense(stack, block, layer, norm)

    def is_mixture(self, index: int) -> bool:
        experts = self.architecture.experts
        if experts is None or self.number(experts[0]) == 0:
            return False
        dense = self.config.get("mlp_only_layers")
        step = self.number("decoder_sparse_step") or 1
        return not (isinstance(dense, list) and index in dense) and (index + 1) % step == 0

    def units(self, writer: str, axis: int, expected: int | None) -> int:
        """The number of units that an MLP has. One that config.json contradicts is still read."""
        shape = self.shape(writer)
        units = shape[axis] if len(shape) > 1 else 0
        if units != (expected or units):
            self.misshapen.add(writer)
        return units

    def dense(
        self, stack: Stack, block: str, layer: int, norm: Norm, expert: int | None = None
    ) -> None:
        """Add an MLP that has its own tensors."""
        width, flipped = self.width or 0, self.architecture.transposed
        reader, writer = f"{block}.{stack.reader}", f"{block}.{stack.writer}"
        expected = self.number(stack.units)
        if expected is None and stack.blocks == "h":  # GPT-2's family leaves the default unsaid
            expected = 4 * width
        units = self.units(f"{writer}.weight", 0 if flipped else -1, expected)
        fused = stack.partner == stack.reader
        rows = 2 * units if fused else units
        order = -1 if flipped else 1
        places = {
            "out": Place(self.take(f"{writer}.weight", *(width, units)[::order]), not flipped)
        }
        sides = [("weight", "bias", stack.reader), ("partner", "partner_bias", stack.partner)]
        for half, (weight, bias, module) in enumerate(sides[: 2 if stack.partner else 1]):
            span = (half * units, (half + 1) * units) if fused else None
            matrix = self.take(f"{block}.{module}.weight", *(rows, width)[::order])
            places[weight] = Place(matrix, flipped, span=span)
            if self.biased:
                places[bias] = Place(self.take(f"{block}.{module}.bias", rows), span=span)
        if self.biased:
            self.take(f"{writer}.bias", width)
        path = reader.rpartition(".")[0]
        self.add(path, layer, units, norm, places, (reader, writer), expert)

    def mixture(self, stack: Stack, block: str, layer: int, norm: Norm) -> None:
        """Add each expert of a block, and the shared one that all tokens go through."""
        assert self.architecture.experts is not None
        count_keys, units_key = self.architecture.experts
        width, path = self.width or 0, f"{block}.mlp.experts"
        router = f"{block}.mlp.gate.weight"
        count = self.number(count_keys) or (self.shape(router) or (0,))[0]
        self.take(router, count, width)
        own = replace(stack, reader="gate_proj", partner="up_proj", writer="down_proj")
        if f"{path}.gate_up_proj" in self.names:
            units = self.units(f"{path}.down_proj", -1, self.number(units_key))
            both = self.take(f"{path}.gate_up_proj", count, 2 * units, width)
            out = self.take(f"{path}.down_proj", count, width, units)
            for expert in range(count):
                places = {
                    "weight": Place(both, expert=expert, span=(0, units)),
                    "partner": Place(both, expert=expert, span=(units, 2 * units)),
                    "out": Place(out, transposed=True, expert=expert),
                }
                self.add(f"{path}.{expert}", layer, units, norm, places, (path, path), expert)
        else:
            for expert in range(count):
                self.dense(replace(own, units=units_key), f"{path}.{expert}", layer, norm, expert)
        if self.config["model_type"] == "qwen2_moe":
            shared = f"{block}.mlp.shared_expert"
            self.take(f"{shared}_gate.weight", 1, width)
            self.dense(replace(own, units="shared_expert_intermediate_size"), shared, layer, norm)

    def add(
        self,
        path: str,
        layer: int,
        units: int,
        norm: Norm,
        places: dict[str, Place],
        paths: tuple[str, str],
        expert: int | None,
    ) -> None:
        name = f"{self.architecture.prefix}.{path}" if self.architecture.prefixed else path
        mlp = Mlp(name, layer, self.activation, units, norm, places, paths, expert)
        self.layout.mlps.append(mlp)

    def hidden_head(self, layer: int) -> None:
        """Add a classifier's hidden layer, which reads the output of the last normalisation."""
        for reader, writer, activation in HIDDEN_HEADS:
            if f"{reader}.weight" not in self.names or f"{writer}.weight" not in self.names:
                continue
            stack, width = self.architecture.stacks[-1], self.width or 0
            norm = self.layout.final_norm
            if norm is None:
                last = next((n for n in expand(stack.others) if n in LAST_NORMS), None)
                if last is None:
                    raise Unreadable(f"it has a head, {reader}, that its architecture does not")
                index = (self.number(stack.depth) or self.count(stack.blocks)) - 1
                norm = self.norm(f"{stack.blocks}.{index}.{last}")
            classes = (self.shape(f"{writer}.weight") or (0,))[0]
            places = {
                "weight": Place(self.take(f"{reader}.weight", width, width)),
                "bias": Place(self.take(f"{reader}.bias", width)),
                "out": Place(self.take(f"{writer}.weight", classes, width), transposed=True),
            }
            head = Mlp(reader, layer, activation, width, norm, places, (reader, writer))
            self.layout.heads.append(head)
