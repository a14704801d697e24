"""VOneBlock: a fixed front end modelled on the primate visual cortex.

Dapello et al., "Simulating a primary visual cortex at the front of CNNs improves robustness to
image perturbations", 2020. The counts of cells are those of the studies that it draws on.
"""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from feint import parsing
from feint.defences.losses import evaluating
from feint.defences.remedies import replaced
from feint.errors import FeintError

#: Preferred orientations in degrees, and spatial frequencies in cycles a degree, as the edges of
#: bins and the cells in each (De Valois et al., 1982).
_ORIENTATIONS = (-22.5, 22.5, 67.5, 112.5, 157.5), (66, 49, 77, 54)
_FREQUENCIES = (0.5, 0.7, 1.0, 1.4, 2.0, 2.8, 4.0, 5.6), (4, 4, 8, 25, 33, 26, 28)
#: Cells by the envelope's width and length in wavelengths, from 0.1 to 1 in four logarithmic bins
#: (Ringach, 2002). Width goes with frequency by this correlation.
_ENVELOPES, _CORRELATION = ((2, 0, 1, 0), (8, 9, 4, 1), (1, 2, 19, 17), (0, 0, 1, 7)), 0.75
#: In cycles a pixel. Finer filters would alias.
_MAX_FREQUENCY = 0.4
#: From a filter's response to an activation; and from that to spikes, with those at rest.
_GAIN, _SPIKES, _AT_REST = 25.0, 0.35, 0.07


def _from_bins(edges: Sequence[float], counts: Sequence[int], shares: Tensor) -> Tensor:
    """The values at these quantiles of a histogram."""
    return torch.tensor(np.interp(shares, np.cumsum([0, *counts]) / sum(counts), edges))


def _gabors(count: int, per_degree: float, side: int, generator: torch.Generator) -> Tensor:
    """Pairs of filters a quarter of a wave apart, as 2 × count × side × side."""
    first, second = torch.randn(2, count, generator=generator, dtype=torch.float64)
    tied = torch.special.ndtr(_CORRELATION * first + math.sqrt(1 - _CORRELATION**2) * second)
    turn, phase, extent = torch.rand(3, count, generator=generator, dtype=torch.float64)
    angle = _from_bins(*_ORIENTATIONS, turn).deg2rad()
    log_edges, cells = np.log(_FREQUENCIES[0]).tolist(), _FREQUENCIES[1]
    frequency = _from_bins(log_edges, cells, torch.special.ndtr(first)).exp()
    frequency = (frequency / per_degree).clamp(max=_MAX_FREQUENCY)
    edges = np.linspace(-1, 0, 5).tolist()
    width = _from_bins(edges, [sum(row) for row in _ENVELOPES], tied)
    lengths = torch.stack([_from_bins(edges, row, extent) for row in _ENVELOPES])
    length = lengths[((width + 1) * 4).long().clamp(max=3), torch.arange(count)]
    each = angle, frequency, 2 * math.pi * phase, 10**width / frequency, 10**length / frequency
    angle, frequency, phase, across, along = (value.view(-1, 1, 1) for value in each)
    x = torch.arange(side) - side // 2
    u, v = x * angle.cos() + x[:, None] * angle.sin(), x[:, None] * angle.cos() - x * angle.sin()
    envelope = (-((u / across) ** 2 + (v / along) ** 2) / 2).exp() / (2 * math.pi * across * along)
    wave = 2 * math.pi * frequency * u + phase
    return torch.stack([envelope * wave.cos(), -envelope * wave.sin()]).float()


