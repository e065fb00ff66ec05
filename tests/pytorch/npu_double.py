"""A stand-in for torch_npu: an `npu` device whose values live on the host, and a few of its fused ops.

Importing this module registers the device for good, so import it only in a process of its own. It tests the handling
of a device, not an NPU's numerics. `syncs` lists each copy to the host, for which a real device would have to wait.
"""

import sys
from types import ModuleType, SimpleNamespace

import torch
from torch.utils._pytree import tree_map_only
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

_setup_privateuseone_for_python_backend("npu")
torch.autograd.set_multithreading_enabled(False)  # the device's autograd thread can abort the process at exit

aten = torch.ops.aten
syncs = []
driver_calls = []
"""The calls of `torch_npu.npu`, such as `set_dump`, with their arguments."""


class NpuTensor(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, host):
        layout = {"strides": host.stride(), "storage_offset": host.storage_offset(), "dtype": host.dtype}
        tensor = torch.Tensor._make_wrapper_subclass(cls, host.shape, device="npu:0", **layout)
        tensor.host = host
        return tensor

    def __repr__(self):
        return f"NpuTensor({self.host!r})"

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        given = {}

        def unwrap(tensor):
            on_device = isinstance(tensor, cls)
            if not on_device and tensor.dim() and func not in (aten.copy_.default, aten.index.Tensor):
                raise RuntimeError(f"{func}: expected all tensors on npu:0, but found one on cpu")
            host = tensor.host if on_device else tensor
            given[id(host)] = tensor
            return host

        host_args, host_kwargs = tree_map_only(torch.Tensor, unwrap, (args, dict(kwargs or {})))
        target = host_kwargs.get("device")
        if target is not None:
            host_kwargs["device"] = torch.device("cpu")
        to_host = target is not None and target.type == "cpu"
        copied_out = func is aten.copy_.default and not isinstance(args[0], cls)
        if to_host or copied_out or {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(func.tags):
            syncs.append(str(func))
        with torch._C.DisableTorchFunction():  # a device's kernels are not Python's to see
            result = func(*host_args, **host_kwargs)
            if to_host:
                return result
            return tree_map_only(torch.Tensor, lambda host: given[id(host)] if id(host) in given else cls(host), result)


def _empty(size, dtype=None, **_):
    with torch._C.DisableTorchFunction():
        return NpuTensor(torch.empty(size, dtype=dtype))


def _empty_strided(size, stride, dtype=None, **_):
    with torch._C.DisableTorchFunction():
        return NpuTensor(torch.empty_strided(size, stride, dtype=dtype))


_factories = torch.library.Library("aten", "IMPL")
_factories.impl("empty.memory_format", _empty, "PrivateUse1")
_factories.impl("empty_strided", _empty_strided, "PrivateUse1")

torch_npu = sys.modules["torch_npu"] = ModuleType("torch_npu")
torch_npu.__version__ = "0+double"
torch_npu.npu = SimpleNamespace()
for _name in ("init_dump", "set_dump", "finalize_dump", "synchronize", "manual_seed_all"):
    setattr(torch_npu.npu, _name, lambda *args, name=_name: driver_calls.append((name, *args)))
torch_npu.npu.is_available = lambda: True

_ops = torch.library.Library("npu", "FRAGMENT")


def define(schema):
    """Decorates the body of an op, which becomes `torch.ops.npu.NAME` and `torch_npu.NAME`."""

    def register(body):
        name = schema.partition("(")[0]
        _ops.define(schema)
        _ops.impl(name, body, "CompositeImplicitAutograd")
        setattr(torch_npu, name, getattr(torch.ops.npu, name))
        return body

    return register


@define("npu_rms_norm(Tensor self, Tensor gamma, float epsilon=1e-06) -> (Tensor, Tensor)")
def _rms_norm(x, gamma, epsilon=1e-6):
    rstd = torch.rsqrt(x.square().mean(-1, keepdim=True) + epsilon)
    return x * rstd * gamma, rstd


@define("npu_swiglu(Tensor self, int dim=-1) -> Tensor")
def _swiglu(x, dim=-1):
    gate, up = x.chunk(2, dim)
    return gate * torch.sigmoid(gate) * up
