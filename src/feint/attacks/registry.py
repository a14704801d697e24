"""The table of attacks, and the decorator that adds one to it."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import wraps
from typing import Any, Concatenate, Literal, ParamSpec, Protocol, cast, overload

from torch import Tensor

from feint.attacks.problem import Options, Problem, open_problem
from feint.errors import FeintError
from feint.goals import Goal, Moved, Targeted
from feint.options import Knowledge
from feint.threats.lp import norms as all_norms
from feint.threats.threat import Threat

Radius = float | str
P = ParamSpec("P")


class Method(Protocol[P]):
    """An attack as users call it: with its own settings `P`, `norm` and the shared `Options`."""

    info: attack
    #: The function as it was written, for a caller that has a `Problem` already.
    run: Callable[Concatenate[Problem, P], Tensor]

    @overload
    def __call__(
        self, model: Any, x: Any, y: Any = None, eps: Radius | None = None,
        *_: P.args, **settings: P.kwargs,
    ) -> Tensor: ...  # fmt: skip
    @overload
    def __call__(
        self, model: Any, x: Any, y: Any = None, eps: Radius | None = None, **options: Any
    ) -> Tensor: ...


#: Every attack by its name, which is also its `--method`.
METHODS: dict[str, Method[...]] = {}


@dataclass(frozen=True)
class attack:
    """Registers `def name(problem, *, settings)`, and makes it `name(model, x, y, eps, ...)`."""

    #: Whether it works within a given radius, or looks for the smallest change.
    kind: Literal["within_radius", "min_norm"]
    knowledge: Knowledge = "white"
    #: The norms that it is defined for, of which the first is the default. None stands for all.
    norms: tuple[str, ...] | None = None
    default_norm: str = "linf"
    goals: tuple[type[Goal], ...] = (Goal,)
    #: What else `--method` may call it.
    aliases: tuple[str, ...] = ()
    #: The attack to suggest where this one cannot be used.
    instead: str = "smallest"

    def __call__(self, run: Callable[Concatenate[Problem, P], Tensor]) -> Method[P]:
        name, own = run.__name__, list(inspect.signature(run).parameters.values())[1:]
        if name in METHODS and METHODS[name].run.__module__ != run.__module__:
            raise FeintError(f"There is an attack called {name} already; choose another name.")

        def method(
            model: Any, x: Any, y: Any = None, eps: Radius | None = None, *,
            norm: str = self.norms[0] if self.norms else self.default_norm, **options: Any,
        ) -> Tensor:  # fmt: skip
            settings = {one.name: options.pop(one.name) for one in own if one.name in options}
            if unknown := options.keys() - Options.__optional_keys__:
                raise FeintError(f"{name} takes no {min(unknown)}; see help(feint.attacks.{name}).")
            given = model, x, y, eps, norm, cast(Options, options)
            with open_problem(name, self.check, self.knowledge == "white", *given) as problem:
                return cast("Callable[..., Tensor]", run)(problem, **settings)

        *shared, rest = (signature := inspect.signature(method)).parameters.values()
        whole = [*shared, *own, rest.replace(annotation="Unpack[Options]")]
        vars(method).update(info=self, run=run, __signature__=signature.replace(parameters=whole))
        METHODS[name] = public = cast("Method[P]", wraps(run)(method))
        return public

    def check(
        self, name: str, threat: Threat, goal: Goal, has_radius: bool, named: bool = True
    ) -> None:
        """Refuse what the attack cannot do, and say what can.

        Unless it was `named`, the user chose only its knowledge, and is answered in those words.
        """
        norms, other = self.norms or all_norms(), f"or use the method {self.instead}."
        if not named:
            name, other = f"--knowledge {self.knowledge}", "or another --knowledge."
        if threat.relative and self.kind == "min_norm":
            raise FeintError(f"{name} cannot work with --snr; use the method pgd or square.")
        if self.kind == "within_radius" and not has_radius:
            raise FeintError(
                f"{name} works within a radius; give --eps, or use the method smallest."
            )
        if threat.norm_name not in norms:
            choose = f"choose {' or '.join(norms)}, {other}"
            raise FeintError(f"{name} is not defined for --norm {threat.name}; {choose}")
        if not isinstance(goal, self.goals):
            option = {Targeted: "--target", Moved: "--tolerance"}.get(type(goal), "--top-k")
            fix = "leave that out" if named else "give a --surrogate"  # only a copy is so limited
            raise FeintError(f"{name} cannot work with {option}; {fix}, {other}")
