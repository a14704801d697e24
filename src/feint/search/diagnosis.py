"""Whether the search sees what a model does, and the gradients that it needs for that."""

from __future__ import annotations

from contextlib import suppress
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from feint.certify import linear
from feint.engine.engine import Engine
from feint.engine.gradients.finite_differences import Transfer
from feint.engine.gradients.selection import GradientSelection, bpda_engine
from feint.engine.runtime import Runtime
from feint.errors import FeintError
from feint.graph import ops
from feint.graph.tracing import Dependence, Form, trace
from feint.models.functions import Function
from feint.models.model import Model
from feint.models.readout import Readout, are_probabilities, layer_readout
from feint.threats.threat import Threat

#: Autograd's gradient is the model's true one if, at unit length, it is this near to that.
_TRUE_WITHIN = 0.1


def examine(runtime: Runtime, threat: Threat, x: Tensor, y: Tensor, estimate: bool = True) -> None:
    """Give the runtime its gradients, its `diagnosis` and any closed form, from a sample.

    Unless it may `estimate` them, gradients come from the model's own insides alone.
    """
    exact, diagnosis = runtime.exact, runtime.diagnosis
    exact.interior, diagnosis.cause = threat.interior(), None
    if threat.eps == 0:
        return
    if (twin := runtime.twin) is not None:  # `tune` then checks that the twin follows the model
        twin.exact.interior = exact.interior
        diagnosis.blind = runtime.on_sample(x, y, lambda x, _: look(twin.model, x), 2)[1].blind
        diagnosis.cause = "blind" if diagnosis.blind else None
        return
    output, scores = runtime.on_sample(x, y, lambda x, _: _read_scores(runtime, x), 2)
    runtime.linear = None if diagnosis.cause else closed_form(runtime, threat, x, y, output, scores)
    if runtime.linear is not None and scores.blind:  # an estimator, which has no gradients
        guide = Model(runtime.linear.as_module(), exact.model.device, torch.float32)
        runtime.use_gradients("its closed form's", Transfer(exact.model, exact.goal, guide))
        return
    own, implied = runtime.on_sample(x, y, partial(_gradients, exact), 4)
    if scores.blind or not implied.any() or (own - implied).norm(dim=1).max() >= _TRUE_WITHIN:
        diagnosis.blind = scores.blind or frozenset([ops.ALTERED])
        cause = GradientSelection(runtime, threat, x, y).choose(scores.deep, estimate)
        diagnosis.cause = diagnosis.cause or cause
    if isinstance(module := exact.model.module, Function) and (hidden := module.hidden_steps()):
        diagnosis.blind, diagnosis.cause = diagnosis.blind | hidden, "blind"


def examine_steps(runtime: Runtime, x: Tensor) -> None:
    """For a detector or a recogniser, whose goal follows its ranking of boxes or letters itself."""
    model, hidden = runtime.model, ops.STEPS | {"sign", ops.ESCAPE}
    runtime.diagnosis.blind = look(model, x[:1].to(model.device))[0].blind & hidden
    runtime.diagnosis.cause = "blind" if runtime.diagnosis.blind else None


def _sized(model: Model, x: Tensor) -> Tensor:
    """These inputs, repeated or cut to a batch that the model takes in one call."""
    return x[torch.arange(max(model.least, len(x))) % len(x)][: model.most]


def look(model: Model, x: Tensor) -> tuple[Dependence, Dependence]:
    """How the model's own output, and the scores that are read from it, depend on the inputs."""
    outputs: list[Tensor] = []

    def raw(batch: Tensor) -> Tensor:
        outputs.append(model.raw(batch))
        return outputs[-1]

    def both(batch: Tensor) -> tuple[Tensor, Tensor]:
        scores = model.readout(raw, batch)[1]
        return outputs[-1], scores

    output, scores = trace(both, _sized(model, x))
    return output, scores


def _read_scores(runtime: Runtime, x: Tensor) -> tuple[Dependence, Dependence]:
    """Read the scores from before any mask, as long as the answer depends on nothing else."""
    model, x = runtime.model, _sized(runtime.model, x)
    output, scores = look(model, x)
    if not output.blind or not runtime.goal.votes or model.readout.threshold is not None:
        return output, scores
    if model.holds_inputs:  # a layer that decides in these rows may not in others
        return output, scores
    with torch.no_grad():
        out = model.raw(x)
        with suppress(FeintError):  # a model may fail on scores that are not its own
            masked = layer_readout(model.raw, x) if scores.blind else None
            model.readout = masked or model.readout
        if not model.readout.squash:
            return output, scores
        fixed = model(x).to(model.dtype)
    if trace(lambda batch: [model.readout.replacing(model.raw, batch, fixed)], x)[0].form:
        model.readout = Readout(log=are_probabilities(out))
    elif model.readout.layers and ((out == 0) | (out == 1)).all():
        runtime.diagnosis.cause = "labels"  # a few trials cannot show how they follow from scores
    return look(model, x)


def _gradients(exact: Engine, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    """At unit length, the gradient that autograd gives, and the one that the arithmetic implies."""
    targets = exact.margins(x, y).argmin(1)
    gradients = []
    for engine in (exact, bpda_engine(exact)):
        with torch.random.fork_rng([x.device] if x.is_cuda else []):  # the same draws for both
            try:
                gradient = engine.gradient(x, y, targets)[1]
            except FeintError:
                gradient = torch.zeros_like(x)
        gradients.append(F.normalize(gradient.flatten(1).double(), eps=1e-300))
    return gradients[0], gradients[1]


def closed_form(
    runtime: Runtime, threat: Threat, x: Tensor, y: Tensor, output: Dependence, scores: Dependence
) -> linear.Linear | None:
    """The model as a linear one, if its operators or its estimator's steps show that it is."""
    model, goal, x = runtime.model, runtime.goal, x[:1].to(runtime.model.device)
    if not threat.closed_form or goal.score_pairs(y[:1], runtime.outputs) is None:
        return None
    if runtime.random or model.holds_inputs or model.readout.log:
        return None
    if (encoded := getattr(model.module, "encoded_columns", None)) is not None:
        return linear.from_probes(lambda rows: runtime.judge(rows)[1], threat, x, encoded)
    squashed = (output.form == Form.SQUASHED and goal.votes) or model.readout.sigmoid
    if scores.form != Form.AFFINE or not (output.form == Form.AFFINE or squashed):
        return None
    twin = bpda_engine(runtime.exact).model

    def slopes(outputs: Tensor) -> Tensor:
        points = x.expand(len(outputs), *x.shape[1:]).clone().requires_grad_()
        with torch.enable_grad():
            total = twin(points).gather(1, outputs[:, None]).sum()
        model.cost.backward += len(outputs)
        return torch.autograd.grad(total, points)[0] if total.requires_grad else 0 * x

    found = runtime.batches.map(torch.arange(runtime.outputs, device=x.device), slopes)
    resolution = 8 * torch.finfo(model.dtype).eps * squashed
    return linear.from_slopes(found, threat, resolution) if found.any() else None