class VOneBlock(nn.Module):
    """A Gabor bank, simple and complex cells, and Poisson-like noise, with nothing to train.

    Args:
        channels: Of the pictures. Each filter reads one of them.
        size: Their side in pixels, which stands for 8° of vision at 224 and at least 2°.
        cells: Half are simple, `relu(f)`, and half complex, `√((f² + g²) / 2)`. By default 512 from
            128 pixels up, and otherwise 64.
        stride: By default 4 from 128 pixels up, and otherwise 2.
        noise: Whether each response gets noise whose variance is its mean, in evaluation too.
        input_range: The values of black and white. They become −1 and 1, for which the cells' gain
            and noise were fitted.
    """

    filters: Tensor
    #: The values of black and of white, as 2 × channels × 1 × 1.
    ends: Tensor

    def __init__(
        self,
        channels: int = 3,
        size: int = 224,
        cells: int | None = None,
        stride: int | tuple[int, ...] | None = None,
        noise: bool = True,
        seed: int = 0,
        input_range: tuple[float, float] = (0.0, 1.0),
    ) -> None:
        super().__init__()
        large, generator = size >= 128, torch.Generator().manual_seed(seed)
        self.cells = parsing.whole("cells", cells or (512 if large else 64), 2)
        self.stride, self.noise = stride or (4 if large else 2), noise
        side = min(25, size // 5 * 2 + 1)
        even, odd = _gabors(self.cells, size / max(2, size / 28), side, generator)
        colours = F.one_hot(torch.randint(channels, (self.cells,), generator=generator), channels)
        bank = torch.stack([even, odd])[:, :, None] * colours[:, :, None, None]
        self.register_buffer("filters", torch.cat([bank[0], bank[1, self.cells // 2 :]]))
        ends = torch.tensor(parsing.value_range(input_range), dtype=torch.float32)
        self.register_buffer("ends", ends.view(2, 1, 1, 1).repeat(1, channels, 1, 1))
        #: Whether `fit_range` may still set the ends: not once trained weights depend on them.
        self.fresh = False
        #: Left, right, top and bottom. Negative amounts crop.
        self.padding: tuple[int, ...] = (side // 2,) * 4

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        if f"{prefix}filters" in state:  # weights saved without ends read their inputs as they are
            same = self.ends.new_tensor([-1, 1]).view(2, 1, 1, 1).expand_as(self.ends)
            state.setdefault(f"{prefix}ends", same)
            self.fresh = False
        super()._load_from_state_dict(state, prefix, *rest)

    def forward(self, x: Tensor) -> Tensor:
        black, white = self.ends.unbind()
        x = (x - (black + white) / 2) * (2 / (white - black))
        responses = F.conv2d(F.pad(x, self.padding), self.filters, stride=self.stride)
        simple, even, odd = responses.tensor_split([self.cells // 2, self.cells], 1)
        energy = ((even.square() + odd.square()) / 2 + 1e-8).sqrt()
        out = _GAIN * torch.cat([F.relu(simple), energy], 1)
        if self.noise:
            out = F.relu(out + torch.randn_like(out) * (out * _SPIKES + _AT_REST).sqrt() / _SPIKES)
        return out


def fit_range(
    model: nn.Module, call: Callable[[Tensor], Any], like: Tensor, bounds: tuple[float, float]
) -> None:
    """Tell a new block of `model` what black and white are, after any normalisation before it.

    `call` runs the model on a batch such as `like`, whose values lie within `bounds`.
    """

    def read(block: VOneBlock, inputs: tuple[Tensor, ...]) -> None:
        ends = torch.stack(inputs[0].transpose(0, 1).flatten(1).aminmax(dim=1))
        if ends.isfinite().all() and (ends[0] < ends[1]).all():
            block.ends.copy_(ends.view_as(block.ends))

    for block in model.modules():
        if isinstance(block, VOneBlock) and block.fresh:
            halves = torch.full_like(like, bounds[0])
            halves.chunk(2, like.shape.index(max(like.shape[1:]), 1))[1].fill_(bounds[1])
            with block.register_forward_pre_hook(read), evaluating(model), torch.no_grad():
                call(halves)


def with_vone(
    model: nn.Module, size: int, noise: bool = True, seed: int = 0,
    input_range: tuple[float, float] = (0.0, 1.0),
) -> nn.Module:  # fmt: skip
    """A copy whose first convolution is a `VOneBlock` and a 1 × 1 one, with the same output shape.

    It needs training. `size` is the side of the pictures, and `input_range` their range before any
    normalisation inside the model.
    """
    model = copy.deepcopy(model)
    found = [(name, part) for name, part in model.named_modules() if isinstance(part, nn.Conv2d)]
    if not found:
        raise FeintError("VOneBlock takes the place of a first nn.Conv2d, and the model has none.")
    name, old = found[0]
    block = VOneBlock(old.in_channels, size, None, old.stride, noise, seed, input_range)
    kernel = zip(old.kernel_size, old.dilation, strict=True)
    down, across = (block.filters.shape[2] - 1 - dilation * (k - 1) for k, dilation in kernel)
    extra = (across // 2, across - across // 2, down // 2, down - down // 2)
    block.padding = tuple(map(sum, zip(old._reversed_padding_repeated_twice, extra, strict=True)))
    mixer = nn.Conv2d(block.cells, old.out_channels, 1, bias=old.bias is not None)
    mixer.weight.data /= 3  # the cells' responses are several times larger than pixels
    model, block.fresh = replaced(model, name, nn.Sequential(block, mixer).to(old.weight)), True
    # A model that takes pictures of another shape keeps the range that was given.
    with suppress(RuntimeError, ValueError, AssertionError):
        fit_range(model, model, old.weight.new_empty(2, old.in_channels, size, size), input_range)
    return model
