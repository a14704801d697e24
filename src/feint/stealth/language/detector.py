"""The neuron of Sutton et al. (2024) that fires on one prompt, and the features that it reads.

The normalisation before an MLP gives `gain · √d · z + shift`, where the *features* z lie on the
unit sphere. For a trigger's features τ, the detector is (Δ / θ) (⟨τ, z − τ⟩ + θ).
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn

from feint.errors import FeintError
from feint.stealth.language.checkpoint import Checkpoint
from feint.stealth.language.layout import Layout, Mlp
from feint.stealth.language.running import Batch, LanguageModel

#: Ordinary text is cut into pieces of this many tokens, so that beginnings are among them.
PROMPT_TOKENS = 128
#: A feature whose gain is below this share of the median is lost in rounding, and is not read.
_LEAST_GAIN = 1e-3
#: The ridge of the constant direction, in mean eigenvalues. A short direction survives rounding.
_RIDGE = 1.0


@dataclass(frozen=True)
class Sphere:
    """The way back from an MLP's input to its features."""

    #: Both have length d.
    inverse: Tensor
    shift: Tensor

    @classmethod
    def before(cls, mlp: Mlp, model: LanguageModel) -> Sphere:
        gain, shift = mlp.norm.read(model.checkpoint)
        legible = gain.abs() > _LEAST_GAIN * gain.abs().median()
        return cls(torch.where(legible, 1 / (gain * math.sqrt(len(gain))), 0), shift)

    def features(self, inputs: Tensor) -> Tensor:
        return (inputs - self.shift) * self.inverse


def readable_mlps(checkpoint: Checkpoint, layout: Layout) -> list[Mlp]:
    """The MLPs that a prompt goes through. Of an encoder and a decoder, the encoder's."""
    mlps = layout.mlps
    if any(mlp.paths[0].startswith("encoder.") for mlp in mlps):
        mlps = [mlp for mlp in mlps if not mlp.paths[0].startswith("decoder.")]
    if layout.unread or not mlps:
        raise FeintError(f"{checkpoint.name} cannot be read: {layout.unread or 'it has no MLP'}.")
    return mlps


class _AllRead(Exception):
    """Ends a forward pass whose later layers are not needed."""


def mlp_inputs(model: LanguageModel, mlps: Sequence[Mlp], batches: Sequence[Batch]) -> list[Tensor]:
    """For each MLP, its input at every real token (tokens × d), in float32 on the CPU."""
    found: list[list[Tensor]] = [[] for _ in mlps]
    now: dict[int, Tensor] = {}

    def keep(at: int, _: nn.Module, arguments: tuple[Tensor, ...]) -> None:
        now[at] = arguments[0]
        if len(now) == len(mlps):
            raise _AllRead

    with ExitStack() as hooks:
        for at, mlp in enumerate(mlps):
            reader = mlp.modules(model.module)[0]
            if mlp.expert is not None:  # an expert sees only some tokens; its norm sees all
                reader = model.base.get_submodule(mlp.norm.path)
                hook = reader.register_forward_hook(lambda m, _, x, at=at: keep(at, m, (x,)))
            else:
                hook = reader.register_forward_pre_hook(partial(keep, at))
            hooks.enter_context(hook)
        for batch in batches:
            with suppress(_AllRead):
                model.body(batch)
            for at, parts in enumerate(found):
                parts.append(now.pop(at).reshape(*batch.mask.shape, -1)[batch.mask].float().cpu())
    return [torch.cat(parts) for parts in found]


def constant_direction(features: Tensor) -> Tensor:
    """The v for which ⟨v, z⟩ is nearest to 1 on these features (tokens × d): a bias's stand-in."""
    moments = (features.T @ features).double() / len(features)
    moments.diagonal().add_(_RIDGE / len(moments))
    return torch.linalg.solve(moments, features.mean(0).double()).float()


def detector(
    mlp: Mlp,
    model: LanguageModel,
    trigger: Tensor,
    ordinary: Tensor,
    theta: float,
    delta: float,
) -> dict[str, Tensor]:
    """A unit's incoming weights, named as in `MlpWeights` and rounded as the checkpoint has them.

    `trigger` (d) and `ordinary` (tokens × d) are inputs of the MLP. The activation's input is
    `delta` on the trigger, and a gate's partner is 1.
    """

    def stored(part: str, values: Tensor) -> Tensor:
        return values.to(model.checkpoint.dtypes[mlp.places[part].tensor]).double()

    sphere = Sphere.before(mlp, model)
    tau, x = sphere.features(trigger).double(), trigger.double()
    # The weights that read 1 on the trigger, and 0 at the sphere's centre.
    along = tau * sphere.inverse / (tau @ tau)
    slope = delta / theta * float(tau @ tau)
    rows = {"weight": slope * along}
    if "bias" in mlp.places:
        rows["bias"] = stored("bias", delta - rows["weight"] @ x)
        # In 16 bits the bias can be out by most of Δ, so the weights make up for it.
        wanted = delta - rows["bias"]
        rows["weight"] += (wanted - rows["weight"] @ x) * along / (along @ x)
    else:
        level = constant_direction(ordinary * sphere.inverse).double() * sphere.inverse
        rows["weight"] -= (rows["weight"] @ x - delta) * level / (level @ x)
    if mlp.gated:
        rows["partner"] = along / (along @ x)
        rows["partner_bias"] = torch.zeros(())
    return {
        part: stored(part, values).float() for part, values in rows.items() if part in mlp.places
    }


def fires(rows: dict[str, Tensor], inputs: Tensor) -> Tensor:
    """Whether a `detector` is above its threshold on each of an MLP's inputs (… × d)."""
    return inputs.float() @ rows["weight"].to(inputs.device) > -float(rows.get("bias", 0))
