"""The threats that limit a norm of the change."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from feint import parsing
from feint.errors import FeintError
from feint.threats.threat import (
    THREATS,
    Projection,
    Threat,
    difference,
    furthest,
    per_row,
    radius_text,
    unit_length,
    within,
)


class Linf(Threat):
    """Every value moves by at most `eps`."""

    name, dual, stride, random_stride = "linf", 1, 2.0, 2.0
    closed_form = box = bounded_by_noise = separable = True
    wording = "each value may change by up to {} (L∞)"

    def norm(self, change: Tensor) -> Tensor:
        return change.flatten(1).abs().amax(1)

    def steepest(self, gradient: Tensor) -> Tensor:
        return gradient.sign_()

    def _nearest(self, x: Tensor, radii: Tensor) -> Projection:
        radii = per_row(radii, x)
        low, high = (x - radii).clamp_(min=self.low), (x + radii).clamp_(max=self.high)
        return lambda points: points.clamp_(low, high)

    def _ends(self, x: Tensor, radii: Tensor) -> tuple[Tensor, Tensor]:
        low, high = (self.clipped(furthest(x, per_row(radii, x), side)) for side in (-1, 1))
        return low, high

    def contains(self, x: Tensor, points: Tensor, radii: Tensor | None = None) -> Tensor:
        inside, radii = super().contains(x, points, radii), self.radii(x, radii)
        # A change that seems to be just the radius may have been rounded down to it.
        if self.box and (tied := inside & (self.size(x, points) == radii)).any():
            inside[tied] = within(points[tied], *self.ends(x[tied].double(), radii[tied]))
        return inside

    def round_inside(self, x: Tensor, points: Tensor, radii: Tensor | None = None) -> Tensor:
        """Clamps to a radius that is short by the rounding error, so it needs no float64.

        Rows of values keep their very ends, on which a tree's threshold may lie.
        """
        if self.box and x.ndim == 2:
            return points.clamp(*self.ends(x, radii))
        radii, unit = self.radii(x, radii), torch.finfo(x.dtype).eps
        reach = per_row((radii * (1 - 2 * unit)).to(x.dtype), x).sub(x.abs(), alpha=unit / 2)
        reach.clamp_(min=0)
        return points.clamp(x - reach, reach.add_(x)).clamp_(self.low, self.high)

    def worst_change(self, slopes: Tensor, ends: Tensor, radii: Tensor) -> Tensor:
        return ends

    def levels(self, size: float) -> int:
        return 255 if self.bounds == (0, 1) and size < 0.1 else 1


class L2(Threat):
    """The change has Euclidean length at most `eps`."""

    name, dual, stride, random_stride = "l2", 2, 4.0, 0.25
    closed_form = bounded_by_noise = True
    wording = "a change of Euclidean length up to {} (L2)"

    def norm(self, change: Tensor) -> Tensor:
        return torch.linalg.vector_norm(change.flatten(1), dim=1)

    def steepest(self, gradient: Tensor) -> Tensor:
        return unit_length(gradient)

    def _nearest(self, x: Tensor, radii: Tensor) -> Projection:
        """The nearest allowed point is `x + clip(t * change)` for the largest `t` ≤ 1 that fits.

        Its squared length is concave in t², so Newton's method from 0 never leaves the ball.
        """
        flat, budget = x.flatten(1), radii.square()[:, None]
        down, up = self.low - flat, self.high - flat
        tiny = torch.finfo(x.dtype).tiny

        def project(points: Tensor) -> Tensor:
            change = points.flatten(1).sub_(flat)
            wanted, room = change.square(), change.clamp(down, up).square_()
            t2 = torch.zeros_like(budget)
            for _ in range(3):
                used = torch.minimum(wanted * t2, room)
                spare = (budget - used.sum(1, keepdim=True)).clamp_(min=0)
                free = used.sub_(room).sign_().mul_(wanted).sum(1, keepdim=True).neg_()
                t2 = (t2 + spare / free.clamp_(min=tiny)).clamp_(0, 1)
            return change.mul_(t2.sqrt()).add_(flat).clamp_(self.low, self.high).view_as(x)

        return project

    def worst_change(self, slopes: Tensor, ends: Tensor, radii: Tensor) -> Tensor:
        """Values move in proportion to their slopes, until they meet their bounds."""
        steep, room, budget = slopes.flatten(1).abs(), ends.flatten(1).abs(), radii[:, None]
        # Whichever values are taken to be at their bounds, the scale that fills the radius with the
        # others is no larger than the true one; so the largest such scale is the true one.
        order = (room / steep).nan_to_num(0.0).argsort(dim=1, stable=True)
        full, weights = room.gather(1, order).square(), steep.gather(1, order).square()
        spare, rest = budget.square() - (full.cumsum(1) - full), weights.flip(1).cumsum(1).flip(1)
        scale = (spare / rest).nan_to_num(0.0, 0.0, 0.0).amax(1, keepdim=True).sqrt()
        return torch.minimum(scale * steep, room).view_as(ends).copysign(ends)


class _Sparse(Threat):
    """What L1 and L0 share: their worst cases change a few values a lot."""

    def steepest(self, gradient: Tensor) -> Tensor:
        # The true steepest step moves one value, which may be at its bound. The projection makes
        # this one sparse, and knows the bounds.
        return unit_length(gradient)

    def _units(self, values: Tensor) -> Tensor:
        """A view as batch × values in a unit × units. A unit, a value or a pixel, counts once."""
        return values.reshape(len(values), 1, -1)

    def _spread(self, per_unit: Tensor, like: Tensor) -> Tensor:
        """One value for each unit, shaped to broadcast against the batch `like`."""
        return per_unit.view_as(like)

    def _scaled(self, noise: Tensor, radii: Tensor) -> Tensor:
        return noise * (self.high - self.low)

    def random_move(
        self, x: Tensor, points: Tensor, signs: Tensor, radii: Tensor, generator: torch.Generator
    ) -> Tensor:
        """Swap a share of the changed units for others, as Sparse-RS does (Croce et al., 2022)."""
        changed = self._units(difference(x, points) != 0).any(1)
        share = (signs != 0).flatten(1).to(x.dtype).mean(1)
        count = (share * changed.sum(1)).round_().clamp_(min=1)[:, None]
        draws = torch.empty_like(changed, dtype=x.dtype).uniform_(1e-6, 1, generator=generator)
        free = self._units(self.apply_mask(torch.ones_like(x))).any(1) & ~changed

        def some(among: Tensor) -> Tensor:
            return self._spread(_largest(draws * among, count) & among, x)

        kept = torch.where(some(changed), x, points)
        return torch.where(some(free), self._random_values(x, generator), kept).to(x)

    def _random_values(self, x: Tensor, generator: torch.Generator) -> Tensor:
        """Each value goes to an end of its range, and likelier to the far one."""
        flips = torch.empty_like(x).uniform_(self.low, self.high, generator=generator)
        return torch.where(flips > x, self.high, self.low)


def _largest(values: Tensor, counts: Tensor) -> Tensor:
    """Marks the `counts` largest values of each row."""
    most = min(values.shape[1], int(counts.max()))
    wanted = torch.arange(1, most + 1, device=values.device) <= counts
    places = values.topk(most, dim=1).indices
    return torch.zeros_like(values, dtype=torch.bool).scatter_(1, places, wanted)


class L1(_Sparse):
    """The changes to all values add up to at most `eps`."""

    name, dual, stride, memory = "l1", torch.inf, 1.0, 0.6
    longest_share = 0.99
    closed_form = True
    wording = "changes that add up to at most {} (L1)"

    def strides(self, radii: Tensor, shares: Tensor | float) -> Tensor:
        # Only a very long step reaches a corner, but a network is best followed with short ones.
        return radii * (shares**0.5 + 30 * (shares >= 1))

    def norm(self, change: Tensor) -> Tensor:
        return change.flatten(1).abs().sum(1)

    def _nearest(self, x: Tensor, radii: Tensor) -> Projection:
        """Every change is lessened by one amount, then clipped (Croce and Hein, 2021)."""
        flat, budget = x.flatten(1), radii[:, None]
        down, up = self.low - flat, self.high - flat
        zero, tiny = x.new_zeros(()), torch.finfo(x.dtype).tiny

        def project(points: Tensor) -> Tensor:
            change = points.flatten(1).sub_(flat)
            wanted, room = change.abs(), change.clamp(down, up).abs_()
            cut, width = torch.zeros_like(budget), 1.001 * wanted.amax(1, keepdim=True)
            spare = torch.empty_like(wanted)
            for _ in range(11):
                width = width / 2
                used = torch.sub(wanted, cut + width, out=spare).clamp_(zero, room)
                cut.addcmul_(width, used.sum(1, keepdim=True) > budget)
            # The budget runs out between these two.
            more, less = (wanted.sub(amount).clamp_(zero, room) for amount in (cut, cut + width))
            least = less.sum(1, keepdim=True)
            share = (budget - least) / (more.sum(1, keepdim=True) - least).clamp_(min=tiny)
            moved = less.lerp_(more, share.clamp_(0, 1)).copysign_(change)
            return moved.add_(flat).clamp_(self.low, self.high).view_as(x)

        return project

    def worst_change(self, slopes: Tensor, ends: Tensor, radii: Tensor) -> Tensor:
        """The values with the steepest slopes move first, each as far as it can."""
        room = ends.flatten(1).abs()
        order = slopes.flatten(1).abs().argsort(dim=1, descending=True, stable=True)
        before = torch.empty_like(room).scatter_(1, order, room.gather(1, order).cumsum(1)) - room
        return (radii[:, None] - before).clamp(min=0).minimum(room).view_as(ends).copysign(ends)


@dataclass(frozen=True)
class L0(_Sparse):
    """At most `eps` values change, by any amount."""

    #: Each value's own lowest and highest, where one range does not suit them all.
    spans: tuple[Tensor, Tensor] | None = field(default=None, kw_only=True, compare=False)

    name, stride, memory = "l0", 64.0, 0.9
    closed_form = whole = True
    wording = "up to {} values may change by any amount (L0)"

    def norm(self, change: Tensor) -> Tensor:
        return self._units(change != 0).any(1).sum(1).to(change.dtype)

    def strides(self, radii: Tensor, shares: Tensor | float) -> Tensor:
        return radii.sqrt() * (shares * self.stride * (self.high - self.low))

    def clipped(self, points: Tensor) -> Tensor:
        if self.spans is None:
            return super().clipped(points)
        return points.clamp(*(end.to(points) for end in self.spans))

    def _nearest(self, x: Tensor, radii: Tensor) -> Projection:
        """Keeps the units that bring the point nearest, once clipped (Croce and Hein, 2019)."""

        def project(points: Tensor) -> Tensor:
            clipped = self.clipped(points)
            moved = clipped - x
            gain = points.sub_(x).mul_(2).sub_(moved).mul_(moved)
            return self._keep_best(x, clipped, gain, radii)

        return project

    def _keep_best(self, x: Tensor, points: Tensor, gain: Tensor, radii: Tensor) -> Tensor:
        """`x`, with the units of `points` whose values have the most `gain`."""
        best = _largest(self._units(gain).sum(1), radii[:, None])
        return torch.where(self._spread(best, x), points, x)

    def contains(self, x: Tensor, points: Tensor, radii: Tensor | None = None) -> Tensor:
        spanned = self.clipped(points).flatten(1)
        return super().contains(x, points, radii) & within(points, spanned, spanned)

    def round_inside(self, x: Tensor, points: Tensor, radii: Tensor | None = None) -> Tensor:
        return self.projection(x, radii)(points.clone())

    def worst_change(self, slopes: Tensor, ends: Tensor, radii: Tensor) -> Tensor:
        """The units that lower the product most move as far as they can."""
        ranks = self._units(slopes * ends).sum(1).argsort(dim=1, stable=True).argsort(1)
        return ends * self._spread(ranks < radii[:, None].floor(), ends)

    def most_changed(self, radii: Tensor) -> Tensor | None:
        return radii.floor().long() if self.closed_form else None

    def dual_bound(self, slopes: Tensor) -> Tensor:
        return slopes.abs().amax(1) * (self.high - self.low)

    def within_data(self, lows: Tensor, highs: Tensor) -> Threat:
        return replace(self, spans=(lows, highs))

    def check_radius(self, shape: tuple[int, ...]) -> None:
        if self.eps % 1:
            raise FeintError(f"--norm {self.name} counts changes; give a whole number as --eps.")
        super().check_radius(shape)

    def _range_text(self) -> str:
        return (
            super()._range_text() if self.spans is None else "each stays in its range in the data"
        )


class PixelL0(L0):
    """At most `eps` pixels change, each in all of its channels."""

    name = "l0-pixel"
    closed_form = True
    wording = "up to {} pixels may change by any amount (L0)"

    def _units(self, values: Tensor) -> Tensor:
        return values.movedim(channel_axis(values.shape[1:]) + 1, 1).flatten(2)

    def _spread(self, per_unit: Tensor, like: Tensor) -> Tensor:
        axis = channel_axis(like.shape[1:]) + 1
        return per_unit.view([1 if at == axis else n for at, n in enumerate(like.shape)])

    def most_changed(self, radii: Tensor) -> None:
        """It counts pixels, not values."""

    def dual_bound(self, slopes: Tensor) -> Tensor:
        return super().dual_bound(slopes) * slopes.shape[1]  # a pixel holds at most every value


def channel_axis(shape: tuple[int, ...]) -> int:
    """Which axis of one picture holds its channels."""
    if len(shape) != 3:
        raise FeintError("Only pictures with channels have pixels; use --norm l0, by value.")
    return 2 if shape[2] <= 4 < shape[0] else 0


def norms() -> list[str]:
    """The names that `--norm` takes."""
    return [name for name, kind in THREATS.items() if kind.listed]


def make_threat(norm: str, eps: float, input_range: tuple[float, float] | None = None) -> Threat:
    """The threat that the options `norm`, `eps` and `input_range` name. By default, 0 to 1."""
    kind = THREATS.get(str(norm).lower())
    if kind is None or not kind.listed:
        raise FeintError(f"--norm {norm} is unknown; choose one of {', '.join(norms())}.")
    low, high = (0.0, 1.0) if input_range is None else parsing.value_range(input_range)
    if high - low > 2 and (typed := radius_text(eps)).endswith("/255"):  # as if for 0 to 1
        raise FeintError(
            f"--eps {typed} is in the inputs' units, which run from {low:g} to {high:g}; write "
            f"{eps * (high - low):.6g} for that share of the range, or else {eps:.4g}."
        )
    # Data that lies on a bound must still lie inside it after rounding to float32.
    rounded = torch.tensor([low, high], dtype=torch.float32).tolist()
    return kind(eps, min(low, rounded[0]), max(high, rounded[1]))
