"""A stand-in for a GPU. Its tensors say that they are on "meta", and hold their values on the CPU.

It takes nothing from the CPU but scalars and indices, and has generators of its own. Like Apple's
MPS it has no float64, unless that is asked for.
"""

from contextlib import contextmanager
from unittest import mock

import numpy as np
import torch
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

DEVICE, aten = torch.device("meta"), torch.ops.aten
_INDEXING = (aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_)


class Remote(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl
    has_float64 = False

    @staticmethod
    def __new__(cls, values):
        if values.dtype == torch.float64 and not cls.has_float64:
            raise TypeError("This device has no float64")
        layout = {"strides": values.stride(), "storage_offset": values.storage_offset()}
        self = cls._make_wrapper_subclass(
            cls, values.shape, dtype=values.dtype, device=DEVICE, **layout
        )
        self.held = values
        return self

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        return _run(func, args, kwargs or {})

    def tolist(self):
        return self.held.tolist()

    def data_ptr(self):
        return self.held.data_ptr()

    def untyped_storage(self):
        return self.held.untyped_storage()

    def __deepcopy__(self, memo):
        twin = self.detach().clone()
        if isinstance(self, torch.nn.Parameter):
            return torch.nn.Parameter(twin, self.requires_grad)
        return twin


class Generator(torch.Generator):
    """A CPU's generator that may say it is the device's."""

    #: By the address of each generator, whether it is the device's.
    remote = {}  # noqa: RUF012

    def __new__(cls, device="cpu"):
        return super().__new__(cls)

    def __init__(self, device="cpu"):
        self.remote[self._cdata] = torch.device(device) == DEVICE

    @property
    def device(self):
        return DEVICE if self.remote[self._cdata] else torch.device("cpu")


class _Autocast(torch.autocast):
    """The device has no mixed precision."""

    def __init__(self, device_type, dtype=None, enabled=True, **more):
        remote = device_type == DEVICE.type
        super().__init__("cpu" if remote else device_type, dtype, enabled and not remote, **more)


def _run(func, args, kwargs):
    tensors = [t for t in pytree.tree_leaves((args, kwargs)) if isinstance(t, torch.Tensor)]
    remote = any(isinstance(t, Remote) for t in tensors)
    allowed = func.overloadpacket is aten.copy_ or (
        func.overloadpacket in _INDEXING and isinstance(args[0], Remote)
    )
    if remote and not allowed and any(t.ndim and not isinstance(t, Remote) for t in tensors):
        raise RuntimeError(f"Expected all tensors to be on the same device, in {func}")
    if kwargs.get("device") is not None:
        remote, kwargs = kwargs["device"] == DEVICE, {**kwargs, "device": torch.device("cpu")}
    if (own := kwargs.get("generator")) and Generator.remote.get(own._cdata, False) != remote:
        raise RuntimeError(f"Expected a generator of the tensor's device, in {func}")
    given = pytree.tree_map_only(Remote, lambda t: t.held, (args, kwargs))
    out = func(*given[0], **given[1])
    written = func._schema.arguments[0].alias_info if func._schema.arguments else None
    if written is not None and written.is_write:
        return args[0] if func._schema.returns else None
    return pytree.tree_map_only(torch.Tensor, Remote, out) if remote else out


class _Operators(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return _run(func, args, kwargs or {})


def _index(part):
    if not isinstance(part, list | np.ndarray):
        return part
    return torch.as_tensor(part) if len(part) else torch.zeros(0, dtype=torch.long)


class _Literals(TorchFunctionMode):
    """`torch.tensor` drops its values for "meta" before any operator is called."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if func is torch.Tensor.new_tensor:
            func, kwargs = torch.tensor, {"dtype": args[0].dtype, "device": args[0].device} | kwargs
            args = args[1:]
        if func in (torch.tensor, torch.as_tensor) and kwargs.get("device") == DEVICE:
            return func(*args, **{**kwargs, "device": "cpu"}).to(DEVICE)
        if func is torch.unravel_index:  # it calls `torch.tensor` out of this mode's sight
            places, shape = (*args, *kwargs.values())
            return tuple(at.to(places.device) for at in func(places.cpu(), shape))
        if func in (torch.Tensor.__getitem__, torch.Tensor.__setitem__):
            parts = args[1] if isinstance(args[1], tuple) else (args[1],)
            index = tuple(map(_index, parts))
            value = [v if torch.is_tensor(v) else torch.tensor(v).to(args[0]) for v in args[2:]]
            args = args[0], index, *value
        return func(*args, **kwargs)


@contextmanager
def emulated(float64=False):
    with (
        mock.patch.object(Remote, "has_float64", float64),
        mock.patch.object(torch, "Generator", Generator),
        mock.patch.object(torch, "autocast", _Autocast),
        _Literals(),
        _Operators(),
    ):
        yield DEVICE
