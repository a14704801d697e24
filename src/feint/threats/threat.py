"""The base of all threats, and that of the threats which limit a norm of the change.

`x` is a batch of clean inputs; `points`, `change` and `gradient` are shaped like it. A missing
value is NaN. It stays missing, and no other value becomes so.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from feint.errors import FeintError

Projection = Callable[[Tensor], Tensor]
#: Every `Threat` by its `kind`. Defining a subclass with a `name` or a `kind` adds it.
THREATS: dict[str, type[Threat]] = {}
#: A CPU measures changes of this many values at a time, which stay in its cache in float64.
_IN_CACHE = 2**18


def per_row(values: Tensor, like: Tensor) -> Tensor:
    """One value for each input, shaped to broadcast against the batch `like`."""
    return values.view(-1, *[1] * (like.ndim - 1))


def unit_length(gradient: Tensor) -> Tensor:
    """Each row scaled, in place, to a Euclidean length of 1. A row of zeros stays so."""
    tiny = torch.finfo(gradient.dtype).tiny
    # Two divisions, because squaring a very small or very large gradient leaves the format.
    gradient /= per_row(gradient.flatten(1).abs().amax(1).clamp_(min=tiny), gradient)
    length = torch.linalg.vector_norm(gradient.flatten(1), dim=1)
    return gradient.div_(per_row(length.clamp_(min=1), gradient))


def missing(x: Tensor) -> Tensor | None:
    """Which values are missing (NaN), if any are. Rows and series may lack some; pictures never."""
    return x.isnan() if x.ndim <= 3 and x.sum().isnan() else None


def difference(x: Tensor, points: Tensor) -> Tensor:
    """The change from `x` to `points`, which is zero where a value is missing."""
    return points - x if (gaps := missing(x)) is None else (points - x).masked_fill_(gaps, 0)


def within(points: Tensor, low: Tensor, high: Tensor) -> Tensor:
    """Whether each point lies between these ends (batch × values), or is missing as they are."""
    values = points.flatten(1)
    return (((values >= low) & (values <= high)) | (values.isnan() & low.isnan())).all(1)


def furthest(x: Tensor, reach: Tensor, side: int) -> Tensor:
    """The last float64 within `reach` of `x` in exact arithmetic: below it for -1, above for 1."""
    step = side * reach
    end = x + step
    part = end - x
    error = (x - (end - part)) + (step - part)  # what the sum lost, by Knuth's two-sum
    return torch.where(side * error < 0, end.nextafter(x), end)


def towards(x: Tensor, ends: Tensor) -> Tensor:
    """Float64 `ends` in the precision of `x`, rounded towards `x`. A missing value stays so."""
    near = ends.to(x.dtype)
    beyond = torch.where(ends > x, near > ends, near < ends)
    return torch.where(beyond, near.nextafter(x), near).where(x == x, x)


class Discrete(NamedTuple):
    """Positions of a table's columns, by what they hold."""

    integers: Sequence[int] = ()
    #: The categorical columns that may change, and the groups of one-hot ones.
    categories: Sequence[int] = ()
    groups: Sequence[Sequence[int]] = ()
    fixed: Sequence[int] = ()


class ThreatModel(ABC):
    """What an attacker can do: `apply(x, parameters)`, with a constraint on the parameters."""

    @abstractmethod
    def apply(
        self,
        x: Tensor,
        parameters: Tensor,
        y: Tensor | None = None,
        generator: torch.Generator | None = None,
    ) -> Tensor:
        """What the model gets in place of `x`, with labels `y`. It may be random."""

    def projection(self, x: Tensor) -> Projection:
        """A function that moves parameters into the constraint, and may overwrite them."""
        return lambda parameters: parameters

    @abstractmethod
    def describe(self) -> str:
        """The threat in words."""


