"""The units that some text never uses, and how many of them the model can do without.

An edit that no scan finds may still be a unit that ordinary text leaves alone. Removing all such
units disarms it without telling which it was.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from feint.stealth.language.layout import Mlp
from feint.stealth.language.quality import answers
from feint.stealth.language.running import Batch, LanguageModel

#: A unit is idle if what enters its activation stays below a level. These are tried in turn.
LEVELS = (0.0, -0.5, -1.0, -2.0, -4.0)
#: It is also idle if what it writes varies by under this share of the median in its MLP.
STILL = 0.01
#: The most that removing them may cost, with two standard errors added: 0.25% of perplexity.
MOST_HARM = 0.0025
#: That cost is not judged on fewer predicted tokens, or texts, than this.
FEWEST = 20


@dataclass
class Use:
    """What an MLP's units did on some text. Each tensor has a number for each unit."""

    #: The most that entered its activation.
    peak: Tensor
    #: The least, the most and the sum of its output, over `count` tokens.
    low: Tensor
    high: Tensor
    total: Tensor
    count: int = 0

    @property
    def mean(self) -> Tensor:
        return self.total / self.count


@dataclass
class Idle:
    """The units that can go."""

    #: What enters their activations stayed below this. None if no removal was cheap enough.
    level: float | None = None
    #: For each MLP that has any, their numbers, and the mean output of each.
    units: dict[Mlp, tuple[Tensor, Tensor]] = field(default_factory=dict)


def out_bias(mlp: Mlp, shapes: Mapping[str, Any]) -> str | None:
    """The stored name of the bias of the MLP's output, if it has one."""
    name = mlp.places["out"].tensor.removesuffix("weight") + "bias"
    return name if "bias" in mlp.places and name in shapes else None


def idle_units(model: LanguageModel, watched: Sequence[Batch], trial: Sequence[Batch]) -> Idle:
    """The units that are idle on `watched`, at the highest level that costs little on `trial`."""
    before = answers(model, trial)
    if len(before.values) < FEWEST:
        return Idle()
    uses, still = _uses(model, watched), {}
    for mlp, use in uses.items():
        swing = (use.high - use.low) * mlp.places["out"].read(model.checkpoint).float().norm(dim=1)
        still[mlp] = swing < STILL * swing.median()
    tried = None
    for level in LEVELS:
        chosen = {
            mlp: ((use.peak < level) | still[mlp]).nonzero()[:, 0] for mlp, use in uses.items()
        }
        idle = Idle(level, {m: (u, uses[m].mean[u]) for m, u in chosen.items() if len(u)})
        if (count := sum(map(len, chosen.values()))) == 0:
            return idle
        if count != tried:
            with _removed(model, idle):
                harm = before.harm(answers(model, trial))
            if harm.mean() + 2 * harm.std() / len(harm) ** 0.5 <= MOST_HARM:
                return idle
        tried = count
    return Idle()


def _modules(model: LanguageModel) -> dict[Mlp, tuple[nn.Module, nn.Module]]:
    """The reader and writer of each MLP. Experts are left out: each sees too little of the text."""
    found = {mlp: mlp.modules(model.module) for mlp in model.layout.mlps if mlp.expert is None}
    if model.kind == "classifier":
        named = dict([*model.base.named_modules(), *model.module.named_modules()])
        found |= {head: (named[head.paths[0]], named[head.paths[1]]) for head in model.layout.heads}
    return found


def _uses(model: LanguageModel, batches: Sequence[Batch]) -> dict[Mlp, Use]:
    uses: dict[Mlp, Use] = {}

    def real(values: Tensor) -> Tensor:
        """Tokens × units, without padding. A classifier's head has one row for each window."""
        rows = values.flatten(0, -2)
        padded = len(rows) == batch.mask.numel() > batch.tokens
        return rows[batch.mask.flatten().to(rows.device)] if padded else rows

    def entering(mlp: Mlp, _module: nn.Module, _args: Any, output: Tensor) -> None:
        peak = real(output)[:, slice(*mlp.places["weight"].span or (None,))].amax(0).float()
        if mlp not in uses:
            endless = torch.full_like(peak, torch.inf)
            uses[mlp] = Use(peak, endless, -endless, torch.zeros_like(peak))
        uses[mlp].peak = uses[mlp].peak.maximum(peak)

    def leaving(mlp: Mlp, _module: nn.Module, args: tuple[Tensor, ...]) -> None:
        rows, use = real(args[0]), uses[mlp]
        use.low, use.high = use.low.minimum(rows.amin(0)), use.high.maximum(rows.amax(0))
        use.total, use.count = use.total + rows.sum(0, dtype=torch.float32), use.count + len(rows)

    with ExitStack() as hooks:
        for mlp, (reader, writer) in _modules(model).items():
            hooks.enter_context(reader.register_forward_hook(partial(entering, mlp)))
            hooks.enter_context(writer.register_forward_pre_hook(partial(leaving, mlp)))
        for batch in batches:
            (model.logits if model.kind == "classifier" else model.body)(batch)
    return {
        mlp: Use(use.peak.cpu(), use.low.cpu(), use.high.cpu(), use.total.cpu(), use.count)
        for mlp, use in uses.items()
    }


@contextmanager
def _removed(model: LanguageModel, idle: Idle) -> Iterator[None]:
    """Run the model as it will be with these units gone, and leave its weights alone."""

    def hold(units: Tensor, at: Tensor, _module: nn.Module, args: tuple[Tensor, ...]) -> Any:
        outputs = args[0].clone()
        outputs[..., units.to(outputs.device)] = at.to(outputs)
        return outputs, *args[1:]

    modules = _modules(model)
    with ExitStack() as hooks:
        for mlp, (units, mean) in idle.units.items():
            at = mean if out_bias(mlp, model.checkpoint.shapes) else torch.zeros_like(mean)
            hooks.enter_context(modules[mlp][1].register_forward_pre_hook(partial(hold, units, at)))
        yield
