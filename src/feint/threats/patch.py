"""The threat of a printed patch: where it may lie, and what a camera makes of it."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from feint.errors import FeintError
from feint.threats.lp import channel_axis
from feint.threats.threat import Projection, ThreatModel, per_row

#: Each placement is drawn from within these: degrees, a factor on the sides, and perspective.
_TURN, _ZOOM, _TILT = 20.0, 0.15, 0.1
#: The same for light, as a gain, an offset and a tint; and the most noise.
_GAIN, _OFFSET, _TINT, _NOISE = 0.15, 0.06, 0.03, 0.03
#: A patch that stays in place still moves by this share of those, and of a tenth of its side.
_IN_PLACE = 0.2
#: Paper, and process inks at full cover, as usual sRGB values. The axes are cyan, magenta, yellow.
_INKS = (
    (((250, 250, 250), (255, 242, 0)), ((236, 0, 140), (237, 28, 36))),
    (((0, 174, 239), (0, 166, 81)), ((46, 49, 146), (35, 31, 32))),
)


def printable(channels: int) -> Tensor | None:
    """Colours that a printer can make, as halftone mixes of its inks; None for other channels."""
    inks = torch.tensor(_INKS).permute(3, 0, 1, 2)[None] / 255
    mixes = F.interpolate(inks, 6, mode="trilinear", align_corners=True)[0].flatten(1).T
    return {3: mixes, 1: mixes.mean(1, keepdim=True)}.get(channels)


def channels_first(x: Tensor) -> Tensor:
    """A view of pictures in any layout as batch × channels × height × width."""
    return x[:, None] if x.ndim == 3 else x.movedim(channel_axis(x.shape[1:]) + 1, 1)


@dataclass(frozen=True)
class Patch(ThreatModel):
    """A patch at a random placement. Its parameters are channels × height × width, from 0 to 1."""

    #: Height × width: 1 where the patch is.
    outline: Tensor
    #: The share of a picture, or of an object's box, that it covers on average.
    area: float
    #: Its centre, as shares of the width and the height, if it stays in one place.
    centre: tuple[float, float] | None = None
    #: The range of the pictures' values.
    bounds: tuple[float, float] = (0, 1)
    #: Whether it goes on each box in `y` (batch × boxes × 5) whose label is not -1.
    on_objects: bool = False

    def half_sides(self, pixels: Tensor) -> Tensor:
        """Half of its width and height (batch × 2), on regions of so many pixels (batch)."""
        scale = (self.area * pixels / float(self.outline.sum())).sqrt()
        return scale[:, None] * pixels.new_tensor(self.outline.shape[::-1]) / 2

    def check_fits(self, height: int, width: int) -> None:
        across, down = (2 * self.half_sides(torch.tensor([float(height * width)]))[0]).tolist()
        if across > width + 0.5 or down > height + 0.5:
            raise FeintError(
                f"The patch would be {down:.0f} × {across:.0f} pixels, larger than the {height} × "
                f"{width} picture; give a smaller --area."
            )

    def projection(self, x: Tensor) -> Projection:
        return lambda pixels: pixels.clamp_(0, 1)

    def apply(
        self,
        x: Tensor,
        parameters: Tensor,
        y: Tensor | None = None,
        generator: torch.Generator | None = None,
    ) -> Tensor:
        """Random numbers come from the CPU, and so repeat on any device."""
        (low, high), patch = self.bounds, parameters.to(x)
        out = (channels_first(x) - low) / (high - low)
        if y is None or not self.on_objects:
            out = self._paste(out, patch, None, generator)
        else:
            for box in y.unbind(1):
                if (present := box[:, 4] >= 0).any():
                    out = self._paste(out, patch, box, generator).where(per_row(present, out), out)
        out = out.clamp(0, 1) * (high - low) + low
        return out[:, 0] if x.ndim == 3 else out.movedim(1, channel_axis(x.shape[1:]) + 1)

    def describe(self) -> str:
        where = "in one place" if self.centre else "anywhere"
        where = "on each object's box" if self.on_objects else where
        moves = f"turned by up to {_TURN:g}°, scaled by up to {_ZOOM:.0%}, tilted"
        moves = "with a little movement" if self.centre else moves
        return f"a patch over {self.area:.1%} of the area, {where}, {moves}"

    def _paste(
        self, x: Tensor, patch: Tensor, box: Tensor | None, generator: torch.Generator | None
    ) -> Tensor:
        """One placement on each picture, whose channels come first and values run from 0 to 1."""

        def uniform(*shape: int) -> Tensor:
            return (2 * torch.rand(len(x), *shape, generator=generator) - 1).to(x)

        sides, freedom = x.new_tensor(x.shape[:1:-1]), 1 if self.centre is None else _IN_PLACE
        region = (
            sides.expand(len(x), 2) if box is None else (box[:, 2:4] - box[:, :2]).abs() * sides
        )
        half = self.half_sides(region.prod(1).clamp(min=1)) * (1 + freedom * _ZOOM * uniform(1))
        angle = math.radians(_TURN * freedom) * uniform(1)
        if box is not None:
            centre = (box[:, :2] + box[:, 2:4]) / 2 * sides + 0.1 * region * uniform(2)
        elif self.centre is not None:
            centre = x.new_tensor(self.centre) * sides + 0.2 * _IN_PLACE * half * uniform(2)
        else:
            reach = half * angle.cos() + half.flip(1) * angle.sin().abs()
            centre = sides / 2 + (sides / 2 - reach).relu() * uniform(2)
        across, down = (
            (torch.arange(n, device=x.device) + 0.5 - centre[:, axis, None]).unsqueeze(1 + axis)
            for axis, n in enumerate(x.shape[:1:-1])
        )
        cos, sin, wide, high = (t[..., None] for t in (angle.cos(), angle.sin(), *half.split(1, 1)))
        u, v = (across * cos + down * sin) / wide, (down * cos - across * sin) / high
        tilt = freedom * _TILT * uniform(2, 1, 1)
        grid = (
            torch.stack([u, v], 3) / (1 + tilt[:, 0] * u + tilt[:, 1] * v).clamp(min=0.2)[..., None]
        )

        soft = F.avg_pool2d(patch[None], 3, 1, 1, count_include_pad=False)
        lit = patch.lerp(soft, (uniform(1, 1, 1) + 1) / 4) * (1 + _GAIN * uniform(1, 1, 1))
        lit = lit + _OFFSET * uniform(1, 1, 1) + _TINT * uniform(len(patch), 1, 1)
        lit = (lit + _NOISE * uniform(*patch.shape) * (uniform(1, 1, 1) + 1)).clamp(0, 1)
        outline = self.outline.to(x).expand(len(x), 1, -1, -1)
        seen = F.grid_sample(torch.cat([lit * outline, outline], 1), grid, align_corners=False)
        return x * (1 - seen[:, -1:].detach()) + seen[:, :-1]


def make_patch(
    height: int, width: int, area: float | None, mask: Tensor | None, in_place: bool
) -> Patch:
    """A square, or the shape in a mask. Without an `area`, a mask is stretched over the picture."""
    if mask is None:
        if in_place:
            raise FeintError("--in-place needs a --mask that shows the place.")
        area = 0.05 if area is None else area
        side = max(2, round(math.sqrt(area * height * width)))
        return Patch(torch.ones(side, side), area)
    if mask.squeeze().ndim != 2:
        raise FeintError("A patch's mask is flat; give one of height × width.")
    if in_place and area is not None:
        raise FeintError("A mask that stays in place has its own area; leave out --area.")
    mask = mask.squeeze().float()
    (top, left), (bottom, right) = (end.tolist() for end in mask.nonzero().aminmax(dim=0))
    shape, (down, across) = mask[top : bottom + 1, left : right + 1], mask.shape
    scales = [height / down, width / across]
    if area is not None:
        scales = [math.sqrt(area * height * width / float(mask.sum()))] * 2
    size = [max(1, round(n * scale)) for n, scale in zip(shape.shape, scales, strict=True)]
    outline = (F.interpolate(shape[None, None], size, mode="area")[0, 0] >= 0.5).float()
    if not outline.any():
        raise FeintError("The mask is empty at the size of the picture; draw it thicker.")
    centre = (left + right + 1) / 2 / across, (top + bottom + 1) / 2 / down
    covered = float(outline.sum()) / (height * width)
    return Patch(outline, area or covered, centre if in_place else None)
