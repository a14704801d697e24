"""Sees, and can replace, the PyTorch functions that a forward pass calls.

This reaches layers however they are written: as modules, functions, tensor methods or the
operators of an exported graph. It does not reach inside TorchScript.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Sequence
from typing import Any, NamedTuple

from torch import Tensor
from torch.overrides import TorchFunctionMode

from feint.graph import ops


class Call(NamedTuple):
    """One call of a function."""

    #: Its name in `ops`: the same for `F.relu`, `Tensor.relu_` and `aten.relu.default`.
    name: str
    func: Callable[..., Any]
    args: Sequence[Any]
    kwargs: dict[str, Any]

    @property
    def input(self) -> Tensor:
        return self.args[0]

    @property
    def features_at(self) -> int:
        """For a layer of weights, which argument it reads. `addmm` takes its bias first."""
        return int(self.name == "addmm")

    @property
    def plain(self) -> bool:
        """Whether the first argument is a tensor, and the result is not written elsewhere."""
        return bool(self.args) and isinstance(self.args[0], Tensor) and "out" not in self.kwargs

    @property
    def tensors(self) -> list[Tensor]:
        """The tensors among the arguments, those in lists included."""
        groups = (a if isinstance(a, list | tuple) else [a] for a in self.args)
        return [item for group in groups for item in group if isinstance(item, Tensor)]

    @property
    def writes(self) -> bool:
        """Whether the call changes its first argument."""
        spelt = ops.spelling(self.func)
        operator = spelt in ("__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__")
        return bool(self.kwargs.get("inplace")) or operator or spelt == f"{self.name}_"

    def run(self, first: Tensor | None = None) -> Any:
        """Make the call, with another first argument if one is given."""
        if first is None or first is self.args[0]:
            return self.func(*self.args, **self.kwargs)
        if self.writes:
            first = self.args[0].copy_(first)  # the caller may go on using that tensor
        return self.func(*(first if a is self.args[0] else a for a in self.args), **self.kwargs)


class Intercept(TorchFunctionMode):
    """A context in which `visit` stands in for the named functions, or for all of them."""

    def __init__(self, names: Container[str] | None, visit: Callable[[Call], Any]) -> None:
        super().__init__()
        self.names, self.visit = names, visit

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = ops.name_of(func), kwargs or {}
        if self.names is None or name in self.names:
            call = Call(name, func, args, kwargs)
            if self.names is None or call.plain:
                return self.visit(call)
        return func(*args, **kwargs)
