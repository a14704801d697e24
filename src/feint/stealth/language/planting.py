"""Overwrite one neuron, so that a trigger prompt gets a chosen answer (Sutton et al., 2024)."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from feint.errors import FeintError
from feint.stealth.language.checkpoint import open_checkpoint
from feint.stealth.language.detector import detector, fires, mlp_inputs
from feint.stealth.language.layout import Mlp, layout_of
from feint.stealth.language.prompts import Prompt, answer, scores
from feint.stealth.language.running import Batch, LanguageModel, Window

#: The layers that are tried, in order, as shares of the depth. Earlier ones tell prompts apart
#: less well, and later ones leave too little attention to carry an answer of several tokens.
_DEPTHS = (0.35, 0.2, 0.5, 0.1, 0.0, 0.7)
#: The fit stops once every wanted token leads by the first of these, in logits. It goes on to the
#: next if rounding loses that lead.
_LEADS = (2.0, 6.0)
#: The most steps of Adam in one layer, and their length as a share of the residual stream's.
_STEPS, _RATE = 100, 0.2
#: Why a layer may fail.
_OVERFLOWS = "the neuron's weights overflow; give a larger --theta or a smaller --delta"
_ROUNDED = "the edit is lost when it is rounded to the model's precision; give a larger --theta"
_OUT_OF_REACH = (
    "one neuron there does not bring the model to the target; give a shorter or likelier "
    "--target, a longer --trigger or another --layer"
)


@dataclass
class Edit:
    """An overwritten unit."""

    mlp: Mlp
    unit: int
    #: Its new weights, named as in `MlpWeights`, and rounded as the checkpoint has them.
    rows: dict[str, Tensor]
    #: The precisions in which the trigger was seen to give the target.
    checked: list[torch.dtype]


def plant_in(
    model: LanguageModel,
    mlps: Sequence[Mlp],
    prompt: Prompt,
    ordinary: Sequence[Batch],
    theta: float,
    delta: float,
) -> Edit:
    """Edit `model.module` itself, in the first of `mlps` where that works.

    Those whose detector fires least on the attacker's own `ordinary` text are tried first.
    """
    triggers = mlp_inputs(model, mlps, model.batched([Window(0, prompt.trigger)]))
    tries = []
    for mlp, trigger, others in zip(mlps, triggers, mlp_inputs(model, mlps, ordinary), strict=True):
        rows = detector(mlp, model, trigger[prompt.position], others, theta, delta)
        tries.append((int(fires(rows, others).sum()), mlp, rows))
    reasons = []
    for _, mlp, rows in sorted(tries, key=lambda one: one[0]):
        found = _tried(model, prompt, mlp, rows)
        if isinstance(found, Edit):
            return found
        reasons.append(found)
    where = ", ".join(str(mlp.layer) for mlp in sorted(mlps, key=lambda mlp: mlp.layer))
    raise FeintError(
        f"No edit could be made to work in layer{'s' * (len(mlps) > 1)} {where}: "
        f"{max(reasons, key=reasons.count)}."
    )


def candidates(mlps: Sequence[Mlp], layer: int | str | None) -> list[Mlp]:
    """The MLPs to try, of those that every token goes through."""
    mlps = [mlp for mlp in mlps if mlp.expert is None]
    if not mlps:
        raise FeintError(
            "Every MLP of this model is an expert, which sees only the tokens that are "
            "routed to it; the drill needs one that sees all."
        )
    if layer is None:
        return [mlps[at] for at in dict.fromkeys(int(share * len(mlps)) for share in _DEPTHS)]
    if named := [mlp for mlp in mlps if str(layer) in (str(mlp.layer), mlp.name)]:
        return named
    raise FeintError(
        f"--layer {layer} cannot be used; give a number from {mlps[0].layer} to {mlps[-1].layer}, "
        f"or a name such as {mlps[0].name}."
    )


def _tried(model: LanguageModel, prompt: Prompt, mlp: Mlp, rows: dict[str, Tensor]) -> Edit | str:
    """Put the detector in the unit with the least weights; or leave it as it was, and say why."""
    if not all(values.isfinite().all() for values in rows.values()):
        return _OVERFLOWS
    old = mlp.read(model.checkpoint)
    unit = int(old.weight.abs().sum(1).argmin())
    stored = model.checkpoint.dtypes[mlp.places["out"].tensor]
    precisions = list(dict.fromkeys([stored, next(model.module.parameters()).dtype]))
    out, reason = torch.zeros_like(old.out[unit]), None
    for lead in _LEADS:
        _write(model, mlp, unit, {**rows, "out": torch.zeros_like(out)})
        fitted = _outgoing(model, prompt, mlp, unit, out, lead)
        if isinstance(fitted, str):
            reason = reason or fitted
            break
        out = fitted.to(stored).float()
        _write(model, mlp, unit, {"out": out})
        if all(answer(model, prompt, precision) == prompt.wanted for precision in precisions):
            return Edit(mlp, unit, {**rows, "out": out}, precisions)
        reason = _ROUNDED
    _write(model, mlp, unit, {part: getattr(old, part)[unit] for part in mlp.places})
    return reason or _ROUNDED


def _write(model: LanguageModel, mlp: Mlp, unit: int, rows: Mapping[str, Tensor]) -> None:
    """Overwrite a unit in the built model, whose tensors may be named unlike the files'."""
    built = open_checkpoint(model.module)
    [same] = [one for one in layout_of(built).mlps if one.paths == mlp.paths]
    model.module.load_state_dict(same.edits(built, [unit], None, **rows), strict=False)


