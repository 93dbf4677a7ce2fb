"""The virtual device, with tensors that report "other:0" (PrivateUse1) instead of "cpu".

That shows what only an accelerator would: transfers are real ops, mixing devices is an error, dropout and
the optimizers pick other kernels, and weights start on the device. `Other` stands for a plain GPU tensor.
"""

import torch
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from partitioner.runtime import private
from partitioner.runtime.backends.virtual import VirtualDevice
from partitioner.runtime.spec.tensor_layout import TensorLayout

_setup_privateuseone_for_python_backend("other")
torch.other.get_amp_supported_dtype = lambda: [torch.bfloat16, torch.float16]
DEVICE = torch.device("other", 0)
aten = torch.ops.aten


class Other(torch.Tensor):
    WRAPPED_ATTRIBUTES = ("inner",)
    __torch_function__ = private.NO_TORCH_FUNCTION

    @staticmethod
    def of(inner):
        tensor = private.make_wrapper(Other, TensorLayout.of(inner), DEVICE)
        tensor.inner = inner
        return tensor

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        if len(types) > 1:
            return NotImplemented
        kwargs = dict(kwargs or {})
        tensors = [t for t in tree_leaves((args, kwargs)) if isinstance(t, torch.Tensor)]
        if op is not aten.copy_.default and any(type(t) is not Other and t.dim() for t in tensors):
            raise RuntimeError(f"{op}: expected all tensors to be on the same device")
        leaves = kwargs.get("device") is not None and kwargs["device"].type == "cpu"
        if "device" in kwargs:
            kwargs["device"] = torch.device("cpu")
        inner_args, inner_kwargs = tree_map_only(Other, lambda t: t.inner, (args, kwargs))
        result = op(*inner_args, **inner_kwargs)
        if torch.Tag.inplace_view in op.tags:
            private.set_data(args[0], Other.of(args[0].inner))
        given = {id(t.inner if type(t) is Other else t): t for t in tensors} if op._schema.is_mutable else {}

        def outer(t):
            if leaves or not isinstance(t, torch.Tensor):
                return t
            return given[id(t)] if id(t) in given else Other.of(t)

        return tree_map(outer, result)

    @property
    def data(self):
        return super().data

    @data.setter
    def data(self, source):
        private.set_data(self, source)
        self.inner = source.inner

    def tolist(self):
        return self.cpu().tolist()

    def __repr__(self):
        return f"Other({self.inner!r})"


private.register_foreach_type(Other)
_library = torch.library.Library("aten", "IMPL")
_library.impl(
    "empty.memory_format", lambda size, dtype=None, **_: Other.of(torch.empty(size, dtype=dtype)), "PrivateUse1"
)
_library.impl(
    "empty_strided",
    lambda size, stride, dtype=None, **_: Other.of(torch.empty_strided(size, stride, dtype=dtype)),
    "PrivateUse1",
)


class OtherDevice(VirtualDevice):
    reported = DEVICE

    def native_tensor(self, tensor):
        return tensor.inner if type(tensor) is Other else super().native_tensor(tensor)

    def user_tensor(self, tensor):
        return Other.of(super().user_tensor(tensor))
