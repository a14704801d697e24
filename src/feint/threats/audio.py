"""Threats for sound: a ratio of signal to noise, a masking threshold, and simulated rooms."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

from feint.threats.lp import L2
from feint.threats.threat import Projection, ThreatModel, per_row

#: One level of a 16-bit file. A change this faint is always allowed.
_LEVEL = 2**-15
#: How far below the spread spectrum of a sound a change goes unheard, in dB.
_MASKING_DB = 12
#: Searches keep this far inside the masking threshold, to leave room for rounding.
_INSIDE = 0.95


class Snr(L2):
    """The change's Euclidean length is at most `eps` times the input's."""

    name, norm_name, listed = "snr", "l2", False
    closed_form = relative = True

    def size_text(self, size: float) -> str:
        return f"{-20 * math.log10(size):.4g} dB" if size else "nothing"

    def _limit_text(self) -> str:
        return f"added noise whose power is at least {self.size_text(self.eps)} below the clip's"


@cache
def _basis(hop: int) -> Tensor:
    """The modified discrete cosine transform with a sine window, which is orthonormal."""
    time, bins = (torch.arange(n, dtype=torch.float64) + 0.5 for n in (2 * hop, hop))
    waves = torch.cos(math.pi / hop * (time[:, None] + hop / 2) * bins)
    return waves * torch.sin(math.pi * time / (2 * hop))[:, None] * math.sqrt(2 / hop)


@dataclass(frozen=True)
class Psychoacoustic(Snr):
    """As `Snr`, and under the clip's masking threshold at each moment and pitch.

    The threshold is the clip's power spread over the Bark scale by the function of Schroeder, Atal
    and Hall (1979), less a fixed offset. That is simpler than a codec's model of the ear.
    """

    rate: int = 16_000
    kind = "masked"

    @property
    def _hop(self) -> int:
        return 2 ** round(math.log2(0.016 * self.rate))

    def _frames(self, x: Tensor) -> Tensor:
        """Windows that overlap by half, as batch × frames × samples."""
        hop, flat = self._hop, x.flatten(1)
        return F.pad(flat, (hop, hop + -flat.shape[1] % hop)).unfold(1, 2 * hop, hop)

    def _spectrum(self, x: Tensor) -> Tensor:
        return self._frames(x) @ _basis(self._hop).to(x)

    def _threshold(self, x: Tensor) -> Tensor:
        """The largest change that goes unheard, as batch × frames × frequencies."""
        hop = self._hop
        window = torch.hann_window(2 * hop, dtype=x.dtype, device=x.device)
        power = torch.fft.rfft(self._frames(x) * window)[..., :hop].abs().square() / (0.75 * hop)
        hertz = (torch.arange(hop).to(x) + 0.5) * self.rate / (2 * hop)
        bark = 13 * torch.atan(0.00076 * hertz) + 3.5 * torch.atan((hertz / 7500) ** 2)
        apart = bark - bark[:, None] + 0.474
        spread = 10 ** ((15.81 + 7.5 * apart - 17.5 * (1 + apart**2).sqrt()) / 10)
        return (power @ (spread / spread.sum(0)) / 10 ** (_MASKING_DB / 10)).sqrt()

    def _nearest(self, x: Tensor, radii: Tensor) -> Projection:
        hop, length, limit = self._hop, x[0].numel(), _INSIDE * self._threshold(x)
        limit[:, 0], limit[:, length // hop :] = 0, 0  # these frames reach past the clip's ends

        def project(points: Tensor) -> Tensor:
            frames = self._spectrum(points - x).clamp_(-limit, limit) @ _basis(hop).to(x).T
            change = (frames[:, 1:, :hop] + frames[:, :-1, hop:]).flatten(1)[:, :length].view_as(x)
            share = (radii / self.norm(change).clamp(min=1e-30)).clamp(max=1)
            return (x + change * per_row(share, x)).clamp_(self.low, self.high)

        return project

    def meets_other_limits(self, x: Tensor, points: Tensor) -> Tensor:
        change, limit = self._spectrum(points.double() - x), self._threshold(x.double())
        return (change.abs() <= limit + 4 * _LEVEL).flatten(1).all(1)

    def _limit_text(self) -> str:
        return f"{super()._limit_text()}, and under its masking threshold"


@dataclass(frozen=True)
class Rooms(ThreatModel):
    """Each changed clip is played in a random room: the direct sound, and decaying noise.

    That is Polack's model, with 0.15 to 0.5 s of echo at 5 to 15 dB under the direct sound. The
    parameters are the changed clips, which the audit's norm limits and the room does not.
    """

    rate: int
    #: How many rooms a verdict is the majority of.
    count: int

    def apply(
        self,
        x: Tensor,
        parameters: Tensor,
        y: object = None,
        generator: torch.Generator | None = None,
    ) -> Tensor:
        flat, time = parameters.flatten(1), torch.arange(self.rate // 2) / self.rate
        seconds, below = torch.rand(2, len(x), 1, generator=generator)
        tail = torch.randn(len(x), len(time), generator=generator) * (time > 0.003)
        tail = F.normalize(tail * 10 ** (-3 * time / (0.15 + 0.35 * seconds)))
        response = F.normalize(tail * 10 ** (-(5 + 10 * below) / 20) + (time == 0))
        size = 2 ** (flat.shape[1] + len(time)).bit_length()
        both = torch.fft.rfft(flat.float(), size) * torch.fft.rfft(response.to(x.device), size)
        return torch.fft.irfft(both, size)[:, : flat.shape[1]].to(x.dtype).reshape_as(x)

    def describe(self) -> str:
        return f"in most of {self.count} simulated rooms"