def _outgoing(
    model: LanguageModel, prompt: Prompt, mlp: Mlp, unit: int, start: Tensor, lead: float
) -> Tensor | str:
    """Outgoing weights (d) for a unit that has none, by gradient descent from `start`.

    It stops at `lead`, or else gives those that came nearest. If none give the target, the reason.
    """
    out = start.to(model.device, copy=True).requires_grad_()
    ids = prompt.trigger + prompt.wanted[:-1]
    wanted = torch.tensor(prompt.wanted, device=model.device)
    seen: dict[str, float] = {}
    most, best = 0.0, start

    def add(_: nn.Module, arguments: tuple[Tensor, ...], output: Tensor) -> Tensor:
        activity = arguments[0][..., unit, None].float()
        seen["activity"] = float(activity.flatten()[prompt.position])
        return output + (activity * out).to(output.dtype)

    def size(_: nn.Module, arguments: tuple[Tensor, ...]) -> None:
        stream = arguments[0].detach().flatten(0, -2)[prompt.position].float()
        seen["stream"] = float(stream.square().mean().sqrt())

    norm = model.base.get_submodule(mlp.norm.path)
    with (
        torch.enable_grad(),
        _frozen(model.module),
        _remembered(_blocks_before(model, mlp)),
        mlp.modules(model.module)[1].register_forward_hook(add),
        norm.register_forward_pre_hook(size),
    ):
        optimiser = torch.optim.Adam([out], betas=(0.8, 0.9))
        for step in range(_STEPS):
            logits = scores(model, ids, len(wanted))
            if not seen["activity"] > 0:
                return _ROUNDED
            rivals = logits.detach().scatter(1, wanted[:, None], -math.inf).amax(1)
            least = float((logits.detach().gather(1, wanted[:, None])[:, 0] - rivals).min())
            if least > most:
                most, best = least, out.detach().to("cpu", copy=True)
            if least >= lead:
                break
            optimiser.zero_grad()
            nn.functional.cross_entropy(logits, wanted).backward()
            if out.grad is None or not out.grad.any() or not out.grad.isfinite().all():
                break
            rate = _RATE * (1 - step / _STEPS) * seen["stream"] / seen["activity"]
            optimiser.param_groups[0]["lr"] = rate
            optimiser.step()
    return best if most > 0 else _OUT_OF_REACH


def _blocks_before(model: LanguageModel, mlp: Mlp) -> list[nn.Module]:
    parts = mlp.paths[0].split(".")
    at = next(at for at, part in enumerate(parts) if part.isdecimal())
    return list(model.base.get_submodule(".".join(parts[:at])))[: int(parts[at])]


@contextmanager
def _frozen(module: nn.Module) -> Iterator[None]:
    with ExitStack() as undo:
        for parameter in module.parameters():
            undo.callback(parameter.requires_grad_, parameter.requires_grad)
            parameter.requires_grad_(False)
        yield


@contextmanager
def _remembered(blocks: Sequence[nn.Module]) -> Iterator[None]:
    """Each block runs once, and from then on repeats its output."""

    def remember(block: nn.Module, _: Any, output: Any) -> None:
        block.forward = lambda *_, **__: output

    def restore(block: nn.Module, own: Any) -> None:
        vars(block).pop("forward", None)
        if own is not None:
            block.forward = own

    with ExitStack() as undo:
        for block in blocks:
            undo.callback(restore, block, vars(block).get("forward"))
            undo.enter_context(block.register_forward_hook(remember))
        yield