@dataclass(frozen=True)
class Threat(ThreatModel):
    """Changes of size at most `eps` that keep every value between `low` and `high`.

    Where a method takes `radii` (batch), they give each input its own radius in place of `eps`.
    """

    eps: float
    low: float = 0.0
    high: float = 1.0
    #: Which of an input's values may change, if not all.
    mask: Tensor | None = field(default=None, kw_only=True, compare=False)

    #: The norm's name in `--norm` and in reports, and the class's in a stored run.
    name: ClassVar[str]
    kind: ClassVar[str]
    #: The limit on a change in words, with {} for the radius.
    wording: ClassVar[str] = "a change of size up to {}"
    #: Whether `--norm` offers it. Other options choose those of sound and of tables.
    listed: ClassVar[bool] = True
    #: The order of the dual norm, if it is an Lp norm.
    dual: ClassVar[float]
    #: The first step of a descent, in radii: long enough to reach a linear model's worst case.
    stride: ClassVar[float]
    #: One move of a random search, in radii.
    random_stride: ClassVar[float] = 1.0
    #: The share of what the projection cut off that a descent carries into its next step.
    memory: ClassVar[float] = 0.0
    #: The longest step of a descent of more than two steps, as a share of `stride`.
    longest_share: ClassVar[float] = 1.0
    #: Whether sizes are counts.
    whole: ClassVar[bool] = False
    #: Whether `eps` is a share of each input's own norm.
    relative: ClassVar[bool] = False
    #: Whether steps follow the gradient's signs, one value independently of another.
    separable: ClassVar[bool] = False

    # Proofs and short cuts rest on these three. They are not inherited, since a subclass may allow
    # other changes: each class must claim them itself.
    #: Whether `value_ranges`, `worst_change` and `dual_bound` are true of it.
    closed_form: ClassVar[bool] = False
    #: Whether it gives each value an interval of its own.
    box: ClassVar[bool] = False
    #: Whether no change moves a linear function over √(3 × values) times as far as `sample` does.
    bounded_by_noise: ClassVar[bool] = False

    def __init_subclass__(cls) -> None:
        own = vars(cls)
        if "apply" in own:  # the search would ignore it, and call the model robust
            raise FeintError("A norm cannot have an apply of its own; derive from ThreatModel.")
        for claim in ("closed_form", "box", "bounded_by_noise"):
            setattr(cls, claim, own.get(claim, False))
        if kind := own.get("kind", own.get("name")):
            if (known := THREATS.get(kind)) and known.__module__ != cls.__module__:
                raise FeintError(f"There is a threat called {kind} already; choose another name.")
            cls.kind, THREATS[kind] = kind, cls

    def apply(
        self, x: Tensor, parameters: Tensor, y: object = None, generator: object = None
    ) -> Tensor:
        """The parameters are the points, so the search gives them straight to the model."""
        return parameters

    @abstractmethod
    def norm(self, change: Tensor) -> Tensor:
        """The size of each change (batch)."""

    @abstractmethod
    def steepest(self, gradient: Tensor) -> Tensor:
        """The unit step along `gradient`, which it may overwrite."""

    @abstractmethod
    def _nearest(self, x: Tensor, radii: Tensor) -> Projection:
        """The projection, for points that differ from `x` only inside the mask."""

    @property
    def norm_name(self) -> str:
        """The name under which an attack lists this threat among its norms."""
        return self.name

    def radii(self, x: Tensor, given: Tensor | None = None) -> Tensor:
        """Each input's radius (batch), unless they are given."""
        return self.scales(x).mul_(self.eps) if given is None else given

    def scales(self, x: Tensor) -> Tensor:
        """For each input, in float64, what `eps` is a multiple of."""
        if self.relative:
            return self.norm(x.double().nan_to_num(0.0))
        return torch.ones(len(x), dtype=torch.float64, device=x.device)

    def size(self, x: Tensor, points: Tensor) -> Tensor:
        """The norm of each change (batch), in float64."""
        if x.is_cpu and x.shape == points.shape and len(x) > 1 and x.numel() > _IN_CACHE:
            rows = max(1, _IN_CACHE // x[0].numel())
            parts = zip(x.split(rows), points.split(rows), strict=True)
            return torch.cat([Threat.size(self, *part) for part in parts])
        return self.norm(difference(x.double(), points.double()))

    def measured(self, x: Tensor, points: Tensor) -> Tensor:
        """The size of each change (batch), in the units of `eps`."""
        sizes = self.size(x, points) / self.scales(x)
        return sizes.nan_to_num_(0.0, torch.inf)

    def meets_other_limits(self, x: Tensor, points: Tensor) -> Tensor | bool:
        """Whether each change keeps to any limit that its size does not show."""
        return True

    def apply_mask(self, change: Tensor) -> Tensor:
        """The change, with zeros outside the mask. It may be overwritten."""
        return change if self.mask is None else change.mul_(self.mask.to(change.device))

    def clipped(self, points: Tensor) -> Tensor:
        """The points, with each value inside its range."""
        return points.clamp(self.low, self.high)

    def filled(self, x: Tensor) -> Tensor:
        """The inputs, with some value of the range in place of each missing one."""
        return torch.where(x.isnan(), self.clipped(torch.zeros_like(x)), x)

    def projection(self, x: Tensor, radii: Tensor | None = None) -> Projection:
        """A function that moves points into the threat around `x`, and may overwrite them."""
        if (gaps := missing(x)) is not None:
            inner = self.projection(filled := self.filled(x), radii)
            return lambda points: inner(filled.where(gaps, points)).masked_fill_(gaps, torch.nan)
        nearest = self._nearest(x, self.radii(x, radii).to(x.dtype))
        if self.mask is None:
            return nearest
        mask = self.mask.to(x.device)
        return lambda points: nearest(torch.where(mask, points, x))

    def strides(self, radii: Tensor, shares: Tensor | float) -> Tensor:
        """The length of steps that are these shares of the first step of a descent."""
        return radii * (shares * self.stride)

    def unprojected_step(self, points: Tensor, direction: Tensor, lengths: Tensor) -> Tensor:
        """Points after a step, not yet projected. `direction` may be overwritten."""
        lengths = per_row(lengths.to(points.dtype), points)
        return points.addcmul(self.steepest(self.apply_mask(direction)), lengths)

    def step(
        self,
        x: Tensor,
        points: Tensor,
        direction: Tensor,
        share: float = 1.0,
        radii: Tensor | None = None,
    ) -> Tensor:
        """Allowed points after a step that is this share of the first step of a descent."""
        moved = self.unprojected_step(points, direction, self.strides(self.radii(x, radii), share))
        return self.projection(x, radii)(moved)

    def sample(self, x: Tensor, generator: torch.Generator, radii: Tensor | None = None) -> Tensor:
        """A random allowed point around each input."""
        noise = self.apply_mask(torch.empty_like(x).uniform_(-1, 1, generator=generator))
        return self.projection(x, radii)(x + self._scaled(noise, self.radii(x, radii).to(x.dtype)))

    def _scaled(self, noise: Tensor, radii: Tensor) -> Tensor:
        """Uniform noise from -1 to 1, at the size from which `sample` projects it."""
        return noise * per_row(radii / self.norm(noise), noise)

    def random_move(
        self, x: Tensor, points: Tensor, signs: Tensor, radii: Tensor, generator: torch.Generator
    ) -> Tensor:
        """Points after one move of a random search, in the places and directions of `signs`."""
        return self.unprojected_step(points, signs, radii * self.random_stride)

    def contains(self, x: Tensor, points: Tensor, radii: Tensor | None = None) -> Tensor:
        """Whether each point is allowed, in float64 and with no tolerance."""
        points = points.double()
        allowed = (points >= self.low) & (points <= self.high)
        if self.mask is not None:
            allowed &= self.mask.to(x.device) | (points == x)
        if (gaps := missing(x)) is not None:
            allowed = torch.where(gaps, points.isnan(), allowed)
        small = self.size(x, points) <= self.radii(x, radii)
        return allowed.flatten(1).all(1) & small & self.meets_other_limits(x, points)

    def round_inside(self, x: Tensor, points: Tensor, radii: Tensor | None = None) -> Tensor:
        """Undo the rounding that leaves a projected point just outside the threat."""
        inside = self.contains(x, points, self.radii(x, radii) * (1 - 1e-12))
        if x.is_cpu and inside.all():
            return points.clone()
        wide = x.double()
        change = self.projection(wide, radii)(points.to(torch.float64, copy=True)) - wide
        change *= 1 - 1e-12
        rounded = (wide + change).to(x.dtype)
        overshot = (rounded.double() - wide).abs() > change.abs()
        settled = torch.where(overshot, torch.nextafter(rounded, x), rounded)
        return torch.where(per_row(inside, x), points, settled)

    def ends(self, x: Tensor, radii: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The lowest and highest that each value may become, each batch × values in `x`'s dtype.

        For a box they are the very last numbers that `contains` accepts. A value that is fixed,
        masked or missing has itself at both ends.
        """
        low, high = self._ends(x.double(), self.radii(x, radii).double())
        if self.mask is not None:
            low, high = (end.where(self.mask.to(x.device), x) for end in (low, high))
        return towards(x, low).flatten(1), towards(x, high).flatten(1)

    def _ends(self, x: Tensor, radii: Tensor) -> tuple[Tensor, Tensor]:
        """`ends` in float64, shaped like `x` and before the mask."""
        low, high = (self.clipped(torch.full_like(x, end)) for end in self.bounds)
        return low, high

    def most_changed(self, radii: Tensor) -> Tensor | None:
        """How many values of each input may change (batch), if that is all that a radius limits.

        Each of them may then go anywhere between its `ends`. A one-hot group counts once.
        """
        return None

    def value_ranges(self, x: Tensor, radii: Tensor) -> tuple[Tensor, Tensor]:
        """The furthest that each value can move down, and up, each batch × values in float64."""
        x, far = x.double(), 2 * (self.high - self.low)
        clip = self.projection(x, radii) if self.box else self.clipped
        down, up = (difference(x, clip(x + side * far)) for side in (-1, 1))
        return self.apply_mask(down).flatten(1), self.apply_mask(up).flatten(1)

    def worst_change(self, slopes: Tensor, ends: Tensor, radii: Tensor) -> Tensor:
        """The allowed change whose product with `slopes` is lowest. It is shaped like a batch.

        So are `slopes` and `ends`, which is how far each value can move against its slope.
        """
        raise NotImplementedError

    def dual_bound(self, slopes: Tensor) -> Tensor:
        """For each row of rows × values, the most that a change of radius 1 moves its product."""
        return torch.linalg.vector_norm(slopes, self.dual, dim=1)

    def probe_steps(self, x: Tensor) -> Tensor:
        """For a batch of one input, a step in each value (values) by which to measure its slope."""
        down, up = (ends[0] for ends in self.value_ranges(x, self.radii(x)))
        steps = torch.where(up > -down, up, down)
        return steps.where(steps != 0, 1.0) if self.mask is None else steps

    @property
    def discrete(self) -> Discrete:
        """The values that do not change continuously, which only tables have."""
        return Discrete()

    def choices(self) -> list[tuple[list[int], Tensor]]:
        """A table's columns, with the values to try in them (choices × columns)."""
        return []

    def with_room(
        self, x: Tensor, points: Tensor, columns: list[int], radii: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Points like these in which `columns` may change too, after the ascending rows of each."""
        return torch.arange(len(x), device=x.device), points

    def within_data(self, lows: Tensor, highs: Tensor) -> Threat:
        """The threat for inputs with no range, given each value's extremes in the data."""
        return self

    @property
    def bounds(self) -> tuple[float, float]:
        return self.low, self.high

    def interior(self) -> tuple[float, float]:
        """The range without its two ends."""
        below, above = (max(1e-12, 2e-7 * abs(end)) for end in self.bounds)
        return self.low + below, self.high - above

    def widest(self, shape: tuple[int, ...]) -> float:
        """The radius that lets any input of this shape become any other."""
        return float(self.norm(torch.full((1, *shape), self.high - self.low, dtype=torch.float64)))

    def far_radius(self, shape: tuple[int, ...]) -> float:
        """The radius from which an attack that sees only labels closes in."""
        return self.widest(shape)

    def check_radius(self, shape: tuple[int, ...]) -> None:
        """Refuse a radius that would let any input of this shape become any other."""
        if self.eps >= self.widest(shape) and self.mask is None and not self.relative:
            fix = f"if you meant {self.eps:g} levels out of 255, write --eps {self.eps:g}/255"
            raise FeintError(
                f"--eps {self.eps:g} lets any input become any other, since values run from "
                f"{self.low:g} to {self.high:g}; {'give a smaller one' if self.whole else fix}."
            )

    def describe(self) -> str:
        where = "" if self.mask is None else f", in {float(self.mask.double().mean()):.1%} of it"
        return f"{self._limit_text()}{where}; {self._range_text()}"

    def levels(self, size: float) -> int:
        """255 if a radius of this size reads best as grey levels, and otherwise 1."""
        return 1

    def size_text(self, size: float) -> str:
        """A radius or a size, in the units that suit this threat."""
        text = radius_text(size)
        text = text if len(text) < 8 or "/" in text else f"{size:.4g}"
        in_levels = self.levels(size) == 255 and "/" not in text and float(text) != size
        return f"{size * 255:.3g}/255" if in_levels else text

    def _limit_text(self) -> str:
        return self.wording.format(radius_text(self.eps))

    def _range_text(self) -> str:
        return f"values stay between {self.low:g} and {self.high:g}"


def radius_text(radius: float) -> str:
    """A radius as it was probably typed."""
    decimal, levels = f"{radius:.6g}", round(radius * 255, 2)
    typed = float(decimal) != radius and abs(radius - levels / 255) < 1e-12 * radius
    return f"{levels:g}/255" if typed and abs(float(decimal) - radius) > 1e-12 else decimal
