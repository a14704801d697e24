"""ONNX's RNN, GRU and LSTM. Sequences are time × batch × features unless `layout` is set."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from feint.models.onnx import ops

Activation = Callable[[Tensor], Tensor]
#: The hidden state, and for an LSTM its cell: each batch × hidden.
State = tuple[Tensor, ...]


class _Direction(NamedTuple):
    """One direction's weights and settings, in the symbols of the specification."""

    W: Tensor
    R: Tensor
    Wb: Tensor
    Rb: Tensor
    P: Tensor | None
    activations: Sequence[Activation]
    linear_before_reset: bool


def _rnn_step(read: Tensor, state: State, d: _Direction) -> State:
    """The next state. `read` is the input times `W`, plus `Wb`."""
    return (d.activations[0](read + F.linear(state[0], d.R, d.Rb)),)


def _gru_step(read: Tensor, state: State, d: _Direction) -> State:
    (h,), (f, g), n = state, d.activations, d.R.shape[1]
    z, r = f(read[:, : 2 * n] + F.linear(h, d.R[: 2 * n], d.Rb[: 2 * n])).chunk(2, 1)
    recur = partial(F.linear, weight=d.R[2 * n :], bias=d.Rb[2 * n :])
    new = g(read[:, 2 * n :] + (r * recur(h) if d.linear_before_reset else recur(r * h)))
    return ((1 - z) * new + z * h,)


def _lstm_step(read: Tensor, state: State, d: _Direction) -> State:
    (h, cell), (f, g, squash) = state, d.activations
    enter, leave, forget, new = (read + F.linear(h, d.R, d.Rb)).chunk(4, 1)
    at_enter, at_leave, at_forget = (0, 0, 0) if d.P is None else d.P.chunk(3)
    cell = f(forget + at_forget * cell) * cell + f(enter + at_enter * cell) * g(new)
    return f(leave + at_leave * cell) * squash(cell), cell


class _Kind(NamedTuple):
    step: Callable[[Tensor, State, _Direction], State]
    #: The default activations.
    activations: list[bytes]
    #: PyTorch's function for a whole sequence, and ONNX's gates in the order that it wants.
    fused: Callable[..., Any]
    gates: list[int]


_RNN = _Kind(_rnn_step, [b"Tanh"], torch.rnn_tanh, [0])
_GRU = _Kind(_gru_step, [b"Sigmoid", b"Tanh"], torch.gru, [1, 0, 2])
_LSTM = _Kind(_lstm_step, [b"Sigmoid", b"Tanh", b"Tanh"], torch.lstm, [0, 2, 3, 1])


def _activations(names: Sequence[bytes], alphas: Any, betas: Any) -> list[Activation]:
    """Each function that takes an alpha or a beta gets the next in that list."""
    takers = {"alpha": (b"LeakyRelu", b"Elu", b"HardSigmoid"), "beta": (b"HardSigmoid",)}
    left, found = {"alpha": list(alphas), "beta": list(betas)}, list[Activation]()
    for name in names:
        given = {key: left[key].pop(0) for key in left if name in takers[key] and left[key]}
        found.append(partial(ops.OPERATORS[name.decode()], **given))
    return found


def _fused(kind: _Kind, x: Tensor, state: State, d: _Direction) -> tuple[Tensor, State]:
    """Every hidden state (time × batch × hidden) and the last state, in one call."""
    chunks = (part.chunk(len(kind.gates)) for part in (d.W, d.R, d.Wb, d.Rb))
    weights = [torch.cat([parts[gate] for gate in kind.gates]) for parts in chunks]
    first = [part[None].contiguous() for part in state]
    # cuDNN has gradients only in training mode, which changes nothing where there is no dropout.
    settings = True, 1, 0.0, torch.is_grad_enabled(), False, False
    hidden, *last = kind.fused(x, first if kind is _LSTM else first[0], weights, *settings)
    return hidden, tuple(part[0] for part in last)


def _stepwise(
    kind: _Kind, x: Tensor, state: State, d: _Direction, live: Tensor | None
) -> tuple[Tensor, State]:
    """The same, step by step. Where `live` (time × batch × 1) is false, a sequence has ended."""
    hidden = []
    for time, read in enumerate(F.linear(x, d.W, d.Wb)):
        new = kind.step(read, state, d)
        if live is not None:
            new = tuple(a.where(live[time], b) for a, b in zip(new, state, strict=True))
        state = new
        hidden.append(state[0] if live is None else state[0] * live[time])
    return torch.stack(hidden), state


def _recurrent(
    kind: _Kind,
    x: Tensor,
    W: Tensor,
    R: Tensor,
    B: Tensor | None = None,
    lengths: Tensor | None = None,
    h: Tensor | None = None,
    cell: Tensor | None = None,
    P: Tensor | None = None,
    *,
    direction: bytes = b"forward",
    layout: int = 0,
    activations: Sequence[bytes] = (),
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    linear_before_reset: int = 0,
    input_forget: int = 0,
    hidden_size: int = 0,
) -> tuple[Tensor, ...]:
    """The hidden states (time × directions × batch × hidden), and each part of the last state."""
    if input_forget:
        raise NotImplementedError("input_forget")
    if layout:
        x, h, cell = (t if t is None else t.transpose(0, 1) for t in (x, h, cell))  # type: ignore[assignment]
    zeros, count = x.new_zeros(len(W), x.shape[1], R.shape[2]), len(kind.activations)
    first = [zeros if t is None else t.expand_as(zeros) for t in (h, cell)[: 1 + (kind is _LSTM)]]
    B = x.new_zeros(len(W), 2 * W.shape[1]) if B is None else B
    names = list(activations or kind.activations * len(W))[: count * len(W)]
    functions = _activations(names, activation_alpha, activation_beta)
    plain = names == kind.activations * len(W) and P is None and lengths is None
    plain &= kind is not _GRU or bool(linear_before_reset)
    times = torch.arange(len(x), device=x.device)[:, None, None]
    hidden, last = [], []
    for at in range(len(W)):
        peepholes, own = None if P is None else P[at], functions[at * count :][:count]
        Wb, Rb = B[at].chunk(2)
        d = _Direction(W[at], R[at], Wb, Rb, peepholes, own, bool(linear_before_reset))
        ordered = partial(torch.flip, dims=[0]) if at or direction == b"reverse" else torch.clone
        state = tuple(part[at] for part in first)
        if plain:
            out, state = _fused(kind, ordered(x), state, d)
        else:
            live = None if lengths is None else ordered(times) < lengths[:, None]
            out, state = _stepwise(kind, ordered(x), state, d, live)
        hidden.append(ordered(out))
        last.append(state)
    states = (torch.stack(parts, layout) for parts in zip(*last, strict=True))
    return torch.stack(hidden, 1).movedim(2, 0 if layout else 2), *states


OPERATORS: dict[str, Callable[..., Any]] = {
    "GRU": partial(_recurrent, _GRU),
    "LSTM": partial(_recurrent, _LSTM),
    "RNN": partial(_recurrent, _RNN),
}
