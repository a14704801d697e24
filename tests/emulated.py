"""A stand-in for a GPU. Its tensors say that they are on "meta", and hold their values on the CPU.

Like Apple's MPS it has no float64, and it takes nothing from the CPU but scalars and indices.
"""

from contextlib import contextmanager

import torch
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

DEVICE, aten = torch.device("meta"), torch.ops.aten
_INDEXING = (aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_)


class Remote(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, values):
        if values.dtype == torch.float64:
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
    given = pytree.tree_map_only(Remote, lambda t: t.held, (args, kwargs))
    out = func(*given[0], **given[1])
    written = func._schema.arguments[0].alias_info if func._schema.arguments else None
    if written is not None and written.is_write:
        return args[0]
    return pytree.tree_map_only(torch.Tensor, Remote, out) if remote else out


class _Operators(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return _run(func, args, kwargs or {})


class _Literals(TorchFunctionMode):
    """`torch.tensor` drops its values for "meta" before any operator is called."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if func is torch.tensor and kwargs.get("device") == DEVICE:
            return func(*args, **{**kwargs, "device": "cpu"}).to(DEVICE)
        return func(*args, **kwargs)


@contextmanager
def emulated():
    with _Literals(), _Operators():
        yield DEVICE
